"""What the user asks of an encode."""

from dataclasses import dataclass
from pathlib import Path

from worldreel.engine.errors import InputError

MAX_SIDE = 8192


@dataclass(frozen=True)
class Options:
    source: Path
    out: Path
    vae: str
    width: int
    height: int
    shard_size: int = 4096
    flip: bool = False
    sample: bool = False
    seed: int | None = None
    normalize: bool = False
    kind: str | None = None  # None: whichever kind the folder holds
    frames: int | None = None  # None: the videos' common length
    precision: str = "exact"
    device: str = "auto"
    batch_size: int | None = None  # None: chosen from the size
    workers: int | None = None

    def __post_init__(self) -> None:
        if not (0 < self.width <= MAX_SIDE and 0 < self.height <= MAX_SIDE):
            raise InputError(f"each side must be from 1 to {MAX_SIDE}, not {self.width}x{self.height}", "size")
        for name in ("shard_size", "frames", "batch_size", "workers"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise InputError(f"must be at least 1, not {value}", name.replace("_", "-"))
        if self.seed is not None and not self.sample:
            raise InputError("only matters with --sample; the posterior's mode is not random", "seed")
        if self.seed is not None and self.seed < 0:
            raise InputError(f"must be at least 0, not {self.seed}", "seed")
        if self.kind not in (None, "images", "videos", "crops"):
            raise InputError(f"must be images, videos or crops, not {self.kind!r}", "kind")
        if self.precision not in ("exact", "fast"):
            raise InputError(f"must be exact or fast, not {self.precision!r}", "precision")
        if self.out.resolve() == self.source.resolve():
            raise InputError("must not be the input folder itself; a new folder inside it is fine", "out")
