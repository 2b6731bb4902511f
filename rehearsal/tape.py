"""What a card was told to do, in order, and how long the cost model says that it takes."""

import operator
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import NamedTuple

from worldreel.engine.ledger import cost
from worldreel.engine.ledger.peaks import Card


@dataclass(frozen=True, eq=False)
class Launch:
    name: str
    family: str  # linear, attention, conv, exchange, or pass for whatever only moves bytes
    traffic: int | Callable[[], int]  # measuring a Triton kernel is slow, so it waits until someone asks
    flops: int = 0
    number_type: str = ""
    rows: int = cost.MANY_ROWS

    @property
    def bytes(self) -> int:
        return self.traffic() if callable(self.traffic) else self.traffic

    def ms(self, card: Card) -> float:
        if self.family == "exchange":
            return cost.exchanges_ms(card, self.bytes)
        arithmetic = self.flops and cost.arithmetic_ms(card, self.family, self.number_type, self.flops, self.rows)
        return cost.LAUNCH_MS + max(arithmetic, cost.passes_ms(card, self.bytes))


class Wait(NamedTuple):
    exchange: Launch


class Stage(NamedTuple):
    name: str


class HostRead(NamedTuple):
    """The host asked for a value, and so waited for the card."""

    operator: str


Entry = Launch | Wait | Stage | HostRead


def check_capture(tape: list[Entry]) -> None:
    """Raise what CUDA would, had this been recorded as a graph."""
    for entry in tape:
        if isinstance(entry, HostRead):
            raise RuntimeError(f"{entry.operator} reads a value on the host, which a graph cannot")
    exchanges = {entry for entry in tape if isinstance(entry, Launch) and entry.family == "exchange"}
    if exchanges - {entry.exchange for entry in tape if isinstance(entry, Wait)}:
        raise RuntimeError("a graph ends with an exchange that nothing has waited for")


@dataclass
class Total:
    launches: int = 0
    bytes: int = 0
    flops: int = 0
    ms: float = 0  # of an exchange, only the time that kernels waited for it

    def __add__(self, other: "Total") -> "Total":
        return Total(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Total") -> "Total":
        return Total(*map(operator.sub, astuple(self), astuple(other)))


def play(tape: list[Entry], card: Card) -> dict[tuple[str, str, str], Total]:
    """Totals by stage, family and name. Kernels run one at a time, and so do exchanges, beside the kernels."""
    totals: dict[tuple[str, str, str], Total] = {}
    stage, now, link_free = "", 0.0, 0.0
    arrivals: dict[Launch, tuple[float, Total]] = {}
    for entry in tape:
        if isinstance(entry, Stage):
            stage = entry.name
        elif isinstance(entry, Wait):
            arrival, total = arrivals[entry.exchange]
            total.ms += max(arrival - now, 0)
            now = max(arrival, now)
        elif isinstance(entry, Launch):
            total, ms = totals.setdefault((stage, entry.family, entry.name), Total()), entry.ms(card)
            total.launches += 1
            total.bytes += entry.bytes
            total.flops += entry.flops
            if entry.family == "exchange":
                link_free = max(link_free, now) + ms
                arrivals[entry] = link_free, total
            else:
                now += ms
                total.ms += ms
    return totals
