"""One budget, in bytes, for all that the front end holds for requests: arriving, being checked, or waiting."""

import asyncio
import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import is_dataclass
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel

from worldreel.server.errors import Refusal

T = TypeVar("T")

MAX_AWAITED, MAX_ARRIVALS = 64, 128
NEVER_REFUSED_BYTES = 64 * 1024  # so that a full budget costs no viewer a key press
HEAVY_BYTES = 2**20


class Budget:
    def __init__(self, limit: int, running: Callable[[], Iterable[object]]) -> None:
        """`running` gives the requests that hold a slot. Those no longer wait, and the slots limit their number."""
        self.limit, self._running = limit, running
        self._kept: dict[int, int] = {}
        self.claims: dict[Claim, int] = {}
        self.arrivals = 0  # requests that have begun and are not yet accepted
        self.awaited = 0  # those of them that wait for their client
        self._light, self._heavy = ThreadPoolExecutor(2, "intake"), ThreadPoolExecutor(1, "intake-heavy")

    @property
    def used(self) -> int:
        waiting = sum(self._kept.values()) - sum(self._kept.get(id(request), 0) for request in self._running())
        return sum(self.claims.values()) + waiting

    def check_arrivals(self) -> None:
        """Even a request that holds no bytes holds a connection, and perhaps another to fetch its image."""
        if self.awaited >= MAX_AWAITED or self.arrivals >= MAX_ARRIVALS:
            raise Refusal(429, "queue_full", "too many other requests are still being received; try again shortly")

    def keep(self, request: object, size: int) -> None:
        """Count a checked request until it runs, or nothing refers to it."""
        Claim(self).check(size)
        self._kept[id(request)] = size
        weakref.finalize(request, self._kept.pop, id(request))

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
    """The memory of a value and all that is in it. A parsed message can take twenty times its length."""
    inner: Iterable[object] = ()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, dict):
        inner = chain(value, value.values())
    elif isinstance(value, list | tuple):
        inner = value
    elif is_dataclass(value) or isinstance(value, BaseModel):
        inner = vars(value), getattr(value, "model_extra", None)
    return sys.getsizeof(value) + sum(map(weight, inner))
