"""How much of the ranks' time live streams take, by the measured times of their chunks."""

import math

from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.scheduler import Estimate
from worldreel.engine.driver.session import Session
from worldreel.engine.ledger.rows import Row

USABLE = 0.9  # of the ranks' time; the rest absorbs jitter, restores and clips


class RealTime:
    """With `--admit real-time`, a stream starts only if it and those that are playing would all keep up."""

    def __init__(self, manager: Manager, enforced: bool) -> None:
        self._manager, self._enforced = manager, enforced
        self._chunk_s: dict[int, Estimate] = {}  # by a chunk's tokens
        self._latest: tuple[int, float] | None = None  # the tokens and period of the latest stream

    def observe(self, session: Session, row: Row) -> None:
        if row.steady:  # a window that is still filling makes a chunk cheaper than those to come
            self._chunk_s.setdefault(session.demand.tokens, Estimate()).add(row.rank_ms / 1000)
            self._latest = _pace_of(session) or self._latest

    def fits(self, tokens: int, period_s: float) -> bool:
        """A stream that is too slow even alone has nowhere better to go, so an idle replica takes any."""
        playing = list(filter(None, map(_pace_of, list(self._manager.slots.holders))))
        if not self._enforced or not playing:
            return True
        return sum(self._share(*stream) for stream in [*playing, (tokens, period_s)]) <= USABLE

    @property
    def room(self) -> int:
        """How many sessions like the latest stream this replica runs at once."""
        slots = self._manager.slots.count or 1
        if not self._enforced or self._latest is None:
            return slots
        return max(1, min(slots, math.floor(USABLE / self._share(*self._latest))))

    def _share(self, tokens: int, period_s: float) -> float:
        if not self._chunk_s:
            return math.inf
        nearest = min(list(self._chunk_s), key=lambda measured: abs(math.log(measured / tokens)))
        # Attention grows with the square of the tokens, and a smaller chunk may be no quicker at all.
        return self._chunk_s[nearest].mean * max(1, tokens / nearest) ** 2 / period_s


def _pace_of(session: Session) -> tuple[int, float] | None:
    """None for a clip or a stream in lockstep, which have no deadlines."""
    period_s = session.demand.period_s
    return None if period_s is None or session.park_after_s is not None else (session.demand.tokens, period_s)
