"""What storing adds to a real-time chunk of the 14B at 832x480, and what a bucket that hangs costs in memory.

    python benchmarks/fleet_storing.py

No ranks run. The server's own recorder gets a chunk's inputs and latents every 0.75 s, as it would from the manager.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.proxy import Proxy
from tests.services import S3, PostgreSQL
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.driver.session import Session
from worldreel.engine.heap import map_large_blocks
from worldreel.engine.inputs.request import make_request
from worldreel.server.config import ServerConfig
from worldreel.server.record import sessions, walks
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State

CHUNK_S, CHUNKS, IDLE_S = 0.75, 24, 6
DENOISE_S = 0.2  # from a chunk's inputs to its first frames, and under half of the quickest projected chunk
DELAY_S = 0.05  # added to each round trip


def delaying_proxy(url: str, pipe: Connection) -> None:
    """In a process of its own, so that its CPU time is not counted. It goes silent when it is told to."""
    with Proxy(url, delay_s=DELAY_S / 2) as proxy:
        pipe.send(proxy.url)
        proxy.silent = pipe.recv()
        signal.pause()


@asynccontextmanager
async def replica(**options: str) -> AsyncIterator[Records]:
    with tempfile.TemporaryDirectory() as folder:
        records = Records(ServerConfig(model="random:14b", data_dir=folder, **options), "", "")
        await records.renew(1)
        lease = asyncio.create_task(records.keep_lease(lambda: 1, lambda _: None))
        yield records
        lease.cancel()
        await records.leave()
        records.database.close()


def begin(records: Records) -> Recorder:
    config = records.config
    request = make_request(find_model(config), config.largest, prompt=None, image=None, size="832x480", endless=True)
    return records.begin(Session(request), waits_for_latents=False, kind="stream", state=State.RUNNING)


async def make_chunk(recorder: Recorder, latents: memoryview, denoise_s: float = 0) -> float:
    """Returns how long its frames waited for the database."""
    session = recorder.session
    session.plan(chunk := session.walk.chunks)
    recorder.update()  # as a live stream does at each plan
    await asyncio.sleep(denoise_s)
    session.record(chunk, bytes(latents))
    started = time.perf_counter()
    assert await recorder.keep_inputs(chunk, wait=True)
    return time.perf_counter() - started


async def cost(name: str, **options: str) -> None:
    async with replica(**options) as records:
        await (recorder := begin(records)).started(60)
        latents = memoryview(np.random.bytes(recorder.session.walk.origin.state_bytes))
        started_s = time.process_time()
        await asyncio.sleep(IDLE_S)  # the lease costs the same with no stream
        idle_share = (time.process_time() - started_s) / IDLE_S

        started_s, waits = time.process_time(), []
        for _ in range(CHUNKS):
            waits.append(await make_chunk(recorder, latents, DENOISE_S))
            await asyncio.sleep(CHUNK_S - DENOISE_S)
        assert await recorder.flush(60)
        share = (time.process_time() - started_s) / (CHUNKS * CHUNK_S) - idle_share
        keys = [key for key in await records.store.keys(walks.folder_key(recorder.id)) if "latents" in key]
        assert sum([await records.store.size(key) for key in keys]) == CHUNKS * len(latents)
    print(
        f"{name}: frames wait at most {1000 * max(waits):.2f} ms; {1000 * share * CHUNK_S:.1f} ms of CPU a chunk "
        f"({share:.2%} of a core, and {idle_share:.2%} for the lease); {len(keys)} objects for {CHUNKS} chunks",
        flush=True,
    )


async def memory(proxy: Connection, **options: str) -> None:
    """Streams of 300 chunks follow each other, and none of their latents reaches the bucket."""
    async with replica(**options) as records:
        proxy.send(True)
        before = psutil.Process().memory_info().rss
        for number in range(1, 7):
            recorder = begin(records)
            latents = memoryview(np.random.bytes(recorder.session.walk.origin.state_bytes))
            for _ in range(300):
                await make_chunk(recorder, latents)
            records.close(recorder, **sessions.ending(60))
            grown = psutil.Process().memory_info().rss - before
            print(f"a bucket that hangs, after {number} streams: {grown / 2**20:.0f} MiB more memory", flush=True)


def main() -> None:
    map_large_blocks()  # as the server does
    asyncio.run(cost("SQLite and a folder"))
    with PostgreSQL() as postgresql, S3() as s3:
        fleet = {"database": postgresql.url(), "store": "s3://worldreel/storing"}
        os.environ |= s3.variables()
        asyncio.run(cost("PostgreSQL and S3", **fleet))
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=delaying_proxy, args=(s3.url, theirs), daemon=True).start()
        os.environ |= s3.variables(ours.recv())
        asyncio.run(cost(f"the same, {1000 * DELAY_S:.0f} ms from the bucket", **fleet))
        asyncio.run(memory(ours, **fleet))


if __name__ == "__main__":
    main()
