"""The VAE's convolutions as a list of shapes, for counting FLOPs and memory without building it."""

from collections.abc import Iterator
from typing import NamedTuple

from worldreel.engine.shapes import LATENT_CHANNELS, VaeShape

TILE = 4  # pixels along each side of a tile in Winograd's form


def suits_winograd(inputs: int, outputs: int, frames: int) -> bool:
    """With fewer channels the transforms cost more than they save. Layers of one frame hold most of the weights, which
    the form makes four times larger, and do little of the work."""
    return min(inputs, outputs) >= 96 and frames > 1


class Conv(NamedTuple):
    inputs: int
    outputs: int
    volume: int  # of the kernel
    frames: int  # output frames for one latent frame
    scale: int  # output pixels along each side of a latent pixel
    history: int = 0  # input frames that a stream keeps
    attention: bool = False  # one of the middle attention's two projections

    @property
    def flops(self) -> int:
        """For one latent pixel."""
        return 2 * self.frames * self.scale**2 * self.inputs * self.outputs * self.volume


def _causal(inputs: int, outputs: int, frames: int, scale: int) -> Conv:
    return Conv(inputs, outputs, 27, frames, scale, history=2)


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


POST_QUANT = Conv(LATENT_CHANNELS, LATENT_CHANNELS, 1, 1, 1)


def decoder_convs(shape: VaeShape, first: bool = False) -> Iterator[Conv]:
    """For one latent frame, `POST_QUANT` aside. The stream's `first` is never doubled in time."""
    width, frames, scale = shape.decoder_widths[0], 1, 1
    yield _causal(LATENT_CHANNELS, width, 1, 1)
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
            yield Conv(width, width // 2, 9, frames, scale)
            width //= 2
    yield _causal(width, 3, frames, scale)


def encoder_convs(shape: VaeShape, first: bool = False) -> Iterator[Conv]:
    width, frames, scale = shape.encoder_stem, 1 if first else 4, 8
    yield _causal(3, width, frames, scale)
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
    yield _causal(width, 2 * LATENT_CHANNELS, 1, 1)
    yield Conv(2 * LATENT_CHANNELS, 2 * LATENT_CHANNELS, 1, 1, 1)
