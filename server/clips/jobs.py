"""What clients do with clips, on any replica: submit, find, wait for and delete them."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.request import Request
from worldreel.server import context
from worldreel.server.access.callers import Caller
from worldreel.server.access.limits import Limits, Newcomer
from worldreel.server.clips.job import Job
from worldreel.server.clips.runner import ClipRunner
from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.record import sessions
from worldreel.server.record.database import PATIENCE_S
from worldreel.server.record.outage import Away, DiskFailure, StorageFailure
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State
from worldreel.server.record.walks import clip_key
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.queue import Queue

log = logging.getLogger("worldreel.clips")

STORE_S = 60  # for a clip's start, which may be a walk of 400 MiB
POLL_S = 0.25
MAX_NAMED_ACTIONS = 16_000  # characters. A job is stored again as it progresses, and its walk has every move anyway


class Clips:
    def __init__(self, records: Records, queue: Queue, limits: Limits, runner: ClipRunner, metrics: Metrics) -> None:
        self._config, self._records, self._database = records.config, records, records.database
        self._queue, self._limits, self._runner, self._metrics = queue, limits, runner, metrics

    async def submit(self, caller: Caller, request: Request, fps: int, listed: bool) -> Job:
        """Returns when the clip would outlast this replica. Unless `listed`, it is for one client that waits here."""
        assert request.frames is not None
        if request.frames > self._config.max_frames:
            raise InputError(f"{request.frames} frames is over the limit of {self._config.max_frames}", "num_frames")
        actions = request.options.actions
        job = Job(
            id=f"{'video' if listed else 'sync'}_{time.time_ns():016x}{secrets.token_hex(8)}{self._config.id_suffix}",
            model=self._runner.spec.name,
            prompt=request.prompt.text,
            size=str(request.size),
            num_frames=request.frames,
            fps=fps,
            seed=request.seed,
            actions=actions if len(actions or "") <= MAX_NAMED_ACTIONS else None,
            created_at=int(time.time()),
            warnings=list(request.warnings),
            **request.report(),
        )
        session = await asyncio.to_thread(Session, request, job.id)
        await self._limits.admit(caller, Newcomer(job.id, "clip", request.frames), await self._queue.check_room())
        # It is this replica's work until its start is stored, and only then joins the queue.
        values = {"kind": "clip", "details": vars(job), "request_id": context.request_id.get(), **caller.columns}
        recorder = self._records.begin(session, waits_for_latents=True, state=State.RUNNING, **values)
        owner = None if listed else self._records.lease.id  # so that it ends if this replica is lost
        try:
            await recorder.started(STORE_S)
            recorder.update(state=State.QUEUED, movable=True, listed=listed, owner=owner)
            if not await recorder.flush(PATIENCE_S):
                raise recorder.failure or Away("database")
            await self._database.sync()
        finally:
            self._records.abandon(recorder)
        self._queue.added()
        context.session_id.set(job.id)
        log.info("%s accepted: %d frames of %s", job.id, job.num_frames, job.size)
        return job

    async def find(self, job_id: str) -> Job | None:
        """A listed clip."""
        if job_id.startswith("video_") and (job := await self._runner.find(job_id)) is not None:
            return job
        row = await self._database.run(sessions.find, job_id)
        return Job.of(row) if row is not None and row.listed else None

    async def page(self, user: str | None, after: str | None, limit: int, newest_first: bool) -> list[Job]:
        rows = await self._database.run(sessions.listed_clips, user, after, limit, newest_first)
        return [await self._runner.find(row.id) or Job.of(row) for row in rows]

    async def with_content(self, user: str | None, content: bytes) -> Job | None:
        """The newest listed clip whose MP4 is this."""
        for row in await self._database.run(sessions.clips_of_size, user, len(content)):
            with suppress(FileNotFoundError):
                if await self._records.store.get(clip_key(row.id)) == content:
                    return Job.of(row)
        return None

    async def positions(self, jobs: list[Job]) -> dict[str, int]:
        queued = [job.id for job in jobs if job.status == "queued"]
        with suppress(StorageFailure):  # a clip that has just been accepted must be reported whatever happens
            return await self._database.run(sessions.queue_positions, queued) if queued else {}
        return {}

    async def wait(self, job: Job) -> Job:
        """Until it has ended, on whichever replica."""
        while not self._runner.stopped:
            if (ended := await self._runner.outcome(job.id)) is not None:
                return ended
            with suppress(StorageFailure):
                row = await self._database.run(sessions.find, job.id)
                if row is None or row.details is None:
                    break
                if (found := Job.of(row)).ended:
                    return found
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self._runner.next_start()
        raise shutting_down()

    async def delete(self, job: Job) -> None:
        """Stop a listed clip, and remove it with its walk."""
        try:
            await self._records.end(job.id, 0, listed=False, walk_bytes=None)
        except DiskFailure:  # removing its files makes room
            await self._stop(job)
            return await self._records.erase(job.id)
        await self._stop(job)
        with suppress(StorageFailure):  # it has expired, so the next sweep tries again
            await self._records.erase(job.id)

    async def end(self, row: sessions.Row, why: Refusal) -> None:
        """Stop an unfinished clip, which then counts as failed."""
        if row.details is None:  # it is only just being accepted
            return await self._records.end(row.id, 0)
        job, keep_s = Job.of(row), self._config.clip_ttl if row.listed else self._config.walk_ttl
        times = {"completed_at": int(time.time()), "expires_at": int(time.time() + keep_s)}
        await self._records.end(job.id, keep_s, details=vars(job) | times | {"status": "failed", "error": why.body()})
        await self._stop(job)

    async def discard(self, job: Job) -> None:
        """The client of an unlisted clip has it, or has left. Its walk stays for a while."""
        with suppress(StorageFailure):
            if not job.ended:
                await self._records.end(job.id, self._config.walk_ttl)
                await self._stop(job)
            await self._records.store.delete(clip_key(job.id))

    async def _stop(self, job: Job) -> None:
        self._metrics.requests.labels("clip", "cancelled").inc(not job.ended)
        await self._runner.cancel(job.id)
        self._queue.wake()
