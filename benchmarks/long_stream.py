"""Do memory and time per chunk stay flat over 300 chunks on four ranks?

    python benchmarks/long_stream.py

It compares the first and last thirds of the steady chunks. On a GPU, time is the chunk's time. On a CPU, it is the CPU
time of the ranks and the front end, over that of a fixed sum done after each chunk: a shared machine's speed drifts.
The walk is counted apart from the front end, since it is meant to grow until it meets its bound.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.tools.bench.local import LocalBench
from worldreel.tools.bench.receipt import stage_ms

MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 1.10, 1.01


def fixed_sum_ms() -> float:
    started = time.thread_time()
    sum(number * number for number in range(300_000))
    return 1000 * (time.thread_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=str(Path(__file__).parents[1] / "tests/golden/checkpoint"))
    parser.add_argument("--size", default="64x32")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--chunks", type=int, default=300)
    args = parser.parse_args()
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        config = EngineConfig.checked(model=args.model, ranks=args.ranks, max_size=args.size, data_dir=folder)
        with closing(LocalEngine(config)) as engine:
            stream = LocalBench(engine, config.largest, 0, lambda frames: None)
            processes = [psutil.Process(), *map(psutil.Process, engine.with_ranks(lambda ranks: ranks.pids))]

            def cpu_ms() -> float:
                return 1000 * sum(sum(process.cpu_times()[:2]) for process in processes)

            for _ in range(args.chunks - len(stream.warm_up(held=False))):
                before = cpu_ms()
                (row,) = stream.chunks(1, held=False)
                spent_ms = cpu_ms() - before
                samples.append(
                    {
                        "chunk ms": stage_ms(row),
                        "CPU ms": spent_ms,
                        "CPU time in sums": spent_ms / fixed_sum_ms(),
                        "front end MB": (processes[0].memory_info().rss - stream.session.walk.nbytes) / 1e6,
                        "walk, kB": stream.session.walk.nbytes / 1e3,
                        **{f"rank {i} MB": rank["memory_bytes"] / 1e6 for i, rank in enumerate(row["ranks"])},
                    }
                )
    on_cpu, third, flat = stream.run.ready.device == "cpu", len(samples) // 3, True
    print(f"{args.chunks} chunks of {args.size} on {args.ranks} x {stream.run.ready.device_name}", end=", ")
    print(f"load {os.getloadavg()[0]:.1f}")
    for name in samples[0]:
        early, late = (statistics.fmean(one[name] for one in part) for part in (samples[:third], samples[-third:]))
        print(f"{name}: {early:.1f}, then {late:.1f} ({late / early - 1:+.1%})")
        if name == "front end MB":
            flat &= late <= early * MOST_MEMORY_GROWTH + 2  # SQLite's page cache fills up to 2 MB
        elif name.endswith("MB"):
            flat &= late <= early * MOST_MEMORY_GROWTH
        elif name == ("CPU time in sums" if on_cpu else "chunk ms"):
            flat &= late <= early * MOST_TIME_GROWTH
    print(f"{'PASS' if flat else 'FAIL'}: time may grow by 10%, and memory by 1%")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
