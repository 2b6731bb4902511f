"""A clip's life: accepted, queued, run (again, after a fault or a restart), kept for a while, and removed."""

import asyncio
import logging
import math
import secrets
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError, RankError
from worldreel.engine.files import PARTIAL_PATTERN
from worldreel.engine.inputs.request import Request
from worldreel.engine.shapes import parse_size
from worldreel.server.clips.render import Recording
from worldreel.server.clips.store import Job, JobStore, storage_error
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.schedule.admission import Admission, Place
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.scheduler import Scheduler
from worldreel.server.schedule.turns import Seat
from worldreel.server.walks.store import Walks
from worldreel.server.web.gate import request_id

log = logging.getLogger("worldreel.clips")
T = TypeVar("T")

MAX_ATTEMPTS = 5  # a clip that kills the ranks, or the server, must not do so for ever
SHARED_ATTEMPTS = 2  # later ones run one at a time, so that such a clip does not use up its neighbours' attempts
MAX_KEPT = 10_000


class Clips:
    """Memory has the truth and the database follows it, so that a full disk still leaves every job answerable."""

    def __init__(
        self,
        config: ServerConfig,
        spec: ModelSpec,
        admission: Admission,
        scheduler: Scheduler,
        metrics: Metrics,
        walks: Walks,
    ) -> None:
        self._config, self._spec, self._admission = config, spec, admission
        self._scheduler, self._metrics, self._walks = scheduler, metrics, walks
        self._folder = self._config.home / "clips"
        self._make_folder()
        self._store, self._thread = JobStore(self._config.home), ThreadPoolExecutor(1, "jobs")
        self.jobs = {job.id: job for job in self._store.jobs()}  # oldest first
        self._running: dict[str, tuple[asyncio.Task, Place]] = {}
        self._suspects = asyncio.Lock()
        for file in [*self._folder.glob(PARTIAL_PATTERN), *self._folder.glob("sync_*.mp4")]:
            file.unlink()  # left by a server that was killed

    def recover(self) -> None:
        for job in self.jobs.values():
            if not job.ended:
                job.status, job.progress = "queued", 0
                self._launch(job, None, self._admission.enter("clip"))

    def path(self, job: Job) -> Path:
        return self._folder / f"{job.id}.mp4"

    def position(self, job: Job) -> int | None:
        return self._admission.position(self._running[job.id][1]) if job.id in self._running else None

    async def submit(self, request: Request, fps: int, keep: bool) -> Job:
        """Unless `keep`, the job is for one waiting client: it is neither stored nor listed."""
        assert request.frames is not None
        if request.frames > self._config.max_frames:
            raise InputError(f"{request.frames} frames is over the limit of {self._config.max_frames}", "num_frames")
        job = Job(
            id=f"{'video' if keep else 'sync'}_{time.time_ns():016x}{secrets.token_hex(8)}{self._config.id_suffix}",
            model=self._spec.name,
            prompt=request.prompt.text,
            size=str(request.size),
            num_frames=request.frames,
            fps=fps,
            seed=request.seed,
            created_at=int(time.time()),
            warnings=list(request.warnings),
            **request.report(),
        )
        self._admission.check_room()
        place = self._admission.enter("clip")
        try:
            if keep:
                await self._disk(self._store.add, job, request)
                self.jobs[job.id] = job
        except BaseException as error:
            self._admission.leave(place)
            raise storage_error(error, "clip") if isinstance(error, sqlite3.Error) else error from None
        log.info("%s accepted: %d frames of %s", job.id, job.num_frames, job.size)
        self._launch(job, request, place)
        return job

    async def wait(self, job: Job) -> None:
        """Until it has ended, or was stopped."""
        if job.id in self._running:
            await asyncio.wait([self._running[job.id][0]])

    async def delete(self, job: Job) -> None:
        stored = self.jobs.pop(job.id, None) is not None
        if job.id in self._running and not job.ended:
            self._running[job.id][0].cancel()
            self._metrics.requests.labels("clip", "cancelled").inc()
        await self.wait(job)
        if stored:
            self._walks.delete(job.id)
        await self._save(job, self._erase)

    async def expire(self) -> NoReturn:
        while True:
            ended = sorted((job for job in self.jobs.values() if job.ended), key=lambda job: job.expires_at or 0)
            excess = sum(job.bytes for job in ended) - self._config.clip_storage_gb * 1e9
            for index, job in enumerate(ended):
                newer = len(ended) - 1 - index
                if (job.expires_at or 0) > time.time() and newer < MAX_KEPT and (excess <= 0 or not newer):
                    break
                excess -= job.bytes
                await self.delete(job)
            await asyncio.sleep(min(5, self._config.clip_ttl))

    async def stop(self) -> None:
        """Unfinished jobs stay stored, and run at the next start."""
        running = [(self.jobs.get(name), task) for name, (task, _) in self._running.items()]
        for _, task in running:
            task.cancel()
        await asyncio.gather(*(task for _, task in running), return_exceptions=True)
        for job, _ in running:
            if job is not None and job.status == "in_progress":
                job.attempts -= 1  # this one was not its fault
                await self._save(job, self._store.update)

    def close(self) -> None:
        self._thread.shutdown()
        self._store.close()

    def _make_folder(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def _erase(self, job: Job) -> None:
        self.path(job).unlink(missing_ok=True)  # first, since a full disk needs the room
        self._store.delete(job)

    def _launch(self, job: Job, request: Request | None, place: Place) -> None:
        def release(_: asyncio.Task) -> None:  # a callback, since a task cancelled before it starts runs no `finally`
            del self._running[job.id]
            self._admission.leave(place)

        task = asyncio.create_task(self._run(job, request, place))
        self._running[job.id] = task, place
        task.add_done_callback(release)

    async def _run(self, job: Job, request: Request | None, place: Place) -> None:
        try:
            await place.granted.wait()
            if request is None:
                request_id.set(job.id)
                request = await self._stored_request(job)
            await self._attempt(job, request, place)
        except Exception as error:
            refusal = storage_error(error, "clip") if isinstance(error, OSError | sqlite3.Error) else as_refusal(error)
            job.status, job.error = "failed", refusal.body()
        else:
            job.status, job.progress = "completed", 100
        job.completed_at, job.expires_at = int(time.time()), math.ceil(time.time() + self._config.clip_ttl)
        self._admission.leave(place)
        self._metrics.requests.labels("clip", job.status).inc()
        log.info("%s %s%s", job.id, job.status, f": {job.error['message']}" if job.error else "")
        await self._save(job, self._store.update)

    async def _stored_request(self, job: Job) -> Request:
        if not self._spec.answers_to(job.model) or parse_size(job.size).area > self._config.largest.area:
            raise Refusal(409, "model_changed", f"the server no longer runs {job.model} at {job.size}")
        return await self._disk(self._store.request, job, self._spec, self._config.largest)

    async def _attempt(self, job: Job, request: Request, place: Place) -> None:
        """After a fault it goes on from its last chunk."""
        seat = Seat(place, await asyncio.to_thread(Session, request, job.id))
        cause = "the server stopped"
        self._make_folder()  # again, in case someone has tidied it away
        async with Recording(job, seat, self._scheduler, self._walks, self.path(job)) as recording:
            while job.attempts < MAX_ATTEMPTS:
                try:
                    async with self._suspects if job.attempts >= SHARED_ATTEMPTS else nullcontext():
                        job.status, job.attempts, seat.fault = "in_progress", job.attempts + 1, None
                        await self._save(job, self._store.update)
                        return await recording.run()
                except RankError as error:
                    job.status, cause = "queued", str(error)
                    log.warning("%s lost attempt %d of %d: %s", job.id, job.attempts, MAX_ATTEMPTS, cause)
                    self._metrics.clip_retries.inc(job.attempts < MAX_ATTEMPTS)
        raise Refusal(500, "rank_failure", f"gave up after {MAX_ATTEMPTS} attempts; the last ended when {cause}")

    async def _save(self, job: Job, change: Callable[[Job], None]) -> None:
        try:
            await self._disk(change, job)
        except (sqlite3.Error, OSError) as error:
            log.warning("%s could not be saved: %s", job.id, error)

    def _disk(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Once asked for, it happens, even if the caller is cancelled."""
        return asyncio.shield(asyncio.get_running_loop().run_in_executor(self._thread, function, *args))
