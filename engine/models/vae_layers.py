"""The Wan VAE's layers, streaming in time and split by width.

Activations are [frames, height, width, channels], which is channels-last to a convolution. A call handles one latent
frame's worth. What a layer remembers lives in the caller's `VaeState`.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import winograd
from worldreel.engine.kernels.vae import Terms, VaeKernels, channel_norm, convolve
from worldreel.engine.ledger.vae_layout import suits_winograd


@dataclass(frozen=True)
class VaeState:
    tails: Buffers  # each causal layer's last input frames
    first: bool  # latent frame 0 has no history, and is one video frame instead of four
    group: Group  # the ranks that share the width
    columns: list[int]  # the latent columns of each of them
    kernels: VaeKernels

    @property
    def halo(self) -> int:
        """Columns that a 3x3 convolution needs from the rank on each side."""
        return int(self.group.size > 1)


class Norm(nn.Module):
    def __init__(self, channels: int, dims: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * dims))


def conv2d(layer: nn.Conv2d, x: Tensor, padding: tuple[int, int] = (0, 0)) -> Tensor:
    out = convolve(x.permute(0, 3, 1, 2), layer.weight, layer.bias, layer.stride, padding)
    return out.permute(0, 2, 3, 1).contiguous()


def conv3d(layer: nn.Conv3d, x: Tensor, padding: tuple[int, int] = (0, 0), late_bias: bool = False) -> Tensor:
    bias = None if late_bias else layer.bias
    out = convolve(x[None].permute(0, 4, 1, 2, 3), layer.weight, bias, layer.stride, (0, *padding))
    return out[0].permute(1, 2, 3, 0).contiguous()


def fill_halos(x: Tensor, group: Group) -> None:
    """Set the outermost columns of x from the neighbouring ranks' inner ones."""
    x[:, :, 0], x[:, :, -1] = group.neighbours(x[:, :, 1], x[:, :, -2])


class CausalConv(nn.Conv3d):
    """Three frames deep, and 3x3 or 1x1 in space."""

    def forward(self, x: Terms, state: VaeState, norm: Norm | None = None, keep: bool = False) -> Terms:  # type: ignore[override]
        """Convolve x, or SiLU(norm(x)). With `keep`, x's skip is added into its value, for the caller to use again."""
        kernels, (frames, height, width, channels) = state.kernels, x.value.shape
        reach = self.kernel_size[-1] // 2
        halo = reach * state.halo
        window = x.value.new_empty(2 + frames, height, width + 2 * halo, channels)
        history = self.history(x.value, state, half=kernels.half_history and norm is not None)
        kernels.fill_window(x, norm.gamma if norm else None, history, window[:, :, halo : halo + width], keep)
        if halo:
            fill_halos(window, state.group)
        suits = reach and window.dtype == torch.float32 and suits_winograd(channels, self.out_channels, frames)
        if kernels.winograd and suits:
            return Terms(winograd.convolve(window, self.winograd_weight, self.bias, halo))  # type: ignore[arg-type]
        out = conv3d(self, window, (reach, reach - halo), kernels.late_bias)
        return Terms(out, self.bias if kernels.late_bias else None)

    def history(self, like: Tensor, state: VaeState, half: bool = False) -> Tensor:
        """The last two input frames, which are zero before a stream's first."""
        dtype = torch.float16 if half and like.dtype == torch.float32 else like.dtype
        history = state.tails.get(self, (2, *like.shape[1:]), dtype)
        return history.zero_() if state.first else history

    @cached_property
    def winograd_weight(self) -> Tensor:
        return winograd.transform_weight(self.weight)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(inputs), CausalConv(inputs, outputs, 3)
        self.norm2, self.conv2 = Norm(outputs), CausalConv(outputs, outputs, 3)
        self.conv_shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x: Terms, state: VaeState) -> Terms:
        out = self.conv2(self.conv1(x, state, self.norm1, keep=True), state, self.norm2)
        skip, bias = x.value, x.bias
        if self.conv_shortcut is not None:
            skip = conv3d(self.conv_shortcut, Terms(skip, bias).total(), late_bias=state.kernels.late_bias)
            bias = self.conv_shortcut.bias if state.kernels.late_bias else None
        return Terms(out.value, out.bias if bias is None else out.bias + bias, skip)


class FrameAttention(nn.Module):
    """One head over a whole frame: each rank asks for its own columns, against everyone's keys."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = Norm(channels, dims=2)
        self.to_qkv, self.proj = nn.Conv2d(channels, 3 * channels, 1), nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor, state: VaeState) -> Terms:
        channels = x.shape[-1]
        q, kv = conv2d(self.to_qkv, channel_norm(x, self.norm.gamma)).split([channels, 2 * channels], dim=-1)
        k, v = state.group.join_columns(kv, state.columns).chunk(2, dim=-1)
        q, k, v = (part.flatten(1, 2)[:, None] for part in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v)
        return Terms(conv2d(self.proj, out.reshape(x.shape)), skip=x)


class Middle(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(channels, channels) for _ in range(2))
        self.attentions = nn.ModuleList([FrameAttention(channels)])

    def forward(self, x: Terms, state: VaeState) -> Terms:
        return self.resnets[1](self.attentions[0](self.resnets[0](x, state).total(), state), state)


class DoublingConv(nn.Conv2d):
    """Doubles each pixel, then convolves by 3x3. That is four 2x2 convolutions of the small picture, at 4/9 of the
    cost, and interleaved they are one 4x4 transposed convolution."""

    def forward(self, window: Tensor, state: VaeState) -> Terms:  # type: ignore[override]
        """`window` has room for halos."""
        if state.halo:
            fill_halos(window, state.group)
        now, late = (None, self.bias) if state.kernels.late_bias else (self.bias, None)
        out = F.conv_transpose2d(window.permute(0, 3, 1, 2), self.phases, now, 2, padding=(1, 1 + 2 * state.halo))
        return Terms(out.permute(0, 2, 3, 1).contiguous(), late)

    @cached_property
    def phases(self) -> Tensor:
        summed = F.avg_pool2d(self.weight.float(), 2, stride=1, padding=1, divisor_override=1)
        return summed.flip(2, 3).transpose(0, 1).to(self.weight.dtype).contiguous(memory_format=torch.channels_last)


def unpair(x: Terms, channels: int, halo: int) -> Tensor:
    """Each run of `channels` becomes a frame of its own, with room for halos."""
    frames, height, width, _ = x.value.shape
    runs = x.value.unflatten(-1, (-1, channels))
    window = runs.new_empty(frames, runs.shape[-2], height, width + 2 * halo, channels)
    bias = 0 if x.bias is None else x.bias.view(-1, channels)
    torch.add(runs, bias, out=window[..., halo : halo + width, :].movedim(1, -2))
    return window.flatten(0, 1)


class Upsample(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.time_conv = CausalConv(channels, 2 * channels, (3, 1, 1)) if in_time else None
        self.resample = nn.ModuleDict({"1": DoublingConv(channels, channels // 2, 3)})

    def forward(self, x: Terms, state: VaeState) -> Terms:
        frames, height, width, channels = x.value.shape
        if self.time_conv is not None and not state.first:
            return self.resample["1"](unpair(self.time_conv(x, state), channels, state.halo), state)
        if self.time_conv is not None:  # frame 0 bypasses it and stays out of its history
            self.time_conv.history(x.value, state)
        window = x.value.new_empty(frames, height, width + 2 * state.halo, channels)
        state.kernels.fill_window(x, None, None, window[:, :, state.halo : state.halo + width], False)
        return self.resample["1"](window, state)


class Downsample(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": nn.Conv2d(channels, channels, 3, stride=2)})
        self.time_conv = nn.Conv3d(channels, channels, (3, 1, 1), stride=(2, 1, 1)) if in_time else None

    def forward(self, terms: Terms, state: VaeState) -> Terms:
        x = terms.total()
        padded = F.pad(x, (0, 0, 0, 1, 0, 1))
        padded[:, :-1, -1] = state.group.neighbours(x[:, :, 0], x[:, :, -1])[1]
        x = conv2d(self.resample["1"], padded)  # type: ignore[arg-type]
        if self.time_conv is None:
            return Terms(x)
        tail = state.tails.get(self, x[-1:].shape, x.dtype)
        out = x if state.first else conv3d(self.time_conv, torch.cat([tail, x]))
        tail.copy_(x[-1:])
        return Terms(out)
