"""The VAE's kernels in plain torch, and the choices that a device makes among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from worldreel.engine.kernels.winograd import Library, through_blas


class Terms(NamedTuple):
    """An activation, value + skip + bias, whose additions are left to the kernel that reads it next."""

    value: Tensor  # [frames, height, width, channels]
    bias: Tensor | None = None
    skip: Tensor | None = None

    def total(self) -> Tensor:
        """Overwrites `value`."""
        for term in (self.skip, self.bias):
            if term is not None:
                self.value.add_(term)
        return self.value

    def part(self, *index: slice) -> "Terms":
        """A view of some of its pixels."""
        return Terms(self.value[index], self.bias, None if self.skip is None else self.skip[index])


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor:
    # Left to itself, torch gives small pictures to a fallback that is ten times slower than oneDNN.
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
        return torch.mkldnn_convolution(x, weight, bias, padding, stride, (1,) * len(stride), 1)
    return (F.conv2d if len(stride) == 2 else F.conv3d)(x, weight, bias, stride, padding)


def channel_norm(x: Tensor, gamma: Tensor, out: Tensor | None = None) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).clamp_min_(1e-12)
    out = torch.empty_like(x) if out is None else out
    return torch.mul(x, x.shape[-1] ** 0.5 / length, out=out).mul_(gamma.flatten())


def fill_window(x: Terms, gamma: Tensor | None, history: Tensor | None, window: Tensor, keep: bool = False) -> None:
    """Write a convolution's input: the frames of `history`, then x or, given a `gamma`, SiLU(norm(x)).

    `history` then holds the window's last frames. With `keep`, `x.value` then holds value + skip; without, it is spent.
    The window's rows may have gaps between them, for halos.
    """
    value, new = x.value if x.skip is None else x.value.add_(x.skip), window[-len(x.value) :]
    if x.bias is not None:
        value = torch.add(value, x.bias, out=new)
    if gamma is not None:
        F.silu(channel_norm(value, gamma, out=new), inplace=True)
    elif x.bias is None:
        new.copy_(value)
    move_history(history, window)


def move_history(history: Tensor | None, window: Tensor) -> None:
    if history is not None:
        window[: len(history)] = history
        history.copy_(window[-len(history) :])


@dataclass(frozen=True)
class VaeKernels:
    """The defaults are the oracle."""

    fill_window: Callable[[Terms, Tensor | None, Tensor | None, Tensor, bool], None] = fill_window
    late_bias: bool = False  # `fill_window` adds biases, since cuDNN would take a pass of its own over each output
    half_history: bool = False  # normalised fp32 history is kept in FP16, which has the 10 bits that TF32 reads of it
    encode_singly: bool = False  # the encoder's full-size layers, which set a card's peak memory, go frame by frame
    free_encoder_history: bool = False  # once a stream is done with it, which CUDA graphs would not allow
    skip_zero_history: bool = False  # a stream's first frame meets only the last of a convolution's three taps in time
    winograd: bool = False  # for the convolutions that `vae_layout.suits_winograd`, in fp32
    winograd_library: Library = through_blas
