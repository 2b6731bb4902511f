"""A clip's chunks, from the ranks into an MP4, each encoded while the next is made."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from worldreel.engine.driver.session import MadeChunk
from worldreel.engine.ledger.report import STAGES
from worldreel.engine.ledger.rows import Row
from worldreel.server.clips.store import Job
from worldreel.server.schedule.scheduler import Scheduler
from worldreel.server.schedule.turns import Seat
from worldreel.server.video.mp4 import Mp4Writer
from worldreel.server.walks.store import Walks


class Recording:
    """Leaving it before `run` has returned removes the unfinished file."""

    def __init__(self, job: Job, seat: Seat, scheduler: Scheduler, walks: Walks, path: Path) -> None:
        self._job, self._seat, self._scheduler, self._walks, self._path = job, seat, scheduler, walks, path
        self._rows: list[Row] = []
        self._started = time.monotonic()
        self._writer = Mp4Writer(path, *seat.session.request.size, job.fps)
        self._thread = ThreadPoolExecutor(1, "clip")  # one thread, so that an abort waits for the write in progress
        # Not a TaskGroup, which forgets that it was cancelled if a task fails just then: a deleted clip would go on.
        self._encoding = asyncio.create_task(asyncio.sleep(0))

    async def run(self) -> None:
        """May be called again after a `RankError`."""
        job, seat, rows = self._job, self._seat, self._rows
        while not seat.session.finished:
            chunk = await self._scheduler.chunk(seat)
            await self._encoding
            self._encoding = asyncio.create_task(self._encode(chunk))
        await self._encoding
        await asyncio.wrap_future(self._thread.submit(self._writer.close))
        await seat.committed.wait()
        job.bytes, job.inference_time_s = self._path.stat().st_size, time.monotonic() - self._started
        job.stage_durations = {
            stage.removesuffix("_ms"): sum(getattr(row, stage) or 0 for row in rows) / 1000 for stage in STAGES
        }
        peaks = (rank["peak_memory_bytes"] / 2**20 for row in rows for rank in row.ranks)
        job.peak_memory_mb = max(peaks, default=None)

    async def _encode(self, chunk: MadeChunk) -> None:
        session, job = self._seat.session, self._job
        before = session.clock()
        await asyncio.wrap_future(self._thread.submit(lambda: self._writer.write(chunk.frames)))
        chunk.row.encode_ms = 1000 * (session.clock() - before)
        self._scheduler.delivered(self._seat, chunk.row)
        self._rows.append(chunk.row)
        job.progress = min(99, 100 * session.frames_before(len(self._rows)) // job.num_frames)

    async def __aenter__(self) -> Self:
        self._walks.keep(self._seat.session)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._walks.end(self._seat.session)
        self._encoding.cancel()
        aborted = asyncio.wrap_future(self._thread.submit(self._writer.abort))  # does nothing after `close`
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.gather(self._encoding, aborted, return_exceptions=True))
