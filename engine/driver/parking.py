"""The states that wait in the ranks' host memory, so that a session without a slot goes on with a copy and no restore.

A state belongs to a place in a walk, and not to a session, so all the forks that stand there share it. It is only a
short cut: a session whose state did not fit, or was lost with the ranks, is restored from its walk.
"""

import itertools
import logging
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from worldreel.engine.driver.session import Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.walk import ChunkInputs
from worldreel.engine.link import messages

log = logging.getLogger("worldreel")


@dataclass
class ParkedState:
    ticket: int  # by which the ranks know it
    prompt: Prompt | None
    nbytes: int  # on all ranks together
    used_at: int


class Parking:
    def __init__(self, ranks: Ranks, budget_gb: float) -> None:
        self._ranks, self._budget_bytes = ranks, budget_gb * 1e9
        self._states: dict[ChunkInputs | None, ParkedState] = {}
        self._wanted: set[ChunkInputs | None] = set()
        self._needed_now: set[ChunkInputs | None] = set()
        self._ticks = itertools.count()
        self._offered_at: weakref.WeakKeyDictionary[Session, int] = weakref.WeakKeyDictionary()
        self._warned = False

    def keep_for(self, waiting: Iterable[Session], arriving: Iterable[Session] = ()) -> None:
        """Say which sessions have no slot, and which are about to be put in one. Other states are dropped."""
        self._needed_now = {session.place for session in arriving}
        self._wanted = (self._needed_now | {session.place for session in waiting}) - {None}
        for place in self._states.keys() - self._wanted:
            self._drop(place)

    def offer(self, session: Session, slot: int, prompt: Prompt | None, nbytes: int) -> None:
        """The session's slot is about to change. Keep what it holds, if somebody stands there and there is room."""
        place = session.place
        if place not in self._wanted or place in self._states:
            return
        now = next(self._ticks)
        if self._make_room(nbytes, unused_since=self._offered_at.get(session, math.inf)):
            self._ranks.send(messages.Park(slot=slot, ticket=now))
            self._states[place] = ParkedState(now, prompt, nbytes, used_at=now)
        elif self._budget_bytes and not self._warned:
            self._warned = True
            message = "--park-memory-gb %g has no room for a state of %.3g GB, so some streams are restored instead"
            log.warning(message, self._budget_bytes / 1e9, nbytes / 1e9)
        self._offered_at[session] = now

    def unpark(self, session: Session, slot: int) -> ParkedState | None:
        """Fill a slot that has just been opened, if the session's state is here."""
        state = self._states.get(session.place)
        if state is not None:
            self._ranks.send(messages.Unpark(slot=slot, ticket=state.ticket))
            state.used_at = next(self._ticks)
        return state

    def _make_room(self, nbytes: int, unused_since: float) -> bool:
        """Only states that have lain unused since the newcomer's last turn here make way for it.

        Sessions often take turns in a circle. The oldest state is then the one that is needed next, and if it always
        made way, every turn would be a restore.
        """
        by_age = sorted(self._states.keys() - self._needed_now, key=lambda place: self._states[place].used_at)
        idle = [place for place in by_age if self._states[place].used_at < unused_since]
        missing = nbytes + self._bytes_of(self._states) - self._budget_bytes
        if missing > self._bytes_of(idle):
            return False
        while missing > 0:
            missing -= self._drop(idle.pop(0))
        return True

    def _bytes_of(self, places: Iterable[ChunkInputs | None]) -> int:
        return sum(self._states[place].nbytes for place in places)

    def _drop(self, place: ChunkInputs | None) -> int:
        state = self._states.pop(place)
        self._ranks.send(messages.Forget(ticket=state.ticket))
        return state.nbytes
