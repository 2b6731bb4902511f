"""Rotary positions over time, row and column."""

import torch
from torch import Tensor

from worldreel.engine.shapes import time_channels


def rope_table(head_dim: int, frames: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Cosines and sines, [2, ..., head_dim / 2], for positions that broadcast together.

    Angles are float64 and made on demand, so a stream has no last frame.
    """
    time = time_channels(head_dim)
    space = (head_dim - time) // 2
    angles = []
    positions = torch.broadcast_tensors(frames, rows, columns)
    for position, channels in zip(positions, (time, space, space), strict=True):
        speeds = 10000.0 ** (-torch.arange(0, channels, 2, dtype=torch.float64, device=position.device) / channels)
        angles.append(position[..., None] * speeds)
    angle = torch.cat(angles, dim=-1)
    return torch.stack([angle.cos(), angle.sin()]).float()


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turn adjacent channel pairs of x, [..., tokens, heads, head_dim], by a table of [2, ..., tokens, pairs]."""
    cos, sin = table.unsqueeze(-2).unbind(0)
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)
