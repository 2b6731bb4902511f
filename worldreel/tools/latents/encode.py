"""One rank's part of an encode: plan, resume, then load -> encode -> save, and on rank 0 the summary."""

import math
import os
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from worldreel.engine.cores import usable_cores
from worldreel.engine.errors import GenerationError, InputError
from worldreel.tools.latents import resume, store
from worldreel.tools.latents.autoencoder import Autoencoder, choose_device
from worldreel.tools.latents.dataset import Dataset
from worldreel.tools.latents.encoder import Encoder
from worldreel.tools.latents.loader import Loader
from worldreel.tools.latents.options import Options
from worldreel.tools.latents.team import Team
from worldreel.tools.latents.writer import Writer

# The default batch holds this many pixels. On a CPU a larger one only falls out of the cache.
BATCH_PIXELS = {"cuda": 32 * 256 * 256, "cpu": 256 * 256}


def encode(
    options: Options,
    say: Callable[[str], None] = lambda message: None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any] | None:
    """Encode a folder, or finish doing so. Returns the summary on rank 0. `progress` counts this rank's samples."""
    team = Team()
    dataset = Dataset(options)
    vae = Autoencoder(options.vae, choose_device(options.device, team.local_rank), options.precision)
    if dataset.kind == "videos":
        if not vae.is_video:
            raise InputError(f"{vae.class_name} encodes images, and {options.source} holds videos", "vae")
        dataset.frames = options.frames or dataset.common_length(vae.frame_step)
    shape = vae.latent_shape(dataset.frames, options.width, options.height)
    encoder = Encoder(vae, options.flip, vae.statistics(shape) if options.normalize else None)
    settings = _settings(options, dataset, vae, shape)
    loader = _loader(options, dataset, vae.device, settings, team)
    buffer_shape = (loader.views, min(options.shard_size, len(dataset)), *shape)
    _check_memory(buffer_shape, team)

    with ExitStack() as held:
        if team.rank == 0:
            options.out.mkdir(parents=True, exist_ok=True)
            held.enter_context(store.lock(options.out, first=True))
        view = [dataset.listing_hash(), {key: settings[key] for key in settings.keys() - resume.NOT_COMPARED}]
        if any(other != view for other in team.share("locked", view)):
            raise InputError("the ranks do not see the same settings, VAE and input files")
        if team.rank > 0:
            held.enter_context(store.lock(options.out, first=False))

        todo = resume.prepare(options.out, settings, dataset, team, say)
        if team.rank == 0:
            say(_describe(dataset, settings, len(todo), team))
        mine = [(n, resume.shard_indices(n, options.shard_size, len(dataset))) for n in todo[team.rank :: team.size]]
        writer = Writer(options.out, team.rank, dataset, buffer_shape)
        ranks = team.gather("done", _run(mine, loader, encoder, writer, say, progress))
        return _finish(options, dataset, len(todo), ranks) if team.rank == 0 else None


def _settings(options: Options, dataset: Dataset, vae: Autoencoder, shape: tuple[int, ...]) -> dict[str, Any]:
    """All that decides what the shards hold."""
    return {
        "version": store.VERSION,
        "vae": vae.source,
        "vae_class": vae.class_name,
        "vae_sha256": vae.fingerprint,
        "kind": dataset.kind,
        "size": f"{options.width}x{options.height}",
        "frames": dataset.frames,
        "shard_size": options.shard_size,
        "flip": options.flip,
        "posterior": "sample" if options.sample else "mode",
        "seed": (options.seed or 0) if options.sample else None,
        "normalized": options.normalize,
        "precision": options.precision,
        "sample_shape": list(shape),
        "samples": len(dataset),
        "shards": math.ceil(len(dataset) / options.shard_size),
        "classes": dataset.classes,
    }


def _loader(options: Options, dataset: Dataset, device: torch.device, settings: dict[str, Any], team: Team) -> Loader:
    pixels = dataset.frames * options.width * options.height
    cores = usable_cores() // team.local_size
    return Loader(
        dataset,
        batch_size=options.batch_size or max(1, min(256, BATCH_PIXELS[device.type] // pixels)),
        workers=options.workers or max(1, min(8, cores)),
        latent_shape=tuple(settings["sample_shape"]),
        views=2 if options.flip else 1,
        seed=settings["seed"],
        device=device,
    )


def _check_memory(buffer_shape: tuple[int, ...], team: Team) -> None:
    """The default shard size suits images. With long videos it can ask for more than the machine has."""
    shard_bytes = 2 * math.prod(buffer_shape)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if 2 * shard_bytes * team.local_size > memory:
        raise InputError(
            f"a shard would be {shard_bytes / 1e9:.1f} GB, each rank holds two, and this machine has "
            f"{memory / 1e9:.1f} GB; choose a smaller one",
            "shard-size",
        )


def _describe(dataset: Dataset, settings: dict[str, Any], todo: int, team: Team) -> str:
    text = f"{len(dataset)} {dataset.kind}"
    if dataset.kind == "videos":
        text += f" (the first {dataset.frames} frames of each)"
    text += f"; {todo} of {settings['shards']} shards to make"
    if dataset.ignored:
        text += f"; {dataset.ignored} other files ignored"
    if settings["shards"] < team.size:
        text += f"; a smaller --shard-size would give all {team.size} ranks work"
    return text


def _run(
    shards: list[tuple[int, range]],
    loader: Loader,
    encoder: Encoder,
    writer: Writer,
    say: Callable[[str], None],
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    start = time.perf_counter()
    done, total = 0, sum(len(indices) for _, indices in shards)
    try:
        with closing(writer), closing(loader.batches(shards)) as batches:
            for batch, latents in encoder.run(batches):
                writer.add(batch, latents)
                for skip in batch.skipped:
                    say(f"skipped {skip['file']!r}: {skip['reason']}")
                done += len(batch.indices) + len(batch.skipped)
                progress(done, total)
    except torch.OutOfMemoryError as error:
        raise GenerationError(f"the GPU ran out of memory at --batch-size {loader.batch_size}") from error
    device = loader.device
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "device": str(device),
        "batch_size": loader.batch_size,
        "samples_written": writer.samples,
        "seconds": time.perf_counter() - start,
        "transfer_seconds": encoder.transfer_seconds,
        "encode_seconds": encoder.encode_seconds,
        "save_seconds": writer.seconds,
        "encoder_busy": encoder.busy,
        "peak_memory_bytes": peak,
        "peak_device_memory_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    }


def _finish(options: Options, dataset: Dataset, written: int, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    settings = store.read_settings(options.out)
    entries = list(store.read_entries(options.out).values())
    if len(entries) != settings["shards"]:
        raise GenerationError(
            f"{options.out} has {len(entries)} of {settings['shards']} shards; do the ranks share it?"
        )
    store.write_manifest(options.out, entries)
    samples = sum(entry.num_samples for entry in entries)
    if not samples:
        raise InputError(f"none of the {len(dataset.files)} files in {options.source} could be used")
    mean = sum(entry.num_samples * entry.latent_mean for entry in entries) / samples
    variance = sum(e.num_samples * (e.latent_std**2 + (e.latent_mean - mean) ** 2) for e in entries) / samples
    skipped = [skip for entry in entries for skip in entry.skipped]
    new_samples, seconds = sum(rank["samples_written"] for rank in ranks), max(rank["seconds"] for rank in ranks)

    def known(key: str) -> list[float]:
        return [rank[key] for rank in ranks if rank[key] is not None]

    summary = {
        "version": store.VERSION,
        "num_samples": samples,
        "num_shards": len(entries),
        "bytes": sum(entry.bytes for entry in entries),
        "shards_found": len(entries) - written,
        "shards_written": written,
        "samples_written": new_samples,
        "num_skipped": len(skipped),
        "num_ignored": dataset.ignored,
        "posterior": settings["posterior"],
        "normalized": settings["normalized"],
        "latent_mean": mean,
        "latent_std": math.sqrt(variance),
        "seconds": seconds,
        "samples_per_second": new_samples / seconds,
        **{key: sum(known(key)) for key in ("transfer_seconds", "encode_seconds", "save_seconds")},
        "encoder_busy": min(known("encoder_busy"), default=None),
        **{key: max(known(key), default=None) for key in ("peak_memory_bytes", "peak_device_memory_bytes")},
        "ranks": ranks,
        "skipped": skipped,
    }
    store.write_json(options.out / store.SUMMARY, summary)
    return summary
