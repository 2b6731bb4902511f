"""Holds what is already running to its token, which any replica may revoke or use up."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import sqlalchemy as sa

from worldreel.server.access import limits, tokens
from worldreel.server.access.callers import Caller
from worldreel.server.errors import Refusal
from worldreel.server.live.registry import Registry
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.records import Records
from worldreel.server.record.sessions import Row

CHECK_S = 0.5

End = Callable[[Refusal], None]


class Guard:
    """While the database is away, everything runs on."""

    def __init__(self, records: Records, registry: Registry) -> None:
        self._records, self._registry = records, registry
        self._connections: dict[End, str] = {}  # each one's token

    @contextmanager
    def holding(self, caller: Caller, end: End) -> Iterator[None]:
        """Meanwhile, `end` is called if the caller's token expires or is revoked."""
        if caller.token is not None:
            self._connections[end] = caller.token.id
        try:
            yield
        finally:
            self._connections.pop(end, None)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(CHECK_S)
            self._registry.store_slot_times()
            with suppress(StorageFailure):
                await self.check()

    async def check(self) -> None:
        """A stream depends on the token that started it, and a connection on the token that opened it."""
        recorders = {stream: entry.recorder for stream, entry in self._registry.entries.items() if not stream.ended}
        streams = {stream: recorder.token_id for stream, recorder in recorders.items() if recorder.token_id}
        connections = dict(self._connections)
        if not streams and not connections:
            return
        by_session = {stream.session.id: token_id for stream, token_id in streams.items()}
        rows, frames_left = await self._records.database.run(_read, {*connections.values()}, by_session)
        for stream, token_id in streams.items():
            if refusal := tokens.lapse_of(rows.get(token_id)):
                stream.end(refusal)
            elif stream.session.id in frames_left:
                self._registry.ration(stream, frames_left[stream.session.id], rows[token_id].max_seconds)
        for end, token_id in connections.items():
            if refusal := tokens.lapse_of(rows.get(token_id)):
                end(refusal)


def _read(db: sa.Connection, token_ids: set[str], by_session: dict[str, str]) -> tuple[dict[str, Row], dict[str, int]]:
    """The tokens' rows, and for each limited stream the frames that its token's other sessions leave it."""
    rows = {row.id: row for row in tokens.read(db, token_ids | {*by_session.values()})}
    frames_left = {
        session_id: limits.frames_allowed(row.max_seconds) - limits.frames_used(db, row.id, besides=session_id)
        for session_id, token_id in by_session.items()
        if (row := rows.get(token_id)) is not None and row.max_seconds is not None
    }
    return rows, frames_left
