"""Do memory and time per chunk stay flat over 300 chunks on four ranks?

    python benchmarks/long_stream.py

It compares the first and last thirds of the steady chunks. On a CPU, time is the CPU time of the ranks and the front
end, which other load hardly changes; on a GPU it is the chunk's time.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.tools.bench.local import LocalBench
from worldreel.tools.bench.receipt import stage_ms

MOST_TIME_GROWTH, MOST_MEMORY_GROWTH = 1.10, 1.01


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
            processes = [psutil.Process(), *map(psutil.Process, stream.ranks.pids)]

            def cpu_ms() -> float:
                return 1000 * sum(sum(process.cpu_times()[:2]) for process in processes)

            for _ in range(args.chunks - len(stream.warm_up(held=False))):
                before = cpu_ms()
                (row,) = stream.chunks(1, held=False)
                samples.append(
                    {
                        "chunk ms": stage_ms(row),
                        "CPU ms": cpu_ms() - before,
                        "front end MB": processes[0].memory_info().rss / 1e6,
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
        elif name == ("CPU ms" if on_cpu else "chunk ms"):
            flat &= late <= early * MOST_TIME_GROWTH
    print(f"{'PASS' if flat else 'FAIL'}: time may grow by 10%, and memory by 1%")
    sys.exit(not flat)


if __name__ == "__main__":
    main()
