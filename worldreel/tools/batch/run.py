"""Checks a batch, makes the clips that its folder lacks, and keeps the manifest.

A clip is done when its record, the JSON file beside it, says so. That is written last, so a kill at any moment leaves
either a whole clip or one that is made again.
"""

import fcntl
import json
import logging
import os
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.files import PARTIAL_PATTERN, whole_file
from worldreel.server.video.outputs import numbered, writer_for
from worldreel.tools.batch.lines import Line, read_lines

log = logging.getLogger("worldreel")

MANIFEST = "manifest.jsonl"
RECORD_VERSION = 1
MAX_PROBLEMS = 20
_LISTED = ("status", "error", "seed", "num_frames", "prompt", "prompts", "warnings")  # of a record, in the manifest

Record = dict[str, Any]


class Maker(Protocol):
    identity: str  # changes if the same line would give another video

    def check(self, line: Line) -> None: ...

    def start(self) -> None:
        """A failure here is no clip's fault, and ends the batch."""

    def make(self, line: Line, video: Path) -> Record: ...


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

        total, counts = _check(lines(), folder, maker), Counter[str]()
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


def _check(lines: Iterable[Line], folder: Path, maker: Maker) -> int:
    """The number of lines, if all can be made."""
    problems, total = [], 0
    with closing(sqlite3.connect("")) as names:  # on disk, so that memory does not grow with the batch
        names.execute("PRAGMA cache_size = 64")
        names.execute("CREATE TABLE names (stem TEXT PRIMARY KEY, line INTEGER)")
        for line in lines:
            total += 1
            try:
                video = folder / line.out
                writer_for(video, line.params.fps)
                claim = "INSERT INTO names VALUES (?, ?) ON CONFLICT DO UPDATE SET line = line RETURNING line"
                (first,) = names.execute(claim, (video.stem.casefold(), line.number)).fetchone()
                if first != line.number:
                    raise InputError(f"line {first} has the name {video.stem} too", "out")
                if video.with_suffix(".json").exists() and not _record(video):
                    raise InputError(f"its record would overwrite {video.with_suffix('.json')}", "out")
                maker.check(line)
            except InputError as error:
                problems.append(f"line {line.number}: {error}")
                if len(problems) == MAX_PROBLEMS:
                    problems.append("(later lines were not checked)")
                    break
    if problems or not total:
        raise InputError("\n  ".join(["nothing was made", *(problems or ["the file has no lines"])]), "batch")
    return total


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
        digest = line.digest(maker.identity)
    old, written = _record(video), numbered(video, 0) if video.suffix.lower() == ".png" else video
    if old.get("status") == "completed" and old.get("digest") == digest and written.is_file():
        return None
    maker.start()
    video.with_suffix(".json").unlink(missing_ok=True)
    record: Record = {"version": RECORD_VERSION, "digest": digest, "status": "completed"}
    try:
        record |= maker.make(line, video)
    except ConnectionError:
        raise
    except (InputError, GenerationError, OSError) as error:
        record |= {"status": "failed", "error": str(error)}
    with whole_file(video.with_suffix(".json")) as partial:
        partial.write_text(json.dumps(record) + "\n")
    return record


def _record(video: Path) -> Record:
    with suppress(OSError, ValueError, RecursionError):
        record = json.loads(video.with_suffix(".json").read_bytes())
        if isinstance(record, dict) and record.get("version") == RECORD_VERSION and "digest" in record:
            return record
    return {}


def _listed(line: Line, record: Record) -> str:
    entry = {"line": line.number, "video": line.out, "record": f"{Path(line.out).stem}.json"}
    return json.dumps(entry | {name: record[name] for name in _LISTED if name in record}) + "\n"


def _write_manifest(lines: Iterable[Line], folder: Path) -> None:
    with whole_file(folder / MANIFEST) as partial, partial.open("w") as manifest:
        manifest.writelines(_listed(line, record) for line in lines if (record := _record(folder / line.out)))
