"""The server's long-lived parts, and the order in which they start and stop."""

import asyncio
import fcntl
import logging
import time

from starlette.requests import HTTPConnection

from engine.checkpoints.spec import ModelSpec
from engine.errors import InputError
from engine.ledger.store import Ledger
from server.clips.jobs import Clips
from server.config import ServerConfig
from server.gate import Tickets
from server.intake import Intake
from server.live.registry import Registry
from server.scheduler import Scheduler

log = logging.getLogger("worldreel.server")


class Service:
    def __init__(self, config: ServerConfig, spec: ModelSpec) -> None:
        self.config, self.spec, self.started_at = config, spec, int(time.time())
        config.home.mkdir(parents=True, exist_ok=True)
        self._lock = (config.home / "server.lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # both would run its unfinished jobs
            raise InputError(f"another server is using {config.home}; give this one its own", "data_dir") from None
        self.ledger = Ledger(config.home, config.ledger_rows)
        self.scheduler = Scheduler(config, spec, self.ledger)
        self.clips = Clips(self.scheduler)
        self.streams = Registry(config.resume_window)
        self.intake = Intake(config, spec)
        self.tickets = Tickets()

    def start(self) -> list[asyncio.Task]:
        """These tasks end only by failing, and the server must then end too."""
        self.clips.recover()
        self._tasks = [asyncio.create_task(self.scheduler.supervise()), asyncio.create_task(self.clips.expire())]
        return self._tasks

    async def drain(self) -> None:
        """Take no more work, and give what is running until the deadline."""
        admission, deadline = self.scheduler.admission, time.monotonic() + self.config.drain_timeout
        admission.draining = True
        self.streams.shut_down(everything=False)
        log.info("draining %d running requests for up to %g s", len(admission.running), self.config.drain_timeout)
        while (admission.running or self.streams.watched) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        self.scheduler.admission.draining = True
        self.streams.shut_down(everything=True)
        await self.clips.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def close(self) -> None:
        self.clips.close()
        self.ledger.close()
        self._lock.close()


def service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service
