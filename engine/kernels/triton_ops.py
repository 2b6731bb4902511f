"""Triton versions of the two kernels that write into the middle of a larger buffer, where a compiler adds a copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["frames", "share", "tokens", "window", "parts"])
def store_kv_kernel(  # type: ignore[no-untyped-def]
    received, ring, slots, frames, share, tokens, window, parts, WORDS: tl.constexpr, BLOCK: tl.constexpr
):
    token, frame, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    source = (((token // share) * frames + frame) * share + token % share) * parts + parts - 2 + part
    target = (part * window + tl.load(slots + frame)) * tokens + token
    word = tl.arange(0, BLOCK)
    value = tl.load(received + source.to(tl.int64) * WORDS + word, mask=word < WORDS)
    tl.store(ring + target * WORDS + word, value, mask=word < WORDS)


def store_kv(received: Tensor, ring: Tensor, slots: Tensor) -> None:
    received, ring = received.view(torch.int32), ring.view(torch.int32)
    _, frames, share, parts = received.shape[:4]
    _, window, tokens, heads, head_words = ring.shape
    words = heads * head_words
    store_kv_kernel[tokens, frames, 2](
        received, ring, slots, frames, share, tokens, window, parts, words, triton.next_power_of_2(words)
    )


@triton.jit(do_not_specialize=["pixels", "width", "out_width"])
def norm_silu_kernel(  # type: ignore[no-untyped-def]
    x, gamma, out, pixels, width, out_width, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr
):
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    mask = (pixel < pixels) & (channel < CHANNELS)
    value = tl.load(x + pixel.to(tl.int64) * CHANNELS + channel, mask=mask, other=0.0).to(tl.float32)
    length = tl.maximum(tl.sqrt(tl.sum(value * value, axis=1)), 1e-12)[:, None]
    value *= CHANNELS**0.5 / length * tl.load(gamma + channel, mask=channel < CHANNELS).to(tl.float32)
    target = (pixel // width * out_width + pixel % width).to(tl.int64)
    tl.store(out + target * CHANNELS + channel, value * tl.sigmoid(value), mask=mask)


def norm_silu(x: Tensor, gamma: Tensor, out: Tensor) -> None:
    width, channels = x.shape[2:]
    pixels, block = x.numel() // channels, triton.next_power_of_2(channels)
    per_program = max(1, 4096 // block)
    norm_silu_kernel[(triton.cdiv(pixels, per_program),)](
        x.contiguous(), gamma, out, pixels, width, out.stride(1) // channels, channels, block, per_program
    )
