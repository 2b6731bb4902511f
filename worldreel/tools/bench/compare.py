"""Two receipts side by side."""

from typing import Any, NamedTuple

INCIDENTAL = ("run.id", "run.load_s", "run.warm_up_s")


class Pair(NamedTuple):
    name: str
    first: Any
    second: Any

    @property
    def ratio(self) -> float | None:
        numbers = isinstance(self.first, int | float) and isinstance(self.second, int | float)
        return self.second / self.first if numbers and self.first else None


def flatten(value: Any, name: str = "") -> dict[str, Any]:
    """Leaves by dotted name, without those that are null."""
    if not isinstance(value, dict | list):
        return {} if value is None else {name: value}
    leaves: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        leaves |= flatten(item, f"{name}.{key}" if name else str(key))
    return leaves


def _pairs(first: Any, second: Any) -> list[Pair]:
    a, b = flatten(first), flatten(second)
    return [Pair(name, a.get(name), b.get(name)) for name in a | b]


def compare(first: dict[str, Any], second: dict[str, Any]) -> tuple[list[Pair], list[Pair]]:
    """The conditions in which they differ, and every figure that either has."""
    conditions = _pairs(*({key: one[key] for key in ("machine", "run", "workload")} for one in (first, second)))
    differences = [pair for pair in conditions if pair.first != pair.second and pair.name not in INCIDENTAL]
    return differences, _pairs(first["figures"], second["figures"])
