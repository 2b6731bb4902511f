"""The kernels of a CPU. They are torch's own operators, so a start needs no compiler."""

import torch
from torch import Tensor, nn

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels, reference
from worldreel.engine.kernels.vae import VaeKernels

BF16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
# GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x * x)).
GELU_LINEAR = 2 * (2 / torch.pi) ** 0.5
GELU_CUBIC = 0.044715 * GELU_LINEAR
CACHED_VALUES = 50_000  # twice this many fit in a core's second-level cache


def feed_forward(ffn: nn.Sequential, x: Tensor) -> Tensor:
    """On [channels, tokens], which suits BLAS better when tokens are few.

    Bias and GELU go a few rows at a time, which stay in the cache, and use torch's sigmoid, which beats its tanh.
    """
    first, first_bias, second, second_bias = ffn.parameters()
    hidden, count = first @ x.T, -(-CACHED_VALUES * torch.get_num_threads() // len(x))
    for rows, bias in zip(hidden.split(count), first_bias[:, None].split(count), strict=True):
        rows.add_(bias).mul_((rows * rows).mul_(GELU_CUBIC).add_(GELU_LINEAR).mul_(rows).sigmoid_())
    return (second @ hidden).T.add_(second_bias)


def has_bf16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, BF16_INSTRUCTIONS))


def cpu_kernels(config: EngineConfig, bf16: bool) -> Kernels:
    """`bf16` says whether the processor has BF16 instructions."""
    if config.fp8_attention or config.attention not in ("auto", "sdpa"):
        field = "fp8_attention" if config.fp8_attention else "attention"
        raise InputError("this choice needs a GPU, and the ranks are on the CPU", field)
    fast = config.precision == "fast"
    if fast and not bf16:
        raise InputError(
            "`fast` needs a GPU, or a CPU with BF16 instructions (AVX-512 BF16, AMX or Arm's). This CPU has none, "
            "so BF16 would be slower than `exact`",
            "precision",
        )
    dtype = torch.bfloat16 if fast else torch.float32
    return Kernels(
        feed_forward=reference.feed_forward if fast else feed_forward,  # in BF16, each step of that GELU would round
        vae=VaeKernels(winograd=True),
        dtype=dtype,
        cache_dtype=dtype,
        decoder_dtype=dtype,
        overlap=config.overlap,
        summary="On a CPU, `fast` is a BF16 DiT and a BF16 decoder." * fast,
    )
