"""A checkpoint told to people (a tree, the model's name) and to programs (an index)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from worldreel.engine.checkpoints.files.tensors import Checkpoint, StoredTensor

INDEX_VERSION = 1
TREE_DEPTH = 3
TREE_WIDTH = 40
WAN_SIZES = {(5120, 40): "14B", (1536, 30): "1.3B"}  # by width and blocks
MARKERS = {  # two tensors that only this model has both of
    ("encoder.downsamples.5.time_conv.weight", "conv2.weight"): "Wan 2.1 VAE (original names)",
    ("encoder.down_blocks.5.time_conv.weight", "post_quant_conv.weight"): "Wan 2.1 VAE (diffusers names)",
    ("blocks.1.pos_embedding.embedding.weight", "token_embedding.weight"): "UMT5 encoder (original names)",
    ("encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight", "encoder.final_layer_norm.weight"): (
        "UMT5 encoder (transformers names)"
    ),
}


def recognise(checkpoint: Checkpoint) -> dict[str, str]:
    """Prefix -> the architecture found under it. Shapes cannot tell one training run from another."""
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors.values()}
    models = {}
    for name, tensor in tensors.items():
        for (first, second), model in MARKERS.items():
            if name.endswith(first) and name.removesuffix(first) + second in tensors:
                models[name.removesuffix(first)] = model
        prefix = name.removesuffix("patch_embedding.weight")
        if prefix != name and len(tensor.shape) == 5:
            blocks = sum(other.startswith(prefix) and other.endswith(".self_attn.q.weight") for other in tensors)
            width, channels = tensor.shape[:2]
            size = WAN_SIZES.get((width, blocks), f"{blocks} blocks of width {width}")
            if blocks and prefix + "patch_embedding_wancamctrl.weight" in tensors:
                models[prefix] = f"LingBot-World DiT, {size}"
            elif blocks:
                models[prefix] = f"Wan {'text-to-video ' if channels == 16 else ''}DiT, {size}"
    return models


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
