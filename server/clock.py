"""An event loop whose timeouts run on the engine's clock, so that a pause of the machine times out no client."""

import asyncio
import logging

from worldreel.engine.clock import now, paused_s

log = logging.getLogger("worldreel.server")

TICK_S = 0.5


class AwakeLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.call_soon(self._tick, None)

    def time(self) -> float:
        return now()

    def _tick(self, paused_before_s: float | None) -> None:
        """Wakes an idle loop, since the clock takes a long gap between two readings for a pause."""
        if paused_before_s is not None and paused_s() > paused_before_s:
            log.info("the server was paused for %.0f s, which no timeout counts", paused_s() - paused_before_s)
        self.call_later(TICK_S, self._tick, paused_s())
