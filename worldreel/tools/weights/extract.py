"""Copying selected tensors into one safetensors file, which appears whole or not at all."""

import shutil
from collections.abc import Callable
from pathlib import Path

from worldreel.engine.checkpoints.files.reading import read_tensors
from worldreel.engine.checkpoints.files.safetensors_format import plan_safetensors
from worldreel.engine.checkpoints.files.tensors import Checkpoint, StoredTensor
from worldreel.engine.checkpoints.quantised import dequantised
from worldreel.engine.errors import InputError
from worldreel.engine.files import whole_file

SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def extract(
    selection: Checkpoint, out: Path, dtype: str | None = None, advance: Callable[[int], None] | None = None
) -> int:
    """Write the tensors, floating-point ones as `dtype`, and return the file's size. `advance` is told bytes read."""
    dtype = SHORT_DTYPES.get(dtype or "", dtype)
    if dtype is not None and dtype not in SHORT_DTYPES.values():
        raise InputError(f"{dtype!r} is not one of {', '.join([*SHORT_DTYPES.values(), *SHORT_DTYPES])}", "dtype")
    selection.require_readable()
    tensors = selection.tensors
    if dtype and any("float8" in tensor.dtype for tensor in tensors.values()):
        tensors = dequantised(tensors, selection)
    dtypes = {key: dtype if dtype and "float" in tensor.dtype else tensor.dtype for key, tensor in tensors.items()}
    header, offsets, size = plan_safetensors({key: (dtypes[key], tensor.shape) for key, tensor in tensors.items()})
    check_output(out, selection, size)

    with whole_file(out) as partial, partial.open("wb") as file:
        file.write(header)
        for key, blocks in read_tensors(tensors, scratch=out.parent):
            file.seek(offsets[key])
            overflowed = False
            for block in blocks:
                converted, overflow = convert(block, tensors[key], dtypes[key])
                file.write(converted)
                overflowed |= overflow
                if advance:
                    advance(len(block))
            if overflowed:  # said only now, when a damaged record would have been reported as such
                raise InputError(f"tensor {tensors[key].name!r} has values too large for {dtype}", "dtype")
    return size


def check_output(out: Path, selection: Checkpoint, size: int) -> None:
    if out.exists() and any(source.path and out.samefile(source.path) for source in selection.sources):
        raise InputError(f"{out} is the input; choose another name", "out")
    if out.suffix != ".safetensors" or (out.exists() and not out.is_file()):
        raise InputError(f"{out} must be a file whose name ends in .safetensors", "out")
    out.parent.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(out.parent).free):
        raise InputError(f"{out} needs {size:,} bytes, and its disk has {free:,} free", "out")


def convert(block: bytes, tensor: StoredTensor, dtype: str) -> tuple[bytes | memoryview, bool]:
    """The block as `dtype`, and whether a finite value became infinite."""
    if dtype == tensor.dtype:
        return block, False
    import torch

    values = torch.frombuffer(bytearray(block), dtype=getattr(torch, tensor.dtype))
    converted = values.to(getattr(torch, dtype))
    infinite = converted.isinf()
    overflow = bool(infinite.any()) and bool((infinite & values.double().isfinite()).any())
    return converted.view(torch.uint8).numpy().data, overflow
