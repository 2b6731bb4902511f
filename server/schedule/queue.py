"""The one queue, which is in the database. Whenever this replica has room, it takes the oldest session that it can."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn, Protocol

import sqlalchemy as sa

from worldreel.engine.driver.manager import Manager
from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.record import sessions
from worldreel.server.record.lease import Renewal
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State
from worldreel.server.record.sessions import Row

LOOK_S = 0.2  # between two looks at the database, while there may be something to find
CANDIDATES = 32


class Runner(Protocol):
    """What runs the sessions of one kind."""

    def has_room_for(self, row: Row) -> bool:
        """Asked when a slot is free."""

    async def start_queued(self, row: Row) -> None: ...


Successor = Callable[[Row], Awaitable[None]]


class Waiter(NamedTuple):
    """A stream whose viewer is connected to this replica."""

    recorder: Recorder
    fits: Callable[[], bool]
    admit: Callable[[], None]


class View(NamedTuple):
    waiting: int
    positions: dict[str, int]
    leaving: Sequence[Row]
    head: Sequence[Row]


class Queue:
    def __init__(self, manager: Manager, records: Records) -> None:
        self._manager, self._records, self._lease = manager, records, records.lease
        self.max_queue = records.config.max_queue
        self.waiting = 0  # in the whole fleet, as of the latest look
        self._waiters: dict[str, Waiter] = {}
        self._positions: dict[str, int] = {}
        self._woken = asyncio.Event()

    @property
    def ready(self) -> bool:
        return self._manager.trouble is None and not self._manager.draining

    @property
    def capacity(self) -> int:
        """How many sessions this replica lets the fleet hold. A parked one counts, since it may queue at any time."""
        return 0 if self._manager.draining else (self._manager.slots.count or 1) + self.max_queue

    @property
    def share(self) -> float:
        """This replica's part of all that wait, so that the replicas' parts add up to the queue."""
        return len(self._manager.slots.queue) + self.waiting / (1 + len(self._lease.peers))

    async def check_room(self) -> int:
        """Returns how many more sessions the fleet can hold, and refuses if that is none."""
        if self._manager.draining:
            raise shutting_down()
        recorders = self._records.recorders  # which know better than their rows
        elsewhere = await self._records.database.run(sessions.count, sessions.LIVE, list(recorders))
        if self._manager.draining:
            raise shutting_down()
        held = elsewhere + sum(recorder.live for recorder in recorders.values())
        free = self.capacity + sum(peer.capacity for peer in self._lease.peers.values()) - held
        if free <= 0:
            raise Refusal(429, "queue_full", f"every slot is in use and the queue of {self.max_queue} is full")
        return free

    def enter(self, waiter: Waiter, ahead: bool = False) -> None:
        """Call `waiter.admit` when its turn has come, which may be now."""
        first = ahead or not (self.waiting or self._waiters)
        if first and self._manager.has_room() and waiter.fits():
            waiter.recorder.update(state=State.RUNNING, movable=False)
            waiter.admit()
        else:
            waiter.recorder.update(state=State.QUEUED, ahead=ahead)
            self._waiters[waiter.recorder.id] = waiter
            self.wake()

    def leave(self, session_id: str) -> None:
        self._waiters.pop(session_id, None)
        self.wake()

    def position(self, session_id: str) -> int | None:
        """Of a waiter. None until the next look, and after its turn."""
        return self._positions.get(session_id) if session_id in self._waiters else None

    def wake(self) -> None:
        """Call when a slot may have become free, or the queue has changed."""
        self._woken.set()

    def added(self) -> None:
        """Call when this replica has put a clip in the queue."""
        self.waiting += 1
        self.wake()

    def renewed(self, renewal: Renewal) -> None:
        if renewal.waiting != self.waiting:
            self.wake()

    async def run(self, runners: dict[str, Runner], succeed: Successor) -> NoReturn:
        """`succeed` begins to take over a stream from a draining replica."""
        self.wake()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_S):
                    await self._woken.wait()
            others_change_it = self._lease.peers and (self._waiters or self._manager.has_room())
            could_start = (self.waiting or self._waiters) and self._manager.has_room()
            if self._woken.is_set() or others_change_it or could_start:
                self._woken.clear()
                await self._look(runners, succeed)

    async def _look(self, runners: dict[str, Runner], succeed: Successor) -> None:
        waiters = dict(self._waiters)
        await asyncio.gather(*(waiter.recorder.written() for waiter in waiters.values()))
        view = View(self.waiting, {}, [], [])
        with suppress(StorageFailure):
            view = await self._records.database.run(self._read, list(waiters), self._manager.has_room())
            self.waiting = view.waiting
            for row in view.leaving:
                if self._manager.has_room() and runners[row.kind].has_room_for(row):
                    await succeed(row)
            for row in view.head:
                await self._offer(row, runners[row.kind])
        for place, (session_id, waiter) in enumerate(waiters.items(), start=1):
            if session_id not in view.positions:  # another replica has taken it, or else it could not be stored
                await self._admit(waiter)
            view.positions.setdefault(session_id, view.waiting + place)
        self._positions = view.positions

    def _read(self, db: sa.Connection, waiters: list[str], has_room: bool) -> View:
        me = self._lease.id, self._manager.spec.fingerprint, CANDIDATES
        return View(
            waiting=sessions.count(db, [State.QUEUED]),
            positions=sessions.queue_positions(db, waiters),
            leaving=sessions.wanting_successor(db, *me) if has_room and self._lease.peers else [],
            head=sessions.queue_head(db, *me) if has_room else [],
        )

    async def _offer(self, row: Row, runner: Runner) -> None:
        if row.id in self._waiters:
            await self._admit(self._waiters[row.id])
        elif row.id not in self._records.recorders and self._manager.has_room() and runner.has_room_for(row):
            await runner.start_queued(row)
            self.wake()

    async def _admit(self, waiter: Waiter) -> None:
        """Only a write can tell whether it is still this replica's. A full disk does not hold a stream up."""
        recorder = waiter.recorder
        admits = self._manager.has_room() and waiter.fits() and recorder.id in self._waiters
        recorder.update(**({"state": State.RUNNING, "movable": False} if admits else {}))
        await recorder.written()
        if admits and not recorder.fenced and recorder.id in self._waiters:
            del self._waiters[recorder.id]
            waiter.admit()
            self.wake()
