"""Device memory whose addresses outlive a stream, as CUDA graphs need."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor


class Buffers:
    """Named tensors. The same name and shape always give the same memory, with whatever was left in it.

    A name keeps its first allocation for good; on CUDA that is made by the warm-up, at the largest size. A larger
    request gets memory of its own, which lasts until `trim`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._home: dict[Hashable, Tensor] = {}
        self._spill: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        count = math.prod(shape)
        store = self._spill if name in self._home and len(self._home[name]) < count else self._home
        if name not in store or len(store[name]) < count:
            store[name] = torch.empty(count, dtype=dtype, device=self.device)
        return store[name][:count].view(*shape)

    def put(self, name: Hashable, value: Tensor) -> Tensor:
        """Copy a tensor in without waiting for the device."""
        return self.get(name, value.shape, value.dtype).copy_(self.stage(value), non_blocking=True)

    def stage(self, value: Tensor) -> Tensor:
        """A copy to a GPU is only asynchronous from pinned memory."""
        return value.contiguous().pin_memory() if self.device.type == "cuda" and value.is_cpu else value

    def trim(self) -> None:
        self._spill.clear()
