"""How sessions move between their states, which docs/architecture.md draws. This is the manager's private part.

One lock guards the states, the slot table and the lists of subscribers. Nobody holds it while waiting for the ranks.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from worldreel.engine import clock
from worldreel.engine.driver.events import SessionEvent, State, StateChanged
from worldreel.engine.driver.session import Session
from worldreel.engine.driver.slots import SlotTable

log = logging.getLogger("worldreel.manager")


class States:
    def __init__(self, slots: SlotTable) -> None:
        self.slots = slots
        self.trouble: str | None = "the model is loading"
        self.draining = False
        self.lock = threading.RLock()
        self.changed = threading.Event()  # wakes the manager's thread

    @property
    def giving_slots(self) -> bool:
        return self.trouble is None and not self.draining

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Every change ends by giving out the slots, so that none is ever free while a session waits."""
        with self.lock:
            yield
            self.give_out_slots()
        self.changed.set()

    def end(self, session: Session, error: Exception | None = None) -> None:
        with self.changing():
            if session.state is State.ENDED:
                return
            self.slots.remove(session)
            session.error, session.demand.asking = error, False
            self.set_state(session, State.ENDED)
            session.subscribers = []

    def publish(self, session: Session, event: SessionEvent) -> None:
        with self.lock:
            for subscriber in list(session.subscribers):
                try:
                    subscriber(event)
                except Exception:
                    log.exception("%s: a subscriber failed, and is dropped", session.id)
                    session.subscribers = [other for other in session.subscribers if other is not subscriber]

    # The caller holds the lock for the rest.

    def set_state(self, session: Session, state: State) -> None:
        if state is not session.state:
            session.state = state
            self.publish(session, StateChanged(state))

    def enqueue(self, session: Session, ahead: bool = False) -> None:
        self.slots.enqueue(session, ahead)
        self.set_state(session, State.QUEUED)

    def park(self, session: Session) -> None:
        self.slots.park(session)
        self.set_state(session, State.PARKED)

    def give_out_slots(self) -> None:
        while self.giving_slots:
            now = clock.now()
            session = self._next_to_admit(now)
            if session is None:
                return
            self.slots.grant(session, now)
            session.demand.asked_at = now  # its wait for a turn begins here
            self.set_state(session, State.RESTORING)

    def _next_to_admit(self, now: float) -> Session | None:
        """The first in the queue for which a slot is free, after parking an idle session if that is what it takes."""
        for session in self.slots.queue:
            if self.slots.free:
                return session
            idle = self.slots.holder_to_park(session, now)
            if idle is not None:
                self.park(idle)
                return session
        return None
