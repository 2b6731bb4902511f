"""Plain torch kernels. They run anywhere, and every fast kernel is tested against them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.kernels.fp8 import saturate


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unmasked attention on [tokens, heads, head_dim]. FP8 inputs give BF16."""
    if q.dtype == torch.float8_e4m3fn:
        q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)


def pack_qkv(projected: Tensor, gains: Tensor, rope: Tensor, eps: float, packed: Tensor) -> None:
    """Lay out q, k and v, or some of them, for an exchange. The first `len(gains)` get an RMS norm and RoPE.

    projected: [tokens, parts * dim]
    gains: [normed parts, dim]
    rope: [2, tokens, head_dim / 2]
    packed: [ranks, tokens, parts, heads / ranks, head_dim]
    """
    ranks, tokens, parts, _, head_dim = packed.shape
    turn = torch.complex(*rope)[:, None]
    for index, part in enumerate(projected.chunk(parts, dim=1)):
        if index < len(gains):
            normed = F.rms_norm(part.float(), gains.shape[1:], gains[index], eps)
            part = torch.view_as_real(torch.view_as_complex(normed.view(tokens, -1, head_dim // 2, 2)).mul_(turn))
        packed[:, :, index] = saturate(part, packed.dtype).reshape(tokens, ranks, -1, head_dim).transpose(0, 1)


def store_kv(received: Tensor, ring: Tensor, slots: Tensor) -> None:
    """Write a chunk's keys and values into their slots, leaving out the ranks' padding.

    received: [ranks, frames, tokens per rank, parts, heads, head_dim], where k and v are the last two parts
    ring: [2, window, tokens, heads, head_dim]
    """
    kv = received[:, :, :, -2:].permute(3, 1, 0, 2, 4, 5).flatten(2, 3)[:, :, : ring.shape[2]]
    ring.view(torch.int32).index_copy_(1, slots, kv.view(torch.int32))  # as words, so that any type works


def feed_forward(ffn: nn.Sequential, x: Tensor) -> Tensor:
    return ffn(x)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor:
    # Left to itself, torch gives small pictures to a fallback that is ten times slower than oneDNN.
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return torch.mkldnn_convolution(x, weight, bias, padding, stride, (1,) * len(stride), 1)
    return (F.conv2d if len(stride) == 2 else F.conv3d)(x, weight, bias, stride, padding)


def channel_norm(x: Tensor, gamma: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).clamp_min(1e-12)
    return (x * (x.shape[-1] ** 0.5 / length)).mul_(gamma.flatten()).to(x.dtype)


def norm_silu(x: Tensor, gamma: Tensor, out: Tensor) -> None:
    """out = SiLU(norm(x)), for x of [frames, height, width, channels]. Rows of `out` may have gaps between them."""
    out.copy_(F.silu(channel_norm(x, gamma), inplace=True))
