"""Timing for the benchmarks that call a model directly."""

import statistics
import time
from collections.abc import Callable

import torch


def median_ms(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """Wall time, up to the end of the device's work."""
    wait, times = torch.cuda.synchronize if device.type == "cuda" else lambda: None, []
    for _ in range(repeats):
        wait()
        started = time.perf_counter()
        work()
        wait()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def in_turns(works: dict, rounds: int) -> dict:
    """The mean seconds of CPU time of each. Medians would come from different moments of a machine that drifts."""
    times: dict = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            started = time.process_time()
            work()
            times[name].append(time.process_time() - started)
    return {name: statistics.fmean(seconds) for name, seconds in times.items()}
