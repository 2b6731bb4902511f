"""The output folder: its file names, its lock, and its records.

A finished shard is first noted in its rank's own journal, so ranks never write to one file. Rank 0 folds the
journals into the manifest at the start and the end of a run.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from worldreel.engine.errors import InputError
from worldreel.engine.files import PARTIAL_PATTERN, whole_file

VERSION = 1
SETTINGS = "worldreel_latents.json"
INPUTS = "inputs.jsonl"
MANIFEST = "manifest.jsonl"
SUMMARY = "summary.json"
SHARDS = "latents_rank*_shard*.safetensors"
JOURNALS = ".journal_rank*.jsonl"


@dataclass(frozen=True)
class Entry:
    """A line of the manifest."""

    file: str
    bytes: int
    keys: list[str]
    num_samples: int
    latent_shape: list[int]
    latents_flip_shape: list[int] | None
    has_latents_flip: bool
    labels_min: int | None
    labels_max: int | None
    sha256: str
    shard: int
    latent_mean: float
    latent_std: float
    skipped: list[dict[str, Any]]  # index, file, reason
    inputs_stamp: str
    inputs_sha256: str
    version: int = VERSION

    def line(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def shard_name(rank: int, shard: int) -> str:
    return f"latents_rank{rank:02d}_shard{shard:06d}.safetensors"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_leftovers(folder: Path) -> None:
    """What a killed run was writing. No rank may be writing now."""
    shutil.rmtree(folder / ".partial", ignore_errors=True)  # where release 0.1.0 kept them
    for path in [*folder.glob(PARTIAL_PATTERN), *folder.glob(".tmp??????")]:  # the second are safetensors' own
        path.unlink()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with whole_file(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(lines)


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_lines(path, [json.dumps(value, indent=2), "\n"])


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    if not path.is_file():
        raise InputError(f"{folder} is not an output of `worldreel latents encode`: it has no {SETTINGS}")
    try:
        settings = json.loads(path.read_bytes())
        version = settings["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error})") from error
    if version != VERSION:
        raise InputError(f"{path} has format version {version}, and this Worldreel reads version {VERSION}")
    return settings


def _parse(line: bytes) -> Entry:
    entry = Entry(**json.loads(line))
    if Path(entry.file).name != entry.file or not isinstance(entry.shard, int):
        raise ValueError("not a shard of this folder")
    return entry


def read_entries(folder: Path) -> dict[int, Entry]:
    """The recorded shards by number. A torn or damaged line leaves its shard unrecorded, so it is made again."""
    entries = {}
    for path in [*folder.glob(MANIFEST), *sorted(folder.glob(JOURNALS))]:
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                entry = _parse(line)
                entries[entry.shard] = entry
    return dict(sorted(entries.items()))


def record(folder: Path, rank: int, entry: Entry) -> None:
    with (folder / f".journal_rank{rank:02d}.jsonl").open("a", encoding="utf-8") as journal:
        journal.write(entry.line())
        journal.flush()
        os.fsync(journal.fileno())


def write_manifest(folder: Path, entries: Iterable[Entry]) -> None:
    """Replace the manifest and the journals with `entries`. No rank may be writing."""
    write_lines(folder / MANIFEST, (entry.line() for entry in entries))
    for journal in folder.glob(JOURNALS):
        journal.unlink()


@contextmanager
def lock(folder: Path, first: bool) -> Iterator[None]:
    """Keep other runs out. The first rank needs the folder free; then all ranks share the lock.

    So the folder stays taken while any rank of a run lives, and the kernel frees it when the last one dies.
    """
    with (folder / ".lock").open("a+") as file:
        try:
            if first:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(f"another encode is writing to {folder}", "out") from error
            raise OSError(f"cannot lock {folder}: {error.strerror}") from error
        yield
