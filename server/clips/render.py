"""One attempt at a clip: chunks from the ranks into an MP4, each encoded while the next is made."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from worldreel.engine.driver.session import Chunk
from worldreel.engine.ledger.report import STAGES
from worldreel.engine.ledger.rows import Row
from worldreel.server.clips.store import Job
from worldreel.server.schedule.scheduler import Scheduler
from worldreel.server.schedule.turns import Seat
from worldreel.server.video.mp4 import Mp4Writer


async def render(job: Job, seat: Seat, scheduler: Scheduler, path: Path) -> None:
    session, loop, started = seat.session, asyncio.get_running_loop(), time.monotonic()
    rows: list[Row] = []
    writer = Mp4Writer(path, *session.request.size, job.fps)
    thread = ThreadPoolExecutor(1, "clip")  # one thread, so that an abort waits for the write in progress

    async def encode(chunk: Chunk) -> None:
        before = session.clock()
        await loop.run_in_executor(thread, writer.write, chunk.frames)
        chunk.row.encode_ms = 1000 * (session.clock() - before)
        scheduler.delivered(seat, chunk.row)
        rows.append(chunk.row)
        job.progress = min(99, 100 * session.frames_before(len(rows)) // job.num_frames)

    # Not a TaskGroup, which forgets that it was cancelled if a task fails just then: a deleted clip would be retried.
    encoding = asyncio.create_task(asyncio.sleep(0))
    try:
        while not session.finished:
            chunk = await scheduler.chunk(seat)
            await encoding
            encoding = asyncio.create_task(encode(chunk))
        await encoding
        await loop.run_in_executor(thread, writer.close)
    finally:
        encoding.cancel()
        aborted = loop.run_in_executor(thread, writer.abort)  # does nothing after `close`
        thread.shutdown(wait=False)
        await asyncio.shield(asyncio.gather(encoding, aborted, return_exceptions=True))
    await seat.committed.wait()
    job.bytes, job.inference_time_s = path.stat().st_size, time.monotonic() - started
    job.stage_durations = {
        stage.removesuffix("_ms"): sum(getattr(row, stage) or 0 for row in rows) / 1000 for stage in STAGES
    }
    job.peak_memory_mb = max((rank["peak_memory_bytes"] / 2**20 for row in rows for rank in row.ranks), default=None)
