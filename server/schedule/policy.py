"""Whose turn is next. A turn cannot be interrupted, so this is the whole of the scheduling policy.

A stream becomes pressing one turn of everybody else before it must start, and pressing streams go in that order. So if
they all fit, none is late. If they do not, one that wants more than an even share must rest between its turns, and the
others still fit. Everything else runs only while no stream is pressing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from worldreel.server import clock

# Live streams can use all the time there is. Clips still get a turn this often, so that each one ends.
CLIP_PATIENCE_S = 5.0
LINGER_S = 1.0  # whoever has just had a turn is expected to ask again


class Estimate:
    """A time that is measured again and again: its recent mean, and a bound that follows its jitter, as TCP's does."""

    def __init__(self) -> None:
        self.mean = self._deviation = 0.0

    @property
    def high(self) -> float:
        return self.mean + 4 * self._deviation

    def add(self, seconds: float) -> None:
        if not self.mean:
            self.mean, self._deviation = seconds, seconds / 8
        self._deviation += (abs(seconds - self.mean) - self._deviation) / 8
        self.mean += (seconds - self.mean) / 4


@dataclass(eq=False)
class Claim:
    """A clip's or a stream's claim on the ranks."""

    tokens: int  # in a chunk
    period_s: float | None = None  # how long a stream's chunk plays. None for a clip
    start_by: Callable[[], float | None] = lambda: None  # None while no viewer is about to run out of frames
    asked_at: float | None = None  # None while it wants no turn, or cannot use one
    cost: Estimate = field(default_factory=Estimate)
    rested_at: float = -math.inf
    ran_at: float = -math.inf


class Policy:
    def __init__(self, now: Callable[[], float] = clock.now) -> None:
        self.claims: list[Claim] = []
        self._now = now
        self._first_costs: dict[int, float] = {}  # of the latest first turn, for each number of tokens
        self._clip_ran_at = -math.inf

    def lead_s(self, claim: Claim) -> float:
        """How long a stream may have to wait for its turn, and so how much earlier it must ask."""
        others = [other for other in self._active() if other is not claim]
        clip_s = max((self._cost_s(other) for other in others if other.period_s is None), default=0)
        return clip_s + sum(self._cost_s(other) for other in others if other.period_s)

    def choose(self) -> Claim | None:
        """None if nobody asks, or if the ranks must stay free for a stream that is about to."""
        now, active = self._now(), self._active()
        asked = {claim: claim.asked_at for claim in active if claim.asked_at is not None}
        # A stream that is late and not asking waits for its own viewer, and holds nobody up.
        limits = {claim: at for claim in active if (at := claim.start_by()) and (claim in asked or at > now)}
        needed = {claim: at - self.lead_s(claim) for claim, at in limits.items()}
        pressing = {claim: max(at, claim.rested_at) for claim, at in needed.items()}
        if clip := min((claim for claim in asked if claim.period_s is None), key=asked.__getitem__, default=None):
            pressing[clip] = max(asked[clip], self._clip_ran_at) + CLIP_PATIENCE_S
        pressing = {claim: at for claim, at in pressing.items() if at <= now}
        if pressing:
            chosen = min(filter(asked.__contains__, pressing), key=pressing.__getitem__, default=None)
        else:
            behind = [claim for claim in asked if claim.period_s and needed.get(claim, now) <= now]
            chosen = min(behind or asked, key=asked.__getitem__, default=None)
        if chosen is not None:
            chosen.rested_at, chosen.ran_at = pressing.get(chosen, now) + self._rest_s(chosen), math.inf
        return chosen

    def took(self, claim: Claim, seconds: float) -> None:
        """Call at the end of each turn."""
        if not claim.cost.mean:
            self._first_costs[claim.tokens] = seconds
        claim.cost.add(seconds)
        claim.ran_at = self._now()
        if claim.period_s is None:
            self._clip_ran_at = claim.ran_at

    def _active(self) -> list[Claim]:
        now = self._now()
        return [
            claim
            for claim in self.claims
            if claim.asked_at is not None or now < max(claim.ran_at + LINGER_S, claim.start_by() or now)
        ]

    def _cost_s(self, claim: Claim) -> float:
        """A first turn is taken to cost what the last of its size did, or else what other sizes suggest."""
        guesses = (seconds * max(1, claim.tokens / tokens) for tokens, seconds in self._first_costs.items())
        return claim.cost.high or 1.5 * (self._first_costs.get(claim.tokens) or max(guesses, default=0))

    def _rest_s(self, claim: Claim) -> float:
        """The least time between a stream's turns. What modest streams leave is split evenly among the others."""
        active = self._active()
        clip_s = max((self._cost_s(other) for other in active if other.period_s is None), default=0)
        left = CLIP_PATIENCE_S / (CLIP_PATIENCE_S + clip_s)
        costs = {other: other.cost.mean or self._cost_s(other) for other in active}
        wants = {other: cost_s / other.period_s for other, cost_s in costs.items() if other.period_s}
        while wants and wants[modest := min(wants, key=wants.__getitem__)] <= left / len(wants):
            left -= wants.pop(modest)
        # A little is kept to spare, or a backlog would never clear.
        return costs[claim] * len(wants) / max(0.98 * left, 1e-9) if claim in wants else -math.inf
