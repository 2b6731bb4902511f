"""The Wan 2.1 VAE under diffusers' tensor names, one latent frame at a time."""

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
)
from worldreel.engine.shapes import LATENT_CHANNELS, VaeShape


class Encoder(nn.Module):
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
        self.norm_out, self.conv_out = Norm(width), CausalConv(width, 2 * LATENT_CHANNELS, 3)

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


class UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, res_blocks: int, stage: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(outputs if i else inputs, outputs) for i in range(res_blocks))
        self.upsamplers = nn.ModuleList([Upsample(outputs, in_time=stage < 2)] if stage < 3 else [])


class Decoder(nn.Module):
    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        widths = shape.decoder_widths
        self.conv_in = CausalConv(LATENT_CHANNELS, widths[0], 3)
        self.mid_block = Middle(widths[0])
        self.up_blocks = nn.ModuleList(
            UpBlock(widths[stage - 1] // 2 if stage else width, width, shape.res_blocks + 1, stage)
            for stage, width in enumerate(widths)
        )
        self.norm_out, self.conv_out = Norm(widths[-1]), CausalConv(widths[-1], 3, 3)

    def forward(self, latent: Tensor, state: VaeState) -> Tensor:
        x = self.mid_block(self.conv_in(Terms(latent), state), state)
        for block in self.up_blocks:
            for layer in (*block.resnets, *block.upsamplers):  # type: ignore[misc]
                x = layer(x, state)  # here, so that nothing holds on to a stage's input
        return self.conv_out(x, state, self.norm_out).total()


class Vae(nn.Module):
    mean: Tensor
    std: Tensor
    decoder: Decoder | TinyDecoder

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(shape), Decoder(shape)
        self.quant_conv = nn.Conv3d(2 * LATENT_CHANNELS, 2 * LATENT_CHANNELS, 1)
        self.post_quant_conv = nn.Conv3d(LATENT_CHANNELS, LATENT_CHANNELS, 1)
        self.register_buffer("mean", torch.tensor(shape.mean, device="cpu"), persistent=False)
        self.register_buffer("std", torch.tensor(shape.std, device="cpu"), persistent=False)

    def encode(self, pixels: Tensor, state: VaeState) -> Tensor:
        """[1 or 4, H, W, 3] in [-1, 1] to the normalised posterior mean, [1, h, w, 16]."""
        moments = conv3d(self.quant_conv, self.encoder(pixels, state))
        return (moments[..., :LATENT_CHANNELS] - self.mean) / self.std

    def decode(self, latent: Tensor, state: VaeState) -> Tensor:
        """A normalised latent frame, [1, h, w, 16], to [1 or 4, H, W, 3], not yet clamped."""
        if isinstance(self.decoder, TinyDecoder):
            return self.decoder(latent if self.decoder.takes_normalised else latent * self.std + self.mean, state)
        x = conv3d(self.post_quant_conv, latent * self.std + self.mean)
        return self.decoder(x.to(self.decoder.conv_in.weight.dtype), state)


def to_bytes(pixels: Tensor) -> Tensor:
    return pixels.float().clamp(-1, 1).add_(1).mul_(127.5).round_().to(torch.uint8)
