"""What one of torch's operators launches on a card, from its arguments and results."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from rehearsal.tape import Launch

NUMBER_TYPES = {torch.float32: "tf32", torch.bfloat16: "bf16", torch.float16: "bf16", torch.float8_e4m3fn: "fp8"}
MATMULS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "_addmm_activation": 1}  # which input has the rows
OVERWRITING = ("copy_", "zero_", "fill_", "normal_")


def on_card(values: Any) -> Iterator[FakeTensor]:
    """The card's tensors among nested arguments or results."""
    if isinstance(values, FakeTensor):
        if values.fake_device.type == "cuda":
            yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from on_card(value)


def footprint(tensor: Tensor) -> int:
    """Bytes, counting an expanded axis once."""
    lengths = (length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(lengths) * tensor.element_size()


def reads_on_host(operator: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the host has to wait for the card's value of a tensor."""
    name = operator.overloadpacket.__name__
    if name == "_to_copy":
        to_host = torch.device(kwargs.get("device") or "cuda").type == "cpu"
        return to_host and args[0].is_cuda and not kwargs.get("non_blocking")
    if name == "copy_":
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return args[0].is_cpu and isinstance(args[1], Tensor) and args[1].is_cuda and not non_blocking
    return name in ("_local_scalar_dense", "equal", "nonzero") and args[0].is_cuda


def launches(operator: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> list[Launch]:
    name = operator.overloadpacket.__name__
    unread = name in OVERWRITING or name.endswith("_like") or name.startswith("new_")
    inputs = list(on_card([*args[unread:], *(value for key, value in kwargs.items() if key != "out")]))
    outputs = list(on_card(result))
    if operator.is_view or "empty" in name or not inputs + outputs:
        return []
    traffic = sum(map(footprint, inputs + outputs))
    if name == "index_copy_":  # it writes only the rows that it is given
        traffic = 2 * footprint(inputs[-1])
    if name in MATMULS:
        x = inputs[MATMULS[name]]
        flops = 2 * outputs[0].numel() * x.shape[-1]
        return [Launch(name, "linear", traffic, flops, NUMBER_TYPES[x.dtype], x.shape[-2])]
    if name == "convolution":
        x, weight, *bias = inputs
        transposed = args[6]
        flops = 2 * (x if transposed else result).numel() * math.prod(weight.shape[1:])
        added = [Launch("convolution bias", "pass", 2 * result.nbytes) for _ in bias]  # torch does it, after cuDNN
        return [Launch(name, "conv", traffic, flops, NUMBER_TYPES[x.dtype]), *added]
    if "attention" in name or "flash_attn" in name:
        q, k = inputs[:2]
        flops = 4 * q.numel() * k.shape[1 if "flash_attn" in name else -2]
        parts = sum(map(footprint, outputs[2:])) if "flash_attn" in name else 0  # written, and read to be merged
        merge = [Launch("merge attention's parts", "pass", 2 * parts)] if parts else []
        return [Launch(name, "attention", traffic - parts, flops, NUMBER_TYPES[q.dtype]), *merge]
    return [Launch(name, "pass", traffic)]
