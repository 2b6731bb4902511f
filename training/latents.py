"""The demo's latent space, laid out by hand: samples of the renderer's smooth fields, and the look.

A learnt space would cost most of a CPU's training budget. In this one a camera move is a smooth warp, the same under
every look, and the DiT's training data comes straight from the renderer. The VAE is trained to read and write it.
"""

import torch
from torch import Tensor

from training import world
from worldreel.engine.shapes import WAN21_LATENTS

PATCH_VALUES = 4 * WAN21_LATENTS.channels  # a token is 2x2 latent pixels
ROWS, COLUMNS = world.HEIGHT // 8, world.WIDTH // 8

# Channels 0-13: a field, and the points (column, row) of each 8x8 block at which it is sampled.
SAMPLES = {
    world.GROUND: [(column, row) for row in (1, 3, 5, 7) for column in (2, 6)],
    world.CLOUDS: [(2, 2), (6, 6)],
    world.PEAKS: [(2, 4), (6, 4)],
    world.HILLS: [(4, 4)],
    world.ELEVATION: [(4, 4)],
}
POINTS = {which: torch.cat([world.pixel_grid(8, *at) for at in points]) for which, points in SAMPLES.items()}
ELEVATION_CHANNEL = 13
# Channels 14 and 15: one corner of a square for each look.
LOOK_CODES = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, -1.0], [-1.0, 1.0]]) * 0.7


def describe(scenes: Tensor, poses: Tensor, looks: Tensor) -> Tensor:
    """The latents [B, 16, h, w] of these views."""
    fields = [world.field(which, scenes, poses, world.directions(poses, at)) for which, at in POINTS.items()]
    up = fields[world.ELEVATION]
    fields[world.ELEVATION] = 1.5 * up + 1.5 * (up / 0.3).tanh()  # finest at the horizon, where an error shows most
    look = LOOK_CODES[looks][..., None, None].expand(-1, -1, ROWS, COLUMNS)
    return torch.cat([torch.cat(fields, 1).unflatten(1, (-1, ROWS, COLUMNS)), look], 1)


def grey_latent() -> Tensor:
    """What the encoder is taught to make of the grey frames after the start image: each block's place in the picture.

    A token's rays alone cannot tell a turn from a place further to the side. With this in the condition, they can.
    """
    latent = torch.zeros(16, ROWS, COLUMNS)
    latent[0] = (torch.arange(COLUMNS) - (COLUMNS - 1) / 2) / 4
    latent[1] = (torch.arange(ROWS)[:, None] - (ROWS - 1) / 2) / 4
    return latent
