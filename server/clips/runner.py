"""The clips that this replica has taken from the queue. Each goes on from its last stored chunk."""

import asyncio
import logging
import math
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from worldreel.engine.checkpoints.provenance import Provenance
from worldreel.engine.driver.events import ChunkMade, RanksLost, SessionEvent, State, StateChanged
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.retry import MAX_ATTEMPTS
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import GenerationError, InputError, RankError
from worldreel.engine.files import PARTIAL_PATTERN
from worldreel.server import context
from worldreel.server.clips.job import Job
from worldreel.server.clips.render import Recording
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.record import schema, sessions
from worldreel.server.record.outage import Away, DiskFailure
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.records import Records
from worldreel.server.record.walks import clip_key
from worldreel.server.record.writer import RETRY_S
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.queue import Queue
from worldreel.server.schedule.subscribers import on_event_loop
from worldreel.server.walks import Walks

log = logging.getLogger("worldreel.clips")

# Nobody can say which clip killed a server. After this many attempts clips run one at a time, so that it fails alone.
SHARED_ATTEMPTS = 2


@dataclass
class Run:
    job: Job
    recorder: Recorder
    listed: bool
    suspect: bool
    submitted: asyncio.Event = field(default_factory=asyncio.Event)  # it has its slot, or never will


class ClipRunner:
    def __init__(self, manager: Manager, records: Records, queue: Queue, walks: Walks, metrics: Metrics) -> None:
        self._config, self._manager, self.spec = records.config, manager, manager.spec
        self._records, self._queue, self._walks, self._metrics = records, queue, walks, metrics
        self._jobs: dict[str, Job] = {}  # those that run here, and those whose end is not stored yet
        self.stopped = False
        self._runs: dict[str, Run] = {}
        self._tasks: dict[str, asyncio.Task] = {}  # of the runs
        self._started = asyncio.Event()
        self._take_at = 0.0
        self._folder = self._config.home / "clips"  # where an MP4 is made, before it goes to the store
        for file in self._folder.glob(PARTIAL_PATTERN):
            file.unlink()  # left by a server that was killed

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    def has_room_for(self, row: sessions.Row) -> bool:
        alone = not (_is_suspect(Job.of(row)) and any(run.suspect for run in self._runs.values()))
        return alone and time.monotonic() >= self._take_at

    async def start_queued(self, seen: sessions.Row) -> None:
        if (taken := await self._records.take(seen)) is None:
            return
        recorder, row = taken
        job = replace(Job.of(row), status="queued", progress=0)
        self._jobs[job.id] = job
        self._runs[job.id] = run = Run(job, recorder, row.listed, _is_suspect(job))
        task = asyncio.create_task(self._run(run, row), context=context.of_session(row.id, row.request_id))
        self._tasks[job.id] = task
        task.add_done_callback(lambda _: self._forget(run))
        recorder.fence_listeners.append(lambda _: task.cancel())
        self._started.set()
        self._started = asyncio.Event()
        if self._manager.draining:  # it began while the clip was being taken
            self.drain()
        await run.submitted.wait()

    async def find(self, job_id: str) -> Job | None:
        """Its end is stored before it is told, so that all replicas agree. With a full disk, only this one knows."""
        job, recorder = self._jobs.get(job_id), self._records.recorders.get(job_id)
        if job is not None and job.ended and recorder is not None:
            await recorder.written()
        return job

    async def next_start(self) -> None:
        await self._started.wait()

    async def outcome(self, job_id: str) -> Job | None:
        """Wait for a clip that runs here. None if it does not, or has left without ending."""
        job = self._jobs.get(job_id)
        if job_id in self._runs:
            await asyncio.wait([self._tasks[job_id]])
        return job if job is not None and job.ended else None

    async def cancel(self, job_id: str) -> None:
        """For a clip that is being deleted."""
        if job_id in self._runs:
            self._tasks[job_id].cancel()
            await self.outcome(job_id)
        self._jobs.pop(job_id, None)

    def drain(self) -> None:
        """Clips that have no slot yet will get none here, so they go back to the queue."""
        waiting = self._manager.without_slot()
        for job_id, run in self._runs.items():
            if not run.submitted.is_set() or run.recorder.session in waiting:
                self._tasks[job_id].cancel()

    async def stop(self) -> None:
        """Unfinished clips go back to the queue."""
        self.stopped = True
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _forget(self, run: Run) -> None:
        """A callback, since a task that is cancelled before it starts runs no `finally`."""
        job, recorder = run.job, run.recorder
        del self._runs[job.id], self._tasks[job.id]
        run.submitted.set()
        self._queue.wake()
        if not job.ended:
            self._jobs.pop(job.id, None)
            blame = job.attempts if recorder.session is None else math.ceil(recorder.session.blame)
            details = vars(replace(job, attempts=blame))  # this attempt was not its fault
            self._records.close(recorder, state=schema.State.QUEUED, owner=None, details=details)

    async def _run(self, run: Run, row: sessions.Row) -> None:
        try:
            session = await self._read_session(run, row)
        except (Refusal, InputError) as error:
            if isinstance(error, Away) or (isinstance(error, Refusal) and error.status == 429):
                self._take_at = time.monotonic() + 2 * RETRY_S
                return
            return self._end(run, error)
        try:
            await self._make(run, session)
        except Exception as error:
            self._end(run, error)
        else:
            self._end(run, None)
        finally:
            self._manager.end(session)

    async def _read_session(self, run: Run, row: sessions.Row) -> Session:
        stored = await self._walks.read(row)
        try:
            request = await self._walks.read_request(row, stored.walk)
        except InputError as error:
            raise Refusal(409, "model_changed", f"the server's options have changed: the clip {error.reason}") from None
        session = await asyncio.to_thread(Session, request, row.id, age_s=row.age_s)
        session.mailbox.restore(row.controls, session.walk.pose)
        run.recorder.go_on(session, stored)
        return session

    async def _make(self, run: Run, session: Session) -> None:
        """Each chunk is asked for when the one before starts encoding. Those that the walk has are only decoded."""
        job = run.job
        events: asyncio.Queue[SessionEvent] = asyncio.Queue()
        self._manager.submit(session, on_event_loop(events.put_nowait), failed_attempts=job.attempts)
        run.submitted.set()
        if session.state is State.ENDED:
            raise session.error or GenerationError("the clip was stopped")
        job.status, job.attempts = "in_progress", job.attempts + 1
        job.provenance = asdict(Provenance.of(self._config, self.spec)) | {"preset": session.request.preset.as_dict()}
        # The attempt is counted before it can kill the server.
        self._store_progress(run, session)
        await run.recorder.written()

        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # someone may have tidied it away
        path = self._folder / f".{secrets.token_hex(8)}.mp4.part"
        try:
            async with Recording(job, session, self._metrics, path) as recording:
                self._manager.ask(session)
                while (event := await events.get()) != StateChanged(State.ENDED):
                    if isinstance(event, ChunkMade):
                        self._manager.ask(session)
                        await recording.write(event)
                    elif isinstance(event, RanksLost):
                        log.warning("%s goes on from its last chunk after a fault: %s", job.id, event.error)
                        self._metrics.clip_retries.inc()
                        job.attempts += 1
                    if isinstance(event, ChunkMade | RanksLost):
                        self._store_progress(run, session)
                self._queue.wake()
                if session.error is not None or not session.finished:
                    raise session.error or GenerationError("the clip was stopped")
                await recording.close()
            await self._store_file(run, path)
        finally:
            path.unlink(missing_ok=True)

    def _store_progress(self, run: Run, session: Session) -> None:
        """If the server dies now, the next one counts this attempt, and earlier ones that are not yet forgiven."""
        run.recorder.update(details=vars(replace(run.job, attempts=math.ceil(session.blame) + 1)))

    async def _store_file(self, run: Run, path: Path) -> None:
        """It waits out an outage. The row is written first, so that a replica that is fenced stores nothing."""
        while True:
            run.recorder.update()
            with suppress(Away), path.open("rb") as file:
                if await run.recorder.written():
                    return await self._records.store.put(clip_key(run.job.id), file, sync=True)
                if isinstance(run.recorder.failure, DiskFailure):
                    raise run.recorder.failure
            await asyncio.sleep(RETRY_S)

    def _end(self, run: Run, error: Exception | None) -> None:
        job = run.job
        if error is None:
            job.status, job.progress = "completed", 100
        else:
            job.status, job.error = "failed", _as_failure(error).body()
        job.completed_at, job.expires_at = int(time.time()), math.ceil(time.time() + self._config.clip_ttl)
        self._metrics.requests.labels("clip", job.status).inc()
        log.info("%s %s%s", job.id, job.status, f": {job.error['message']}" if job.error else "")
        keep_s = self._config.clip_ttl if run.listed else self._config.walk_ttl
        stored = self._records.close(run.recorder, **sessions.ending(keep_s), details=vars(job), clip_bytes=job.bytes)
        stored.add_done_callback(lambda _: self._jobs.pop(job.id, None))


def _is_suspect(job: Job) -> bool:
    return SHARED_ATTEMPTS <= job.attempts < MAX_ATTEMPTS


def _as_failure(error: Exception) -> Refusal:
    if isinstance(error, OSError):
        return DiskFailure(error.strerror)
    if isinstance(error, RankError):
        return Refusal(500, "rank_failure", str(error))
    return as_refusal(error)
