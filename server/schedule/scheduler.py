"""Keeps a group of ranks alive and gives it one chunk at a time."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.session import Chunk
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import InputError, RankError
from worldreel.engine.ledger.rows import Row, Run
from worldreel.engine.ledger.store import Ledger
from worldreel.server.config import ServerConfig
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.turns import Seat, choose

log = logging.getLogger("worldreel.scheduler")
T = TypeVar("T")

FIRST_START_ATTEMPTS = 4
WATCH_S = 0.05


class Scheduler:
    def __init__(self, config: ServerConfig, spec: ModelSpec, ledger: Ledger) -> None:
        self.config, self.spec, self.ledger = config, spec, ledger
        self.admission = Admission(config.max_streams, config.max_queue)
        self.metrics = Metrics(self.admission, lambda: self.ready)
        self.run: Run | None = None
        self.ranks: Ranks | None = None
        self.trouble: str | None = "the model is loading"  # why the ranks cannot work just now
        self._seats: set[Seat] = set()
        self._opened: dict[int, Seat] = {}  # what the ranks hold in each slot
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "ranks")  # its own, so that encoding never delays a chunk

    @property
    def ready(self) -> bool:
        return self.trouble is None and not self.admission.draining

    @property
    def round_s(self) -> float:
        """How long one chunk for everybody takes."""
        return sum(seat.cost_s for seat in self._seats)

    async def chunk(self, seat: Seat) -> Chunk:
        """Wait for a turn, and then for the frames of the session's next chunk."""
        if seat.fault is not None:
            raise seat.fault
        seat.turn, seat.asked_at = asyncio.get_running_loop().create_future(), time.monotonic()
        self._seats.add(seat)
        self._wake.set()
        try:
            chunk = await seat.turn
        finally:
            seat.turn = None  # or the seat would keep the frames alive
        chunk.check()
        return chunk

    def delivered(self, seat: Seat, row: Row) -> None:
        """Call when a chunk has been encoded and handed over. A resumed stream may be handed one twice."""
        if row.sent_s is None:
            seat.session.delivered(row)
            self.metrics.observe_delivery(row, seat.place.kind)
            self.update(row)

    def update(self, row: Row) -> None:
        """Store what has been learnt about a row since its commit."""
        if row.cache_write_ms is not None:
            self.ledger.put(row)

    async def supervise(self) -> NoReturn:
        """Any fault replaces the whole group. Only a server that has never been ready gives up."""
        failures = 0
        while True:
            try:
                # Later groups keep the first one's slot count, since clips hold their slots through a fault.
                self.ranks = Ranks(self.config.model_copy(update={"max_streams": self.admission.slots}), self.spec)
                run = await self._start(self.ranks)
                failures = 0
                await self._serve(self.ranks, run)
            except Exception as error:
                failures += 1
                if self.run is None and (isinstance(error, InputError) or failures == FIRST_START_ATTEMPTS):
                    raise
                foreseen = isinstance(error, RankError | InputError | OSError)
                log.error("%s; replacing the ranks", error, exc_info=not foreseen)
                self.metrics.rank_restarts.inc()
                self._fail_seats(RankError(str(error)))
            finally:
                if (ranks := self.ranks) is not None:
                    ranks.interrupt()
                    await asyncio.shield(self._call(ranks.stop))
                    self.ranks = None
            await asyncio.sleep(min(2 ** (failures - 1) - 1, 30))

    async def _start(self, ranks: Ranks) -> Run:
        await self._call(ranks.spawn)
        ready = await self._call(ranks.load)
        if self.run is None:
            self.run = Run(self.config, self.spec, ready)
            self.ledger.add_run(self.run)
        self.trouble = None
        self.admission.open(ready.slots)
        log.info("ready: %d x %s, %d slots", self.config.ranks, ready.device_name, ready.slots)
        return self.run

    async def _serve(self, ranks: Ranks, run: Run) -> NoReturn:
        last_clip_at = 0.0
        while True:
            ranks.watch()
            self._seats = {seat for seat in self._seats if not seat.place.left and seat.fault is None}
            for slot, gone in list(self._opened.items()):
                if gone not in self._seats:
                    self._opened.pop(slot).session.close(ranks)
            if seat := choose(self._seats, time.monotonic(), last_clip_at):
                await self._take_turn(ranks, run, seat)
                last_clip_at = time.monotonic() if seat.due is None else last_clip_at
                continue
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(WATCH_S):
                    await self._wake.wait()

    async def _take_turn(self, ranks: Ranks, run: Run, seat: Seat) -> None:
        session, slot, turn, started = seat.session, seat.place.slot, seat.turn, time.monotonic()
        assert slot is not None and turn is not None
        try:
            sample = session.controls.sample(session.clock())  # as late as possible
        except Exception as error:  # a client's input is behind this, and no rank has seen it
            return turn.set_exception(error)
        if slot not in self._opened:
            self._opened[slot] = seat
            session.open(ranks, slot)
        seat.committed.clear()
        try:
            chunk = await self._call(session.make_chunk, ranks, run, sample, 1000 * (started - seat.asked_at))
            if not turn.done():
                turn.set_result(chunk)
            await self._call(session.finish_chunk, ranks, run, chunk)
            seat.cost_s = time.monotonic() - started
            self.ledger.put(chunk.row)
            self.metrics.observe_chunk(chunk.row, seat.place.kind)
        finally:
            seat.committed.set()

    def _fail_seats(self, error: RankError) -> None:
        """Sessions that the ranks held are lost. Those that had not begun simply wait for the next group."""
        self.trouble = str(error)
        self.admission.pause()
        for seat in self._opened.values():
            seat.fault = error
            if seat.turn is not None and not seat.turn.done():
                seat.turn.set_exception(error)
            else:
                seat.on_fault(error)
        self._opened.clear()

    def _call(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
