"""How the DiT's training inputs are spoiled. Both work on patches: four values for each latent channel in turn."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training import latents
from training.dit import LATENT_SCALE, PRESET
from training.latents import PATCH_VALUES

NOISE = torch.tensor([1.0, 0.85, 0.85, 0.9])  # at each step, as a share of the sampler's
BROAD_CUT = 0.4
HINT = 0.02


def blur_look(patches: Tensor, amount: float) -> Tensor:
    """Push each stream's look off its corner, so that the model learns to snap back and to trust the prompt."""
    offset = LATENT_SCALE * amount * torch.rand(len(patches), 1, 1, 1) * torch.randn(len(patches), 1, 1, 2)
    return patches + F.pad(offset.repeat_interleave(4, -1), (PATCH_VALUES - 8, patches.shape[-1] - PATCH_VALUES))


def add_noise(target: Tensor, step: Tensor) -> Tensor:
    """A step's input, [B, frames, tokens, 64].

    A sampler that takes the mean at each of four steps keeps about half the contrast of whatever it invents, so a long
    walk fades to a plain. Training on less noise than it will meet makes the model turn more of that noise into
    scenery. Most is taken off the scenery's broad shapes, and even the first step gets a faint signal.
    """
    noise = torch.randn_like(target)
    ground = noise[..., :32].unflatten(-1, (4, 2, 2, 2))  # sample row, sample column, latent row, latent column
    ground -= BROAD_CUT * ground.mean((-3, -1), keepdim=True)
    for field in noise[..., 32:52].split([8, 8, 4], -1):  # clouds, peaks, hills
        field -= BROAD_CUT * field.mean(-1, keepdim=True)
    sigma = torch.tensor(PRESET.sigmas)[step, None, None, None]
    scenery = torch.arange(PATCH_VALUES) < 4 * latents.ELEVATION_CHANNEL
    signal = torch.maximum(1 - sigma, HINT * scenery)
    return signal * target + sigma * NOISE[step, None, None, None] * noise
