"""From what the user named (a file, an index, a folder, a URL) to the list of its tensors."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from worldreel.engine.checkpoints.files.archive import SIGNATURE
from worldreel.engine.checkpoints.files.kinds import read_head, refuse_impostor
from worldreel.engine.checkpoints.files.safetensors_format import list_safetensors, read_json
from worldreel.engine.checkpoints.files.sources import LocalFile, Source
from worldreel.engine.checkpoints.files.tensors import Checkpoint
from worldreel.engine.checkpoints.files.torch_format import list_torch_file
from worldreel.engine.errors import InputError


def open_checkpoint(location: str | os.PathLike[str]) -> Checkpoint:
    """List a torch.save file, a safetensors file, a shard index or a folder. Reads no tensor."""
    if isinstance(location, str) and location.startswith(("http://", "https://", "hf://")):
        from worldreel.engine.checkpoints.files.remote import open_remote

        return list_source(open_remote(location))
    path = Path(location)
    return list_folder(path) if path.is_dir() else list_source(LocalFile(path))


def open_together(locations: Sequence[str | os.PathLike[str]]) -> Checkpoint:
    """Several files as one checkpoint."""
    parts = [open_checkpoint(location) for location in locations]
    return merge(" + ".join(part.name for part in parts), parts)


def list_source(source: Source) -> Checkpoint:
    return list_index(source) if source.name.endswith(".json") else list_file(source)


def list_file(source: Source) -> Checkpoint:
    """The first bytes decide, because `.ckpt` and `.bin` say nothing about a format."""
    head = read_head(source)
    if head.startswith(SIGNATURE):
        return list_torch_file(source)
    if head[5:9] == b"\0\0\0{":
        return list_safetensors(source)
    refuse_impostor(source)
    if head.startswith(b"\x80"):
        raise InputError(
            f"{source.name} is a bare pickle or in the format of PyTorch before 1.6, which is not read; "
            "if you trust it, load it and save it again with torch.save"
        )
    found = f"starts with {head[:16]!r}" if head else "is empty"
    raise InputError(f"{source.name} is neither a torch.save file nor safetensors: it {found}")


def list_index(index: Source) -> Checkpoint:
    refuse_impostor(index)
    shard_of = read_json(index, 0, index.size).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise InputError(f"{index.name} is not a shard index: it has no weight_map from tensors to files")
    shards = {}
    for shard in dict.fromkeys(shard_of.values()):
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or not shard.isprintable():
            raise InputError(f"{index.name} names a shard outside its folder: {shard!r}")
        shards[shard] = list_file(index.sibling(shard))
    for name, shard in shard_of.items():
        if name not in shards[shard].tensors and name not in shards[shard].unreadable:
            raise InputError(f"tensor {name!r} is missing from {shards[shard].name}, where the index puts it")
    checkpoint = merge(index.name, list(shards.values()))
    checkpoint.sources.append(index)
    return checkpoint


def list_folder(folder: Path) -> Checkpoint:
    def matching(*patterns: str) -> list[Path]:
        return sorted(path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith("."))

    indexes = matching("*.safetensors.index*.json") or matching("*.index.json")
    files = indexes or matching("*.safetensors") or matching("*.ckpt", "*.pt", "*.pth", "*.bin")
    if len(files) == 1:
        return list_source(LocalFile(files[0]))
    if files and all(file.suffix == ".safetensors" for file in files):
        return merge(str(folder), [open_checkpoint(file) for file in files])
    choices = [file.name for file in files] or sorted({file.parent.name + "/" for file in matching("*/*.safetensors")})
    if not choices:
        raise InputError(f"{folder} holds no checkpoint")
    raise InputError(f"{folder} is not one checkpoint; name one of {', '.join(choices[:10])}")


def merge(name: str, shards: list[Checkpoint]) -> Checkpoint:
    whole = Checkpoint(name, [], checksums=all(shard.checksums for shard in shards))
    for shard in shards:
        for twice in shard.tensors.keys() & whole.tensors.keys():
            first = whole.tensors[twice].storage.source.name
            raise InputError(f"tensor {twice!r} is in both {first} and {shard.name}; name one file")
        whole.sources += shard.sources
        whole.tensors |= shard.tensors
        whole.unreadable |= shard.unreadable
        whole.foreign |= shard.foreign
        whole.metadata |= shard.metadata
    return whole
