"""The owner's side of one session's record: its row, each chunk's inputs, and then their latents."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sqlalchemy as sa

from worldreel.engine.driver.session import Session
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.walk import ChunkInputs
from worldreel.server.record import sessions, walks
from worldreel.server.record.database import Database
from worldreel.server.record.lease import Lease
from worldreel.server.record.outage import Away, StorageFailure
from worldreel.server.record.schema import State
from worldreel.server.record.store import Store
from worldreel.server.record.writer import WriteBehind

FRAME_PATIENCE_S = 2  # frames wait this long for their inputs to be stored; after that the stream plays on
LATENTS_EVERY_S = 1  # so that a fast model does not make an object of each chunk
RUN_BYTES = 8 * 2**20


class Recorder:
    """Use from the event loop. What is not stored yet is in the session's walk, which has bounds of its own."""

    def __init__(self, database: Database, store: Store, lease: Lease, session_id: str, epoch: int) -> None:
        self._database, self._store, self._lease = database, store, lease
        self.id, self.epoch = session_id, epoch
        self._has_row = epoch > 0  # a session that was taken over has one
        self.session: Session | None = None
        self.user: str | None = None
        self.token_id: str | None = None  # of the play token that started it
        self.fenced = False
        self.fence_listeners: list[Callable[[sessions.Row | None], object]] = []  # each gets the row as it is then
        self.stored_chunks = 0  # the chunks before this one have their inputs in the record
        self._values: dict[str, Any] = {}  # every column that this owner has set
        self._unwritten: set[str] = set()
        self._prompt: Prompt | None = None  # of the latest stored input row
        self._controls: dict[str, Any] | None = None  # as they were last stored
        self._forgotten = 0  # input rows between the sink and this chunk have been deleted
        self._late = False  # the database has kept frames waiting, and no write has been quick since

        self._unstored_start: walks.Start | None = None
        self._stored_latents: set[int] = set()
        self._runs: list[range] = []
        self._latents_due = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._rows, self._objects = WriteBehind(self._write_rows), WriteBehind(self._write_objects)

    @property
    def state(self) -> State | None:
        return self._values.get("state")

    @property
    def live(self) -> bool:
        """Whether it counts against the queue's limit."""
        return not self.fenced and self.state in sessions.LIVE

    @property
    def resumable(self) -> bool:
        """Whether another server could go on from the record. Latents can be made again."""
        return self._rows.up_to_date and self._unstored_start is None

    def begin(self, session: Session, start: walks.Start, **values: Any) -> None:
        """Record a new session."""
        self.session, self._unstored_start = session, start
        self.stored_chunks, self._stored_latents = start.walk.chunks, start.latents
        self.update(**values)

    def go_on(self, session: Session, stored: walks.StoredWalk) -> None:
        """Record what a session adds to the walk that was read from its record."""
        self.session, self.stored_chunks, self._runs = session, stored.walk.chunks, list(stored.runs)
        self._stored_latents = stored.latents_in_start.union(*stored.runs)

    def update(self, **values: Any) -> None:
        """Write these columns soon, with whatever the session has gained."""
        self._values |= values
        self._unwritten |= values.keys()
        self._rows.ask()

    async def keep_inputs(self, chunk: int, wait: bool) -> bool:
        """Store a chunk's inputs, and say whether its frames may leave. They may not if another replica has it."""
        if chunk >= self.stored_chunks:
            self.update()
            if wait:
                await self.written()
        return chunk < self.stored_chunks or not self.fenced

    async def keep_controls(self) -> bool:
        """Store the input that is waiting, and say whether that worked. Most is gone at a drop, and costs nothing."""
        assert self.session is not None
        if self.session.mailbox.saved() == self._controls and self._rows.up_to_date:
            return True
        self.update()
        return await self.written()

    def rewrite(self) -> None:
        """The row says that this replica is not its owner: either take it back, or find out that we are fenced."""
        self.update(**self._values)

    def chunk_finished(self, chunk: int) -> None:
        if chunk >= self.stored_chunks or not self.live:
            self.update()
        self._store_latents_soon()

    async def written(self) -> bool:
        """Wait for the row and the inputs, unless the database is failing or slow. Says whether they are stored."""
        if self._late:
            return self._rows.up_to_date and not self.fenced
        self._late = not await self._rows.wait(FRAME_PATIENCE_S)
        return not self._late and not self.fenced

    async def started(self, patience_s: float) -> None:
        """Wait until a new session's row and start are stored, and raise if they cannot be."""
        steps = (self._rows, "database"), (self._objects, "store"), (self._rows, "database")
        for writer, service in steps:
            if not await writer.wait(patience_s) and not self.fenced:
                raise writer.failure or Away(service)

    async def flush(self, patience_s: float | None = None, through_failures: bool = False) -> bool:
        """Store everything now, latents included."""
        self._rows.ask()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                for writer in (self._rows, self._objects, self._rows):
                    if writer is self._objects:
                        writer.ask()  # for the latents that are not due yet
                    if not await writer.wait(None, through_failures):
                        return False
                return True
        return False

    @property
    def failure(self) -> StorageFailure | None:
        return self._rows.failure or self._objects.failure

    def stop(self) -> None:
        """Write no more."""
        if self._timer is not None:
            self._timer.cancel()
        self._rows.stop()
        self._objects.stop()

    async def _write_rows(self) -> None:
        names, self._unwritten = self._unwritten, set()
        values: dict[str, Any] = {name: self._values[name] for name in names}
        unstored: list[tuple[int, ChunkInputs]] = []
        forget = range(0)
        if self.session is not None:
            unstored, values["controls"] = self.session.inputs_from(self.stored_chunks)
            walk = self.session.walk
            if self._unstored_start is None and self._values.get("walk_bytes", True):
                values["walk_bytes"] = walk.nbytes
            if (oldest := walk.oldest - walk.oldest % walks.PROMPT_EVERY) > self._forgotten:
                forget = range(walk.origin.preset.sink_chunks, oldest)
        rows = list(walks.input_rows(unstored, self._prompt))

        new_row = None if self._has_row else self._values | values

        def transaction(db: sa.Connection) -> None:
            if new_row is not None:
                sessions.add(db, self.id, new_row)
            sessions.write(db, self.id, self.epoch, values)
            if rows:
                sessions.add_inputs(db, self.id, rows)
            if forget:
                sessions.forget_inputs(db, self.id, forget)

        started = time.monotonic()
        try:
            await self._database.run_to_end(transaction)
        except sessions.Fenced as fence:
            self.fenced = True
            self.stop()
            for listener in self.fence_listeners:
                listener(fence.row)
            return
        except StorageFailure:
            self._unwritten |= names
            raise
        self._late &= time.monotonic() - started > FRAME_PATIENCE_S
        self._has_row, self._forgotten = True, max(self._forgotten, forget.stop)
        self._controls = values.get("controls")
        if unstored:
            self.stored_chunks, self._prompt = unstored[-1][0] + 1, unstored[-1][1].prompt
        if self._unstored_start is not None:
            self._objects.ask()
        elif unstored:
            self._store_latents_soon()

    def _store_latents_soon(self) -> None:
        def store() -> None:
            self._timer, self._latents_due = None, time.monotonic() + LATENTS_EVERY_S
            self._objects.ask()

        if self._timer is None and not self._objects.stopped:
            hurry = self._values.get("leaving")  # a successor is following them
            delay_s = 0 if hurry else max(0, self._latents_due - time.monotonic())
            self._timer = asyncio.get_running_loop().call_later(delay_s, store)

    async def _write_objects(self) -> None:
        if (start := self._unstored_start) is not None:
            await start.store(self._store, self.id)
            self._unstored_start = None
            self.update()  # which says that it has a walk
        if self.session is None:
            return
        walk = self.session.walk
        while states := self._unstored_run(walk.states.copy(), walk.origin.preset.sink_chunks):
            if not self._lease.held:  # the session may be another replica's by now
                raise Away("database")
            run = range(min(states), max(states) + 1)
            await self._store.put(walks.latents_key(self.id, run), b"".join(states[chunk] for chunk in run))
            self._runs.append(run)
            self._stored_latents.update(run)
        for run in [run for run in self._runs if not any(chunk in walk.states for chunk in (run[0], run[-1]))]:
            await self._store.delete(walks.latents_key(self.id, run))
            self._runs.remove(run)
            self._stored_latents.difference_update(run)

    def _unstored_run(self, states: dict[int, bytes], sink_chunks: int) -> dict[int, bytes]:
        """Consecutive chunks to store next. A restore needs the sink and the latest ones, so those go first.

        Latents follow from inputs, and stored inputs never change. So whoever stores a chunk's latents after its
        inputs stores the right ones.
        """
        unstored = {chunk for chunk in states.keys() - self._stored_latents if chunk < self.stored_chunks}
        chunk = max((chunk for chunk in unstored if chunk < sink_chunks), default=max(unstored, default=-1))
        run: dict[int, bytes] = {}
        while chunk in unstored and len(run) * len(states[chunk]) < RUN_BYTES:
            run[chunk] = states[chunk]
            chunk -= 1
        return run
