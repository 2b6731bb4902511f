"""Stage times that do not stop the device: on CUDA they are events, read after the fact."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class HostEvent:
    """The part of a CUDA event that `Stopwatch` uses."""

    def record(self) -> None:
        self.at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1000 * (end.at - self.at)


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._stages: dict[str, tuple] = {}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start, end = (torch.cuda.Event(enable_timing=True) if self._cuda else HostEvent() for _ in range(2))
        with torch.profiler.record_function(f"worldreel.{name}"):
            start.record()
            yield
            end.record()
        self._stages[name] = start, end

    def read(self, *names: str) -> dict[str, float]:
        """Milliseconds. Waits for these stages, but not for work queued behind them."""
        times = {}
        for name in names:
            start, end = self._stages[name]
            end.synchronize()
            times[name] = start.elapsed_time(end)
        return times
