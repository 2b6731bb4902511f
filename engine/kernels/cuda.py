"""Choosing the CUDA kernels. One that was asked for and cannot run is refused, never swapped."""

import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels, reference
from worldreel.engine.kernels.fp8 import FP8

AttentionKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
FLASH_MODULES = {"flash3": ("flash_attn_interface", "fa3_fwd_interface"), "flash2": ("flash_attn",)}


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference.attention(q, k, v)


def flash_attention(module: str) -> AttentionKernel:
    function = importlib.import_module(module).flash_attn_func

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = function(q[None], k[None], v[None])
        return (out[0] if isinstance(out, tuple) else out)[0]  # early releases also return the log-sum-exp

    return attention


def attention_kernels(capability: tuple[int, int]) -> dict[str, Callable[[], AttentionKernel]]:
    """What this machine can run, most preferred first. Each is imported only when it is chosen."""
    kernels: dict[str, Callable[[], AttentionKernel]] = {}
    for name, modules in FLASH_MODULES.items():
        module = next(filter(importlib.util.find_spec, modules), None)
        if module and (name != "flash3" or capability[0] == 9):
            kernels[name] = lambda module=module: flash_attention(module)  # type: ignore[misc]
    return kernels | {"cudnn": lambda: cudnn_attention, "sdpa": lambda: reference.attention}


def cuda_kernels(config: EngineConfig, capability: tuple[int, int]) -> Kernels:
    from worldreel.engine.kernels import triton_ops

    fast = config.precision == "fast"
    if capability < (8, 0):
        raise InputError("BF16 needs a GPU of compute capability 8.0 or later", "device")
    if fast and capability < (8, 9):
        raise InputError("`fast` uses FP8, which needs a GPU of compute capability 8.9 or later", "precision")
    available = attention_kernels(capability)
    name = next(iter(available)) if config.attention == "auto" else config.attention
    if name not in available:
        raise InputError(
            f"{name} is not installed or does not run on this GPU; try {', '.join(available)}", "attention"
        )
    if config.fp8_attention and name != "flash3":
        raise InputError("needs FlashAttention-3 on a Hopper GPU: install the `flash` extra", "fp8_attention")
    try:
        attention = available[name]()
    except ImportError as error:
        raise InputError(f"{name} is installed but does not load ({error}); try cudnn", "attention") from error
    return Kernels(
        attention_name=name,
        attention=attention,
        store_kv=triton_ops.store_kv,
        norm_silu=triton_ops.norm_silu,
        dtype=torch.bfloat16,
        cache_dtype=FP8 if config.fp8_attention else torch.bfloat16,
        decoder_dtype=torch.bfloat16 if fast else torch.float32,
        fp8_linear=fast,
        compile=not config.eager,
        graphs=not config.eager,
        fold_text=False,
    )
