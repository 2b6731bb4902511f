"""Every session's walk by its id: in memory while it runs, and then for a while in the data folder."""

import asyncio
import logging
import os
import re
import secrets
import sqlite3
import tempfile
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NoReturn

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.files import PARTIAL_PATTERN, whole_file
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import load_walk, write_walk
from worldreel.engine.ledger.database import files_of
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal
from worldreel.server.walks.journal import Journal, read_journal, read_notes

log = logging.getLogger("worldreel.walks")

STORAGE_ERRORS = OSError, sqlite3.Error, InputError
MAX_FILES = 10_000
MAX_LOADED_BYTES = 2**30  # of walks that were read from disk and are still in use
EXPIRE_EVERY_S = 5


@dataclass
class Journalled:
    """A thread for each journal, so that one stream's large first write never delays another's chunk."""

    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "journal"))
    journal: Journal | None = None


class Walks:
    """A full disk costs the stored copy of a walk, and never its stream."""

    def __init__(self, config: ServerConfig, spec: ModelSpec) -> None:
        self._config, self._spec, self._folder = config, spec, config.home / "walks"
        self._in_memory: dict[str, Walk] = {}
        self._journals: dict[str, Journalled] = {}
        self._thread = ThreadPoolExecutor(1, "walks")
        self._loaded_bytes = 0
        for file in self._folder.glob(PARTIAL_PATTERN):
            file.unlink()

    def keep(self, session: Session, notes: dict[str, Any] | None = None) -> None:
        """With `notes`, it is written to disk as it is made. Call again when they change."""
        self._in_memory[session.id] = session.walk
        if notes is None:
            return
        if session.id not in self._journals:
            self._journals[session.id] = entry = Journalled()

            def start() -> None:
                self._make_folder()
                entry.journal = Journal(self._file(session.id, ".journal"), session.walk)

            entry.thread.submit(_logging_failure, session.id, start)
        self._write(session, lambda journal: journal.write_notes(notes))
        self._catch_up(session)

    async def written(self, session: Session) -> None:
        """Until the inputs of the chunk being made are on disk. Frames sent after this can be made again."""
        if session.id in self._journals:
            await asyncio.shield(asyncio.wrap_future(self._catch_up(session)))

    def end(self, session: Session, resumable: bool = False) -> None:
        """If `resumable`, its journal stays for the next server."""
        name, walk, entry = session.id, session.walk, self._journals.get(session.id)
        if entry is not None:
            self._catch_up(session)
            self._write(session, Journal.close)
            del self._journals[name]

        def store() -> None:
            if entry is not None:
                entry.thread.shutdown()
            if entry is None or not resumable:
                if walk.chunks and name in self._in_memory:
                    _logging_failure(name, self._save, name, walk)
                _remove(self._file(name, ".journal"))
            self._in_memory.pop(name, None)

        self._thread.submit(store)

    def delete(self, name: str) -> None:
        self._in_memory.pop(name, None)
        self._thread.submit(lambda: _remove(self._file(name, ".walk")))

    def left_over(self) -> dict[str, dict[str, Any]]:
        """The notes of the streams that an earlier server left."""
        found: dict[str, dict[str, Any]] = {}
        for file in self._folder.glob("*.journal"):
            try:
                found[file.stem] = read_notes(file)
            except STORAGE_ERRORS as error:
                log.warning("%s cannot be resumed: %s", file.stem, error)
        return found

    async def get(self, name: str, field: str = "walk") -> Walk:
        """Only `cut` may be used on it, since its session may still be adding to it."""
        if (walk := self._in_memory.get(name)) is not None:
            return walk
        return await asyncio.wrap_future(self._thread.submit(self._load, name, field))

    async def add(self, pieces: AsyncIterator[bytes]) -> tuple[str, Walk]:
        """Store an uploaded file under a new id."""
        name = f"walk_{secrets.token_hex(12)}{self._config.id_suffix}"
        self._make_folder()
        with whole_file(self._file(name, ".walk"), 0o600) as partial:
            with partial.open("wb") as file:
                async for piece in pieces:
                    await asyncio.to_thread(file.write, piece)
                await asyncio.to_thread(os.fsync, file)  # or `whole_file` would wait for the disk on the event loop
            walk = await asyncio.wrap_future(self._thread.submit(load_walk, partial))
            walk.check_fits(self._spec, self._config.largest)
        return name, walk

    async def export(self, name: str, at: int | None, latents: bool) -> IO[bytes]:
        """A walk file with no name, which is gone when it is closed."""
        walk = await self.get(name, "session_id")

        def write() -> IO[bytes]:
            self._make_folder()
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            write_walk(file, walk.cut(at), latents)
            return file

        return await asyncio.wrap_future(self._thread.submit(write))

    async def expire(self, clips: Collection[str]) -> NoReturn:
        """A clip's walk lasts as long as the clip, unless room runs out."""
        while True:
            await asyncio.wrap_future(self._thread.submit(_logging_failure, "expiry", self._expire, clips))
            await asyncio.sleep(min(EXPIRE_EVERY_S, self._config.walk_ttl))

    def close(self) -> None:
        self._thread.shutdown()

    def _expire(self, clips: Collection[str]) -> None:
        for name in list(self._journals):  # after a kill, their time runs from about then
            with suppress(FileNotFoundError):
                os.utime(self._file(name, ".journal"))
        files = [*self._folder.glob("*.walk"), *self._folder.glob("*.journal")]
        ended = [(file.stat(), file) for file in files if file.stem not in self._journals]
        total, oldest = 0, time.time() - self._config.walk_ttl
        for count, (facts, file) in enumerate(sorted(ended, key=lambda pair: -pair[0].st_mtime)):
            total += facts.st_size
            crowded = count >= MAX_FILES or total > self._config.walk_storage_gb * 1e9
            if crowded or (facts.st_mtime < oldest and file.stem not in clips):
                _remove(file)

    def _save(self, name: str, walk: Walk) -> None:
        self._make_folder()
        with whole_file(self._file(name, ".walk"), 0o600) as partial, partial.open("wb") as file:
            write_walk(file, walk)

    def _load(self, name: str, field: str) -> Walk:
        stored = [self._file(name, ".journal"), self._file(name, ".walk")] if re.fullmatch(r"\w[\w.-]*", name) else []
        if (file := next(filter(os.path.isfile, stored), None)) is None:
            raise Refusal(404, "not_found", f"{field}: no session has this id; its walk may have expired", field)
        if self._loaded_bytes + file.stat().st_size > MAX_LOADED_BYTES:
            raise Refusal(429, "queue_full", "too many stored walks are in use")
        try:
            walk = load_walk(file) if file.suffix == ".walk" else read_journal(file)
        except STORAGE_ERRORS as error:
            log.warning("%s cannot be read: %s", file, error)
            raise Refusal(507, "storage_error", "the server's copy of this walk is damaged") from None
        self._count(walk.nbytes)
        weakref.finalize(walk.origin, self._count, -walk.nbytes)  # every cut of it shares the origin
        return walk

    def _count(self, size: int) -> None:
        self._loaded_bytes += size

    def _catch_up(self, session: Session) -> Future:
        strides = self._write(session, lambda journal: journal.write_strides(session.planned))
        self._write(session, Journal.write_states)  # large, and nobody waits for it: a chunk can be denoised again
        return strides

    def _write(self, session: Session, change: Callable[[Journal], None]) -> Future:
        entry = self._journals[session.id]

        def write() -> None:
            if (journal := entry.journal) is not None and not _logging_failure(session.id, change, journal):
                entry.journal = None  # one with a gap would resume in another world
                journal.close()
                _remove(self._file(session.id, ".journal"))

        return entry.thread.submit(write)

    def _file(self, name: str, suffix: str) -> Path:
        return self._folder / f"{name}{suffix}"

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)


def _logging_failure(name: str, work: Callable[..., object], *arguments: object) -> bool:
    try:
        work(*arguments)
    except STORAGE_ERRORS as error:
        log.warning("%s: a walk was not stored: %s", name, error)
        return False
    return True


def _remove(file: Path) -> None:
    for part in files_of(file):
        with suppress(OSError):
            part.unlink()
