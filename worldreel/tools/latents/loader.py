"""Batches of pixels, read by threads a bounded distance ahead of the encoder."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from worldreel.engine.errors import InputError, is_our_trouble
from worldreel.tools.latents.dataset import Dataset


@dataclass
class Batch:
    shard: int
    ends_shard: bool
    indices: list[int] = field(default_factory=list)  # the samples that could be read
    labels: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    pixels: torch.Tensor | None = None  # uint8 (B, T, H, W, 3); None if nothing could be read
    noise: torch.Tensor | None = None  # (views, B, *latent shape)


@dataclass(frozen=True)
class Loader:
    dataset: Dataset
    batch_size: int
    workers: int
    latent_shape: tuple[int, ...]
    views: int  # 2 with the flip
    seed: int | None  # None: no noise
    device: torch.device

    def batches(self, shards: Iterable[tuple[int, range]]) -> Generator[Batch, None, None]:
        """In order. A batch never spans shards, so a shard's arithmetic does not depend on what came before it."""
        # A new thread starts on GPU 0, and pinning there would give every rank a context on it.
        enter = partial(torch.cuda.set_device, self.device) if self.device.type == "cuda" else None
        pool = ThreadPoolExecutor(self.workers, "latents-load", initializer=enter)
        ahead: deque[Future[Batch]] = deque()
        try:
            for shard, indices in shards:
                for start in range(0, len(indices), self.batch_size):
                    part = indices[start : start + self.batch_size]
                    ahead.append(pool.submit(self._load, Batch(shard, part.stop == indices.stop), part))
                    if len(ahead) > self.workers + 1:
                        yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _load(self, batch: Batch, indices: range) -> Batch:
        pixels = []
        for index in indices:
            try:
                sample = self.dataset.load(index)
            except (InputError, OSError) as error:
                if is_our_trouble(error):
                    raise
                reason = error.reason if isinstance(error, InputError) else error.strerror or str(error)
                batch.skipped.append({"index": index, "file": self.dataset.locate(index)[0].name, "reason": reason})
                continue
            pixels.append(sample.pixels)
            batch.indices.append(index)
            batch.labels.append(sample.label)
            batch.digests.append(sample.digest)
        if pixels:
            batch.pixels = self._tensor(np.stack(pixels))
        if pixels and self.seed is not None:
            noise = [[self._noise(self.seed, index, view) for index in batch.indices] for view in range(self.views)]
            batch.noise = self._tensor(np.array(noise))
        return batch

    def _noise(self, seed: int, index: int, view: int) -> np.ndarray:
        # A generator for each sample, so that batching, resuming and the rank count cannot change what it draws.
        return np.random.default_rng([index, view, seed]).standard_normal(self.latent_shape, dtype=np.float32)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory() if self.device.type == "cuda" else tensor
