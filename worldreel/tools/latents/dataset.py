"""An input folder as a numbered list of samples, the same on every machine and rank."""

import hashlib
import os
import unicodedata
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES, read_image
from worldreel.tools.latents import media
from worldreel.tools.latents.options import Options
from worldreel.tools.latents.store import SETTINGS

SUFFIXES = {
    "images": ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp",
    "videos": ".avi .m4v .mkv .mov .mp4 .mpeg .mpg .webm",
    "crops": ".safetensors",
}
KINDS = {suffix: kind for kind, suffixes in SUFFIXES.items() for suffix in suffixes.split()}
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
LONGEST_DEFAULT_CLIP = 81


class File(NamedTuple):
    name: str  # relative and in NFC, because macOS and Linux spell one accented name in two ways
    path: str  # relative, as it is on this disk
    size: int
    modified: int


class Sample(NamedTuple):
    pixels: np.ndarray  # uint8 (T, H, W, 3)
    label: int
    digest: bytes  # a hash of what was read, to notice later that it has changed


def _walk(folder: Path, out: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[File]:
    real = folder.resolve()
    if real == out or real in above or (above and (folder / SETTINGS).exists()):
        return  # our output, a link that loops, or an earlier output
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                continue
            path = prefix + entry.name
            name = unicodedata.normalize("NFC", path)
            if os.path.isdir(entry):
                yield from _walk(folder / entry.name, out, path + "/", (*above, real))
            elif os.path.isfile(entry):
                yield File(name, path, entry.stat().st_size, entry.stat().st_mtime_ns)
            elif not os.path.exists(entry):  # a broken link, to be named when it fails to load
                yield File(name, path, 0, 0)


class Dataset:
    def __init__(self, options: Options) -> None:
        self.root, self.size = options.source, (options.width, options.height)
        if not self.root.is_dir():
            raise InputError(f"{self.root} is not a folder")
        by_kind: dict[str | None, list[File]] = {}
        for file in sorted(_walk(self.root, options.out.resolve())):
            by_kind.setdefault(KINDS.get(os.path.splitext(file.name)[1].lower()), []).append(file)
        self.kind = self._choose_kind(by_kind, options.kind)
        if options.frames is not None and self.kind != "videos":
            raise InputError(f"is for videos, and {self.root} holds {self.kind}", "frames")
        self.files = by_kind.pop(self.kind)
        for first, second in pairwise(self.files):
            if first.name == second.name:
                raise InputError(
                    f"two files are named {first.name!r}, in different Unicode forms; remove or rename one"
                )
        self.ignored = sum(map(len, by_kind.values()))
        self.frames = options.frames or 1  # see `common_length` for videos without --frames
        self.counts = [self._count(file) for file in self.files]
        self._starts = [0, *accumulate(self.counts)]
        self.classes = sorted({file.name.split("/")[0] for file in self.files if "/" in file.name})
        self._labels = {name: label for label, name in enumerate(self.classes)}

    def _choose_kind(self, by_kind: dict[str | None, list[File]], wanted: str | None) -> str:
        kinds = [kind for kind in by_kind if kind and wanted in (None, kind)]
        if not kinds:
            raise InputError(f"found no {wanted or 'images, videos or safetensors crops'} in {self.root}")
        if len(kinds) > 1:
            found = " and ".join(f"{kind} (such as {by_kind[kind][0].name!r})" for kind in kinds)
            raise InputError(f"{self.root} holds {found}; choose with --kind")
        return kinds[0]

    def _count(self, file: File) -> int:
        if self.kind == "crops":
            with suppress(InputError, OSError):  # then it stands as one sample, which fails to load and is named
                return media.count_crops(self.root / file.path)
        return 1

    def common_length(self, step: int) -> int:
        """The clip length of the form 1 + k * step that suits every video. Guessing would silently drop footage."""
        lengths: dict[int, str] = {}
        for file in self.files:
            with suppress(InputError, OSError):  # named when it fails to load
                if count := media.count_frames(self.root / file.path, LONGEST_DEFAULT_CLIP):
                    lengths.setdefault(1 + (count - 1) // step * step, file.name)
        if len(lengths) > 1:
            short, long = min(lengths), max(lengths)
            raise InputError(
                f"the videos differ in length: {lengths[short]!r} gives {short} frames and {lengths[long]!r} gives "
                f"{long}. Choose a length with --frames; shorter videos are then named and left out"
            )
        return min(lengths, default=1)

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[File, int]:
        """A sample's file, and its row in that file."""
        position = bisect_right(self._starts, index) - 1
        return self.files[position], index - self._starts[position]

    def name(self, index: int) -> str:
        file, row = self.locate(index)
        return f"{file.name}#{row}" if self.kind == "crops" else file.name

    def listing_hash(self) -> str:
        """Equal for two ranks if they number the samples alike."""
        digest = hashlib.sha256()
        for file, count in zip(self.files, self.counts, strict=True):
            digest.update(ascii((file.name, file.size, count)).encode())
        return digest.hexdigest()

    def stamp(self, indices: Iterable[int]) -> str:
        """Stays the same while these samples' files are untouched."""
        files = (self.locate(index)[0] for index in indices)
        return hashlib.sha256(repr([(file.size, file.modified) for file in files]).encode()).hexdigest()[:16]

    def digest(self, index: int) -> bytes:
        """Stays the same while a sample's content does, wherever it is copied."""
        file, row = self.locate(index)
        if self.kind == "crops":
            pixels, label = media.read_crop(self.root / file.path, row)
            return hashlib.sha256(pixels.tobytes() + repr(label).encode()).digest()
        with (self.root / file.path).open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").digest()

    def load(self, index: int) -> Sample:
        file, row = self.locate(index)
        path, label = self.root / file.path, None
        if self.kind == "videos":
            pixels = media.read_video(path, self.frames, self.size)
        elif self.kind == "crops":
            crop, label = media.read_crop(path, row)
            pixels = media.fit(crop, self.size)[None]
        else:
            with path.open("rb") as opened:
                data = opened.read(min(file.size, MAX_IMAGE_BYTES) + 1)
            pixels = media.fit(read_image(data, "image"), self.size)[None]
        if label is None:
            label = self._labels.get(file.name.split("/")[0], -1) if self.classes else 0
        return Sample(pixels, label, self.digest(index))
