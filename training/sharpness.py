"""What it takes to hold the demo's upscaler against bicubic enlargement. benchmarks/upscaler.py does so."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from training import latents, vae
from training.export import WEIGHTS, to_pixels
from training.playback import Trial
from training.upscaler import SCALE
from worldreel.engine.checkpoints.locate import DEMO
from worldreel.engine.checkpoints.upscaler import OWN_UPSCALER, read_upscaler_file
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.graphs import Graphs
from worldreel.engine.device.group import Group
from worldreel.engine.ranks.load import load_upscaler
from worldreel.engine.ranks.upscaling import Upscaling

CPU = torch.device("cpu")


def bicubic(frames: Tensor) -> Tensor:
    """Frames are uint8 [T, H, W, 3], here and below."""
    return to_pixels(F.interpolate(frames.movedim(-1, 1) / 127.5 - 1, scale_factor=SCALE, mode="bicubic"))


@torch.no_grad()
def upscaled(frames: Tensor, file: Path = DEMO / OWN_UPSCALER) -> Tensor:
    upscaler = load_upscaler(read_upscaler_file(file), CPU, torch.float32)
    return Upscaling(upscaler, Buffers(CPU), Graphs(), Group()).enlarge(frames, SCALE)


@torch.no_grad()
def decoded(trial: Trial) -> Tensor:
    """The frames of a DiT that made no mistake: the demo decoder's pictures of the trial's true latents."""
    poses = trial.poses()[::4]
    true = latents.describe(trial.scene.expand(len(poses), -1, -1, -1), poses, torch.full((len(poses),), trial.look))
    frame = torch.arange(4 * len(poses) - 3)
    index, phase = (frame + 3) // 4, torch.where(frame == 0, -1, (frame - 1) % 4)
    decoder = vae.deflate(load_file(DEMO / "vae" / WEIGHTS)).decoder
    return to_pixels(decoder(true[index - 1], true[index], phase))


def flicker(frames: Tensor, truth: Tensor) -> float:
    """The mean change from frame to frame that the truth does not have, in levels."""
    return float((frames.float() - truth).diff(dim=0).abs().mean())
