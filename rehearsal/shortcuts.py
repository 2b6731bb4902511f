"""Fake tensors work out each result's shape slowly, and a warm-up asks the same question a million times."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch


def describe(value: Any, found: list[Tensor]) -> Hashable:
    """All that an operator's results can depend on. The tensors are added to `found`."""
    if isinstance(value, Tensor):
        found.append(value)
        return value.shape, value.stride(), value.dtype, getattr(value, "fake_device", None)
    if isinstance(value, list | tuple):
        return tuple([describe(item, found) for item in value])
    return type(value), value


class Layout(NamedTuple):
    """How to make a result again."""

    source: int | None  # the input whose memory it shares
    same: bool  # it is that input itself
    offset: int  # in bytes, from the source's
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, result: FakeTensor, inputs: list[Tensor]) -> "Layout":
        memory = result.untyped_storage()._cdata
        sharing = [index for index, tensor in enumerate(inputs) if tensor.untyped_storage()._cdata == memory]
        source = next((index for index in sharing if inputs[index] is result), sharing[0] if sharing else None)
        same = source is not None and inputs[source] is result
        offset = 0 if source is None else address(result) - address(inputs[source])
        return cls(source, same, offset, result.shape, result.stride(), result.dtype, result.fake_device)

    def make(self, mode: FakeTensorMode, inputs: list[Tensor]) -> Tensor:
        if self.source is not None and self.same:
            return inputs[self.source]
        with no_dispatch():
            meta = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
            if self.source is not None:
                source = inputs[self.source]
                start = (address(source) + self.offset) // self.dtype.itemsize
                meta.set_(source.untyped_storage(), start, self.shape, self.stride)
        return FakeTensor(mode, meta, self.device)


def address(tensor: Tensor) -> int:
    """In bytes, from the start of its allocation."""
    return tensor.storage_offset() * tensor.element_size()
