"""A model as the front end knows it: its shapes, and where its weights are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from worldreel.engine.checkpoints.tiny_decoder import TinyFile
from worldreel.engine.checkpoints.upscaler import UpscalerFile
from worldreel.engine.errors import InputError
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import DitShape, Grid, Size, Umt5Shape, VaeShape

REFERENCE_SIDE = 512


@dataclass(frozen=True)
class ModelFiles:
    """Each part is a checkpoint, a shard index, or several shards."""

    dit: tuple[Path, ...]
    vae: tuple[Path, ...]
    text_encoder: tuple[Path, ...]


@dataclass(frozen=True)
class ModelSpec:
    name: str  # for anyone to see, and so never a path
    dit: DitShape
    vae: VaeShape
    umt5: Umt5Shape
    preset: Preset
    tokenizer: Path  # a tokenizer.json
    files: ModelFiles | None  # None: seeded random weights
    description: str = ""
    native_size: Size | None = None  # the one size it was trained for
    default_prompt: str | None = None
    prompt_words: tuple[str, ...] = ()  # the words to suggest, if its tokenizer knows only a few
    start_images: tuple[Path, ...] = ()
    play_chunk_frames: int | None = None  # the chunk that suits live play, if shorter than the preset's
    lens: tuple[float, float, float, float] | None = None  # the only one it knows: fx, fy, cx, cy at `native_size`
    picture_lens: tuple[float, float, float, float] | None = None  # what its pictures show, whatever lens it is given
    repaints: bool = False  # it turns any photograph into its own world
    events: tuple[str, ...] = ()  # phrases that a player can add to the prompt
    fingerprint: str = ""  # of the DiT's weights, wherever and however they are stored; empty if they were not read
    base_fingerprint: str = ""  # the same, of the VAE's and the text encoder's weights
    source: str = ""  # `--model` as it was typed, which may be a path: for the operator's eyes only
    tiny_decoder: TinyFile | None = None  # in place of the VAE's own
    own_tiny_decoder: str | None = None  # what `--decoder tiny` stands for; None: random weights
    upscaler: UpscalerFile | None = None  # that of `--upscaler`, or else the model's own
    usual_sizes: tuple[Size, ...] = ()  # those that its authors run, the largest first
    fit: Literal["stretch", "crop"] = "stretch"  # how its authors make the first image fill the video
    lanczos: bool = False  # and whether they resample it with Pillow's Lanczos filter
    reference_side: int = REFERENCE_SIDE  # of each reference image, in pixels

    def grid(self, size: Size) -> Grid:
        return Grid(size, self.vae.latents)

    @property
    def reference_grid(self) -> Grid:
        return self.grid(Size(self.reference_side, self.reference_side))

    def rounded_size(self, size: Size) -> Size:
        """Down to whole tokens, and to no less than one."""
        side = self.vae.latents.token_side
        return Size(*(max(side, length // side * side) for length in size))

    def check_size(self, size: Size, field: str = "size") -> None:
        if size != (near := self.rounded_size(size)):
            rule = f"width and height must be multiples of {self.vae.latents.token_side} for {self.name}"
            raise InputError(f"{rule}, such as {near}, not {size}", field)

    @property
    def upscale_factors(self) -> tuple[int, ...]:
        return (1, *self.upscaler.factors) if self.upscaler else (1,)

    def check_upscale(self, factor: int, field: str = "upscale") -> None:
        if factor in self.upscale_factors:
            return
        if self.upscaler is None:
            raise InputError(f"needs an upscaler, and {self.name} was started without one (--upscaler)", field)
        raise InputError(f"this upscaler enlarges by {self.upscaler.scale}, so it cannot give {factor}", field)

    def shown_lens(self, size: Size, given: tuple[float, float, float, float]) -> list[float] | None:
        """The lens of its pictures: fx, fy, cx and cy, in widths and heights. None if they do not follow poses."""
        if not self.dit.camera:
            return None
        if self.picture_lens and self.native_size:
            given, size = self.picture_lens, self.native_size
        return [pixels / side for pixels, side in zip(given, (size.width, size.height) * 2, strict=True)]

    def answers_to(self, name: str) -> bool:
        """Whether a request or a stored job means this model. Some know it by its source."""
        return name in (self.name, self.source)
