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
    ring: [2, window, tokens, heads, head_dim], where there may be a gap between the keys and the values
    """
    kv = received[:, :, :, -2:].permute(3, 1, 0, 2, 4, 5).flatten(2, 3)[:, :, : ring.shape[2]]
    ring.view(torch.int32).index_copy_(1, slots, kv.view(torch.int32))  # as words, so that any type works


def feed_forward(ffn: nn.Sequential, x: Tensor) -> Tensor:
    return ffn(x)
