"""Keeps a group of ranks alive and gives it one chunk at a time."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.driver import Driver
from worldreel.engine.driver.session import MadeChunk, Part
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import InputError, RankError
from worldreel.engine.ledger.rows import Row, Run
from worldreel.engine.ledger.store import Ledger
from worldreel.server import clock
from worldreel.server.config import ServerConfig
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.turns import Seat, Turns

log = logging.getLogger("worldreel.scheduler")
T = TypeVar("T")

FIRST_START_ATTEMPTS = 4
WATCH_S, TEXT_WATCH_S = 0.05, 0.002
MAX_BLAME, FORGIVEN_AFTER_CHUNKS = 4, 20


class Scheduler:
    def __init__(
        self, config: ServerConfig, spec: ModelSpec, ledger: Ledger, admission: Admission, metrics: Metrics
    ) -> None:
        self._config, self._spec, self._ledger = config, spec, ledger
        self._admission, self._metrics = admission, metrics
        self.run: Run | None = None
        self.ranks: Ranks | None = None
        self.trouble: str | None = "the model is loading"  # why the ranks cannot work just now
        self.turns = Turns()
        self._driver: Driver | None = None
        self._at_work: Seat | None = None
        self._wake = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "ranks")  # its own, so that encoding never delays a chunk

    @property
    def ready(self) -> bool:
        return self.trouble is None and not self._admission.draining

    def restore_progress(self, seat: Seat) -> float | None:
        return self._driver.restore_progress(seat.session) if self._driver else None

    async def chunk(self, seat: Seat) -> MadeChunk:
        """Wait for the session's next chunk. After a `RankError`, ask again: the session goes on where it was."""
        chunk = None
        while chunk is None:  # a restore takes many turns
            if (fault := seat.fault) is not None:
                seat.fault = None
                raise fault
            seat.turn, seat.asked_at = asyncio.get_running_loop().create_future(), clock.now()
            self.seat(seat)
            try:
                chunk = await seat.turn
            finally:
                seat.turn = None  # or the seat would keep the frames alive
        chunk.check()
        seat.blame = max(0.0, seat.blame - 1 / FORGIVEN_AFTER_CHUNKS)
        return chunk

    def seat(self, seat: Seat) -> None:
        """Put its session in its slot soon. A fork is copied from its source only while that has not moved on."""
        self.turns.seats.add(seat)
        self._wake.set()

    def delivered(self, seat: Seat, row: Row) -> None:
        """Call when a chunk has been encoded and handed over. A resumed stream may be handed one twice."""
        if row.sent_s is None:
            seat.session.delivered(row)
            self._metrics.observe_delivery(row, seat.place.kind)
            self.update(row)

    def update(self, row: Row) -> None:
        """Store what has been learnt about a row since its commit."""
        if row.cache_write_ms is not None:
            self._ledger.put(row)

    async def supervise(self) -> NoReturn:
        """Any fault replaces the whole group. Only a server that has never been ready gives up."""
        failures = 0
        while True:
            try:
                # Later groups keep the first one's slot count, since clips hold their slots through a fault.
                self.ranks = Ranks(self._config.model_copy(update={"max_streams": self._admission.slots}), self._spec)
                run = await self._start(self.ranks)
                failures = 0
                self._driver = Driver(self.ranks, run, self._ledger)
                await self._serve(self._driver)
            except Exception as error:
                failures += 1
                if self.run is None and (isinstance(error, InputError) or failures == FIRST_START_ATTEMPTS):
                    raise
                foreseen = isinstance(error, RankError | InputError | OSError)
                log.error("%s; replacing the ranks", error, exc_info=not foreseen)
                self._metrics.rank_restarts.inc()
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
            self.run = Run(self._config, self._spec, ready)
            self._ledger.add_run(self.run)
        self.trouble = None
        self._admission.open(ready.slots)
        log.info("ready: %d x %s, %d slots", self._config.ranks, ready.device_name, ready.slots)
        return self.run

    async def _serve(self, driver: Driver) -> NoReturn:
        while True:
            driver.ranks.watch()
            self.turns.seats = {seat for seat in self.turns.seats if not seat.place.left}
            for session in driver.held.keys() - {seat.session for seat in self.turns.seats}:
                driver.close(session)
            for seat in self.turns.seats:
                if seat.session not in driver.held and seat.place.slot is not None:
                    self._at_work = seat
                    driver.open(seat.session, seat.place.slot)
                seat.needs_text = driver.waits_for_text(seat.session)
            if chosen := self.turns.choose():
                await self._take_turn(driver, chosen)
                continue
            self._wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(TEXT_WATCH_S if driver.ranks.encoding else WATCH_S):
                    await self._wake.wait()

    async def _take_turn(self, driver: Driver, seat: Seat) -> None:
        turn, started, loop = seat.turn, clock.now(), asyncio.get_running_loop()
        assert turn is not None
        try:
            if not driver.begin(seat.session):  # which samples the controls, as late as possible
                return
        except Exception as error:  # a client's input is behind this, and no rank has seen it
            return turn.set_exception(error)

        def on_part(part: Part) -> None:
            loop.call_soon_threadsafe(seat.on_part, part)

        self._at_work = seat
        seat.committed.clear()
        try:
            chunk = await self._call(driver.make, seat.session, 1000 * (started - seat.asked_at), on_part)
            if not turn.done():
                turn.set_result(chunk)
            row = await self._call(driver.finish)
            self._at_work = None
            self.turns.took(seat, None if row is None or row.recalled else clock.now() - started)
            if row is not None:
                self._metrics.observe_chunk(row, seat.place.kind)
        finally:
            seat.committed.set()

    def _fail_seats(self, error: RankError) -> None:
        """Tell those whom the ranks held. The next group restores each from its walk."""
        held, self._driver, self.trouble = self._driver.held if self._driver else {}, None, str(error)
        self._admission.pause()
        if self._at_work is not None:
            self._at_work.blame += 1
            self._at_work = None
        for seat in [seat for seat in self.turns.seats if seat.session in held]:
            if seat.turn is not None and not seat.turn.done():
                seat.turn.set_exception(error)
            else:
                seat.fault = error
            seat.on_fault(error)

    def _call(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
