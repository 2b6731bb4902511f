"""CUDA graphs, recorded during warm-up and only replayed after it."""

from collections.abc import Callable, Hashable

import torch

Launches = Callable[[], object]


def cuda_recorder() -> Callable[[Launches], Launches]:
    pool = torch.cuda.graph_pool_handle()  # shared: graphs never overlap, and leave their results in `Buffers`

    def record(work: Launches) -> Launches:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):  # NCCL's watchdog is a thread
            work()
        return graph.replay

    return record


class Graphs:
    def __init__(self) -> None:
        self.recorder: Callable[[Launches], Launches] | None = None
        self._replays: dict[Hashable, Launches] = {}

    def __len__(self) -> int:
        return len(self._replays)

    def has(self, key: Hashable) -> bool:
        return key in self._replays

    def run(self, key: Hashable, work: Launches) -> None:
        """`work` may touch only weights and `Buffers`, and `key` must hold every Python value that it depends on."""
        if key in self._replays:
            self._replays[key]()
            return
        work()  # also compiles and tunes, which a recording may not
        if self.recorder is not None:
            self._replays[key] = self.recorder(work)
