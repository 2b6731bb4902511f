"""The one seam between the model and its hardware: kernels and number types, chosen once at start-up."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from worldreel.engine.kernels import reference
from worldreel.engine.kernels.packed import Pack
from worldreel.engine.kernels.vae import VaeKernels


@dataclass(frozen=True)
class Kernels:
    """The defaults are the oracle: plain torch in fp32."""

    attention_name: str = "sdpa"
    attention: Callable[[Tensor, Tensor, Tensor], Tensor] = reference.attention
    pack_qkv: Callable[[Tensor, Tensor, Tensor, float, Tensor], None] = reference.pack_qkv
    store_kv: Callable[[Tensor, Tensor, Tensor], None] = reference.store_kv
    feed_forward: Callable[[nn.Sequential, Tensor], Tensor] = reference.feed_forward
    pack_linear: Pack | None = None  # on a CPU, turns the blocks' weights into a matmul library's layout
    vae: VaeKernels = VaeKernels()  # noqa: RUF009 (it is frozen)
    dtype: torch.dtype = torch.float32  # of the DiT's matmuls
    cache_dtype: torch.dtype = torch.float32  # of self-attention and its ring
    decoder_dtype: torch.dtype = torch.float32
    fp8_linear: bool = False
    compile: bool = False
    graphs: bool = False
    overlap: bool = False  # compute while an exchange is under way
    # One padded text row can stand for all of them, but the shapes then vary with the prompt, which graphs forbid.
    fold_text: bool = True
    fold_text_output: bool = False  # a short prompt's values go through cross-attention's output layer beforehand
    summary: str = ""  # for the operator: what was chosen, where the options do not say
