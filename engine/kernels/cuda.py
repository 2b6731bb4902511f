"""The kernels of a GPU. One that was asked for and cannot run is refused, never swapped."""

import torch
from torch import Tensor, nn

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels, reference
from worldreel.engine.kernels.attention import LOSSY, Candidates, attention_kernels
from worldreel.engine.kernels.fp8 import FP8
from worldreel.engine.ledger.memory import FP8_CAPABILITY

DECODER_TYPES = {None: torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def feed_forward(ffn: nn.Sequential, x: Tensor) -> Tensor:
    """cuBLASLt applies GELU, in its tanh form, as it writes the first matmul's result."""
    weight, bias = ffn[0].get_parameter("weight"), ffn[0].get_parameter("bias")
    return ffn[2](torch._addmm_activation(bias, x.to(weight.dtype), weight.T, use_gelu=True))


def allowed_attention(config: EngineConfig, capability: tuple[int, int]) -> Candidates:
    """The kernels that the options leave to choose from."""
    if capability < (8, 0):
        raise InputError("BF16 needs a GPU of compute capability 8.0 or later", "device")
    available = attention_kernels(capability)
    if config.attention not in ("auto", *available):
        raise InputError(
            f"{config.attention} is not installed or does not run on this GPU; try {', '.join(available)}", "attention"
        )
    names = [name for name in available if name not in LOSSY] if config.attention == "auto" else [config.attention]
    allowed = {name: available[name] for name in names}
    if config.fp8_attention and "flash3" not in allowed:
        raise InputError("needs FlashAttention-3 on a Hopper GPU: install the `flash` extra", "fp8_attention")
    return {"flash3": allowed["flash3"]} if config.fp8_attention else allowed


def cache_dtype(config: EngineConfig) -> torch.dtype:
    return FP8 if config.fp8_attention else torch.bfloat16


def cuda_kernels(config: EngineConfig, capability: tuple[int, int], attention_name: str) -> Kernels:
    from worldreel.engine.kernels import triton_ops, vae_triton

    fast = config.precision == "fast"
    fp8 = fast and capability >= FP8_CAPABILITY
    return Kernels(
        attention_name=attention_name,
        attention=allowed_attention(config, capability)[attention_name](),
        pack_qkv=triton_ops.pack_qkv,
        store_kv=triton_ops.store_kv,
        feed_forward=reference.feed_forward if fp8 else feed_forward,
        vae=vae_triton.CUDA_VAE,
        dtype=torch.bfloat16,
        cache_dtype=cache_dtype(config),
        decoder_dtype=DECODER_TYPES[config.half_decoder],
        fp8_linear=fp8,
        compile=not config.eager,
        graphs=not config.eager,
        overlap=config.overlap,
        fold_text=False,
        summary="This GPU has no FP8, so `fast` is a 16-bit decoder beside the DiT of `exact`." * (fast and not fp8),
    )
