"""With ten times the images, is memory flat and time linear, and how busy is the encoder?

    OMP_NUM_THREADS=1 python benchmarks/latents_scale.py

Each size runs in a fresh process. Exits with 1 if a goal is missed.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from worldreel.tools.latents.options import Options

TINY_VAE = Path(__file__).parents[1] / "tests" / "golden" / "checkpoint" / "vae"


def make_images(folder: Path, count: int, side: int) -> None:
    """JPEGs somewhat larger than the target, so that loading has to decode, scale and crop."""
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / f"class{index % 10}" / f"{index:07d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8))
        coarse.resize((2 * side, 3 * side // 2)).save(path, quality=90)


def measure(options: Options) -> dict[str, Any]:
    """An encode's summary, and the rate of the VAE alone on pixels that are already on its device."""
    import torch

    from worldreel.tools.latents.autoencoder import Autoencoder, choose_device
    from worldreel.tools.latents.encode import encode

    start = time.perf_counter()
    cpu_times = []  # the first message comes as the run starts
    summary = encode(options, say=lambda message: cpu_times.append(time.process_time()))
    assert summary is not None
    summary["cpu"] = time.process_time() - cpu_times[0]
    summary["start_up"] = time.perf_counter() - start - summary["seconds"]

    vae, batch = Autoencoder(options.vae, choose_device(options.device)), summary["ranks"][0]["batch_size"]
    pixels = torch.randint(256, (batch, 1, options.height, options.width, 3), dtype=torch.uint8, device=vae.device)
    start, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 3:
        vae.encode(pixels), vae.encode(pixels).cpu()  # a picture and its flip
        done += batch
    return summary | {"bare_rate": done / elapsed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200, help="in the smaller run")
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--shard-size", type=int, default=50)
    parser.add_argument("--vae", default=str(TINY_VAE))
    args = parser.parse_args()

    runs = []
    print("images  start-up s  run s  CPU s  samples/s  VAE alone  encoder busy  peak MB")
    for count in (args.images, 10 * args.images):
        with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as process:
            source, out = Path(scratch, "in"), Path(scratch, "out")
            make_images(source, count, args.side)
            options = Options(source, out, args.vae, args.side, args.side, args.shard_size, flip=True)
            run = process.submit(measure, options).result()
        runs.append(run)
        print(
            f"{count:6d}  {run['start_up']:10.1f}  {run['seconds']:5.1f}  {run['cpu']:5.1f}  "
            f"{run['samples_per_second']:9.1f}  "
            f"{run['bare_rate']:9.1f}  {run['encoder_busy']:12.1%}  {run['peak_memory_bytes'] / 1e6:7.0f}"
        )

    small, large = runs
    memory, duration = large["peak_memory_bytes"] / small["peak_memory_bytes"], large["seconds"] / small["seconds"]
    goals = {
        f"memory x{memory:.2f} (goal: under 1.1)": memory < 1.1,
        f"time x{duration:.1f} (goal: under 11)": duration < 11,
        f"encoder busy {large['encoder_busy']:.1%} (goal: over 95%)": large["encoder_busy"] > 0.95,
    }
    for goal, met in goals.items():
        print("ok    " if met else "MISSED", goal)
    print(f"{large['ranks'][0]['device']}, {os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    sys.exit(0 if all(goals.values()) else 1)


if __name__ == "__main__":
    main()
