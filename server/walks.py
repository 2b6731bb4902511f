"""Any session's walk by its id: from memory if this replica has the session, or else from the record."""

import asyncio
import io
import logging
import secrets
import weakref
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.controls import prompt_from_json
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.server.errors import Refusal
from worldreel.server.record import sessions
from worldreel.server.record.outage import disk_failures
from worldreel.server.record.records import Records
from worldreel.server.record.walks import StoredWalk, request_key, scratch_file, start_key

log = logging.getLogger("worldreel.walks")

MAX_LOADED_BYTES = 2**30  # of walks that were read from the record and are still in use


class Walks:
    def __init__(self, records: Records, spec: ModelSpec) -> None:
        self._records, self._config, self._spec = records, records.config, spec
        self._loaded_bytes = 0

    async def get(self, session_id: str, field: str = "walk") -> Walk:
        """Only `cut` may be used on it, since its session may still be adding to it."""
        recorder = self._records.recorders.get(session_id)
        if recorder is not None and recorder.session is not None and not recorder.fenced:
            return recorder.session.walk
        row = await self._records.database.run(sessions.find, session_id)
        if row is None or row.walk_bytes is None:
            raise _not_found(field)
        return (await self.read(row, field)).walk

    async def read(self, row: sessions.Row, field: str = "walk") -> StoredWalk:
        size = row.walk_bytes or 0
        if self._loaded_bytes + size > MAX_LOADED_BYTES:
            raise Refusal(429, "queue_full", "too many stored walks are in use")
        self._count(size)
        try:
            stored = await StoredWalk.read(self._records.database, self._records.store, self._config.home, row)
        except BaseException as error:
            self._count(-size)
            if isinstance(error, InputError):
                log.warning("%s cannot be read: %s", row.id, error)
                raise Refusal(507, "storage_error", "the server's copy of this walk is damaged") from None
            raise _not_found(field) if isinstance(error, FileNotFoundError) else error from None
        weakref.finalize(stored.walk.origin, self._count, -size)  # every cut of it shares the origin
        return stored

    async def read_request(self, row: sessions.Row, walk: Walk) -> Request:
        """A stored session's request, as one that goes on from `walk`. Raises `InputError` if these ranks cannot."""
        try:
            packed = await self._records.store.get(request_key(row.id))
        except FileNotFoundError:
            raise _not_found("walk") from None

        def unpack() -> Request:
            walk.check_fits(self._spec, self._config.largest)
            prompt = prompt_from_json(row.controls["prompt"]) or walk.prompt
            request = Request.from_arrays(dict(np.load(io.BytesIO(packed))), self._spec, walk, prompt, row.frame_limit)
            return replace(request, frames=row.frame_limit)

        return await asyncio.to_thread(unpack)

    async def add(self, pieces: AsyncIterator[bytes], any_model: bool, **values: Any) -> tuple[str, Walk]:
        """Store an uploaded file under a new id. `values` are columns of its row."""
        session_id, database = f"walk_{secrets.token_hex(12)}{self._config.id_suffix}", self._records.database
        kept = sessions.ending(self._config.walk_ttl)
        with scratch_file(self._config.home) as file, disk_failures():
            async for piece in pieces:
                await asyncio.to_thread(file.write, piece)
            size = file.tell()
            walk = await asyncio.to_thread(read_walk, file)
            if not any_model:
                walk.check_fits(self._spec, self._config.largest)
            # The row comes first, so that whatever becomes of the rest, it expires.
            await database.run(sessions.add, session_id, {"kind": "walk", **kept, **values})
            await self._records.store.put(start_key(session_id), file, sync=True)
        await database.run(sessions.write, session_id, 0, {"walk_bytes": size, **kept})
        return session_id, walk

    async def export(self, session_id: str, at: int | None, latents: bool) -> IO[bytes]:
        """A walk file with no name, which is gone when it is closed."""
        walk = await self.get(session_id, "session_id")
        file = scratch_file(self._config.home)
        with disk_failures():
            await asyncio.to_thread(lambda: write_walk(file, walk.cut(at), latents))
        return file

    def _count(self, size: int) -> None:
        self._loaded_bytes += size


def _not_found(field: str) -> Refusal:
    return Refusal(404, "not_found", f"{field}: no session has this id; its walk may have expired", field)
