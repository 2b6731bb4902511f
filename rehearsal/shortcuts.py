"""Fake tensors work out each result's shape slowly, and a warm-up asks the same questions over and over."""

from collections.abc import Hashable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.utils._mode_utils import no_dispatch


def describe(value: Any, found: list[Tensor]) -> Hashable:
    """All that an operator's results can depend on. The tensors are added to `found`."""
    if isinstance(value, Tensor):
        found.append(value)
        return value.shape, value.stride(), value.dtype, getattr(value, "fake_device", None)
    if isinstance(value, list | tuple):
        return tuple([describe(item, found) for item in value])
    return type(value), value


@cache
def attributes(mode: FakeTensorMode, device: torch.device) -> dict[str, Any]:
    with no_dispatch():
        return vars(FakeTensor(mode, torch.empty(0, device="meta"), device))


def fake(mode: FakeTensorMode, meta: Tensor, device: torch.device) -> FakeTensor:
    """`FakeTensor(...)` without its checks."""
    tensor = Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device)
    vars(tensor).update(attributes(mode, device))
    return tensor


def view(mode: FakeTensorMode, operator: Any, args: Any, kwargs: Any) -> Any:
    """Torch's own code for a view needs no values."""
    with in_kernel_invocation_manager(mode):
        result = operator(*args, **kwargs)
    if isinstance(result, Tensor):
        return result if result is args[0] else fake(mode, result, args[0].fake_device)
    return [fake(mode, part, args[0].fake_device) for part in result]


class Layout(NamedTuple):
    """How to make an operator's result again."""

    written: int | None  # the input that it is, if the operator works in place
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, result: FakeTensor, inputs: list[Tensor]) -> "Layout":
        written = next((index for index, tensor in enumerate(inputs) if tensor is result), None)
        return cls(written, result.shape, result.stride(), result.dtype, result.fake_device)

    def make(self, mode: FakeTensorMode, inputs: list[Tensor]) -> Tensor:
        if self.written is not None:
            return inputs[self.written]
        with no_dispatch():
            meta = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")
        return fake(mode, meta, self.device)
