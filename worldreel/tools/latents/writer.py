"""Collect latents into shards, and save each on a thread while the next one fills."""

import hashlib
import json
import math
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from worldreel.engine.errors import GenerationError
from worldreel.engine.files import whole_file
from worldreel.tools.latents import store
from worldreel.tools.latents.dataset import Dataset
from worldreel.tools.latents.loader import Batch

KEYS = ("latents", "latents_flip")
BLOCK = 1 << 20  # elements handled at once, so that checking a shard takes no second copy of it


@dataclass
class _Shard:
    latents: torch.Tensor  # (views, capacity, *latent shape)
    batches: list[Batch] = field(default_factory=list)
    count: int = 0


class Writer:
    def __init__(self, out: Path, rank: int, dataset: Dataset, buffer_shape: tuple[int, ...]) -> None:
        self.out, self.rank, self.dataset, self.buffer_shape = out, rank, dataset, buffer_shape
        self.seconds = 0.0
        self.samples = 0
        self._pool = ThreadPoolExecutor(1, "latents-save")
        self._saving: Future[None] | None = None
        self._filling: _Shard | None = None

    def add(self, batch: Batch, latents: torch.Tensor | None) -> None:
        shard = self._filling = self._filling or _Shard(torch.empty(self.buffer_shape, dtype=torch.bfloat16))
        if latents is not None:
            shard.latents[:, shard.count : shard.count + len(batch.indices)] = latents
            shard.count += len(batch.indices)
        shard.batches.append(replace(batch, pixels=None, noise=None))
        # One save at a time bounds the memory at two shards. A save that failed stops the run at once.
        if self._saving is not None and (batch.ends_shard or self._saving.done()):
            self._saving.result()
        if batch.ends_shard:
            self._saving, self._filling = self._pool.submit(self._save, batch.shard, shard), None

    def close(self) -> None:
        """Finish the save in progress."""
        self._pool.shutdown()
        if self._saving is not None:
            self._saving.result()

    def _save(self, number: int, shard: _Shard) -> None:
        start = time.perf_counter()
        name = store.shard_name(self.rank, number)
        indices = [index for batch in shard.batches for index in batch.indices]
        labels = [label for batch in shard.batches for label in batch.labels]
        tensors = dict(zip(KEYS, shard.latents[:, : shard.count], strict=False))
        moments = [_moments(tensor) for tensor in tensors.values()]
        if not all(math.isfinite(mean) for mean, _ in moments):
            raise GenerationError(f"the VAE gave NaN or infinite latents for {name}, which was not written")
        tensors["labels"] = torch.tensor(labels, dtype=torch.int64)
        # One metadata key, because the order of several varies and the file's hash with it.
        about = json.dumps({"version": store.VERSION, "sources": [self.dataset.name(index) for index in indices]})

        with whole_file(self.out / name) as scratch:
            _write_checked(scratch, tensors, {"worldreel": about})
            size, sha256 = scratch.stat().st_size, store.sha256(scratch)
        shape, flipped = list(tensors["latents"].shape), "latents_flip" in tensors
        entry = store.Entry(
            file=name,
            bytes=size,
            keys=sorted(tensors),
            num_samples=shard.count,
            latent_shape=shape,
            latents_flip_shape=shape if flipped else None,
            has_latents_flip=flipped,
            labels_min=min(labels, default=None),
            labels_max=max(labels, default=None),
            sha256=sha256,
            shard=number,
            latent_mean=moments[0][0],
            latent_std=moments[0][1],
            skipped=[skip for batch in shard.batches for skip in batch.skipped],
            inputs_stamp=self.dataset.stamp(indices),
            inputs_sha256=hashlib.sha256(b"".join(d for batch in shard.batches for d in batch.digests)).hexdigest(),
        )
        store.record(self.out, self.rank, entry)
        self.samples += shard.count
        self.seconds += time.perf_counter() - start


def _moments(tensor: torch.Tensor) -> tuple[float, float]:
    total = squares = 0.0
    for block in tensor.flatten().split(BLOCK):
        values = block.double()
        total += values.sum().item()
        squares += values.square().sum().item()
    count = max(tensor.numel(), 1)
    mean = total / count
    return mean, math.sqrt(max(0.0, squares / count - mean * mean))


def _write_checked(path: Path, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """Write a shard, then read it back and compare."""
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
        os.chmod(path, mode)  # safetensors ignores the umask, and a dataset is often read by another user
        with safe_open(path, "pt") as file:
            same = all(torch.equal(file.get_tensor(key), tensor) for key, tensor in tensors.items())
    except SafetensorError as error:  # a full disk arrives as this
        raise OSError(f"cannot write {path}: {error}") from error
    if not same:
        raise OSError(f"{path} reads back differently from what was written")
