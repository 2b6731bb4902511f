"""The forms in which Python callers give images and keys."""

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES, read_image
from worldreel.engine.inputs.keys import held_keys, parse_actions

ImageLike = str | PathLike | bytes | np.ndarray | Image.Image
Actions = str | Sequence[str]


def image_bytes(image: ImageLike) -> bytes:
    """An image file's bytes."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image_array(image))
    if isinstance(image, Image.Image):  # TIFF holds every mode, with the orientation and the colour profile
        file = io.BytesIO()
        kept = image.convert("RGBA") if "transparency" in image.info else image
        orientation = Image.Exif()
        orientation[0x0112] = image.getexif().get(0x0112, 1)
        kept.save(file, "TIFF", compression="tiff_lzw", exif=orientation, icc_profile=image.info.get("icc_profile"))
        return file.getvalue()
    if isinstance(image, bytes):
        return image
    try:
        with Path(image).expanduser().open("rb") as opened:
            return opened.read(MAX_IMAGE_BYTES + 1)  # enough to be refused
    except OSError as error:
        raise InputError(f"cannot read {image}: {error.strerror}", "image") from error


def image_array(image: ImageLike) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        return read_image(image_bytes(image))
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"an array must be uint8 (H, W, 3), not {image.dtype} {image.shape}", "image")
    return image


def action_list(actions: Actions | None) -> list[str]:
    """One entry of held keys for each latent frame."""
    if isinstance(actions, str):
        return parse_actions(actions)
    return [held_keys(entry, "actions") for entry in actions or ()]
