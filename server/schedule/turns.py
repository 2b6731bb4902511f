"""Whose turn is next. A turn cannot be interrupted, so this is the whole of the scheduling policy.

A stream becomes pressing one turn of everybody else before it must start, and pressing streams go in that order. So if
they all fit, none is late. If they do not, one that wants more than an even share must rest between its turns, and the
others still fit. Everything else runs only while no stream is pressing.
"""

import asyncio
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from worldreel.engine.driver.session import MadeChunk, Part, Session
from worldreel.server import clock
from worldreel.server.schedule.admission import Place

# Live streams can use all the time there is. Clips still get a turn this often, so that each one ends.
CLIP_PATIENCE_S = 5.0
LINGER_S = 1.0  # whoever has just had a turn is expected to ask again


class Estimate:
    """A time that is measured again and again: its recent mean, and a bound that follows its jitter, as TCP's does."""

    def __init__(self, deviations: float = 4) -> None:
        self.mean = self._deviation = 0.0
        self._deviations = deviations

    @property
    def high(self) -> float:
        return self.mean + self._deviations * self._deviation

    def add(self, seconds: float) -> None:
        if not self.mean:
            self.mean, self._deviation = seconds, seconds / 8
        # Only the slow half counts, or the bound would rise when chunks get faster, as the image encoder ends.
        self._deviation += (2 * max(0, seconds - self.mean) - self._deviation) / 8
        self.mean += (seconds - self.mean) / 4


@dataclass(eq=False)
class Seat:
    """A session in a slot."""

    place: Place
    session: Session
    period_s: float | None = None  # how long a stream's chunk plays. None for a clip
    start_by: Callable[[], float | None] = lambda: None  # None while no viewer is about to run out of frames
    on_fault: Callable[[Exception], None] = lambda error: None
    on_part: Callable[[Part], None] = lambda part: None  # each latent frame, before its chunk
    turn: asyncio.Future[MadeChunk | None] | None = None
    committed: asyncio.Event = field(default_factory=asyncio.Event)  # its latest chunk's row is complete
    fault: Exception | None = None  # the ranks were lost, and its owner has not been told yet
    blame: float = 0.0  # rises with each fault in its own turn, and fades as it makes chunks
    needs_text: bool = False
    cost: Estimate = field(default_factory=Estimate)  # of a chunk
    asked_at: float = 0.0
    ran_at: float = -math.inf
    rested_at: float = -math.inf

    @property
    def asking(self) -> bool:
        return self.turn is not None and not self.turn.done() and not self.needs_text

    @functools.cached_property
    def tokens(self) -> int:
        return self.session.request.size.tokens * self.session.chunk_frames


class Turns:
    def __init__(self, now: Callable[[], float] = clock.now) -> None:
        self.seats: set[Seat] = set()
        self._now = now
        self._first_costs: dict[int, float] = {}  # of the latest first chunk, for each number of tokens
        self._clip_ran_at = -math.inf

    def choose(self) -> Seat | None:
        """None if nobody asks, or if the ranks must stay free for a stream that is about to."""
        now, active = self._now(), self._active()
        asking = sorted((seat for seat in active if seat.asking), key=lambda seat: seat.asked_at)
        # A stream that is late and not asking waits for its own viewer, and holds nobody up.
        limits = {seat: at for seat in active if (at := seat.start_by()) and (seat.asking or at > now)}
        needed = {seat: at - self.lead_s(seat) for seat, at in limits.items()}
        pressing = {seat: max(at, seat.rested_at) for seat, at in needed.items()}
        if clip := next((seat for seat in asking if seat.period_s is None), None):
            pressing[clip] = max(clip.asked_at, self._clip_ran_at) + CLIP_PATIENCE_S
        if pressing := {seat: at for seat, at in pressing.items() if at <= now}:
            chosen = min((seat for seat in asking if seat in pressing), key=pressing.__getitem__, default=None)
        else:
            behind = [seat for seat in asking if seat.period_s and needed.get(seat, now) <= now]
            chosen = next(iter(behind or asking), None)
        if chosen is not None:
            chosen.rested_at = pressing.get(chosen, now) + self._rest_s(chosen)
        return chosen

    def took(self, seat: Seat, chunk_s: float | None) -> None:
        """Call at the end of each turn. A restore's turn says nothing about what a chunk costs."""
        seat.ran_at = self._now()
        if seat.period_s is None:
            self._clip_ran_at = seat.ran_at
        if chunk_s is not None:
            if not seat.cost.mean:
                self._first_costs[seat.tokens] = chunk_s
            seat.cost.add(chunk_s)

    def lead_s(self, seat: Seat) -> float:
        """How long a stream may have to wait for its turn, and so how much earlier it must ask."""
        streams = [other for other in self._active() if other.period_s and other is not seat]
        return self._clip_s() + sum(map(self._most_s, streams))

    def _active(self) -> list[Seat]:
        now = self._now()
        return [seat for seat in self.seats if seat.asking or now < max(seat.ran_at + LINGER_S, seat.start_by() or now)]

    def _most_s(self, seat: Seat) -> float:
        """A first chunk is taken to cost what the last of its size did, or else what other sizes suggest."""
        guesses = (seconds * max(1, seat.tokens / tokens) for tokens, seconds in self._first_costs.items())
        return seat.cost.high or 1.5 * (self._first_costs.get(seat.tokens) or max(guesses, default=0))

    def _clip_s(self) -> float:
        return max((self._most_s(seat) for seat in self._active() if seat.period_s is None), default=0)

    def _rest_s(self, seat: Seat) -> float:
        """The least time between a stream's turns. What modest streams leave is split evenly among the others."""
        left = CLIP_PATIENCE_S / (CLIP_PATIENCE_S + self._clip_s())
        costs = {other: other.cost.mean or self._most_s(other) for other in self._active()}
        wants = {other: cost_s / other.period_s for other, cost_s in costs.items() if other.period_s}
        while wants and wants[modest := min(wants, key=wants.__getitem__)] <= left / len(wants):
            left -= wants.pop(modest)
        # A little is kept to spare, or a backlog would never clear.
        return costs[seat] * len(wants) / (0.98 * left) if seat in wants else -math.inf
