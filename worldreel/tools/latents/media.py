"""One sample's pixels, from an image, a video or a file of crops. Every failure is an InputError or an OSError."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from safetensors import SafetensorError, safe_open

from worldreel.engine.errors import InputError

Size = tuple[int, int]  # width, height


def fit(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Scale (H, W, 3) to cover `size` and keep the centre."""
    if pixels.shape[1::-1] == size:
        return pixels
    return np.asarray(ImageOps.fit(Image.fromarray(pixels), size, Image.Resampling.LANCZOS))


def count_frames(path: Path, limit: int) -> int:
    from worldreel.tools.latents import video  # only videos need FFmpeg

    return video.count_frames(path, limit)


def read_video(path: Path, frames: int, size: Size) -> np.ndarray:
    """The first `frames` frames as a player shows them: (T, H, W, 3)."""
    from worldreel.tools.latents import video

    return np.stack([fit(frame, size) for frame in video.read_frames(path, frames)])


@contextmanager
def _open_crops(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file's crops and its labels (or None), as slices that are read on demand."""
    try:
        with safe_open(path, "numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            names = [name for name, t in tensors.items() if t.get_dtype() == "U8" and len(t.get_shape()) == 4]
            if "images" in names:
                names = ["images"]
            if len(names) != 1:
                raise InputError(f"needs one 4-D uint8 tensor, or one named 'images'; it has {len(names)}")
            crops, labels = tensors[names[0]], tensors.get("labels")
            shape = crops.get_shape()
            if (shape[1] == 3) == (shape[3] == 3) or 0 in shape:
                raise InputError(f"{names[0]!r} must be either (N, 3, H, W) or (N, H, W, 3), not {tuple(shape)}")
            if labels is not None and (labels.get_shape() != shape[:1] or labels.get_dtype()[0] not in "IU"):
                raise InputError(f"'labels' must be {shape[0]} integers, one for each crop")
            yield crops, labels
    except SafetensorError as error:
        raise InputError(f"not a readable safetensors file ({error})") from error


def count_crops(path: Path) -> int:
    with _open_crops(path) as (crops, _):
        return crops.get_shape()[0]


def read_crop(path: Path, row: int) -> tuple[np.ndarray, int | None]:
    """One crop as (H, W, 3), and its label if the file has labels."""
    with _open_crops(path) as (crops, labels):
        pixels = crops[row : row + 1][0]
        label = None if labels is None else int(labels[row : row + 1][0])
    return (pixels.transpose(1, 2, 0) if pixels.shape[0] == 3 else pixels), label
