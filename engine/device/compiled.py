"""Functions of a block that are compiled once, for all blocks and picture sizes."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
# Left to its defaults, Inductor writes a norm's fp32 result to memory between finding a row's FP8 scale and using it.
OPTIONS: dict[str, Any] = {"realize_reads_threshold": 5, "realize_opcount_threshold": 60}


def compiled(function: Callable[..., Result], token_dims: dict[int, int]) -> Callable[..., Result]:
    """`token_dims` says which axis of which argument counts tokens."""
    traced = torch.compile(function, fullgraph=True, dynamic=False, options=OPTIONS)

    def call(*args: Any) -> Result:
        for index, dim in token_dims.items():
            if args[index] is not None:
                torch._dynamo.maybe_mark_dynamic(args[index], dim)
        return traced(*args)

    return call
