"""The Wan VAE's layers, streaming in time and split by width.

Activations are [frames, height, width, channels], which is channels-last to a convolution. A call handles one latent
frame's worth. What a layer remembers lives in the caller's `VaeState`.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.reference import channel_norm, convolve


@dataclass(frozen=True)
class VaeState:
    tails: Buffers  # each causal layer's last input frames
    first: bool  # latent frame 0 has no history, and is one video frame instead of four
    group: Group  # the ranks that share the width
    columns: list[int]  # the latent columns of each of them
    kernels: Kernels


class Norm(nn.Module):
    def __init__(self, channels: int, dims: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * dims))


def conv2d(layer: nn.Conv2d, x: Tensor, padding: tuple[int, int] = (0, 0)) -> Tensor:
    out = convolve(x.permute(0, 3, 1, 2), layer.weight, layer.bias, layer.stride, padding)
    return out.permute(0, 2, 3, 1).contiguous()


def conv3d(layer: nn.Conv3d, x: Tensor, padding: tuple[int, int] = (0, 0)) -> Tensor:
    out = convolve(x[None].permute(0, 4, 1, 2, 3), layer.weight, layer.bias, layer.stride, (0, *padding))
    return out[0].permute(1, 2, 3, 0).contiguous()


def fill_halos(x: Tensor, group: Group) -> None:
    """Set the outermost columns of x from the neighbouring ranks' inner ones."""
    x[:, :, 0], x[:, :, -1] = group.neighbours(x[:, :, 1], x[:, :, -2])


class CausalConv(nn.Conv3d):
    """Three frames deep, and 3x3 or 1x1 in space."""

    def stream(self, x: Tensor, state: VaeState, norm: Norm | None = None) -> Tensor:
        """Convolve x, or SiLU(norm(x)), which is written straight between the history and the halos."""
        frames, height, width, channels = x.shape
        reach = self.kernel_size[-1] // 2
        halo = reach if state.group.size > 1 else 0
        window = x.new_empty(2 + frames, height, width + 2 * halo, channels)
        tail = self.tail(window[:2], state)
        if state.first:
            window[:2].zero_()
        else:
            window[:2] = tail
        inside = window[2:, :, halo : halo + width]
        if norm is None:
            inside.copy_(x)
        else:
            state.kernels.norm_silu(x, norm.gamma, inside)
        if halo:
            fill_halos(window[2:], state.group)
        tail.copy_(window[-2:])
        return conv3d(self, window, (reach, reach - halo))

    def tail(self, like: Tensor, state: VaeState) -> Tensor:
        return state.tails.get(self, like.shape, like.dtype)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = Norm(inputs), CausalConv(inputs, outputs, 3)
        self.norm2, self.conv2 = Norm(outputs), CausalConv(outputs, outputs, 3)
        self.conv_shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        out = self.conv2.stream(self.conv1.stream(x, state, self.norm1), state, self.norm2)
        return out.add_(x if self.conv_shortcut is None else conv3d(self.conv_shortcut, x))


class FrameAttention(nn.Module):
    """One head over a whole frame: each rank asks for its own columns, against everyone's keys."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = Norm(channels, dims=2)
        self.to_qkv, self.proj = nn.Conv2d(channels, 3 * channels, 1), nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        channels = x.shape[-1]
        q, kv = conv2d(self.to_qkv, channel_norm(x, self.norm.gamma)).split([channels, 2 * channels], dim=-1)
        k, v = state.group.join_columns(kv, state.columns).chunk(2, dim=-1)
        q, k, v = (part.flatten(1, 2)[:, None] for part in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v)
        return x + conv2d(self.proj, out.reshape(x.shape))


class Middle(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(channels, channels) for _ in range(2))
        self.attentions = nn.ModuleList([FrameAttention(channels)])

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        return self.resnets[1](self.attentions[0](self.resnets[0](x, state), state), state)


class Upsample(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.time_conv = CausalConv(channels, 2 * channels, (3, 1, 1)) if in_time else None
        self.resample = nn.ModuleDict({"1": nn.Conv2d(channels, channels // 2, 3)})

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        _, height, width, channels = x.shape
        grouped = x[:, None]
        if self.time_conv is not None and state.first:  # frame 0 bypasses it and stays out of its history
            self.time_conv.tail(x.expand(2, -1, -1, -1), state).zero_()
        elif self.time_conv is not None:  # the halves of the channels are two consecutive frames
            grouped = self.time_conv.stream(x, state).unflatten(-1, (2, channels)).movedim(-2, 1)
        halo = int(state.group.size > 1)
        large = x.new_empty(*grouped.shape[:2], height, 2, 2 * width + 2 * halo, channels)
        large[..., halo : halo + 2 * width, :].unflatten(-2, (width, 2)).copy_(grouped[:, :, :, None, :, None])
        large = large.flatten(2, 3).flatten(0, 1)
        if halo:
            fill_halos(large, state.group)
        return conv2d(self.resample["1"], large, (1, 1 - halo))  # type: ignore[arg-type]


class Downsample(nn.Module):
    def __init__(self, channels: int, in_time: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": nn.Conv2d(channels, channels, 3, stride=2)})
        self.time_conv = nn.Conv3d(channels, channels, (3, 1, 1), stride=(2, 1, 1)) if in_time else None

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 1, 0, 1))
        padded[:, :-1, -1] = state.group.neighbours(x[:, :, 0], x[:, :, -1])[1]
        x = conv2d(self.resample["1"], padded)  # type: ignore[arg-type]
        if self.time_conv is None:
            return x
        tail = state.tails.get(self, x[-1:].shape, x.dtype)
        out = x if state.first else conv3d(self.time_conv, torch.cat([tail, x]))
        tail.copy_(x[-1:])
        return out
