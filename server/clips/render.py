"""A clip's chunks into an MP4, each encoded while the next is made."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from worldreel.engine.driver.events import ChunkMade
from worldreel.engine.driver.session import Session
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.ledger.report import STAGES
from worldreel.server.clips.job import Job
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.video.mp4 import Mp4Writer


class Recording:
    """Leaving it before `close` has returned removes the unfinished file."""

    def __init__(self, job: Job, session: Session, metrics: Metrics, path: Path) -> None:
        self._job, self._session, self._metrics, self._path = job, session, metrics, path
        self._entries: list[LedgerEntry] = []
        self._started = time.monotonic()
        self._writer = Mp4Writer(path, *session.request.size, job.fps)
        self._thread = ThreadPoolExecutor(1, "clip")  # one thread, so that an abort waits for the write in progress

    async def write(self, chunk: ChunkMade) -> None:
        session, job = self._session, self._job
        started_s = session.clock()
        await asyncio.wrap_future(self._thread.submit(lambda: self._writer.write(chunk.frames())))
        row = session.delivered(chunk.entry, encode_ms=1000 * (session.clock() - started_s))
        self._metrics.observe_delivery(row, "clip")
        self._entries.append(chunk.entry)
        job.progress = min(99, 100 * session.frames_before(chunk.index + 1) // job.num_frames)

    async def close(self) -> None:
        """Finish the file, and note in the job what it took."""
        job, rows = self._job, [entry.row for entry in self._entries]
        await asyncio.wrap_future(self._thread.submit(self._writer.close))
        job.bytes, job.inference_time_s = self._path.stat().st_size, time.monotonic() - self._started
        job.stage_durations = {
            stage.removesuffix("_ms"): sum(getattr(row, stage) or 0 for row in rows) / 1000 for stage in STAGES
        }
        peaks = (rank["peak_memory_bytes"] / 2**20 for row in rows for rank in row.ranks)
        job.peak_memory_mb = max(peaks, default=None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        aborted = asyncio.wrap_future(self._thread.submit(self._writer.abort))  # does nothing after `close`
        self._thread.shutdown(wait=False)
        await asyncio.shield(asyncio.gather(aborted, return_exceptions=True))
