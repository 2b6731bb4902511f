"""The values of stored tensors, in row-major order and in blocks of bounded size, whatever their strides."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from worldreel.engine.checkpoints.files.sources import BLOCK
from worldreel.engine.checkpoints.files.tensors import Storage, StoredTensor, span
from worldreel.engine.errors import InputError

if TYPE_CHECKING:
    import torch


def read_tensors(
    tensors: Mapping[str, StoredTensor], scratch: Path | None = None
) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Each key with its tensor's blocks, which must be used up before the next: only then is the CRC known to match.

    A storage is read once, however many tensors view it. One that is remote or compressed, and is not simply one
    tensor, passes through a temporary file in `scratch`.
    """
    sharing: dict[Storage, list[str]] = defaultdict(list)
    for key, tensor in tensors.items():
        sharing[tensor.storage].append(key)
    for storage, keys in sharing.items():
        first = tensors[keys[0]]
        if len(keys) == 1 and first.contiguous and first.nbytes == storage.size and not storage.compressed:
            yield keys[0], checked_blocks(first)
            continue
        with on_disk(first, scratch) as (file, offset):
            for key in keys:
                tensor = tensors[key]
                view = View(offset + tensor.storage_offset * tensor.itemsize, tensor.shape, tensor.stride)
                yield key, gather(file, view, tensor.itemsize)


def load_tensors(tensors: Mapping[str, StoredTensor]) -> Iterator[tuple[str, "torch.Tensor"]]:
    """Each key with its tensor, contiguous and on the CPU, one at a time."""
    import torch

    for key, blocks in read_tensors(tensors):
        stored = tensors[key]
        flat = torch.empty(stored.numel, dtype=getattr(torch, stored.dtype))
        memory, position = flat.view(torch.uint8).numpy(), 0
        for block in blocks:
            memory[position : position + len(block)] = np.frombuffer(block, np.uint8)
            position += len(block)
        yield key, flat.view(stored.shape)


def checked_blocks(tensor: StoredTensor) -> Iterator[bytes]:
    """The whole storage of a tensor, with the tensor's name on any error."""
    try:
        yield from tensor.storage.blocks()
    except InputError as error:
        raise InputError(f"cannot read tensor {tensor.name!r}: {error}") from None


@contextmanager
def on_disk(tensor: StoredTensor, scratch: Path | None) -> Iterator[tuple[IO[bytes], int]]:
    """A local file that holds the tensor's storage, already checked, and the storage's offset in it."""
    storage = tensor.storage
    if storage.source.path and not storage.compressed:
        for _ in checked_blocks(tensor):
            pass
        with storage.source.path.open("rb") as file:
            yield file, storage.offset
    else:
        with tempfile.TemporaryFile(dir=scratch) as copy:
            copy.writelines(checked_blocks(tensor))
            copy.flush()
            yield copy, 0


class View(NamedTuple):
    offset: int  # bytes from the start of the file
    shape: tuple[int, ...]
    stride: tuple[int, ...]  # elements

    def halves(self, axis: int, itemsize: int) -> tuple["View", "View"]:
        half = self.shape[axis] // 2
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        second = self.offset + half * self.stride[axis] * itemsize
        return (
            View(self.offset, (*before, half, *after), self.stride),
            View(second, (*before, self.shape[axis] - half, *after), self.stride),
        )


def gather(file: IO[bytes], view: View, itemsize: int) -> Iterator[bytes]:
    """Halve the view along its leading axis until a part is one block of output."""
    nbytes = math.prod(view.shape) * itemsize
    if nbytes > BLOCK:
        leading = next(axis for axis, n in enumerate(view.shape) if n > 1)
        for half in view.halves(leading, itemsize):
            yield from gather(file, half, itemsize)
    elif nbytes:
        block = np.empty(view.shape, f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")
        fill(block, file, view)
        yield block.tobytes()


def fill(out: np.ndarray, file: IO[bytes], view: View) -> None:
    """Halve the view along its widest axis until a part lies within one block of the file, and map only that.

    Mapped pages count as the process's memory, and one row of a transposed matrix touches them all.
    """
    reach = span(view.shape, view.stride) * out.itemsize
    if reach > BLOCK:
        widest = max(range(out.ndim), key=lambda axis: (view.shape[axis] - 1) * view.stride[axis])
        parts = np.split(out, [view.shape[widest] // 2], widest)
        for part, half in zip(parts, view.halves(widest, out.itemsize), strict=True):
            fill(part, file, half)
    else:
        window = np.memmap(file, np.uint8, "r", view.offset, reach)
        strides = [step * out.itemsize if n > 1 else 0 for n, step in zip(view.shape, view.stride, strict=True)]
        out[...] = np.ndarray(view.shape, out.dtype, window, strides=strides)
