"""The server's long-lived parts, and the order in which they start and stop."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from starlette.requests import HTTPConnection

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.engine.heap import give_back_freed_memory
from worldreel.engine.inputs.request import Request
from worldreel.engine.ledger.rows import Row
from worldreel.engine.ledger.store import Ledger
from worldreel.server.access.limits import Limits
from worldreel.server.access.tokens import Tokens
from worldreel.server.clips.jobs import Clips
from worldreel.server.clips.runner import ClipRunner
from worldreel.server.config import ServerConfig
from worldreel.server.data_folder import DataFolder
from worldreel.server.intake.arrivals import Intake
from worldreel.server.live.guard import Guard
from worldreel.server.live.registry import Registry
from worldreel.server.live.relay import Relays
from worldreel.server.live.takeover import Takeover
from worldreel.server.migration import migrate
from worldreel.server.record.outage import DiskFailure
from worldreel.server.record.records import Records
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.queue import Queue
from worldreel.server.schedule.real_time import RealTime
from worldreel.server.walks import Walks
from worldreel.server.watch.broadcast import Replica
from worldreel.server.watch.broadcasts import Broadcasts
from worldreel.server.web.budget import Budget
from worldreel.server.web.tickets import Tickets

log = logging.getLogger("worldreel.server")

FAREWELL_S = 2  # for viewers to be told why their streams ended
IDLE_CHECK_S = 5


class Service:
    def __init__(self, config: ServerConfig, spec: ModelSpec) -> None:
        self.config, self.spec, self.started_at = config, spec, int(time.time())
        self._folder = DataFolder(config.home)
        self.records = records = Records(config, spec.fingerprint, self._folder.last_replica)
        self.ledger = Ledger(config.home, config.ledger_rows)
        self.manager = manager = Manager(config, spec, self.ledger)
        self.queue = Queue(manager, records)
        self.real_time = RealTime(manager, enforced=config.admit == "real-time")
        self.budget = Budget(config.request_memory_mb * 10**6, self._waiting_requests)
        self.metrics = Metrics(manager, self.queue, self.real_time, lambda: self.budget.used)
        self.tokens = Tokens(config.api_key, records.database)
        limits = Limits(records)
        self.walks = Walks(records, spec)
        self.clip_runner = ClipRunner(manager, records, self.queue, self.walks, self.metrics)
        self.clips = Clips(records, self.queue, limits, self.clip_runner, self.metrics)
        self.streams = Registry(manager, records, self.queue, limits, self.real_time, self.metrics)
        self.guard = Guard(records, self.streams)
        self.relays = Relays(records)
        self.takeover = Takeover(manager, records, self.streams, self.walks, self.relays)
        self.broadcasts = Broadcasts(Replica(manager, records, self.streams, self.relays))
        self.metrics.watchers.set_function(lambda: self.broadcasts.watchers)
        self.intake = Intake(records, spec, self.walks, self.budget)
        self.tickets = Tickets(config, records.database)

    def _waiting_requests(self) -> list[Request]:
        """Queued clips are not among them, since they wait in the store."""
        queued = [stream.session for stream in self.streams.entries if not stream.admitted and not stream.ended]
        return [session.request for session in (*queued, *self.manager.without_slot())]

    async def start(self, port: int) -> list[asyncio.Task]:
        """These tasks end only by failing, and the server must then end too."""
        records, queue = self.records, self.queue
        self.manager.on_commit = partial(self._chunk_committed, asyncio.get_running_loop())
        await migrate(records, self.spec)
        records.lease.url = self.config.url_for_peers(port)
        with suppress(DiskFailure):  # it starts all the same, so that clips can be fetched and removed
            await records.renew(queue.capacity)
        self._folder.sign(records.lease.id)
        self.manager.start()
        duties = (
            self._until_manager_stops(),
            records.keep_lease(lambda: queue.capacity, queue.renewed),
            records.keep_sweeping(),
            self._shrink_when_idle(),
            self.guard.run(),
            queue.run({"clip": self.clip_runner, "stream": self.takeover}, self.takeover.succeed),
        )
        self._tasks = [asyncio.create_task(duty) for duty in duties]
        return self._tasks

    def _chunk_committed(self, loop: asyncio.AbstractEventLoop, session: Session, row: Row) -> None:
        """On the manager's thread, for each row of the ledger."""
        if row.ranks:  # else they were lost in its commit, and its times are not whole
            self.metrics.observe_chunk(row, "stream" if session.demand.live else "clip")
            self.real_time.observe(session, row)
        loop.call_soon_threadsafe(self.records.count, row)

    async def _until_manager_stops(self) -> None:
        await asyncio.wrap_future(self.manager.stopped)

    async def _shrink_when_idle(self) -> NoReturn:
        """A busy spell leaves gaps in the heap, which glibc keeps. Returning them stops every thread for a moment."""
        while True:
            await asyncio.sleep(IDLE_CHECK_S)
            if not self.manager.slots.holders:
                give_back_freed_memory()

    async def drain(self) -> None:
        """Take no more work, hand streams over, and give the rest until the deadline."""
        running = self.manager.slots.holders
        self.manager.drain()
        self.takeover.stop()
        self.streams.drain()
        self.clip_runner.drain()
        log.info("draining %d running requests for up to %g s", len(running), self.config.drain_timeout)

        def busy() -> object:
            return running or self.clip_runner.busy or self.streams.watched or self.relays.unmovable

        await _wait_while(busy, self.config.drain_timeout)

    async def stop(self) -> None:
        self.manager.drain()
        self.takeover.stop()
        self.streams.shut_down()
        self.broadcasts.stop()
        await self.clip_runner.stop()
        self.manager.stop()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, self._until_manager_stops(), return_exceptions=True)
        await _wait_while(lambda: self.streams.watched or self.broadcasts.watchers, FAREWELL_S)

    def close(self) -> None:
        self.records.database.close()
        self.ledger.close()
        self._folder.close()


async def _wait_while(busy: Callable[[], object], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while busy() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def service_of(connection: HTTPConnection) -> Service:
    return connection.app.state.service
