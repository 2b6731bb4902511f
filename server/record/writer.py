"""Write-behind: one task that writes whatever has changed, again and again until it succeeds."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from worldreel.server.record.outage import StorageFailure

log = logging.getLogger("worldreel.record")

RETRY_S = 0.5


class WriteBehind:
    """It queues nothing. `write` looks at what there is to store, so a slow service only makes each write larger."""

    def __init__(self, write: Callable[[], Awaitable[None]]) -> None:
        self._write: Callable[[], Awaitable[None]] | None = write
        self._task: asyncio.Task | None = None
        self._asked = self._done = 0
        self._attempted = asyncio.Event()
        self.failure: StorageFailure | None = None  # of the latest attempt

    @property
    def up_to_date(self) -> bool:
        return self._done == self._asked

    @property
    def stopped(self) -> bool:
        return self._write is None

    def ask(self) -> None:
        self._asked += 1
        if not self.stopped and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run())

    async def wait(self, patience_s: float | None, through_failures: bool = False) -> bool:
        """Says whether all that had been asked for was written. Unless `through_failures`, a failure ends the wait."""
        asked = self._asked
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                while self._done < asked and not self.stopped and (through_failures or self.failure is None):
                    await self._attempted.wait()
        return self._done >= asked

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._write = self._task = None  # both refer to its owner, whose session would wait for the garbage collector
        self._notify()

    async def _run(self) -> None:
        while not self.up_to_date and self._write is not None:
            asked = self._asked
            try:
                await self._write()
            except StorageFailure as failure:
                self.failure = failure.with_traceback(None)
            except Exception:
                log.exception("a session's record could not be written")
                self.failure = StorageFailure(500, "internal_error", "the server could not store the session")
            else:
                self._done, self.failure = self._done if self.stopped else asked, None
            self._notify()
            if self.failure is not None:
                await asyncio.sleep(RETRY_S)

    def _notify(self) -> None:
        self._attempted.set()
        self._attempted = asyncio.Event()
