"""The VAE's convolutions as a list of shapes, for counting FLOPs and memory without building it."""

from collections.abc import Iterator
from typing import NamedTuple

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.tiny_decoder import TinyFile
from worldreel.engine.shapes import VaeShape

TILE = 4  # pixels along each side of a tile in Winograd's form
WINOGRAD_POINTS = 4 * (TILE + 2) ** 2  # weights for each pair of channels in that form, in place of 27
WINOGRAD_CHANNELS = 96


def suits_winograd(inputs: int, outputs: int, frames: int) -> bool:
    """With fewer channels the transforms cost more than they save. Layers of one frame hold most of the weights, which
    the form makes five times larger, and do little of the work. Frames go through it in pairs."""
    return min(inputs, outputs) >= WINOGRAD_CHANNELS and frames % 2 == 0


class Conv(NamedTuple):
    inputs: int
    outputs: int
    volume: int  # of the kernel
    frames: int  # output frames for one latent frame
    scale: int  # output pixels along each side of a latent pixel
    history: int = 0  # input frames that a stream keeps
    attention: bool = False  # one of the middle attention's two projections
    normed: bool = False  # its input comes from a norm, so its history on CUDA takes two bytes a value
    doubling: bool = False  # it follows a doubling of each pixel, and runs on the picture from before that

    @property
    def flops(self) -> int:
        """For one latent pixel."""
        return 2 * self.frames * self.scale**2 * self.inputs * self.outputs * self.volume

    @property
    def winograd(self) -> bool:
        """Whether a CPU runs it in that form in fp32, which keeps a second, larger copy of its weights."""
        return self.volume == 27 and suits_winograd(self.inputs, self.outputs, self.frames)

    def executed_flops(self, rows: int, columns: int, halo: bool, winograd: bool) -> int:
        """For a strip of that many latent pixels, with the transforms of Winograd's form and its part tiles."""
        height, width, pairs = rows * self.scale, columns * self.scale, self.inputs * self.outputs
        if self.doubling:
            taps, halos = (16, 2 * halo) if self.volume == 9 else (1, 0)
            return 2 * self.frames * (height // 2) * (width // 2 + halos) * pairs * taps
        if winograd and self.winograd:
            tiles = self.frames // 2 * -(-height // TILE) * -(-width // TILE)
            transforms = (TILE + 2) ** 2 * self.inputs + TILE**2 * self.outputs
            return 2 * tiles * WINOGRAD_POINTS * (pairs + transforms)
        return self.flops * rows * columns

    def history_bytes(self, value_bytes: int, cuda: bool) -> int:
        """What a slot keeps for one latent pixel."""
        return self.history * self.inputs * self.scale**2 * (2 if cuda and self.normed else value_bytes)


def _causal(inputs: int, outputs: int, frames: int, scale: int, normed: bool = True) -> Conv:
    return Conv(inputs, outputs, 27, frames, scale, history=2, normed=normed)


def _residual(inputs: int, outputs: int, frames: int, scale: int) -> Iterator[Conv]:
    yield _causal(inputs, outputs, frames, scale)
    yield _causal(outputs, outputs, frames, scale)
    if inputs != outputs:
        yield Conv(inputs, outputs, 1, frames, scale)


def _middle(width: int) -> Iterator[Conv]:
    yield from _residual(width, width, 1, 1)
    yield Conv(width, 3 * width, 1, 1, 1, attention=True)
    yield Conv(width, width, 1, 1, 1, attention=True)
    yield from _residual(width, width, 1, 1)


def post_quant(shape: VaeShape) -> Conv:
    return Conv(shape.latents.channels, shape.latents.channels, 1, 1, 1)


def decoder_convs(shape: VaeShape, first: bool = False) -> Iterator[Conv]:
    """For one latent frame, `post_quant` aside. The stream's `first` is never doubled in time."""
    width, frames, scale = shape.decoder_widths[0], 1, 1
    yield _causal(shape.latents.channels, width, 1, 1, normed=False)
    yield from _middle(width)
    for stage, outputs in enumerate(shape.decoder_widths):
        for _ in range(shape.res_blocks + 1):
            yield from _residual(width, outputs, frames, scale)
            width = outputs
        if stage < 2 and not first:
            yield Conv(width, 2 * width, 3, frames, scale, history=2)
            frames *= 2
        if stage < 3:
            scale *= 2
            yield Conv(width, shape.upsampled_width(width), 9, frames, scale, doubling=True)
            width = shape.upsampled_width(width)
    yield _causal(width, shape.pixel_channels, frames, scale)


def tiny_decoder_convs(tiny: TinyFile, shape: VaeShape) -> Iterator[Conv]:
    """For one latent frame. A stream's first costs the same, though three of its four frames are dropped."""
    frames = scale = 1
    yield Conv(shape.latents.channels, tiny.widths[0], 9, frames, scale)
    for width, growth, outputs in tiny.stages:
        for _ in range(3):
            yield Conv(width, width, 18, frames, scale, history=1)
            yield from [Conv(width, width, 9, frames, scale)] * 2
        scale *= 2
        yield Conv(width, growth * width, 1, frames, scale, doubling=True)
        frames *= growth
        yield Conv(width, outputs, 9, frames, scale, doubling=True)
    yield Conv(outputs, shape.pixel_channels, 9, frames, scale)


def chosen_decoder_convs(spec: ModelSpec, first: bool = False) -> list[Conv]:
    """Every convolution from a latent frame to its pixels, in the decoder that `--decoder` chose."""
    if spec.tiny_decoder:
        return list(tiny_decoder_convs(spec.tiny_decoder, spec.vae))
    return [post_quant(spec.vae), *decoder_convs(spec.vae, first)]


def encoder_convs(shape: VaeShape, first: bool = False) -> list[Conv]:
    """For one latent frame. Wan 2.2's only ever sees a first frame, and keeps one tap in time and no history."""
    if shape.version == "2.1":
        return list(_encoder_convs(shape, first))
    convs = _encoder_convs(shape, first=True)
    return [conv._replace(volume=9, history=0) if conv.history else conv for conv in convs]


def _encoder_convs(shape: VaeShape, first: bool) -> Iterator[Conv]:
    width, frames, scale = shape.encoder_stem, 1 if first else 4, 8
    yield _causal(shape.pixel_channels, width, frames, scale, normed=False)
    for stage, outputs in enumerate(shape.encoder_widths):
        for _ in range(shape.res_blocks):
            yield from _residual(width, outputs, frames, scale)
            width = outputs
        if stage < 3:
            scale //= 2
            yield Conv(width, width, 9, frames, scale)
        if stage in (1, 2) and not first:
            frames //= 2
            yield Conv(width, width, 3, frames, scale, history=1)
    yield from _middle(width)
    yield _causal(width, 2 * shape.latents.channels, 1, 1)
    yield Conv(2 * shape.latents.channels, 2 * shape.latents.channels, 1, 1, 1)
