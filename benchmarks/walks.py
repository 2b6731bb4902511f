"""What walks cost: a restore against the walk's length, and a fork against a chunk.

python benchmarks/walks.py
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import worldreel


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[100, 1000])
    with tempfile.TemporaryDirectory() as folder:
        restore_and_fork(Path(folder), parser.parse_args().lengths)


if __name__ == "__main__":
    main()
