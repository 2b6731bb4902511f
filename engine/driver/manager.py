"""The one owner of every session, for `Engine` and the server alike.

The public methods are safe from any thread and return at once: they change a session's state (states.py). The
manager's own thread keeps a group of ranks alive, and is the only one that talks to them (turns.py).
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from worldreel.engine import clock
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver import retry
from worldreel.engine.driver.driver import Driver
from worldreel.engine.driver.events import RanksLost, State, StateChanged, Subscriber
from worldreel.engine.driver.scheduler import Scheduler
from worldreel.engine.driver.session import Session
from worldreel.engine.driver.slots import SlotTable
from worldreel.engine.driver.states import States
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.driver.turns import Turns
from worldreel.engine.errors import GenerationError, InputError, RankError
from worldreel.engine.ledger.rows import Row, Run
from worldreel.engine.ledger.store import Ledger

log = logging.getLogger("worldreel.manager")
T = TypeVar("T")

FIRST_START_ATTEMPTS = 4
MAX_RESTART_DELAY_S = 30
WATCH_S, TEXT_WATCH_S = 0.05, 0.002  # between two looks at idle ranks, and at a text encoder at work


class Manager:
    def __init__(self, config: EngineConfig, spec: ModelSpec, ledger: Ledger, on_demand: bool = False) -> None:
        """A server's ranks are always kept warm. With `on_demand`, they are started and watched only while a chunk is
        asked for, and a fault cancels the asking, so that the caller decides whether to try again.
        """
        self.config, self.spec, self._ledger, self._on_demand = config, spec, ledger, on_demand
        self.run: Run | None = None
        self.ranks: Ranks | None = None
        self.slots = SlotTable(config.max_streams)
        self.stopped: Future[None] = Future()  # it fails if the ranks could never be started
        self.stopped.set_running_or_notify_cancel()
        self.on_commit: Callable[[Session, Row], object] = lambda session, row: None  # also after a session's end
        self.on_fault: Callable[[], object] = lambda: None

        self._states = States(self.slots)
        self._scheduler = Scheduler()
        self._jobs: deque[tuple[Callable[[Ranks], Any], Future]] = deque()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._main, name="manager", daemon=True)

    # The manager as a whole

    @property
    def trouble(self) -> str | None:
        """Why the ranks cannot work just now."""
        return self._states.trouble

    @property
    def draining(self) -> bool:
        return self._states.draining

    def start(self) -> None:
        with self._states.lock:
            if self._thread.ident is None and not self._stopping.is_set():
                self._thread.start()

    def drain(self) -> None:
        """Give out no more slots."""
        with self._states.lock:
            self._states.draining = True

    def stop(self) -> None:
        """End every session and the ranks. `stopped` says when they are gone."""
        with self._states.changing():
            self.drain()
            self._stopping.set()
            if self.ranks is not None:
                self.ranks.interrupt()
            for session in self.slots.sessions:
                self.end(session, _closed())
            self._fail_jobs(_closed())
            if self._thread.ident is None and not self.stopped.done():
                self.stopped.set_result(None)

    def has_room(self) -> bool:
        """Whether a session that was submitted now would get a slot at once."""
        with self._states.lock:
            if not self._states.giving_slots or self.slots.queue:
                return False
            return bool(self.slots.free) or self.slots.holder_to_park(None, clock.now()) is not None

    def without_slot(self) -> list[Session]:
        with self._states.lock:
            return [*self.slots.queue, *self.slots.parked]

    def with_ranks(self, job: Callable[[Ranks], T]) -> Future[T]:
        """Run a function between two turns. If it raises, the ranks are replaced."""
        result: Future[T] = Future()
        with self._states.changing():
            self._jobs.append((job, result))
            if self._stopping.is_set():
                self._fail_jobs(_closed())
        return result

    # One session

    def submit(
        self,
        session: Session,
        subscriber: Subscriber,
        *,
        period_s: float | None = None,
        group: str | None = None,
        park_after_s: float | None = None,
        failed_attempts: int = 0,
        ahead: bool = False,
        parked: bool = False,
    ) -> None:
        """Take charge of a session. It joins the queue, at its front if `ahead`, unless it begins `parked`.

        `period_s` is how long a live stream's chunk plays. `group` and `park_after_s` are for `SlotTable`.
        `failed_attempts` are those that ended with an earlier server.
        """
        with self._states.changing():
            session.subscribers.append(subscriber)
            session.demand.period_s, session.blame = period_s, failed_attempts
            session.group, session.park_after_s = group or session.id, park_after_s
            if self._stopping.is_set():
                self.end(session, _closed())
            elif session.finished:
                self.end(session)
            elif retry.out_of_attempts(session):
                self.end(session, retry.gave_up("the server stopped"))
            elif parked:
                self._states.park(session)
            else:
                self._states.enqueue(session, ahead)

    def subscribe(self, session: Session, subscriber: Subscriber) -> None:
        """It is told the session's state, and then every later event."""
        with self._states.lock:
            subscriber(StateChanged(session.state))
            if session.state is not State.ENDED:
                session.subscribers.append(subscriber)

    def unsubscribe(self, session: Session, subscriber: Subscriber) -> None:
        with self._states.lock:
            if subscriber in session.subscribers:
                session.subscribers.remove(subscriber)

    def ask(self, session: Session, start_by: float | None = None) -> None:
        """Have the next chunk made. Whoever calls this sets the session's pace, and may give a deadline."""
        with self._states.changing():
            if session.state is State.ENDED or session.finished or session.demand.asking:
                return
            self.expect(session, start_by)
            session.demand.asking, session.demand.asked_at = True, clock.now()
            if session.state is State.PARKED:
                self._states.enqueue(session)

    def expect(self, session: Session, start_by: float | None) -> None:
        """Keep the ranks free for a chunk that will be asked for, and must start by then. None keeps no time."""
        with self._states.lock:
            session.demand.start_by = start_by
            session.demand.answer_by = 0.0
        self._states.changed.set()

    def allow_parking(self, session: Session, after_s: float) -> None:
        """Change how long a session may be idle while others wait for its slot."""
        with self._states.changing():
            session.park_after_s = after_s

    def end(self, session: Session, error: Exception | None = None) -> None:
        """The one way out. A chunk in progress is finished by the ranks and dropped."""
        self._states.end(session, error)

    def position(self, session: Session) -> int | None:
        """Its place in the queue. 1 is next."""
        with self._states.lock:
            return self.slots.queue.index(session) + 1 if session in self.slots.queue else None

    def lead_s(self, session: Session) -> float:
        """How long a live stream may have to wait for its turn, and so how much earlier it must ask."""
        with self._states.lock:
            return self._scheduler.lead_s(session.demand, [holder.demand for holder in self.slots.holders])

    # The manager's thread

    def _main(self) -> None:
        try:
            self._keep_ranks_alive()
        except Exception as error:
            self.stopped.set_exception(error)
        else:
            self.stopped.set_result(None)

    def _keep_ranks_alive(self) -> None:
        """Any rank fault replaces the whole group. Only a server that has never been ready gives up."""
        failures = 0
        while self._wait_until_needed():
            turns = None
            try:
                turns = self._start_ranks()
                failures = 0
                while not self._stopping.is_set():
                    self._work(turns)
            except Exception as error:
                if self._stopping.is_set():
                    return
                failures += 1
                hopeless = isinstance(error, InputError) or failures == FIRST_START_ATTEMPTS
                if hopeless and self.run is None and not self._on_demand:
                    raise
                self._ranks_lost(error, None if turns is None else turns.suspect)
            finally:
                self._stop_ranks()
            if not self._on_demand:
                self._stopping.wait(min(2 ** (failures - 1) - 1, MAX_RESTART_DELAY_S))

    def _ranks_needed(self) -> bool:
        with self._states.lock:
            asked = any(session.demand.asking for session in (*self.slots.holders, *self.slots.queue))
            return not self._on_demand or asked or bool(self._jobs)

    def _wait_until_needed(self) -> bool:
        """False once the manager is stopping."""
        while not self._stopping.is_set() and not self._ranks_needed():
            self._states.changed.wait()
            self._states.changed.clear()
        return not self._stopping.is_set()

    def _start_ranks(self) -> Turns:
        # Later groups keep the first one's slot count, since sessions hold their slots through a fault.
        ranks = Ranks(self.config.model_copy(update={"max_streams": self.slots.count}), self.spec)
        with self._states.lock:
            self.ranks = ranks
            if self._stopping.is_set():
                ranks.interrupt()
        ranks.spawn()
        ready = ranks.load()
        if self.run is None:
            self.run = Run(self.config, self.spec, ready)
            self._ledger.add_run(self.run)
        with self._states.changing():
            self.slots.count, self._states.trouble = ready.slots, None
        if not self._on_demand:
            log.info("ready: %d x %s, %d slots", self.config.ranks, ready.device_name, ready.slots)
        return Turns(Driver(ranks, self.run, self._ledger), self._states, self._scheduler, self.on_commit)

    def _stop_ranks(self) -> None:
        if self.ranks is not None:
            self.ranks.stop()
            self.ranks = None

    def _work(self, turns: Turns) -> None:
        """Run one job or one turn, or else wait until there may be one."""
        changed, ranks = self._states.changed, turns.driver.ranks
        changed.clear()
        needed = self._ranks_needed()
        if needed:
            ranks.watch()
        if self._run_a_job(ranks) or turns.take_next():
            return
        if needed:
            changed.wait(TEXT_WATCH_S if ranks.encoding else WATCH_S)
        elif not self._stopping.is_set():
            changed.wait()

    def _run_a_job(self, ranks: Ranks) -> bool:
        """False if there is none."""
        with self._states.lock:
            if not self._jobs:
                return False
            job, result = self._jobs.popleft()
        try:
            result.set_result(job(ranks))
        except Exception as error:
            result.set_exception(error)
            raise
        return True

    def _fail_jobs(self, error: Exception) -> None:
        while self._jobs:
            self._jobs.popleft()[1].set_exception(error)

    def _ranks_lost(self, error: Exception, suspect: Session | None) -> None:
        if not self._on_demand:
            foreseen = isinstance(error, RankError | InputError | OSError)
            log.error("%s; replacing the ranks", error, exc_info=not foreseen)
        self.on_fault()
        error = error.with_traceback(None)  # which would keep the chunk in progress alive
        with self._states.changing():
            were_working = self.trouble is None
            self._states.trouble = str(error)
            if suspect is not None:
                retry.count_fault(suspect)
            if were_working:
                for session in list(self.slots.holders):
                    self._lose_slot_contents(session, error)
            if self._on_demand:
                self._cancel_asking(error)

    def _lose_slot_contents(self, session: Session, error: Exception) -> None:
        if session.finished:  # only its last commit was lost
            return self.end(session)
        if retry.out_of_attempts(session):
            return self.end(session, retry.gave_up(str(error)))
        session.demand.start_by, session.restore_progress = None, None
        self._states.set_state(session, State.RESTORING)
        if not self._on_demand:
            self._states.publish(session, RanksLost(error))

    def _cancel_asking(self, error: Exception) -> None:
        self._fail_jobs(error)
        for session in self.slots.sessions:
            if session.demand.asking:
                session.demand.asking = False
                self._states.publish(session, RanksLost(error))


def _closed() -> GenerationError:
    return GenerationError("the engine was closed")
