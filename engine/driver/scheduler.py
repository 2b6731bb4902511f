"""Whose turn is next. A turn cannot be interrupted, so this is the whole of the scheduling policy.

A live stream becomes urgent one turn of everybody else before it must start, and urgent streams go in that order. So
if they all fit, none is late. If they do not, one that wants more than an even share must rest between its turns, and
the others still fit. Everything else runs only while no stream is urgent.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from worldreel.engine import clock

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
class Demand:
    """What one session wants of the ranks' time, and what it has had."""

    tokens: int  # how many a chunk has
    period_s: float | None = None  # how long a live stream's chunk plays. None for a clip
    asking: bool = False  # it has asked for its next chunk
    asked_at: float = 0.0
    waits_for_text: bool = False
    start_by: float | None = None  # when its next chunk must start. None while no viewer is about to run out of frames
    answer_by: float = -math.inf  # a stream that has just got a chunk has until then to say when it needs the next
    cost: Estimate = field(default_factory=Estimate)  # the seconds that a chunk takes
    ran_at: float = -math.inf
    rested_at: float = -math.inf  # it cannot become urgent before this

    @property
    def live(self) -> bool:
        return self.period_s is not None

    @property
    def ready(self) -> bool:
        return self.asking and not self.waits_for_text


class Scheduler:
    """Each method takes the demands of all the sessions that have a slot."""

    def __init__(self, now: Callable[[], float] = clock.now) -> None:
        self._now = now
        self._first_costs: dict[int, float] = {}  # what the latest first chunk took, by its number of tokens
        self._clip_ran_at = -math.inf

    def start_turn(self, demands: Iterable[Demand]) -> Demand | None:
        """Give the next turn away. None if nobody is ready, or if the ranks must stay free for an urgent stream."""
        now, active = self._now(), self._active(demands)
        if any(now < demand.answer_by for demand in active):
            return None
        ready = sorted((demand for demand in active if demand.ready), key=lambda demand: demand.asked_at)
        urgent = {demand: since for demand, since in self._urgent_from(active, ready).items() if since <= now}
        if urgent:
            candidates = sorted((demand for demand in ready if demand in urgent), key=lambda demand: urgent[demand])
        else:
            candidates = [demand for demand in ready if self._is_behind(demand, active)] or ready
        if not candidates:
            return None
        chosen = candidates[0]
        chosen.rested_at = urgent.get(chosen, now) + self._rest_s(chosen, active)
        return chosen

    def end_turn(self, demand: Demand, chunk_s: float | None) -> None:
        """`chunk_s` is None for a restore's turn, which says nothing about what a chunk costs."""
        demand.ran_at = self._now()
        if not demand.live:
            self._clip_ran_at = demand.ran_at
        if chunk_s is not None:
            if not demand.cost.mean:
                self._first_costs[demand.tokens] = chunk_s
            demand.cost.add(chunk_s)

    def lead_s(self, stream: Demand, demands: Iterable[Demand]) -> float:
        """How long a stream may have to wait for its turn, and so how much earlier it must ask."""
        active = self._active(demands)
        others_s = sum(self._longest_turn_s(other) for other in active if other.live and other is not stream)
        return self._clip_turn_s(active) + others_s

    def _active(self, demands: Iterable[Demand]) -> list[Demand]:
        """Those that want a turn, or soon will."""
        now = self._now()
        return [
            demand
            for demand in demands
            if demand.ready or now < demand.ran_at + LINGER_S or now < (demand.start_by or now)
        ]

    def _urgent_from(self, active: list[Demand], ready: list[Demand]) -> dict[Demand, float]:
        """When each stream with a deadline becomes urgent, and the clip that has waited longest."""
        times = {}
        for stream in active:
            if stream.start_by is None:
                continue
            if not stream.ready and stream.start_by <= self._now():
                continue  # it is late because it waits for its own viewer, so it holds nobody up
            times[stream] = max(stream.start_by - self.lead_s(stream, active), stream.rested_at)
        clips = [demand for demand in ready if not demand.live]
        if clips:
            times[clips[0]] = max(clips[0].asked_at, self._clip_ran_at) + CLIP_PATIENCE_S
        return times

    def _is_behind(self, demand: Demand, active: list[Demand]) -> bool:
        """Whether it is a stream whose viewer has no frames, or which would be urgent if it did not have to rest."""
        if not demand.live:
            return False
        return demand.start_by is None or demand.start_by - self.lead_s(demand, active) <= self._now()

    def _longest_turn_s(self, demand: Demand) -> float:
        """A first chunk is taken to cost what the last of its size did, or else what other sizes suggest."""
        if demand.cost.high:
            return demand.cost.high
        guesses = (seconds * max(1, demand.tokens / tokens) for tokens, seconds in self._first_costs.items())
        return 1.5 * (self._first_costs.get(demand.tokens) or max(guesses, default=0))

    def _clip_turn_s(self, active: list[Demand]) -> float:
        return max((self._longest_turn_s(demand) for demand in active if not demand.live), default=0)

    def _rest_s(self, chosen: Demand, active: list[Demand]) -> float:
        """The least time between a stream's turns. What modest streams leave is split evenly among the others."""
        costs = {demand: demand.cost.mean or self._longest_turn_s(demand) for demand in active}
        wanted_shares = {demand: costs[demand] / demand.period_s for demand in active if demand.period_s}
        share_left = CLIP_PATIENCE_S / (CLIP_PATIENCE_S + self._clip_turn_s(active))
        greedy = sorted(wanted_shares, key=lambda stream: wanted_shares[stream])
        while greedy and wanted_shares[greedy[0]] <= share_left / len(greedy):
            share_left -= wanted_shares[greedy.pop(0)]
        if chosen not in greedy:
            return -math.inf
        even_share = 0.98 * share_left / len(greedy)  # a little is kept to spare, or a backlog would never clear
        return costs[chosen] / even_share
