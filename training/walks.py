"""Random key scripts and the camera paths they give, for a whole batch at once.

A pose is (x, z, yaw, pitch). A move is (right, forward, yaw, pitch), each -1, 0 or 1: the keys held for a latent frame.
"""

import math

import torch
from torch import Tensor

STRIDE = 0.25  # eye heights walked per latent frame
YAW_STEP = math.radians(6)
PITCH_STEP = math.radians(4)
PITCH_LIMIT = math.radians(85)
KEYS = (("a", "d"), ("s", "w"), ("j", "l"), ("k", "i"))  # the keys for -1 and +1 on each axis of a move


def keys_of(move: Tensor) -> str:
    return "".join(pair[value > 0] for pair, value in zip(KEYS, move.tolist(), strict=True) if value)


def move_of(keys: str) -> Tensor:
    return torch.tensor([float((plus in keys) - (minus in keys)) for minus, plus in KEYS])


def random_poses(count: int, pitch_spread: float = 3.0) -> Tensor:
    """Poses at the origin with any heading, and a pitch that many steps from level, give or take."""
    poses = torch.zeros(count, 4)
    poses[:, 2] = torch.rand(count) * math.tau
    poses[:, 3] = (torch.randn(count) * pitch_spread).round().clamp(-21, 21) * PITCH_STEP
    return poses


def next_moves(held: Tensor, poses: Tensor, change: float = 0.25, homing: float = 1.2) -> Tensor:
    """Keep the held keys or, with probability `change`, press new ones. `homing` favours looking back to level."""
    pressed = torch.rand(len(held), 4) < torch.tensor([0.25, 0.5, 0.4, 0.25])
    positive = torch.tensor([0.5, 0.65, 0.5, 0.5]).repeat(len(held), 1)
    positive[:, 3] -= homing * poses[:, 3]
    fresh = pressed * torch.where(torch.rand(len(held), 4) < positive, 1.0, -1.0)
    return torch.where(torch.rand(len(held), 1) < change, fresh, held)


def advance(poses: Tensor, moves: Tensor) -> Tensor:
    """One latent frame later, by the engine's rules: turn first, then walk level along the new heading."""
    x, z, yaw, pitch = poses.unbind(-1)
    right, forward, turn, tilt = moves.unbind(-1)
    yaw = yaw + turn * YAW_STEP
    tilted = pitch + tilt * PITCH_STEP
    pitch = torch.where(tilted.abs() <= PITCH_LIMIT, tilted, pitch)
    x = x + STRIDE * (forward * yaw.sin() + right * yaw.cos())
    z = z + STRIDE * (forward * yaw.cos() - right * yaw.sin())
    return torch.stack([x, z, yaw, pitch], -1)


def rotation(poses: Tensor) -> Tensor:
    """Camera-to-world rotations [..., 3, 3], with x right, y down and z forward."""
    yaw, pitch = poses[..., 2], poses[..., 3]
    sy, cy, sp, cp = yaw.sin(), yaw.cos(), pitch.sin(), pitch.cos()
    rows = [cy, sy * sp, sy * cp, torch.zeros_like(cy), cp, -sp, -sy, cy * sp, cy * cp]
    return torch.stack(rows, -1).unflatten(-1, (3, 3))


def motion(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The rotation and translation (in strides) from one pose to the next, in the first one's axes."""
    step = (after - before) / STRIDE
    shift = torch.stack([step[..., 0], torch.zeros_like(step[..., 0]), step[..., 1]], -1)
    back = rotation(before).mT
    return back @ rotation(after), (back @ shift[..., None])[..., 0]
