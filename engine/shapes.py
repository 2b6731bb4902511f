"""Sizes of models and pictures. No torch here: the front end and the ledger work from these alone."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from worldreel.engine.errors import InputError

TEXT_ROWS = 512
NOISE_WORDS = 625  # a generator's state, in 32-bit words
RAY_VALUES = 6 * 16 * 16  # six numbers for each of a token's pixels
KEY_FLAGS = 8  # what a model that is steered by keys takes for each latent frame
KEY_SETS, KEY_PLACES = 2**KEY_FLAGS, 6  # the sides of its table; see models/key_adapter.py
MOTION_SHAPE, FLAGS_SHAPE = (4, 4), (KEY_FLAGS,)
# Hopper's FP8 units drop what lies 13 bits below a running sum, so over more keys small products of one sign vanish.
FP8_KEYS_PER_SUM = 2400

WAN_MEAN = (-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
            0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921)  # fmt: skip
WAN_STD = (2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
           3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160)  # fmt: skip
WAN22_MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
WAN22_STD = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip


class LatentFormat(NamedTuple):
    channels: int
    stride: int  # picture pixels along each side of a latent pixel

    @property
    def token_side(self) -> int:
        """A token is 2x2 latent pixels, so a picture's sides are multiples of this."""
        return 2 * self.stride


WAN21_LATENTS = LatentFormat(channels=16, stride=8)
WAN22_LATENTS = LatentFormat(channels=48, stride=16)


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
    out_channels: int = WAN21_LATENTS.channels
    keys: bool = False  # it is steered by flags for the held keys, and not by a camera
    image_is_frame: bool = False  # the first image's latent is frame 0 itself, and not a condition
    reference_slots: int = 0  # pictures of a character that every frame can see

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    def suits_output_folding(self, text_rows: int) -> bool:
        """Whether folding cross-attention's output layer into a prompt's values at least halves that layer's work,
        and takes no more memory than the longest prompt does without it."""
        return self.heads > 1 and 2 * text_rows <= self.head_dim and (1 + self.heads) * text_rows <= 2 * TEXT_ROWS

    @property
    def patch_values(self) -> int:
        """The latent values in one token."""
        return 4 * self.out_channels

    @property
    def condition_channels(self) -> int:
        """Input channels beside the latents, which carry the first image."""
        return self.in_channels - self.out_channels

    @property
    def input(self) -> Literal["camera", "keys", "none"]:
        """What steers it."""
        return "camera" if self.camera else "keys" if self.keys else "none"

    @property
    def action_shape(self) -> tuple[int, ...]:
        """Of one latent frame's input: a flag for each key, or a motion."""
        return FLAGS_SHAPE if self.keys else MOTION_SHAPE

    @property
    def takes_image(self) -> bool:
        return self.image_is_frame or self.condition_channels > 0


@dataclass(frozen=True)
class VaeShape:
    encoder_widths: tuple[int, ...] = (96, 192, 384, 384)
    decoder_widths: tuple[int, ...] = (384, 384, 192, 96)
    encoder_stem: int = 96
    res_blocks: int = 2  # in an encoder stage; a decoder stage has one more
    mean: tuple[float, ...] = WAN_MEAN
    std: tuple[float, ...] = WAN_STD
    version: Literal["2.1", "2.2"] = "2.1"

    @property
    def latents(self) -> LatentFormat:
        return WAN22_LATENTS if self.version == "2.2" else WAN21_LATENTS

    @property
    def fold(self) -> int:
        """Squares of pixels with this side are folded into channels, outside the network's three halvings."""
        return self.latents.stride // 8

    @property
    def pixel_channels(self) -> int:
        return 3 * self.fold**2

    @property
    def stage_shortcuts(self) -> bool:
        """Whether each stage adds its own input, resampled, to its output. Upsamplers then keep their width."""
        return self.version == "2.2"

    def upsampled_width(self, width: int) -> int:
        return width if self.stage_shortcuts else width // 2


WAN22_VAE = VaeShape((160, 320, 640, 640), (1024, 1024, 512, 256), 160, mean=WAN22_MEAN, std=WAN22_STD, version="2.2")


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
ABOT_INPUTS: dict[str, Any] = {  # where ABot-World's `DitShape` differs from LingBot-World's
    "in_channels": WAN22_LATENTS.channels,
    "out_channels": WAN22_LATENTS.channels,
    "camera": False,
    "keys": True,
    "image_is_frame": True,
    "reference_slots": 5,
}
DIT_SHAPES = {
    "14b": DitShape(heads=40, head_dim=128, layers=40, ffn_dim=13824),
    "1.3b": DitShape(heads=12, head_dim=128, layers=30, ffn_dim=8960),
    "abot-5b": DitShape(heads=24, head_dim=128, layers=30, ffn_dim=14336, **ABOT_INPUTS),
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

    def times(self, factor: int) -> "Size":
        return Size(factor * self.width, factor * self.height)

    @property
    def tokens(self) -> int:
        """Squares of 16x16 pixels. A model's own count of tokens is `Grid.tokens`."""
        return self.area // 256


class Grid(NamedTuple):
    """A picture as one model divides it into latent pixels and tokens."""

    size: Size
    latents: LatentFormat

    @property
    def rows(self) -> int:
        return self.size.height // self.latents.stride

    @property
    def columns(self) -> int:
        return self.size.width // self.latents.stride

    @property
    def pixels(self) -> int:
        """Latent pixels in one frame."""
        return self.rows * self.columns

    @property
    def token_rows(self) -> int:
        return self.rows // 2

    @property
    def token_columns(self) -> int:
        return self.columns // 2

    @property
    def tokens(self) -> int:
        """Tokens in one latent frame."""
        return self.token_rows * self.token_columns

    def latent_shape(self, frames: int) -> tuple[int, int, int, int]:
        return self.latents.channels, frames, self.rows, self.columns

    def tokens_per_rank(self, ranks: int) -> int:
        """Each rank holds the same stretch of every frame. The last stretches are padded to this length."""
        return -(-self.tokens // ranks)

    def vae_columns(self, ranks: int, split: bool = True) -> list[int] | None:
        """Latent columns for each rank, or None when every rank runs the whole width."""
        if not split or ranks == 1 or self.columns < ranks:
            return None
        return [self.columns // ranks + (rank < self.columns % ranks) for rank in range(ranks)]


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


def fp8_splits(keys: int) -> int:
    """How many parts of the window FP8 attention sums apart, and then merges in fp32."""
    return math.ceil(keys / FP8_KEYS_PER_SUM)


def time_channels(head_dim: int) -> int:
    """A head's first channels turn with time. The rest are shared equally by the row and the column."""
    return head_dim - 4 * (head_dim // 6)


def video_frames(latent_frames: int) -> int:
    """Latent frame 0 is one video frame, and each later one is four."""
    return max(0, 4 * latent_frames - 3)


def latent_frames(video_frames: int) -> int:
    """The fewest latent frames that cover this many video frames."""
    return (video_frames + 6) // 4
