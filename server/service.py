"""The server's long-lived parts, and the order in which they start and stop."""

import asyncio
import fcntl
import gc
import logging
import time
from collections.abc import Callable
from typing import NoReturn

from starlette.requests import HTTPConnection

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.heap import give_back_freed_memory
from worldreel.engine.inputs.request import Request
from worldreel.engine.ledger.store import Ledger
from worldreel.server.clips.jobs import Clips
from worldreel.server.config import ServerConfig
from worldreel.server.intake.arrivals import Intake
from worldreel.server.live.registry import Registry
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.scheduler import Scheduler
from worldreel.server.walks.store import Walks
from worldreel.server.web.budget import Budget
from worldreel.server.web.gate import Tickets

log = logging.getLogger("worldreel.server")

FAREWELL_S = 1  # for viewers to be told why their streams ended
RELEASE_EVERY_S = 5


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
        self.admission = Admission(config.max_streams, config.max_queue)
        self.budget = Budget(config.request_memory_mb * 10**6, self._running_requests)
        self.metrics = Metrics(self.admission, lambda: self.scheduler.ready, lambda: self.budget.used)
        self.scheduler: Scheduler = Scheduler(config, spec, self.ledger, self.admission, self.metrics)
        self.walks = Walks(config, spec)
        self.clips = Clips(config, spec, self.admission, self.scheduler, self.metrics, self.walks)
        self.streams = Registry(config, spec, self.admission, self.scheduler, self.metrics, self.walks)
        self.intake = Intake(config, spec, self.walks, self.budget)
        self.tickets = Tickets(config.id_suffix)

    def _running_requests(self) -> list[Request]:
        return [seat.session.request for seat in self.scheduler.turns.seats]

    def start(self) -> list[asyncio.Task]:
        """These tasks end only by failing, and the server must then end too."""
        self.clips.recover()
        self.streams.recover()
        expiries = self.clips.expire(), self.walks.expire(self.clips.jobs)
        duties = self.scheduler.supervise(), *expiries, _release_memory()
        self._tasks = [asyncio.create_task(duty) for duty in duties]
        return self._tasks

    async def drain(self) -> None:
        """Take no more work, and give what is running until the deadline."""
        admission = self.admission
        admission.draining = True
        self.streams.shut_down(everything=False)
        log.info("draining %d running requests for up to %g s", len(admission.running), self.config.drain_timeout)
        await _wait_while(lambda: admission.running or self.streams.watched, self.config.drain_timeout)

    async def stop(self) -> None:
        self.admission.draining = True
        self.streams.shut_down(everything=True)
        await self.clips.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await _wait_while(lambda: self.streams.watched, FAREWELL_S)

    def close(self) -> None:
        self.clips.close()
        self.walks.close()
        self.ledger.close()
        self._lock.close()


async def _release_memory() -> NoReturn:
    """Tracebacks tie images and frames into cycles, which Python collects by their number and not their size."""
    gc.freeze()  # so that a collection does not walk the imported modules, and stall every stream meanwhile
    while True:
        await asyncio.sleep(RELEASE_EVERY_S)
        gc.collect()
        await asyncio.to_thread(give_back_freed_memory)


async def _wait_while(busy: Callable[[], object], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service
