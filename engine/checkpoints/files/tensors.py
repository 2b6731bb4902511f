"""What a checkpoint holds, described without reading any tensor."""

import difflib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from worldreel.engine.checkpoints.files.sources import Source
from worldreel.engine.errors import InputError


class Dtype(NamedTuple):
    size: int
    safetensors: str | None  # None where that format has no such type
    storage: str | None = None  # torch's storage class; newer types are saved as untyped bytes


DTYPES = {
    "float64": Dtype(8, "F64", "DoubleStorage"),
    "float32": Dtype(4, "F32", "FloatStorage"),
    "float16": Dtype(2, "F16", "HalfStorage"),
    "bfloat16": Dtype(2, "BF16", "BFloat16Storage"),
    "float8_e4m3fn": Dtype(1, "F8_E4M3"),
    "float8_e5m2": Dtype(1, "F8_E5M2"),
    "float8_e4m3fnuz": Dtype(1, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": Dtype(1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": Dtype(1, "F8_E8M0"),
    "int64": Dtype(8, "I64", "LongStorage"),
    "int32": Dtype(4, "I32", "IntStorage"),
    "int16": Dtype(2, "I16", "ShortStorage"),
    "int8": Dtype(1, "I8", "CharStorage"),
    "uint64": Dtype(8, "U64"),
    "uint32": Dtype(4, "U32"),
    "uint16": Dtype(2, "U16"),
    "uint8": Dtype(1, "U8", "ByteStorage"),
    "bool": Dtype(1, "BOOL", "BoolStorage"),
    "complex64": Dtype(8, "C64", "ComplexFloatStorage"),
    "complex128": Dtype(16, None, "ComplexDoubleStorage"),
}
MAX_DIMENSIONS = 32


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) <= MAX_DIMENSIONS and all(map(is_count, value))


def dense_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """Elements of storage from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))


class Storage(ABC):
    """A run of bytes that one or more tensors view."""

    source: Source
    size: int
    record: str | None = None  # None for a plain stretch of a safetensors file, which can be mapped
    crc32: int | None = None
    compressed: bool = False

    @property
    @abstractmethod
    def offset(self) -> int:
        """Where it starts in the file."""

    @abstractmethod
    def blocks(self) -> Iterator[bytes]:
        """All of it. A wrong checksum raises after the last block."""


@dataclass(frozen=True)
class StoredTensor:
    name: str  # dotted, in full
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]  # in elements, like storage_offset
    storage_offset: int
    storage: Storage

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize

    @property
    def contiguous(self) -> bool:
        steps = zip(self.shape, self.stride, dense_stride(self.shape), strict=True)
        return self.numel == 0 or all(n == 1 or step == dense for n, step, dense in steps)


@dataclass
class Checkpoint:
    name: str
    sources: list[Source]
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # name -> why; sparse tensors, say
    foreign: set[str] = field(default_factory=set)  # classes of the objects that were passed over
    checksums: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)  # of a safetensors header

    def select(self, prefix: str = "") -> "Checkpoint":
        """The tensors under a prefix, keyed by their names without it. A whole branch needs no final dot."""
        names = [*self.tensors, *self.unreadable]
        if prefix and any(name.startswith(prefix + ".") for name in names):
            prefix += "."
        if prefix in names:
            kept = {prefix: prefix.rpartition(".")[2]}
        else:
            kept = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        if not kept:
            raise InputError(self._nothing_under(prefix, names))
        tensors = {kept[name]: tensor for name, tensor in self.tensors.items() if name in kept}
        unreadable = {name: why for name, why in self.unreadable.items() if name in kept}
        return replace(self, tensors=tensors, unreadable=unreadable)

    def require_readable(self) -> None:
        for name, why in self.unreadable.items():
            raise InputError(f"cannot read tensor {name!r} of {self.name}: {why}")

    def _nothing_under(self, prefix: str, names: list[str]) -> str:
        if not names:
            objects = f" outside objects of {sorted(self.foreign)[:3]}; save a state_dict()" if self.foreign else ""
            return f"{self.name} holds no tensors{objects}"
        depth = prefix.rstrip(".").count(".") + 1
        branches = sorted({".".join(name.split(".")[:depth]) for name in names})
        nearest = ", ".join(map(repr, difflib.get_close_matches(prefix, branches, n=5, cutoff=0)))
        return f"prefix {prefix!r} matches no tensor of {self.name}; the nearest are {nearest}"
