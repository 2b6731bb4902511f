"""One budget, in bytes, for all that the front end holds for requests: arriving, being checked, or waiting."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Self, TypeVar

from worldreel.engine.inputs.request import Request
from worldreel.server.errors import Refusal

T = TypeVar("T")

MAX_AWAITED, MAX_ARRIVALS = 64, 128
NEVER_REFUSED_BYTES = 64 * 1024  # a key press gets through even when the budget is full
HEAVY_BYTES = 2**20


class Budget:
    def __init__(self, limit: int, waiting: Callable[[], Iterable[Request]]) -> None:
        """`waiting` gives the accepted requests that have no slot. The slots themselves limit those that have one."""
        self.limit, self._waiting = limit, waiting
        self.claimed = 0  # bytes of requests that are not accepted yet
        self.arrivals = 0  # how many of those there are
        self.awaited = 0  # how many of those wait for their client
        self._light, self._heavy = ThreadPoolExecutor(2, "intake"), ThreadPoolExecutor(1, "intake-heavy")

    @property
    def used(self) -> int:
        return self.claimed + sum(request.nbytes for request in self._waiting())

    def check_arrivals(self) -> None:
        """Even a request that holds no bytes holds a connection, and perhaps another to fetch its image."""
        if self.awaited >= MAX_AWAITED or self.arrivals >= MAX_ARRIVALS:
            raise Refusal(429, "queue_full", "too many other requests are still being received; try again shortly")

    def check_room(self, size: int, already_claimed: int = 0) -> None:
        """A request must leave as much free as it takes, so that large ones cannot shut smaller ones out."""
        if size <= NEVER_REFUSED_BYTES:
            return
        if 2 * size > self.limit:
            raise Refusal(413, "too_large", "the request needs over half of the server's --request-memory-mb")
        used_by_others = self.used - already_claimed
        if used_by_others + 2 * size > self.limit:
            raise Refusal(429, "queue_full", "the server's memory for requests is in use; try again shortly")

    async def work(self, function: Callable[..., T], *args: Any, heavy: bool) -> T:
        """Run off the event loop. Heavy work needs many times its input for a moment, so it runs one at a time."""
        threads = self._heavy if heavy else self._light
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, function, *args)


class Claim:
    """The part of the budget that one request holds until it is accepted or refused."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._size = budget, 0

    def check(self, more: int) -> None:
        self._budget.check_room(self._size + more, self._size)

    def add(self, more: int) -> None:
        if more > 0:
            self.check(more)
        self._size += more
        self._budget.claimed += more

    def release(self) -> None:
        self.add(-self._size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
