"""The formats of a live stream. An encoder turns each chunk of frames into one payload."""

import os
import tempfile
from typing import BinaryIO

import numpy as np
from PIL import Image

from worldreel.engine.errors import InputError
from worldreel.server.video.frames import POOL, Encoder, Payload, check_frames

__all__ = ["FORMATS", "Encoder", "Payload", "make_encoder"]

FORMATS = ("m4s", "jpeg", "webp", "raw")
DEFAULT_QUALITY = 90


def make_encoder(
    format: str, width: int, height: int, fps: int, *, quality: int | None = None, first_frame: int = 0
) -> Encoder:
    """An encoder for one stream. `quality` is for jpeg and webp; `first_frame` is where m4s timestamps start."""
    if format not in FORMATS:
        raise InputError(f"{format!r} is not one of {', '.join(FORMATS)}", "format")
    if format in ("jpeg", "webp"):
        return ImageEncoder(format, width, height, DEFAULT_QUALITY if quality is None else quality)
    if quality is not None:
        raise InputError(f"only jpeg and webp have a quality, not {format}", "quality")
    if format == "raw":
        return RawEncoder(width, height)

    from worldreel.server.video.m4s import M4sEncoder  # the only format that needs PyAV

    return M4sEncoder(width, height, fps, first_frame)


class RawEncoder:
    """Packed RGB rows, frames end to end."""

    def __init__(self, width: int, height: int) -> None:
        self.codec = "raw"
        self._size = (width, height)

    def encode(self, frames: np.ndarray) -> Payload:
        check_frames(frames, *self._size)
        return Payload(frames.tobytes(), [frame.nbytes for frame in frames])


class ImageEncoder:
    """Whole JPEG or WebP images, end to end."""

    def __init__(self, format: str, width: int, height: int, quality: int) -> None:
        if not 1 <= quality <= 100:
            raise InputError(f"must be from 1 to 100, not {quality}", "quality")
        self.codec = format
        self._size = (width, height)
        self._options = {"quality": quality, "method": 0} if format == "webp" else {"quality": quality}

    def encode(self, frames: np.ndarray) -> Payload:
        check_frames(frames, *self._size)
        images = list(POOL.map(self._compress, frames))
        return Payload(b"".join(images), [len(image) for image in images])

    def _compress(self, frame: np.ndarray) -> bytes:
        with _scratch_file() as file:
            Image.fromarray(frame).save(file, self.codec, **self._options)
            file.seek(0)
            return file.read()


def _scratch_file() -> BinaryIO:
    """Not a BytesIO: Pillow's JPEG encoder releases the GIL only when it writes to a file descriptor."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("frame"), "w+b")
    return tempfile.TemporaryFile()
