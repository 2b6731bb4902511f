"""Sizes of models and pictures. No torch here: the front end and the ledger work from these alone."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from worldreel.engine.errors import InputError

TEXT_ROWS = 512
LATENT_CHANNELS = 16
PATCH_VALUES = 4 * LATENT_CHANNELS  # a token is 2x2 latent pixels
NOISE_WORDS = 625  # a generator's state, in 32-bit words
RAY_VALUES = 6 * 16 * 16  # six numbers for each of a token's pixels

WAN_MEAN = (-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
            0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921)  # fmt: skip
WAN_STD = (2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
           3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160)  # fmt: skip


@dataclass(frozen=True)
class DitShape:
    heads: int
    head_dim: int
    layers: int
    ffn_dim: int
    text_dim: int = 4096
    freq_dim: int = 256
    in_channels: int = 36
    camera: bool = True
    eps: float = 1e-6

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def takes_image(self) -> bool:
        return self.in_channels > LATENT_CHANNELS


@dataclass(frozen=True)
class VaeShape:
    encoder_widths: tuple[int, ...] = (96, 192, 384, 384)
    decoder_widths: tuple[int, ...] = (384, 384, 192, 96)
    encoder_stem: int = 96
    res_blocks: int = 2  # in an encoder stage; a decoder stage has one more
    mean: tuple[float, ...] = WAN_MEAN
    std: tuple[float, ...] = WAN_STD


@dataclass(frozen=True)
class Umt5Shape:
    """Named as in the text encoder's config.json."""

    vocab_size: int
    d_model: int
    d_kv: int
    d_ff: int
    num_layers: int
    num_heads: int
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6


UMT5_XXL = Umt5Shape(vocab_size=256384, d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64)
DIT_SHAPES = {
    "14b": DitShape(heads=40, head_dim=128, layers=40, ffn_dim=13824),
    "1.3b": DitShape(heads=12, head_dim=128, layers=30, ffn_dim=8960),
}


class Size(NamedTuple):
    """A picture's size in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def tokens(self) -> int:
        """Tokens in one latent frame."""
        return self.area // 256


def parse_size(value: str | tuple[int, int], field: str = "size") -> Size:
    if isinstance(value, str):
        match = re.fullmatch(r"\s*([0-9]{1,6})\s*[xX*\u00d7]\s*([0-9]{1,6})\s*", value)
        if not match:
            raise InputError(f"expected WIDTHxHEIGHT, such as 832x480, not {value[:40]!r}", field)
        value = int(match[1]), int(match[2])
    size = Size(*value)
    if min(size) < 16 or size.width % 16 or size.height % 16:
        raise InputError(f"width and height must be positive multiples of 16, not {size}", field)
    return size


def video_frames(latent_frames: int) -> int:
    """Latent frame 0 is one video frame, and each later one is four."""
    return max(0, 4 * latent_frames - 3)


def latent_frames(video_frames: int) -> int:
    """The fewest latent frames that cover this many video frames."""
    return (video_frames + 6) // 4


def tokens_per_rank(size: Size, ranks: int) -> int:
    """Each rank holds the same stretch of every frame. The last stretches are padded to this length."""
    return -(-size.tokens // ranks)


def vae_columns(size: Size, ranks: int, split: bool = True) -> list[int] | None:
    """Latent columns for each rank, or None when every rank runs the whole width."""
    columns = size.width // 8
    if not split or ranks == 1 or columns < ranks:
        return None
    return [columns // ranks + (rank < columns % ranks) for rank in range(ranks)]
