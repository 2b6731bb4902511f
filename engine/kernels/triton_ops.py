"""Triton versions of the DiT's kernels that write into another layout or buffer, where a compiler adds a pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from worldreel.engine.kernels.fp8 import FP8, FP8_MAX


@triton.jit(do_not_specialize=["tokens", "parts", "normed"])
def pack_qkv_kernel(  # type: ignore[no-untyped-def]
    projected, gains, rope, packed, eps, tokens, parts, normed,
    HEADS: tl.constexpr, OWN_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask, place = (head < HEADS) & (channel < HEAD_DIM), head * HEAD_DIM + channel
    value = tl.load(projected + (token * parts + part) * HEADS * HEAD_DIM + place, mask=mask, other=0.0).to(tl.float32)
    if part < normed:
        value *= tl.rsqrt(tl.sum(tl.sum(value * value, axis=1), axis=0) / (HEADS * HEAD_DIM) + eps)
        value *= tl.load(gains + part * HEADS * HEAD_DIM + place, mask=mask)
        pair = tl.arange(0, COLUMNS // 2)[None, :]
        cos = tl.load(rope + token * (HEAD_DIM // 2) + pair, mask=pair < HEAD_DIM // 2)
        sin = tl.load(rope + (tokens + token) * (HEAD_DIM // 2) + pair, mask=pair < HEAD_DIM // 2)
        a, b = tl.split(tl.reshape(value, (ROWS, COLUMNS // 2, 2)))
        value = tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (ROWS, COLUMNS))
    if LIMIT is not None:
        value = tl.clamp(value, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    row = ((head // OWN_HEADS * tokens + token) * parts + part) * OWN_HEADS + head % OWN_HEADS
    tl.store(packed + row * HEAD_DIM + channel, value, mask=mask)


def pack_qkv(projected: Tensor, gains: Tensor, rope: Tensor, eps: float, packed: Tensor) -> None:
    ranks, tokens, parts, own_heads, head_dim = packed.shape
    rows, columns = triton.next_power_of_2(ranks * own_heads), triton.next_power_of_2(head_dim)
    limit = FP8_MAX if packed.dtype == FP8 else None
    pack_qkv_kernel[tokens, parts](
        *(projected, gains, rope, packed, eps, tokens, parts, len(gains)),
        *(ranks * own_heads, own_heads, head_dim, limit, rows, columns),
        num_warps=8 if rows * columns > 4096 else 4,
    )


@triton.jit(do_not_specialize=["frames", "share", "tokens", "part_rows", "parts"])
def store_kv_kernel(  # type: ignore[no-untyped-def]
    received, ring, slots, frames, share, tokens, part_rows, parts, WORDS: tl.constexpr, BLOCK: tl.constexpr
):
    token, frame, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    source = (((token // share) * frames + frame) * share + token % share) * parts + parts - 2 + part
    target = part * part_rows + tl.load(slots + frame) * tokens + token
    word = tl.arange(0, BLOCK)
    value = tl.load(received + source.to(tl.int64) * WORDS + word, mask=word < WORDS)
    tl.store(ring + target * WORDS + word, value, mask=word < WORDS)


def store_kv(received: Tensor, ring: Tensor, slots: Tensor) -> None:
    received, ring = received.view(torch.int32), ring.view(torch.int32)
    _, frames, share, parts = received.shape[:4]
    _, _, tokens, heads, head_words = ring.shape
    words = heads * head_words
    store_kv_kernel[tokens, frames, 2](
        received,
        ring,
        slots,
        frames,
        share,
        tokens,
        ring.stride(0) // words,
        parts,
        words,
        triton.next_power_of_2(words),
    )
