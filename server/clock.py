"""The server's time, which stands still while the server does, so that a pause of the machine times out no client."""

import asyncio
import time

TICK_S = 0.5
PAUSE_S = 2.0  # the loop reads the time at every tick, so a longer gap means that it did not run


class AwakeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._read_at, self._paused_s = time.monotonic(), 0.0
        super().__init__()
        self._tick()

    def time(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        if self._read_at - before > PAUSE_S:
            self._paused_s += self._read_at - before
        return self._read_at - self._paused_s

    def _tick(self) -> None:
        self.call_later(TICK_S, self._tick)


def now() -> float:
    return asyncio.get_running_loop().time()
