"""What walks cost: a restore against the walk's length, a fork against a chunk, and keeping history.

python benchmarks/walks.py
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import worldreel
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.driver.session import Session
from worldreel.engine.inputs.request import make_request
from worldreel.server.config import ServerConfig
from worldreel.server.walks.store import Walks

REAL_TIME_CHUNK_MS = 750


def median_ms(work: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def restore_and_fork(folder: Path, lengths: list[int]) -> None:
    with worldreel.Engine("demo", data_dir=folder, max_streams=2) as engine, engine.stream(seed=1) as stream:
        stream.hold("wl")
        for chunk in range(1, max(lengths) + 1):
            next(stream)
            if chunk in lengths:
                stream.save(folder / f"{chunk}.walk")

        def go_on(source: Callable[[], worldreel.stream.Stream]) -> None:
            with source() as other:
                next(other)

        def alone() -> None:
            next(stream)
            engine._engine.finish()  # as closing the other streams does

        chunk_ms = median_ms(alone, 15)
        print(f"a chunk: {chunk_ms:.0f} ms")
        print(f"a fork into a free slot: {median_ms(lambda: go_on(stream.fork), 15) - chunk_ms:.0f} ms more")
        for length in lengths:
            file = folder / f"{length}.walk"
            ms = median_ms(lambda file=file: go_on(lambda: engine.stream(walk=file))) - chunk_ms  # type: ignore[misc]
            print(f"opening and restoring {length} chunks ({file.stat().st_size / 1e6:.1f} MB): {ms:.0f} ms more")


async def history(folder: Path, chunks: int = 400) -> None:
    """The front end's share at 832x480, past the bound on latents, for a stream that must outlive a restart."""
    config = ServerConfig(model="random:14b", data_dir=folder)
    spec = find_model(config)
    session = Session(make_request(spec, config.largest, prompt=None, image=None, size="832x480", endless=True))
    walks, received = Walks(config, spec), memoryview(np.random.bytes(session.walk.origin.state_bytes))
    walks.keep(session, notes={})
    await walks.written(session)
    started = time.process_time()
    for chunk in range(chunks):
        session.plan(chunk)
        await walks.written(session)
        session.record(chunk, bytes(received))
    ms = 1000 * (time.process_time() - started) / chunks
    disk = sum(file.stat().st_size for file in (folder / "walks").iterdir())
    print(f"history at 832x480: {ms:.1f} ms of CPU a chunk, {100 * ms / REAL_TIME_CHUNK_MS:.2f}% of real time")
    print(f"after {chunks} chunks: {session.walk.nbytes / 2**20:.0f} MiB in memory, {disk / 2**20:.0f} MiB on disk")
    walks.end(session, resumable=True)
    walks.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[100, 1000])
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(history(Path(folder)))
        restore_and_fork(Path(folder), parser.parse_args().lengths)


if __name__ == "__main__":
    main()
