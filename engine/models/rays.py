"""The camera as the DiT sees it: an origin and a direction for every pixel."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from worldreel.engine.shapes import Size


def pixel_directions(size: Size, intrinsics: Sequence[float]) -> Tensor:
    """Unit directions in the camera's own frame, [tokens, 3, 256], each token's pixels in the DiT's order."""
    fx, fy, cx, cy = intrinsics
    x = (torch.arange(size.width) + 0.5 - cx) / fx
    y = (torch.arange(size.height) + 0.5 - cy) / fy
    directions = F.normalize(torch.stack(torch.broadcast_tensors(x[None, :], y[:, None], torch.ones(1, 1))), dim=0)
    # Pixels fold 8x8 into a latent pixel's channels, and those 2x2 into a token.
    folded = directions.view(3, size.height // 16, 2, 8, size.width // 16, 2, 8)
    return folded.permute(1, 4, 0, 3, 6, 2, 5).reshape(-1, 3, 256)


def ray_tokens(motions: Tensor, directions: Tensor) -> Tensor:
    """[..., 4, 4] frame-to-frame motions to [..., tokens, 1536]: the translation, then the turned direction."""
    rotation, translation = motions[..., None, :3, :3, None], motions[..., None, :3, 3:]
    turned = (rotation * directions[:, None]).sum(-2)
    return torch.cat([translation.expand_as(turned), turned], dim=-2).flatten(-2)
