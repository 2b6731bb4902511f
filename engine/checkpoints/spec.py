"""A model as the front end knows it: its shapes, and where its weights are."""

from dataclasses import dataclass
from pathlib import Path

from worldreel.engine.checkpoints.tiny_decoder import TinyFile
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import DitShape, Size, Umt5Shape, VaeShape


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
    start_images: tuple[Path, ...] = ()
    play_chunk_frames: int | None = None  # the chunk that suits live play, if shorter than the preset's
    lens: tuple[float, float, float, float] | None = None  # the only one it knows: fx, fy, cx, cy at `native_size`
    repaints: bool = False  # it turns any photograph into its own world
    fingerprint: str = ""  # of the DiT's weights, wherever and however they are stored; empty if they were not read
    source: str = ""  # `--model` as it was typed, which may be a path: for the operator's eyes only
    tiny_decoder: TinyFile | None = None  # in place of the VAE's own

    def answers_to(self, name: str) -> bool:
        """Whether a request or a stored job means this model. Some know it by its source."""
        return name in (self.name, self.source)
