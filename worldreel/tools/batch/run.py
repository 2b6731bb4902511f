"""Checks a batch, makes the clips that its folder lacks, and keeps the manifest.

A clip is done when its record, the JSON file beside it, says so. That is written last, so a kill at any moment leaves
either a whole clip or one that is made again.
"""

import fcntl
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.files import PARTIAL_PATTERN, whole_file
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.server.video.outputs import files_of
from worldreel.tools.batch.checks import check_lines
from worldreel.tools.batch.lines import Line, read_lines
from worldreel.tools.batch.makers import Maker
from worldreel.tools.batch.records import Record, describe_clip, read_record, record_file, write_record

MANIFEST = "manifest.jsonl"
# The fields of a record that the manifest repeats.
_LISTED = ("status", "error", "seed", "num_frames", "prompt", "prompts", "warnings")


def run_batch(file: Path, folder: Path, maker: Maker, parallel: int = 1) -> Counter[str]:
    """How many clips were made, kept from an earlier run, and failed."""
    if file.resolve() == (folder / MANIFEST).resolve():
        raise InputError(f"would be overwritten by the results' {MANIFEST}; give it another name", "batch")
    with tempfile.TemporaryFile() as copy:  # it is read several times, and may be edited while the batch runs
        try:
            with file.open("rb") as original:
                shutil.copyfileobj(original, copy)
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}", "batch") from error

        def lines() -> Iterator[Line]:
            copy.seek(0)
            return read_lines(copy, file.parent)

        total, counts = check_lines(lines(), folder, maker), Counter[str]()
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with _held(folder), Progress(*columns, console=Console(stderr=True)) as progress:
            _write_manifest(lines(), folder)
            task = progress.add_task("Clips", total=total)
            for line, record in _each(lambda line: (line, _make(line, folder, maker)), lines(), parallel):
                outcome = "kept" if record is None else "made" if record["status"] == "completed" else "failed"
                counts[outcome] += 1
                progress.advance(task)
                if record is not None:
                    with (folder / MANIFEST).open("a") as manifest:
                        manifest.write(_listed(line, record))
                    said = "; ".join([record.get("error", outcome), *record.get("warnings", ())])
                    note = f"{counts.total()}/{total} {line.out}: {said}"
                    progress.console.print(note, markup=False, highlight=False, soft_wrap=True)
            _write_manifest(lines(), folder)  # in the lines' order, whichever was done first
    return counts


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """For this run alone, and cleared of what a killed one left."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another batch is writing to {folder}", "out") from None
        with os.scandir(folder) as entries:
            for path in (Path(entry) for entry in entries if Path(entry).match(PARTIAL_PATTERN)):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
        yield
    finally:
        os.close(descriptor)


def _each(work: Callable[[Line], Any], lines: Iterable[Line], parallel: int) -> Iterator[Any]:
    """Results as they come. Unlike `imap_unordered`, it takes a line only when a thread is free for it."""
    if parallel == 1:
        yield from map(work, lines)
        return
    results: SimpleQueue = SimpleQueue()

    def next_result() -> Any:
        if isinstance(result := results.get(), BaseException):
            raise result
        return result

    started = 0
    with ThreadPool(parallel) as pool:  # its threads, unlike an executor's, do not hold up Ctrl-C
        for started, line in enumerate(lines, start=1):
            if started > parallel:
                yield next_result()
            pool.apply_async(work, (line,), callback=results.put, error_callback=results.put)
        for _ in range(min(started, parallel)):
            yield next_result()


def _make(line: Line, folder: Path, maker: Maker) -> Record | None:
    """Its new record, or None if it was done already."""
    video, digest = folder / line.out, None
    with suppress(InputError):  # a file that has gone since the check fails its clip below
        old = read_record(video)
        if maker.setup.has_made(line, old) and all(file.is_file() for file in files_of(video, old["num_frames"])):
            return None
        digest = maker.setup.digest(line)
    maker.start()
    record_file(video).unlink(missing_ok=True)
    try:
        record = {"digest": digest, "status": "completed"} | _make_and_describe(line, video, maker)
    except ConnectionError:
        raise
    except (InputError, GenerationError, OSError) as error:
        record = {"digest": digest, "status": "failed", "error": str(error)}
    write_record(video, record)
    return record


def _make_and_describe(line: Line, video: Path, maker: Maker) -> Record:
    """The record is taken from the clip's walk, so it says what was made, wherever that was."""
    with tempfile.TemporaryDirectory(".part", ".", video.parent) as scratch:
        walk_file = Path(scratch, "clip.walk")
        made = maker.make(line, video, walk_file)
        walk = load_walk(walk_file)
    return vars(made) | describe_clip(line.options(maker.setup.chunk_frames), maker.setup, walk)


def _listed(line: Line, record: Record) -> str:
    entry = {"line": line.number, "video": line.out, "record": f"{Path(line.out).stem}.json"}
    return json.dumps(entry | {name: record[name] for name in _LISTED if name in record}) + "\n"


def _write_manifest(lines: Iterable[Line], folder: Path) -> None:
    with whole_file(folder / MANIFEST) as partial, partial.open("w") as manifest:
        manifest.writelines(_listed(line, record) for line in lines if (record := read_record(folder / line.out)))
