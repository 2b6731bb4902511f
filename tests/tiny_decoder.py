"""A TAEHV file of seeded weights, and what `TAEHV.decode_video` of FastVideo 0.2.1 made of seeded latents with it.

Run as a program, it decodes those latents on several ranks: FILE OUT RANKS...
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.tiny_decoder import TinyFile, tiny_shapes
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels.vae import VaeKernels
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks.load import load_vae
from worldreel.engine.shapes import WAN21_LATENTS, Grid, Size, VaeShape

HERE = Path(__file__).parent
EXPECTED = HERE / "data/tiny-decoder.npy"  # [9, 16, 48, 3] in [0, 1]
LATENTS = torch.from_numpy(np.random.RandomState(1).randn(3, 2, 6, 16) * 2).float()
CPU = torch.device("cpu")


def seeded_weights():
    """In FP16, with an encoder's tensor and a growth layer's extra rows, as published files may have."""
    random, weights = np.random.RandomState(0), {"encoder.0.weight": torch.zeros(64, 3, 3, 3)}
    shapes = tiny_shapes(TinyFile(None, "normalised"), VaeShape())
    for name, shape in sorted((shapes | {"7.conv.weight": (512, 256, 1, 1)}).items()):
        scale = 0.1 if len(shape) == 1 else (3 / np.prod(shape[1:])) ** 0.5
        weights[f"decoder.{name}"] = torch.from_numpy(random.uniform(-scale, scale, shape)).half()
    weights["decoder.22.weight"] /= 4  # so that few pixels are clamped
    weights["decoder.22.bias"] += 0.5
    return weights


def load(file, **options):
    spec = find_model(EngineConfig(model=str(HERE / "golden/checkpoint"), decoder=str(file), **options))
    return load_vae(spec, CPU, torch.float32)


def decode(vae, latents, group):
    columns = Grid(Size(48, 16), WAN21_LATENTS).vae_columns(group.size) or [6]
    tails, strips = Buffers(CPU), latents.split(columns, dim=2)[group.rank].split(1)
    states = (VaeState(tails, index == 0, group, columns, VaeKernels()) for index in range(len(strips)))
    pixels = torch.cat([vae.decode(strip.contiguous(), state) for strip, state in zip(strips, states, strict=True)])
    return group.join_columns(pixels, [8 * width for width in columns]).add(1).div(2).clamp(0, 1)


def decode_on_rank(rank, ranks, vae, out):
    dist.init_process_group("gloo", f"file://{out}/store{ranks}", world_size=ranks, rank=rank)
    np.save(f"{out}/{ranks}-{rank}.npy", decode(vae, LATENTS, Group(rank, ranks)))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)  # forked, the ranks share one import of torch, but could not share its threads
    vae = load(sys.argv[1])
    for ranks in map(int, sys.argv[3:]):
        torch.multiprocessing.start_processes(decode_on_rank, (ranks, vae, sys.argv[2]), ranks, start_method="fork")
