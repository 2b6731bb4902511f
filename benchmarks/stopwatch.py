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
