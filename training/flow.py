"""Judges from optical flow alone which key a clip shows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from training import walks, world

KEYS = "wsadjlik"


def blur(pictures: Tensor, sigma: float) -> Tensor:
    radius = round(2.5 * sigma)
    taps = torch.exp(-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2)
    taps = (taps / taps.sum()).view(1, 1, 1, -1)
    planes = F.pad(pictures.flatten(0, 1)[:, None], (radius,) * 4, mode="replicate")
    return F.conv2d(F.conv2d(planes, taps), taps.mT).view(pictures.shape)


def optical_flow(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Lucas-Kanade over uint8 [T, H, W, 3]: mean flow [H, W, 2] in pixels a frame, and certainty [H, W, 2, 2]."""
    pictures = blur(frames.movedim(-1, 1).float() / 255, 1.5)
    change = pictures[1:] - pictures[:-1]
    down, across = torch.gradient((pictures[1:] + pictures[:-1]) / 2, dim=(2, 3))
    slopes = torch.stack([across, down])
    certainty = blur(torch.einsum("itchw,jtchw->ijhw", slopes, slopes), 3.0).permute(2, 3, 0, 1)
    pull = blur(-torch.einsum("itchw,tchw->ihw", slopes, change)[None], 3.0)[0].permute(1, 2, 0)
    return torch.linalg.solve(certainty + 1e-5 * torch.eye(2), pull), certainty


def expected_flow(key: str, pitch: float) -> Tensor:
    """What one video frame of this key does to the picture of a flat ground under a distant sky, [H, W, 2]."""
    before = torch.tensor([[0.0, 0.0, 0.0, pitch]])
    after = before.lerp(walks.advance(before, walks.move_of(key)), 0.25)
    pixels = world.pixel_grid(1, 0.5, 0.5)
    rays = world.directions(before, pixels)[0]
    nearness = rays[:, 1:2].clamp(min=0)  # one over the distance
    seen = (rays - nearness * torch.stack([after[0, 0], torch.tensor(0.0), after[0, 1]])) @ walks.rotation(after)[0]
    moved = seen[:, :2] / seen[:, 2:] * world.FOCAL + torch.tensor([world.WIDTH / 2, world.HORIZON])
    return (moved - pixels).view(world.HEIGHT, world.WIDTH, 2)


def judge(frames: Tensor, pitch: float = 0.0) -> tuple[str, float]:
    """The key (or none, "") whose flow is nearest the clip's, and the clip's speed as a share of it."""
    flow, certainty = optical_flow(frames)

    def product(a: Tensor, b: Tensor) -> float:
        return float(torch.einsum("hwi,hwij,hwj->", a, certainty, b))

    expected = {key: expected_flow(key, pitch) for key in ["", *KEYS]}
    key = min(expected, key=lambda key: product(flow - expected[key], flow - expected[key]))
    return key, product(flow, expected[key]) / product(expected[key], expected[key]) if key else 0.0
