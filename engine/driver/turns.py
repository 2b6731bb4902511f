"""The manager's thread at work on one group of ranks: it fills their slots, and gives the sessions their turns."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from worldreel.engine import clock
from worldreel.engine.driver import retry
from worldreel.engine.driver.driver import Driver
from worldreel.engine.driver.events import ChunkCommitted, ChunkMade, State
from worldreel.engine.driver.scheduler import Scheduler
from worldreel.engine.driver.session import Session
from worldreel.engine.driver.states import States
from worldreel.engine.errors import GenerationError, InputError, RankError
from worldreel.engine.ledger.rows import Row

log = logging.getLogger("worldreel.manager")

ANSWER_S = 0.1  # how long the ranks stay free for a live stream to say when it needs its next chunk


class Turns:
    """Its methods raise `RankError` when the group is lost. The next group gets a new one."""

    def __init__(
        self, driver: Driver, states: States, scheduler: Scheduler, on_commit: Callable[[Session, Row], object]
    ) -> None:
        self.driver, self._states, self._scheduler, self._on_commit = driver, states, scheduler, on_commit
        self.suspect: Session | None = None  # whose work the ranks were last given, until they have finished it

    def take_next(self) -> bool:
        """Give one session a turn. False if none is due."""
        with self._states.lock:
            self._states.give_out_slots()  # a holder may have been idle for long enough by now
            slots = self._states.slots
            holders, waiting = dict(slots.holders), [*slots.queue, *slots.parked]
            chosen = self._choose()
        self._fill_slots(holders, waiting)
        if chosen is None:
            return False
        self._take_turn(chosen)
        return True

    def _choose(self) -> Session | None:
        sessions = {session.demand: session for session in self._states.slots.holders}
        for demand, session in sessions.items():
            demand.waits_for_text = self.driver.waits_for_text(session)
        chosen = self._scheduler.start_turn(sessions)
        return None if chosen is None else sessions[chosen]

    def _fill_slots(self, holders: dict[Session, int], waiting: list[Session]) -> None:
        """Make the ranks hold what the table says. Opening comes first, while a fork's source can still be copied."""
        driver = self.driver
        held = {session: slot.number for session, slot in driver.slots.items()}
        arriving = [session for session, number in holders.items() if held.get(session) != number]
        driver.parking.keep_for(waiting, arriving)
        for session in arriving:
            self.suspect = session
            with self._failing_alone(session):
                driver.open(session, holders[session])
        for session in driver.slots.keys() - holders.keys():
            driver.close(session)
        driver.parking.keep_for(waiting)
        if self.suspect not in driver.slots:
            self.suspect = None
        self._report_restores()

    def _report_restores(self) -> None:
        with self._states.lock:
            for session, slot in self.driver.slots.items():
                still_its_slot = self._states.slots.holders.get(session) == slot.number
                if still_its_slot:
                    session.restore_progress = slot.restore_progress
                    self._states.set_state(session, State.RUNNING if slot.restore_progress is None else State.RESTORING)

    def _take_turn(self, session: Session) -> None:
        started = clock.now()
        with self._failing_alone(session):
            if session.state is State.ENDED:
                return
            has_its_prompt = self.driver.begin(session)  # the input is sampled here, as late as possible
            if not has_its_prompt:
                return
            self.suspect = session
            queue_ms = 1000 * (started - session.demand.asked_at)
            chunk = self.driver.make(session, queue_ms, partial(self._states.publish, session))
            if chunk is not None:
                self._chunk_made(session, chunk)
            try:
                row = self.driver.finish()
            except RankError:
                if chunk is not None:  # its frames have left, and the ledger has its row without the commit's times
                    self._on_commit(session, chunk.entry.row)
                raise
            self.suspect = None
            self._turn_ended(session, row, clock.now() - started)

    def _chunk_made(self, session: Session, chunk: ChunkMade) -> None:
        with self._states.changing():
            demand = session.demand
            demand.asking, demand.start_by, demand.ran_at = False, None, clock.now()
            if demand.live:
                demand.answer_by = demand.ran_at + ANSWER_S
            retry.count_chunk(session)
            self._states.publish(session, chunk)

    def _turn_ended(self, session: Session, row: Row | None, turn_s: float) -> None:
        """`row` is None after a restore's turn."""
        with self._states.changing():
            self._scheduler.end_turn(session.demand, None if row is None or row.recalled else turn_s)
            if row is None:
                session.demand.asked_at = clock.now()  # its next turn waits behind the others
                return
            self._on_commit(session, row)
            self._states.publish(session, ChunkCommitted(row))
            if session.finished:
                self._states.end(session)

    @contextmanager
    def _failing_alone(self, session: Session) -> Iterator[None]:
        """Whatever goes wrong in a session's work without being a rank's fault ends that session, and no other."""
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            if not isinstance(error, GenerationError | InputError):
                log.exception("%s failed unexpectedly", session.id)
            self._states.end(session, error.with_traceback(None))
            self.driver.abandon(session)
