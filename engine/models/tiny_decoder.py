"""TAEHV, a small decoder for Wan's latents, under its published tensor names. It streams and splits like the VAE."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from worldreel.engine.checkpoints.tiny_decoder import TinyFile
from worldreel.engine.kernels.vae import Terms
from worldreel.engine.models.vae_layers import DoublingConv, VaeState, conv2d, fill_halos, unfold_pixels, unpair
from worldreel.engine.shapes import VaeShape


class FrameConv(nn.Conv2d):
    """3x3, on each frame alone."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)

    def forward(self, x: Tensor, state: VaeState) -> Tensor:  # type: ignore[override]
        if state.halo:
            x = F.pad(x, (0, 0, 1, 1))
            fill_halos(x, state.group)
        return conv2d(self, x, (1, 1 - state.halo))


class MemoryBlock(nn.Module):
    """A residual block that sees each frame beside the one before it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.ModuleDict({str(index): FrameConv(width if index else 2 * width, width) for index in (0, 2, 4)})

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        last = state.tails.get(self, x[-1:].shape, x.dtype)
        out = torch.cat([x, torch.cat([last.zero_() if state.first else last, x[:-1]])], dim=-1)
        last.copy_(x[-1:])
        for name in "02":
            out = self.conv[name](out, state).relu_()
        return self.conv["4"](out, state).add_(x).relu_()


class Growth(nn.Module):
    def __init__(self, width: int, factor: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, factor * width, 1, bias=False)

    def forward(self, x: Tensor, state: VaeState) -> Tensor:
        """Published after the doubling in space, which gives the same for four times the work."""
        return unpair(Terms(conv2d(self.conv, x)), x.shape[-1], state.halo)


class TinyDecoder(nn.Module):
    def __init__(self, tiny: TinyFile, vae: VaeShape) -> None:
        """It has no weights until `fill`."""
        super().__init__()
        self.takes_normalised, self.fold = tiny.latents == "normalised", vae.fold
        with torch.device("meta"):
            self.add_module("1", FrameConv(vae.latents.channels, tiny.widths[0]))
            for start, (width, growth, outputs) in zip((3, 9, 15), tiny.stages, strict=True):
                for block in range(start, start + 3):
                    self.add_module(str(block), MemoryBlock(width))
                self.add_module(str(start + 4), Growth(width, growth))
                self.add_module(str(start + 5), DoublingConv(width, outputs, 3, bias=False))
            self.add_module("22", FrameConv(tiny.widths[-1], vae.pixel_channels))

    def fill(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        values = {name: value[-len(self.get_parameter(name)) :].to(torch.float32, copy=True) for name, value in weights}
        self.load_state_dict(values, assign=True)
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, latent: Tensor, state: VaeState) -> Tensor:
        """[1, h, w, channels] to [1 or 4, H, W, 3] in about [-1, 1]."""
        first, *layers, last = self.children()
        x = first((3 * torch.tanh(latent / 3)).to(next(self.parameters()).dtype), state).relu_()
        for layer in layers:
            x = layer(x, state).value if isinstance(layer, DoublingConv) else layer(x, state)
        pixels = last(x.relu_(), state).float().mul_(2).sub_(1)
        return unfold_pixels(pixels[-1:] if state.first else pixels, self.fold, rows_first=True)
