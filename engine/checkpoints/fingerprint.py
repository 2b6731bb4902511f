"""A name for a set of weights that survives a change of folder, layout or precision, and costs a few reads.

It is a hash of the signs of each tensor's first values. Rounding to any floating-point type keeps a sign, even that of
a value which becomes zero, and training flips those of the values nearest to zero.
"""

import hashlib
from pathlib import Path

import numpy as np

from worldreel.engine.checkpoints.files.reading import read_tensors
from worldreel.engine.checkpoints.files.tensors import StoredTensor
from worldreel.engine.checkpoints.names import Tensors
from worldreel.engine.checkpoints.quantised import Scaled

SAMPLE = 4096  # values of each tensor


def fingerprint(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        tensor = tensor.storage.weight if isinstance(tensor.storage, Scaled) else tensor  # scales are positive
        top_bytes = np.frombuffer(first_values(tensor), np.uint8)[tensor.itemsize - 1 :: tensor.itemsize]
        digest.update(f"{name}{list(tensor.shape)}".encode() + np.packbits(top_bytes >> 7).tobytes())
    return digest.hexdigest()[:16]


def file_hash(path: Path) -> str:
    """For a file that is small enough to be read whole."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def first_values(tensor: StoredTensor) -> bytes:
    storage, length = tensor.storage, min(tensor.numel, SAMPLE) * tensor.itemsize
    if tensor.contiguous and not storage.compressed:
        return storage.source.read(storage.offset + tensor.storage_offset * tensor.itemsize, length)
    [values] = [b"".join(blocks)[:length] for _, blocks in read_tensors({tensor.name: tensor})]
    return values
