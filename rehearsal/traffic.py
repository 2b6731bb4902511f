"""The bytes that one of our Triton kernels moves, from running a sample of its programs in Triton's interpreter.

Its arguments do not tell, since a kernel may touch a corner of one, or both read and write it. The interpreter leaves
Triton unable to compile, so this comes last in a process.
"""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, mangle_type

from rehearsal.cuda import replace

ADDRESS_BITS = 48  # each argument gets this much address space, so that an address says whose it is
SAMPLES = 5  # along each axis of the grid


class Pointer(NamedTuple):
    dtype: torch.dtype
    footprint: int


def kernel_traffic(function: Callable, grid: tuple[int, ...], arguments: tuple[tuple[str, Any], ...]) -> int:
    touched: Counter[tuple[str, int]] = Counter()

    def note(direction: str, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            width = pointers.get_element_ty().primitive_bitwidth // 8
            touched[direction, int(addresses[0]) >> ADDRESS_BITS] += len(np.unique(addresses)) * width

    def load(pointers: Any, mask: Any, *rest: Any) -> interpreter.TensorHandle:
        note("read", pointers, mask)
        kind = pointers.get_element_ty()
        return interpreter.TensorHandle(np.zeros(pointers.data.shape, interpreter._get_np_dtype(kind)), kind)

    def convert(index: int, name: str, value: Any) -> Any:
        if isinstance(value, Pointer):
            kind = tl.str_to_ty(mangle_type(torch.empty(0, dtype=value.dtype)), None)
            return tl.tensor(interpreter.TensorHandle(np.array([index << ADDRESS_BITS], np.uint64), kind), kind)
        constant = "constexpr" in str(inspect.signature(function).parameters[name].annotation)
        return value if constant else interpreter._implicit_cvt(value)

    builder = interpreter.interpreter_builder
    replace(builder, create_masked_load=load, create_masked_store=lambda to, _, mask, *rest: note("write", to, mask))
    replace(JITFunction, __call__=lambda self, *args, **named: interpreter.InterpretedFunction(self.fn)(*args, **named))
    grid = (*grid, 1, 1)[:3]
    builder.set_grid_dim(*grid)
    axes = [range(n) if n <= SAMPLES else [n * (2 * i + 1) // (2 * SAMPLES) for i in range(SAMPLES)] for n in grid]
    values = {name: convert(index, name, value) for index, (name, value) in enumerate(arguments)}
    with np.errstate(all="ignore"):
        for program in itertools.product(*axes):
            builder.set_grid_idx(*program)
            interpreter.InterpretedFunction(function)(**values)
    scale = math.prod(grid) / math.prod(map(len, axes))
    # What many programs read, such as a norm's weights, comes from the cache after the first time.
    return sum(min(int(count * scale), arguments[index][1].footprint) for (_, index), count in touched.items())
