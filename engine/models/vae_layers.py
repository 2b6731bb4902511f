"""The Wan VAE's layers, streaming in time and split by width.

Activations are [frames, height, width, channels], which is channels-last to a convolution. A call handles one latent
frame's worth. What a layer remembers lives in the caller's `VaeState`.
"""

import math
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
    """Three frames deep, or one after `keep_last_tap`, and 3x3 or 1x1 in space."""

    _in_space: tuple[tuple[winograd.Library, int], list[winograd.InSpace]] | None = None

    def forward(self, x: Terms, state: VaeState, norm: Norm | None = None, keep: bool = False) -> Terms:  # type: ignore[override]
        """Convolve x, or SiLU(norm(x)). With `keep`, x's skip is added into its value, for the caller to use again."""
        kernels, (frames, height, width, channels) = state.kernels, x.value.shape
        past, reach = self.kernel_size[0] - 1, self.kernel_size[-1] // 2
        halo, gamma = reach * state.halo, norm.gamma if norm else None
        history = self.history(x.value, state, half=kernels.half_history and norm is not None) if past else None
        suits = reach and x.value.dtype == torch.float32 and suits_winograd(channels, self.out_channels, frames)
        if kernels.winograd and suits and history is not None:
            return Terms(self.by_winograd(x, gamma, history, state, keep))
        window = x.value.new_empty(past + frames, height, width + 2 * halo, channels)
        kernels.fill_window(x, gamma, history, window[:, :, halo : halo + width], keep)
        if halo:
            fill_halos(window, state.group)
        if kernels.skip_zero_history and state.first and past and reach:
            frame, last_tap = window[-1:].permute(0, 3, 1, 2), self.weight[:, :, -1]
            return Terms(convolve(frame, last_tap, self.bias, (1, 1), (1, 1 - halo)).permute(0, 2, 3, 1).contiguous())
        out = conv3d(self, window, (reach, reach - halo), kernels.late_bias)
        return Terms(out, self.bias if kernels.late_bias else None)

    def by_winograd(self, x: Terms, gamma: Tensor | None, history: Tensor, state: VaeState, keep: bool) -> Tensor:
        """The window is filled a few rows at a time, which stay in the cache. A spent x takes the result."""
        frames, height, width, channels = x.value.shape
        fill_window, every = state.kernels.fill_window, slice(None)

        def edge(column: slice) -> Tensor:
            """A column of the window, ahead of the rest. It works on copies, since the rest includes it."""
            value, bias, skip = x.part(every, every, column)
            window = value.new_empty(2 + frames, height, 1, channels)
            fill_window(Terms(value.clone(), bias, skip), gamma, history[:, :, column].clone(), window, False)
            return window[:, :, 0]

        halos = state.group.neighbours(edge(slice(0, 1)), edge(slice(-1, None))) if state.halo else None

        def fill(rows: slice, window: Tensor) -> None:
            fill_window(x.part(every, rows), gamma, history[:, rows], window[:, :, 1:-1], keep)
            if halos:
                window[:, :, 0], window[:, :, -1] = (halo[:, rows] for halo in halos)

        in_place = not keep and channels == self.out_channels
        out = x.value if in_place else x.value.new_empty(frames, height, width, self.out_channels)
        in_space = self.in_space(state.kernels.winograd_library, math.prod(winograd.block_of(frames, height, width)))
        winograd.convolve(fill, channels, in_space, self.bias, out)  # type: ignore[arg-type]
        return out

    def history(self, like: Tensor, state: VaeState, half: bool = False) -> Tensor:
        """The last two input frames, which are zero before a stream's first."""
        dtype = torch.float16 if half and like.dtype == torch.float32 else like.dtype
        history = state.tails.get(self, (2, *like.shape[1:]), dtype)
        return history.zero_() if state.first else history

    def in_space(self, library: winograd.Library, tiles: int) -> list[winograd.InSpace]:
        """The weights in Winograd's form, made on first use, and again if the library needs another layout."""
        layout = library, tiles if library is winograd.through_onednn else 0
        if self._in_space is None or self._in_space[0] != layout:
            self._in_space = None  # first, so that the old and the new need not both fit
            self._in_space = layout, winograd.prepare(self.weight, library, tiles)
        return self._in_space[1]

    def keep_last_tap(self) -> None:
        """For a layer that only ever sees a first frame, before which all is zero."""
        self.weight.data, self.kernel_size = self.weight.data[:, :, -1:].clone(), (1, *self.kernel_size[1:])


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


def unfold_pixels(x: Tensor, fold: int, rows_first: bool) -> Tensor:
    """[frames, h, w, 3 * fold * fold] to [frames, fold * h, fold * w, 3]. The two decoders order a square's pixels
    differently."""
    squares = x.unflatten(-1, (3, fold, fold))
    squares = squares if rows_first else squares.transpose(-1, -2)
    return squares.permute(0, 1, 4, 2, 5, 3).flatten(3, 4).flatten(1, 2)


def fold_pixels(x: Tensor, fold: int) -> Tensor:
    """The inverse of `unfold_pixels` without `rows_first`."""
    return x.unflatten(2, (-1, fold)).unflatten(1, (-1, fold)).permute(0, 1, 3, 5, 4, 2).flatten(3)


class Upsample(nn.Module):
    def __init__(self, channels: int, outputs: int, in_time: bool) -> None:
        super().__init__()
        self.time_conv = CausalConv(channels, 2 * channels, (3, 1, 1)) if in_time else None
        self.resample = nn.ModuleDict({"1": DoublingConv(channels, outputs, 3)})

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
