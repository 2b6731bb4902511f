"""The Wan 2.1 and Wan 2.2 VAEs under diffusers' tensor names, one latent frame at a time."""

import torch
from torch import Tensor, nn

from worldreel.engine.kernels.vae import Terms
from worldreel.engine.models.tiny_decoder import TinyDecoder
from worldreel.engine.models.vae_layers import (
    CausalConv,
    Downsample,
    Middle,
    Norm,
    Residual,
    Upsample,
    VaeState,
    conv3d,
    fold_pixels,
    unfold_pixels,
)
from worldreel.engine.shapes import VaeShape


class Encoder(nn.Module):
    """Wan 2.1's."""

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        width = shape.encoder_stem
        self.conv_in = CausalConv(3, width, 3)
        self.down_blocks = nn.ModuleList()
        for stage, outputs in enumerate(shape.encoder_widths):
            for _ in range(shape.res_blocks):
                self.down_blocks.append(Residual(width, outputs))
                width = outputs
            if stage < 3:
                self.down_blocks.append(Downsample(width, in_time=stage > 0))
        self.mid_block = Middle(width)
        self.norm_out, self.conv_out = Norm(width), CausalConv(width, 2 * shape.latents.channels, 3)

    def forward(self, pixels: Tensor, state: VaeState) -> Tensor:
        halved, parts = len(self.down_blocks) // 4 + 1, []  # the layers up to the first halving
        for frames in pixels.split(1 if state.kernels.encode_singly else len(pixels)):
            x = self.conv_in(Terms(frames), state)
            for layer in self.down_blocks[:halved]:
                x = layer(x, state)
            parts.append(x.total())
        x = Terms(torch.cat(parts))
        for layer in self.down_blocks[halved:]:
            x = layer(x, state)
        return self.conv_out(self.mid_block(x, state), state, self.norm_out).total()


class DownBlock(nn.Module):
    """A stage of Wan 2.2's encoder."""

    def __init__(self, inputs: int, outputs: int, res_blocks: int, stage: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(outputs if i else inputs, outputs) for i in range(res_blocks))
        self.downsampler = Downsample(outputs, in_time=stage > 0) if stage < 3 else None

    def forward(self, entry: Tensor, state: VaeState) -> Tensor:
        x = Terms(entry)
        for layer in self.resnets:
            x = layer(x, state)
        if self.downsampler is None:
            return x.total().add_(entry)
        out = self.downsampler(x, state).total()
        # A stage that halves time has each channel twice: for the frame before, which is zero, and for this one.
        this_frame = out.unflatten(-1, (entry.shape[-1], -1))[..., -1]
        this_frame.add_(entry.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).mean((2, 4)))
        return out


class PictureEncoder(nn.Module):
    """Wan 2.2's, for a first frame alone. No model that we serve encodes more with it."""

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        self.fold, widths = shape.fold, (shape.encoder_stem, *shape.encoder_widths)
        self.conv_in = CausalConv(shape.pixel_channels, widths[0], 3)
        self.down_blocks = nn.ModuleList(
            DownBlock(widths[stage], widths[stage + 1], shape.res_blocks, stage) for stage in range(4)
        )
        self.mid_block = Middle(widths[-1])
        self.norm_out, self.conv_out = Norm(widths[-1]), CausalConv(widths[-1], 2 * shape.latents.channels, 3)

    def drop_time(self) -> None:
        """Once loaded, let go of the weights that only later frames would meet: two thirds of them."""
        for layer in list(self.modules()):
            if isinstance(layer, CausalConv):
                layer.keep_last_tap()
            elif isinstance(layer, Downsample):
                layer.time_conv = None

    def forward(self, pixels: Tensor, state: VaeState) -> Tensor:
        x = self.conv_in(Terms(fold_pixels(pixels, self.fold)), state).total()
        for block in self.down_blocks:
            x = block(x, state)
        return self.conv_out(self.mid_block(Terms(x), state), state, self.norm_out).total()


class UpBlock(nn.Module):
    def __init__(self, shape: VaeShape, stage: int) -> None:
        super().__init__()
        width = shape.decoder_widths[stage]
        inputs = shape.upsampled_width(shape.decoder_widths[stage - 1]) if stage else width
        self.resnets = nn.ModuleList(Residual(width if i else inputs, width) for i in range(shape.res_blocks + 1))
        upsamplers = [Upsample(width, shape.upsampled_width(width), in_time=stage < 2)] if stage < 3 else []
        self.layers = [*self.resnets, *upsamplers]
        self.has_shortcut = shape.stage_shortcuts and bool(upsamplers)
        if self.has_shortcut:  # diffusers has another name for it then
            self.upsampler = upsamplers[0]
        else:
            self.upsamplers = nn.ModuleList(upsamplers)


def add_upsampled(out: Tensor, entry: Tensor) -> None:
    """Add a stage's input to its output, repeating each pixel and frame. Where the stage halves the channels, each
    pair of them becomes two rows."""
    frames, height, width, _ = entry.shape
    channels = out.shape[-1]
    by_row = entry.unflatten(-1, (channels, -1)).permute(0, 1, 4, 2, 3)  # frame, row, 1 or 2, column, channel
    out.view(frames, -1, height, 2, width, 2, channels).add_(by_row[:, None, :, :, :, None])


class Decoder(nn.Module):
    up_blocks: list[UpBlock]

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        self.fold, widths = shape.fold, shape.decoder_widths
        self.conv_in = CausalConv(shape.latents.channels, widths[0], 3)
        self.mid_block = Middle(widths[0])
        self.up_blocks = nn.ModuleList(UpBlock(shape, stage) for stage in range(len(widths)))  # type: ignore[assignment]
        self.norm_out, self.conv_out = Norm(widths[-1]), CausalConv(widths[-1], shape.pixel_channels, 3)

    def forward(self, latent: Tensor, state: VaeState) -> Tensor:
        x = self.mid_block(self.conv_in(Terms(latent), state), state)
        for block in self.up_blocks:
            entry = x.total() if block.has_shortcut else None
            x = x if entry is None else Terms(entry)
            for layer in block.layers:
                x = layer(x, state)  # here, so that nothing holds on to a stage's input without need
            if entry is not None:
                add_upsampled(x.value, entry)
        return unfold_pixels(self.conv_out(x, state, self.norm_out).total(), self.fold, rows_first=False)


class Vae(nn.Module):
    mean: Tensor
    std: Tensor
    encoder: Encoder | PictureEncoder
    decoder: Decoder | TinyDecoder

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        self.encoder = PictureEncoder(shape) if shape.stage_shortcuts else Encoder(shape)
        self.decoder = Decoder(shape)
        channels = shape.latents.channels
        self.quant_conv = nn.Conv3d(2 * channels, 2 * channels, 1)
        self.post_quant_conv = nn.Conv3d(channels, channels, 1)
        self.register_buffer("mean", torch.tensor(shape.mean, device="cpu"), persistent=False)
        self.register_buffer("std", torch.tensor(shape.std, device="cpu"), persistent=False)

    def encode(self, pixels: Tensor, state: VaeState) -> Tensor:
        """[1 or 4, H, W, 3] in [-1, 1] to the normalised posterior mean, [1, h, w, channels]."""
        moments = conv3d(self.quant_conv, self.encoder(pixels, state))
        return (moments[..., : len(self.mean)] - self.mean) / self.std

    def decode(self, latent: Tensor, state: VaeState) -> Tensor:
        """A normalised latent frame, [1, h, w, channels], to [1 or 4, H, W, 3], not yet clamped."""
        if isinstance(self.decoder, TinyDecoder):
            return self.decoder(latent if self.decoder.takes_normalised else latent * self.std + self.mean, state)
        x = conv3d(self.post_quant_conv, latent * self.std + self.mean)
        return self.decoder(x.to(self.decoder.conv_in.weight.dtype), state)


def to_bytes(pixels: Tensor) -> Tensor:
    return pixels.float().clamp(-1, 1).add_(1).mul_(127.5).round_().to(torch.uint8)
