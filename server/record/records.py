"""This replica's hold on the record: its lease, and a recorder for each session that it owns."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

from worldreel.engine.driver.session import Session
from worldreel.engine.ledger.rows import Row as LedgerRow
from worldreel.server.config import ServerConfig
from worldreel.server.record import retention, sessions
from worldreel.server.record.database import Database
from worldreel.server.record.lease import RENEW_S, Lease, Renewal
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.schema import State
from worldreel.server.record.store import Store
from worldreel.server.record.usage import Meter
from worldreel.server.record.walks import Start

log = logging.getLogger("worldreel.record")

SWEEP_S = 5
LAST_WRITES_S = 4
# Ended sessions stay in memory until they are stored. A slow or failing store costs the oldest of them their walks.
MAX_UNSTORED_BYTES = 512 * 2**20
LEAST_SESSION_BYTES = 2**20


class Records:
    def __init__(self, config: ServerConfig, fingerprint: str, predecessor: str) -> None:
        self.config = config
        self.store = Store(config.store, config.home)
        self.database = Database(config.database, config.home)
        store_id = self.store.identify() if self.database.shared else ""
        self.lease = Lease(config, self.database, fingerprint, store_id, predecessor)
        self.recorders: dict[str, Recorder] = {}
        self.meter = Meter(self.database, config.ranks, self.recorders)
        self._closing: dict[Recorder, asyncio.Task] = {}
        self._chores: set[asyncio.Task] = set()
        self._strays: set[str] = set()

    def begin(self, session: Session, waits_for_latents: bool, **values: Any) -> Recorder:
        """Record a new session, which this replica owns. `values` are columns of its row."""
        recorder = self._add(session.id, epoch=0)
        recorder.user, recorder.token_id = values.get("user"), values.get("token_id")
        request = session.request
        facts = {"owner": self.lease.id, "fingerprint": request.origin.fingerprint, "frame_limit": request.frames}
        recorder.begin(session, Start(request, self.config.home, waits_for_latents), **facts, **values)
        return recorder

    async def take(self, seen: sessions.Row) -> tuple[Recorder, sessions.Row] | None:
        """Become the owner of a session, and get its row. None if another replica was quicker."""
        row = await self.database.run(sessions.take, seen, self.lease.id)
        if row is None:
            return None
        recorder = self._add(row.id, row.epoch)
        recorder.user, recorder.token_id = row.user, row.token_id
        recorder.update(owner=self.lease.id, state=State.RUNNING, expires_at=None)
        return recorder, row

    def count(self, row: LedgerRow) -> None:
        self.meter.count(row)
        if row.session_id in self.recorders:
            self.recorders[row.session_id].chunk_finished(row.chunk)

    def close(self, recorder: Recorder, **values: Any) -> asyncio.Task:
        """Make a session's last write. The task ends when all of it is stored, or given up."""

        async def finish() -> None:
            await recorder.flush(through_failures=True)
            self.abandon(recorder)

        recorder.update(**values)
        self._closing[recorder] = task = self._start(finish())
        self._bound_memory()
        return task

    def abandon(self, recorder: Recorder) -> None:
        """Write no more of a session. If its row still names this replica, a later renewal frees it."""
        recorder.stop()
        self._closing.pop(recorder, None)
        recorder.fence_listeners = []  # which refer to its stream, and so to the recorder
        if self.recorders.get(recorder.id) is recorder:
            del self.recorders[recorder.id]

    async def end(self, session_id: str, keep_s: float, **values: Any) -> None:
        """End a session wherever it runs. Its walk is kept for `keep_s`."""
        await self.database.run(sessions.end, session_id, keep_s, **values)
        if session_id in self.recorders:
            self.recorders[session_id].rewrite()

    async def erase(self, session_id: str) -> None:
        await retention.erase(self.database, self.store, [session_id])

    async def renew(self, capacity: int) -> Renewal:
        owners_before = {name for name, recorder in self.recorders.items() if recorder.live}
        renewal = await self.lease.renew(capacity)
        for name in owners_before - {row.id for row in renewal.owned}:
            if name in self.recorders:
                self.recorders[name].rewrite()
        # A row may name this replica though nothing here works on it, as when the answer to a takeover was lost.
        waiting_calls = {row.id for row in renewal.owned if (row.kind, row.state) == ("clip", State.QUEUED)}
        strays = {row.id for row in renewal.owned} - self.recorders.keys() - waiting_calls
        confirmed, self._strays = strays & self._strays, strays
        if confirmed:
            await self.database.run(
                self.lease.release, sessions.c.id.in_(confirmed) & (sessions.c.owner == self.lease.id)
            )
        return renewal

    async def keep_lease(self, capacity: Callable[[], int], on_renewal: Callable[[Renewal], None]) -> NoReturn:
        while True:
            await asyncio.sleep(RENEW_S)
            with suppress(StorageFailure):
                on_renewal(await self.renew(capacity()))

    async def keep_sweeping(self) -> NoReturn:
        while True:
            if all(self.lease.id < peer for peer in self.lease.peers):  # one replica is enough
                with suppress(StorageFailure):
                    await retention.sweep(self.config, self.database, self.store, streams_too=self.lease.held)
            await asyncio.sleep(min(SWEEP_S, self.config.clip_ttl, self.config.walk_ttl))

    async def leave(self) -> None:
        """Store what is left, for a few seconds at most, and give up the lease."""
        with suppress(TimeoutError, StorageFailure):
            async with asyncio.timeout(LAST_WRITES_S):
                await asyncio.gather(*(recorder.flush() for recorder in self.recorders.values()))
                await self.meter.writer.wait(None)
                await self.lease.leave()
        self.meter.writer.stop()
        for recorder in list(self.recorders.values()):
            self.abandon(recorder)

    def _add(self, session_id: str, epoch: int) -> Recorder:
        if session_id in self.recorders:  # of an earlier epoch
            self.abandon(self.recorders[session_id])
        self.recorders[session_id] = recorder = Recorder(self.database, self.store, self.lease, session_id, epoch)
        recorder.fence_listeners.append(self._tidy_up)
        return recorder

    def _tidy_up(self, row: sessions.Row | None) -> None:
        """A session may have been deleted elsewhere while this replica was still storing its latents."""

        async def erase_again(session_id: str) -> None:
            await asyncio.sleep(SWEEP_S)  # for an object that was on its way to arrive
            with suppress(StorageFailure):
                await self.erase(session_id)

        if row is None or row.walk_bytes is not None or row.listed:
            return
        if row.state in (State.ENDED, State.ERASED):  # the other replica may still be erasing it
            self._start(erase_again(row.id))

    def _start(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    def _bound_memory(self) -> None:
        held = 0
        for recorder in reversed(list(self._closing)):
            if held > MAX_UNSTORED_BYTES:
                log.warning("%s was not stored whole, since the store is too far behind", recorder.id)
                self.abandon(recorder)
            held += max(LEAST_SESSION_BYTES, recorder.session.walk.nbytes if recorder.session else 0)
