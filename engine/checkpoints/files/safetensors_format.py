"""The safetensors header, read and written here because the library needs a whole local file or whole tensors."""

import json
import math
from collections.abc import Iterator
from typing import Any

from worldreel.engine.checkpoints.files.sources import Source
from worldreel.engine.checkpoints.files.tensors import DTYPES, Checkpoint, Storage, StoredTensor, dense_stride, is_shape
from worldreel.engine.errors import InputError

FROM_SAFETENSORS = {dtype.safetensors: name for name, dtype in DTYPES.items()}


class Extent(Storage):
    def __init__(self, source: Source, start: int, size: int) -> None:
        self.source = source
        self.start = start
        self.size = size

    @property
    def offset(self) -> int:
        return self.start

    def blocks(self) -> Iterator[bytes]:
        return self.source.blocks(self.start, self.size)


def read_json(source: Source, offset: int, length: int) -> dict[str, Any]:
    data = source.read(offset, length)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source.name} is damaged: its JSON cannot be read ({error})") from None
    if not isinstance(value, dict):
        raise InputError(f"{source.name} is damaged: its JSON is not an object")
    return value


def list_safetensors(source: Source) -> Checkpoint:
    length = int.from_bytes(source.read(0, 8), "little")
    header = read_json(source, 8, length)
    metadata = header.pop("__metadata__", None)
    checkpoint = Checkpoint(source.name, [source], metadata=metadata if isinstance(metadata, dict) else {})
    extents = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(code), "shape": shape, "data_offsets": [start, end]} if (
                is_shape(shape) and is_shape([start, end]) and start <= end
            ):
                extents.append((start, end, name))
            case _:
                raise InputError(f"{source.name} is damaged: the entry of tensor {name!r} is malformed")
        if code not in FROM_SAFETENSORS:
            checkpoint.unreadable[name] = f"its type {code!r} is not supported"
            continue
        storage = Extent(source, 8 + length + start, end - start)
        tensor = StoredTensor(name, FROM_SAFETENSORS[code], tuple(shape), dense_stride(shape), 0, storage)
        if tensor.nbytes != storage.size:
            raise InputError(f"{source.name} is damaged: tensor {name!r} of shape {shape} has {storage.size:,} bytes")
        checkpoint.tensors[name] = tensor

    position = 0
    for start, end, name in sorted(extents):
        if start != position:
            raise InputError(f"{source.name} is damaged: tensor {name!r} does not start where the one before ends")
        position = end
    if (expected := 8 + length + position) != source.size:
        raise InputError(f"{source.name} is truncated or damaged: it has {source.size:,} of {expected:,} bytes")
    return checkpoint


def plan_safetensors(tensors: dict[str, tuple[str, tuple[int, ...]]]) -> tuple[bytes, dict[str, int], int]:
    """For name -> (dtype, shape): the header, each tensor's offset in the file, and the file's size."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    # Widest elements first, so that every tensor is aligned.
    for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: -DTYPES[item[1][0]].size):
        if name in header or DTYPES[dtype].safetensors is None:
            raise InputError(f"a safetensors file cannot hold tensor {name!r} of type {dtype}")
        end = position + math.prod(shape) * DTYPES[dtype].size
        header[name] = {"dtype": DTYPES[dtype].safetensors, "shape": shape, "data_offsets": [position, end]}
        position = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = 8 + len(text)
    offsets = {name: start + header[name]["data_offsets"][0] for name in tensors}
    return len(text).to_bytes(8, "little") + text, offsets, start + position
