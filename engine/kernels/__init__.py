"""The one seam between the model and its hardware: kernels and number types, chosen once at start-up."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from worldreel.engine.kernels import reference


@dataclass(frozen=True)
class Kernels:
    """The defaults are the oracle: plain torch in fp32."""

    attention_name: str = "sdpa"
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = reference.attention
    store_kv: Callable[[Tensor, Tensor, Tensor], None] = reference.store_kv
    norm_silu: Callable[[Tensor, Tensor, Tensor], None] = reference.norm_silu
    dtype: torch.dtype = torch.float32  # of the DiT's matmuls
    cache_dtype: torch.dtype = torch.float32  # of self-attention and its ring
    decoder_dtype: torch.dtype = torch.float32
    fp8_linear: bool = False
    compile: bool = False
    graphs: bool = False
    # One padded text row can stand for all of them, but the shapes then vary with the prompt, which graphs forbid.
    fold_text: bool = True
