"""A checkpoint told to people (a tree) and to programs (an index)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from worldreel.engine.checkpoints.files.tensors import Checkpoint, StoredTensor
from worldreel.engine.checkpoints.recognise import recognise

INDEX_VERSION = 1
TREE_DEPTH = 3
TREE_WIDTH = 40


def index(selection: Checkpoint) -> dict[str, Any]:
    # Each offset costs a read of the record's local header, which over HTTP is a round trip.
    with ThreadPoolExecutor(8) as pool:
        entries = list(pool.map(index_entry, selection.tensors, selection.tensors.values()))
    return {
        "version": INDEX_VERSION,
        "source": selection.name,
        "models": recognise(selection),
        "numel": sum(entry["numel"] for entry in entries),
        "bytes": sum(entry["bytes"] for entry in entries),
        "tensors": entries,
        "unreadable": selection.unreadable,
        "foreign": sorted(selection.foreign),
    }


def index_entry(key: str, tensor: StoredTensor) -> dict[str, Any]:
    storage = tensor.storage
    return {
        "name": tensor.name,
        "key": key,
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "stride": tensor.stride,
        "numel": tensor.numel,
        "bytes": tensor.nbytes,
        "storage_offset": tensor.storage_offset,
        "contiguous": tensor.contiguous,
        "file": storage.source.name,
        "record": storage.record,
        "crc32": storage.crc32,
        "file_offset": None if storage.compressed else storage.offset + tensor.storage_offset * tensor.itemsize,
    }


class Branch(NamedTuple):
    depth: int
    label: str
    tensors: list[StoredTensor]


def tree(tensors: Mapping[str, StoredTensor], depth: int = 0) -> Iterator[Branch]:
    """The first levels of the dotted names. Long runs of branches, such as numbered blocks, are summed up."""
    groups: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        head, dot, rest = name.partition(".")
        groups[head + dot][rest] = tensor
    heads = list(groups)
    numbered = len(heads) > 3 and all(head.rstrip(".").isdecimal() for head in heads)
    if numbered:
        heads.sort(key=lambda head: (len(head), head))
    shown = 1 if numbered else TREE_WIDTH
    for head in heads[:shown]:
        label, group = head, groups[head]
        while len(steps := {"".join(name.partition(".")[:2]) for name in group}) == 1 and (step := steps.pop()):
            label, group = label + step, {name.removeprefix(step): tensor for name, tensor in group.items()}
        yield Branch(depth, label, list(group.values()))
        if len(group) > 1 and depth + 1 < TREE_DEPTH:
            yield from tree(group, depth + 1)
    if rest_heads := heads[shown:]:
        others = [tensor for head in rest_heads for tensor in groups[head].values()]
        yield Branch(depth, f"({len(rest_heads)} more, to {rest_heads[-1]})", others)
