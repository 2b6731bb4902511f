"""The renderer: meadows and ponds underfoot, hills and peaks on the skyline, clouds above.

A scene is four smooth random fields, each a sum of waves. A look paints sharp-edged shapes from them.
"""

import math

import torch
from torch import Tensor

from training.walks import rotation

WIDTH, HEIGHT = 96, 64
FOCAL = 64.0  # a 74 degree view
HORIZON = 25.0  # the pixel row of a level gaze: above the middle, to leave more room for the ground
WAVES = 10
GROUND, CLOUDS, PEAKS, HILLS, ELEVATION = range(5)

# Zenith, low sky, cloud, peak, snowcap, hill, haze, deep water, shallows, shore, meadow, heath, forest.
LOOKS = {
    "noon": "2a6fdb 9fd3f7 ffffff 66739e f2f5ff 2b6648 9ccb8f 14509e 3fa5dc ecdc9c 7cc24a 3f9638 175a2c",
    "sunset": "55308a ffa845 ff8f96 6b3069 f7b2a8 3a1d45 c9744a 8a3f8c f08a78 ffd084 b57a30 7a4c28 3a2424",
    "night": "04061f 22397a 6f7fb8 0e1436 93a5d9 050b1c 1d3a55 2c55b0 6b9be8 0c1a2c 215058 123440 04121c",
    "snow": "7388ab cfd9e8 f4f6fb 556480 ffffff 2c4650 dbe4f0 3c7cb8 8fcbec b4c0d6 fafcff b9cbdc 35605c",
}
PALETTES = torch.tensor([[list(bytes.fromhex(c)) for c in look.split()] for look in LOOKS.values()]) / 127.5 - 1


def random_scenes(count: int) -> Tensor:
    """[count, field, wave, 4]: each wave's vector and phase."""

    def between(low: float, high: float) -> Tensor:
        # One wave from each tenth of the range, so that every scene has both broad and fine shapes.
        return low * (high / low) ** ((torch.arange(WAVES) + torch.rand(count, WAVES)) / WAVES)

    def waves(axes: tuple[float, float, float], low: float, high: float) -> Tensor:
        direction = torch.nn.functional.normalize(torch.randn(count, WAVES, 3) * torch.tensor(axes).sign(), dim=-1)
        return direction * torch.tensor(axes) * (math.tau / between(low, high))[..., None]

    flat = (1.0, 0.0, 1.0)
    vectors = [waves(flat, 1.2, 3.6), waves((1, 1.6, 1), 0.5, 1.0), waves(flat, 0.3, 1.0), waves(flat, 0.5, 1.4)]
    return torch.cat([torch.stack(vectors, 1), torch.rand(count, 4, WAVES, 1) * math.tau], -1)


def ramp(x: Tensor, low: float, high: float) -> Tensor:
    return ((x - low) / (high - low)).clamp(0, 1)


def directions(poses: Tensor, pixels: Tensor) -> Tensor:
    """World directions [B, N, 3] through `pixels` [N, 2], given as (column, row)."""
    plane = (pixels - torch.tensor([WIDTH / 2, HORIZON])) / FOCAL
    rays = torch.nn.functional.normalize(torch.cat([plane, torch.ones(len(plane), 1)], 1), dim=1)
    return rays @ rotation(poses).mT


def field(which: int, scenes: Tensor, poses: Tensor, rays: Tensor) -> Tensor:
    """One field [B, N] along `rays`: of unit variance where it shows, and zero where it does not."""
    up = -rays[..., 1]
    if which == ELEVATION:
        return up
    vectors, phases = scenes[:, which, :, :3], scenes[:, which, :, 3:]
    if which == GROUND:
        down = (-up).clamp(min=0.02)
        phases = phases + vectors[..., ::2] @ poses[:, :2, None]
        points = rays / down[..., None]
        # A wave fades out where distance squeezes it into a few rows of pixels.
        rows = (math.tau * FOCAL / vectors.norm(dim=-1, keepdim=True)) * down[:, None] ** 2
        weight = ramp(rows, 2.0, 8.0)
    elif which == CLOUDS:
        points, weight = rays, ramp(up, 0.05, 0.25)[:, None]
    else:
        points = rays / (1 - up**2).clamp(min=1e-3).sqrt()[..., None]
        weight = (ramp(up, -0.25, -0.05) * ramp(up, 0.55, 0.3))[:, None]
    return (torch.baddbmm(phases, vectors, points.mT).sin() * weight).sum(1) * math.sqrt(2 / WAVES)


def pixel_grid(step: float, column: float, row: float) -> Tensor:
    """One point in each `step` x `step` block of the picture, at this offset from the block's corner."""
    return torch.cartesian_prod(torch.arange(0, HEIGHT, step) + row, torch.arange(0, WIDTH, step) + column).flip(1)


def render(scenes: Tensor, poses: Tensor, palettes: Tensor, scale: int = 1) -> Tensor:
    """Pictures [B, 3, H, W] in [-1, 1].

    `scale` draws the same picture with more pixels and sharper outlines. The ground fades with distance just as before.
    """
    rays = directions(poses, pixel_grid(1 / scale, 0.5 / scale, 0.5 / scale))
    ground, clouds, peaks, hills, up = (field(which, scenes, poses, rays)[:, None] for which in range(5))
    zenith, low_sky, cloud, peak, cap, hill, haze, deep, shallows, shore, meadow, heath, forest = palettes[
        ..., None
    ].unbind(1)
    edge = 0.7 / (scale * FOCAL)

    sky = low_sky.lerp(zenith, ramp(up, 0.0, 0.55))
    sky = sky.lerp(cloud, 0.3 * ramp(clouds, -2.0, 2.0) + 0.65 * ramp(clouds, 0.35, 0.75))
    mountain = peak.lerp(low_sky, 0.45 * ramp(up, 0.15, 0.0)).lerp(cap, ramp(up + 0.015 * hills - 0.17, -edge, edge))
    sky = sky.lerp(mountain, ramp(0.15 + 0.055 * peaks - up, -edge, edge))
    sky = sky.lerp(hill, ramp(0.045 + 0.022 * hills - up, -edge, edge))

    land = deep.lerp(shallows, ramp(ground, -2.0, -0.8)).lerp(shore, ramp(ground, -0.85, -0.65))
    land = land.lerp(meadow, ramp(ground, -0.55, -0.3)).lerp(heath, 0.6 * ramp(ground, -0.3, 0.7))
    land = land.lerp(heath.lerp(forest, ramp(ground, 0.0, 1.8)), ramp(ground, 0.5, 0.7))
    land = land.lerp(haze, 0.8 * ramp(up, -0.22, 0.0))
    return land.lerp(sky, ramp(up, -edge, edge)).unflatten(2, (scale * HEIGHT, scale * WIDTH))
