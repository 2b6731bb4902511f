"""One budget, in bytes, for all that the front end holds for requests: arriving, being checked, or waiting."""

import asyncio
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Self, TypeVar

import numpy as np

from worldreel.server.errors import Refusal

T = TypeVar("T")

MAX_ARRIVING = 64
NEVER_REFUSED_BYTES = 64 * 1024  # so that a full budget costs no viewer a key press
HEAVY_BYTES = 2**20


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.claims: dict[Claim, int] = {}
        self._arriving = 0
        self._light, self._heavy = ThreadPoolExecutor(2, "intake"), ThreadPoolExecutor(1, "intake-heavy")

    @property
    def used(self) -> int:
        return sum(self.claims.values())

    @contextmanager
    def arrival(self) -> Iterator[None]:
        if self._arriving >= MAX_ARRIVING:
            raise Refusal(429, "queue_full", f"{MAX_ARRIVING} other requests are still being received")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def keep(self, value: object) -> None:
        """Count the arrays in a checked request for as long as anything refers to them."""
        for array in [part for part in _parts(value) if isinstance(part, np.ndarray)]:
            claim = Claim(self)
            claim.add(array.nbytes)
            weakref.finalize(array, claim.release)

    async def work(self, function: Callable[..., T], *args: Any, heavy: bool) -> T:
        """Run off the event loop. Heavy work needs many times its input for a moment, so it runs one at a time."""

        def run() -> T:
            if heavy:
                gc.collect()  # the traceback of the last one may still hold all that it made
            return function(*args)

        threads = self._heavy if heavy else self._light
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, run)


class Claim:
    """One holder's part of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def check(self, more: int) -> None:
        """A claim must leave as much free as it takes, so large requests cannot shut smaller ones out."""
        budget, size = self._budget, self._budget.claims.get(self, 0) + more
        if size <= NEVER_REFUSED_BYTES or budget.used + more + size <= budget.limit:
            return
        if 2 * size > budget.limit:
            raise Refusal(413, "too_large", "the request needs over half of the server's --request-memory-mb")
        raise Refusal(429, "queue_full", "the server's memory for requests is in use; try again shortly")

    def add(self, more: int) -> None:
        if more > 0:
            self.check(more)
        self._budget.claims[self] = self._budget.claims.get(self, 0) + more

    def release(self) -> None:
        self._budget.claims.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


def weight(value: object) -> int:
    """The memory that a parsed message takes, which can be twenty times its length."""
    return sum(map(sys.getsizeof, _parts(value)))


def _parts(value: object) -> Iterator[object]:
    """A value and everything in it, through containers, dataclasses and pydantic models."""
    yield value
    if isinstance(value, dict):
        inner: Any = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        inner = value
    elif hasattr(value, "__dataclass_fields__") or hasattr(value, "model_extra"):
        inner = [vars(value), getattr(value, "model_extra", None)]
    else:
        return
    for part in inner:
        yield from _parts(part)
