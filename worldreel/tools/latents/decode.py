"""A few samples decoded into one picture, to see that the shards hold what was meant."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors import safe_open

from worldreel.engine.errors import InputError
from worldreel.tools.latents import store
from worldreel.tools.latents.autoencoder import Autoencoder, choose_device
from worldreel.tools.latents.verify import check_shard

MAX_COUNT = 64


def _pick(folder: Path, count: int) -> list[torch.Tensor]:
    """Samples spread evenly over the dataset, each as (views, *latent shape)."""
    entries = list(store.read_entries(folder).values())
    starts = [0, *accumulate(entry.num_samples for entry in entries)]
    if not starts[-1]:
        raise InputError(f"{folder} holds no samples yet")
    picked, checked = [], set()
    for index in _spread(starts[-1], count):
        position = bisect_right(starts, index) - 1
        entry, row = entries[position], index - starts[position]
        if entry.file not in checked and (fault := check_shard(folder, entry)):
            raise InputError(f"{entry.file} {fault}")
        checked.add(entry.file)
        with safe_open(folder / entry.file, "pt") as file:
            picked.append(torch.cat([file.get_slice(key)[row : row + 1] for key in entry.keys if key != "labels"]))
    return picked


def _spread(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def decode(folder: Path, count: int = 8, vae_source: str | None = None, device: str = "auto") -> Image.Image:
    """A column for each sample: its picture (for a video the first, middle and last frame), then those of its flip."""
    if not 1 <= count <= MAX_COUNT:
        raise InputError(f"must be from 1 to {MAX_COUNT}, not {count}", "count")
    settings = store.read_settings(folder)
    samples = _pick(folder, count)
    vae = Autoencoder(vae_source or settings["vae"], choose_device(device))
    if vae.fingerprint != settings["vae_sha256"]:
        raise InputError(f"{vae.source} is not the VAE that made {folder}", "vae")
    columns = []
    for sample in samples:
        latents = sample.to(vae.device, torch.float32)
        if settings["normalized"]:
            mean, std = vae.statistics(tuple(latents.shape[1:]))
            latents = latents * std + mean
        clips = [vae.decode(view[None])[0] for view in latents]
        columns.append(torch.cat([clip[frame] for clip in clips for frame in _spread(len(clip), 3)]).cpu())
    return Image.fromarray(torch.cat(columns, dim=1).numpy())
