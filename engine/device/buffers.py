"""Device memory whose addresses outlive a stream, as CUDA graphs need."""

import math
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor


class Buffers:
    """Named tensors. The same name and shape always give the same memory, with whatever was left in it.

    A name keeps its allocation for good, and a larger request gets memory of its own, which lasts until `trim`.
    Only while `growing`, which a warm-up is before it records anything, does a larger request replace it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.growing = device, False
        self._home: dict[Hashable, Tensor] = {}
        self._spill: dict[Hashable, Tensor] = {}
        self._latest: dict[Hashable, Tensor] = {}  # what each name last gave, since `trim`

    def get(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        count = math.prod(shape)
        self._latest.pop(name, None)
        store = self._spill if name in self._home and len(self._home[name]) < count and not self.growing else self._home
        if name not in store or len(store[name]) < count:
            store.pop(name, None)  # first, so that the old and the new need not both fit
            if self.growing:  # cut from a freed activation's memory, it would strand the rest of that for good
                torch.cuda.empty_cache()
            store[name] = torch.empty(count, dtype=dtype, device=self.device)
        self._latest[name] = store[name][:count].view(*shape)
        return self._latest[name]

    def put(self, name: Hashable, value: Tensor) -> Tensor:
        """Copy a tensor in without waiting for the device."""
        return self.get(name, value.shape, value.dtype).copy_(self.stage(value), non_blocking=True)

    def stage(self, value: Tensor) -> Tensor:
        """A copy to a GPU is only asynchronous from pinned memory."""
        return value.contiguous().pin_memory() if self.device.type == "cuda" and value.is_cpu else value

    def tensors(self) -> list[Tensor]:
        """All the memory that is held."""
        return [*self._home.values(), *self._spill.values()]

    def allocate_like(self, other: "Buffers") -> None:
        for name, tensor in other._home.items():
            self.get(name, tensor.shape, tensor.dtype)

    def contents(self) -> dict[Hashable, Tensor]:
        """Every tensor. A replayed graph uses some without asking for them, so one that was not asked for is whole."""
        return {name: self._latest.get(name, whole) for name, whole in self._home.items()}

    def copy_from(self, other: "Buffers") -> None:
        for name, tensor in other.contents().items():
            self.get(name, tensor.shape, tensor.dtype).copy_(tensor)

    def free(self, names: Iterable[Hashable]) -> None:
        """Only where no graph has been recorded, since these names will get new addresses."""
        for name in names:
            for store in (self._home, self._spill, self._latest):
                store.pop(name, None)

    def trim(self) -> None:
        self._spill.clear()
        self._latest.clear()
