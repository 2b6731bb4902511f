"""What a step of many environments on few slots costs, against the same steps of one environment.

OMP_NUM_THREADS=1 python benchmarks/vector_env.py

One world is played up to just before each chunk that is measured. Every member then goes on from there with a seed of
its own, so each has its own state. The single environment takes the same seeds, one after the other.
"""

import argparse
import tempfile
import time
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
import psutil

ID = "worldreel.gym:Worldreel-v0"
FORWARD = np.float32([1, 0, 0, 0])


def clocks() -> np.ndarray:
    """Wall seconds, and the CPU seconds of this process and its ranks."""
    processes = [psutil.Process(), *psutil.Process().children()]
    return np.array([time.perf_counter(), sum(sum(process.cpu_times()[:2]) for process in processes)])


def time_steps(env: Any, action: np.ndarray, snapshot: object, seed: int, steps: int) -> np.ndarray:
    env.reset(seed=seed, options={"snapshot": snapshot})
    env.step(action)  # which takes up the snapshot's state
    started = clocks()
    for _ in range(steps):
        env.step(action)
    return (clocks() - started) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--members", type=int, default=16)
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--chunks", type=int, nargs="+", default=[5, 100], help="where the measured steps begin")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--park-memory-gb", type=float, default=4)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        options = {"model": given.model, "max_streams": given.slots, "park_memory_gb": given.park_memory_gb}
        one = gymnasium.make(ID, data_dir=folder, **options)
        many = gymnasium.make_vec(ID, given.members, "vector_entry_point", data_dir=folder, **options)
        with one, closing(many):
            one.reset(seed=1)
            snapshots = {}
            for next_chunk in range(2, max(given.chunks)):
                one.step(FORWARD)
                if next_chunk + 1 in given.chunks:
                    snapshots[next_chunk + 1] = one.unwrapped.snapshot()  # type: ignore[attr-defined]
            for chunk, snapshot in snapshots.items():
                alone = sum(time_steps(one, FORWARD, snapshot, seed, given.steps) for seed in range(given.members))
                together = time_steps(many, np.tile(FORWARD, (given.members, 1)), snapshot, 0, given.steps)
                for name, single, vector in zip(("wall", "CPU"), alone, together, strict=True):
                    times = f"{given.members} single steps {single:.2f} s, a step of all {vector:.2f} s"
                    print(f"chunk {chunk}, {name} time: {times}: {vector / single:.2f}x")
            print(f"rank processes: {len(psutil.Process().children())}, of which the single environment has one")


if __name__ == "__main__":
    main()
