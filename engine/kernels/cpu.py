"""The kernels of a CPU. They are torch's own operators, so a start needs no compiler.

The matmul library follows from the processor and is never timed, so that one machine always rounds the same way.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels, packed, reference, vae, winograd
from worldreel.engine.kernels.vae import Terms, VaeKernels

Library = Literal["mkl", "onednn", "torch"]  # "torch" is its default BLAS, on plain weights

BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
# Tokens that go through at once. Their intermediate values then fit in memory that the heap reuses.
FEED_FORWARD_TOKENS, ATTENTION_TOKENS = 768, 288
ONEDNN_HEAD_DIM = 128  # with smaller heads the softmax dominates, and torch's fused attention is faster


def has_bf16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, BF16_INSTRUCTIONS))


def fastest_library(processor: Mapping[str, Any], dtype: torch.dtype) -> Library:
    """For a processor as `torch.cpu.get_capabilities` describes it. Where no gain is known, torch's default stays."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return "torch"
    if dtype == torch.bfloat16:
        return "onednn" if processor.get("avx512_bf16") else "torch"
    if processor.get("cpu_name", "").startswith("Intel"):
        return "mkl"
    # MKL reaches about 70% of oneDNN's rate on a Zen 4, and under half on a Zen 5. Only AMD has SSE4a.
    zen4_or_later = all(map(processor.get, ("sse4a", "avx512_f")))
    return "onednn" if zen4_or_later else "torch"


def packed_feed_forward(ffn: nn.Sequential, x: Tensor) -> Tensor:
    if len(x) <= FEED_FORWARD_TOKENS:
        return ffn(x)
    return torch.cat([ffn(tokens) for tokens in x.chunk(-(-len(x) // FEED_FORWARD_TOKENS))])


def plain_feed_forward(ffn: nn.Sequential, x: Tensor) -> Tensor:
    """In fp32 and on [channels, tokens], which suits BLAS better when tokens are few."""
    first, first_bias, second, second_bias = ffn.parameters()
    hidden = first @ x.T
    count = packed.cached_rows(hidden)
    for rows, bias in zip(hidden.split(count), first_bias[:, None].split(count), strict=True):
        packed.gelu_in_place(rows.add_(bias))
    return (second @ hidden).T.add_(second_bias)


def onednn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`reference.attention` as two of oneDNN's matmuls for each head, since torch's fused kernel calls MKL.

    The scores are fp32 whatever the inputs are, as they are in that kernel.
    """
    tokens, heads, head_dim = q.shape
    if head_dim < ONEDNN_HEAD_DIM:
        return reference.attention(q, k, v)
    out, blocks = q.new_empty(q.shape), -(-tokens // ATTENTION_TOKENS)
    for head in range(heads):
        queries = q[:, head].float() * head_dim**-0.5
        keys, values = k[:, head].float().contiguous(), v[:, head].contiguous()
        for some, target in zip(queries.chunk(blocks), out[:, head].chunk(blocks), strict=True):
            scores = packed.onednn_linear(some, keys)
            weights = torch.softmax(scores, dim=-1, out=scores).to(v.dtype)
            target.copy_(packed.onednn_linear(weights, values.T))
    return out


def fill_bf16_window(x: Terms, gamma: Tensor | None, history: Tensor | None, window: Tensor, keep: bool) -> None:
    """`vae.fill_window`, with a few rows at a time widened to fp32 once. Torch would widen all of x for each pass."""
    if gamma is None or window.dtype != torch.bfloat16:
        return vae.fill_window(x, gamma, history, window, keep)
    value, gamma = x.total(), gamma.float()  # on a CPU, x never has a bias left to add
    count = 2 * packed.cached_rows(value.transpose(0, 1))
    for rows, target in zip(value.split(count, dim=1), window[-len(value) :].split(count, dim=1), strict=True):
        wide = rows.float()
        target.copy_(F.silu(vae.channel_norm(wide, gamma, out=wide), inplace=True))
    vae.move_history(history, window)


def cpu_kernels(config: EngineConfig, bf16: bool, library: Library | None = None) -> Kernels:
    """`bf16` says whether the processor has BF16 instructions. The DiT's `library` is by default its fastest."""
    needs_gpu = {
        "fp8_attention": config.fp8_attention,
        "fp16_decoder": config.fp16_decoder,
        "attention": config.attention not in ("auto", "sdpa"),
    }
    for field, chosen in needs_gpu.items():
        if chosen:
            raise InputError("this choice needs a GPU, and the ranks are on the CPU", field)
    fast = config.precision == "fast"
    if fast and not bf16:
        raise InputError(
            "`fast` needs a GPU, or a CPU with BF16 instructions (AVX-512 BF16, AMX or Arm's). This CPU has none, "
            "so BF16 would be slower than `exact`",
            "precision",
        )
    dtype, processor = torch.bfloat16 if fast else torch.float32, torch.cpu.get_capabilities()
    library = library or fastest_library(processor, dtype)
    # In either precision, torch's attention would call MKL, and so would the VAE's encoder, which stays fp32.
    avoid_mkl = (fastest_library(processor, torch.float32) if fast else library) == "onednn"
    own_attention = avoid_mkl and config.attention == "auto"
    unpacked_feed_forward = reference.feed_forward if fast else plain_feed_forward
    return Kernels(
        attention_name="onednn" if own_attention else "sdpa",
        attention=onednn_attention if own_attention else reference.attention,
        feed_forward=unpacked_feed_forward if library == "torch" else packed_feed_forward,
        pack_linear={"mkl": packed.pack_for_mkl, "onednn": packed.pack_for_onednn, "torch": None}[library],
        vae=VaeKernels(
            fill_window=fill_bf16_window if fast else vae.fill_window,
            free_encoder_history=True,
            skip_zero_history=True,
            winograd=True,
            winograd_library=winograd.through_onednn if avoid_mkl else winograd.through_blas,
        ),
        dtype=dtype,
        cache_dtype=dtype,
        decoder_dtype=dtype,
        overlap=config.overlap,
        fold_text_output=not fast,  # its scores would be rounded to BF16
        summary="On a CPU, `fast` is a BF16 DiT and a BF16 decoder." * fast,
    )
