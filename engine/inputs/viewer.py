"""From stored pixels to those that a viewer shows: upright, 8-bit, in sRGB, and over white. For images and video."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from worldreel.engine.inputs.colour import srgb_table

BACKGROUND = (255, 255, 255)
BAND_PIXELS = 2**20  # converted at a time, so that only the stored picture and the result are ever whole


class Orientation(NamedTuple):
    """The direction, 1 or -1, in which each stored axis is shown, and whether x is then the one that runs down."""

    x: int = 1
    y: int = 1
    swapped: bool = False


def as_shown(image: Image.Image, turn: Orientation) -> np.ndarray:
    """uint8 (H, W, 3). The colours are those of the `icc_profile` in the image's info, or else its `nclx_profile`."""
    mode = "L" if image.mode.startswith(("1", "I", "F")) or image.mode in ("L", "LA") else "RGB"
    mode = "CMYK" if image.mode == "CMYK" else mode
    white = _white_level(image) if image.mode.startswith(("I", "F")) else None
    to_srgb = _srgb_transform(image.info, mode)

    shown = np.empty((*(image.size if turn.swapped else image.size[::-1]), 3), np.uint8)
    as_stored = (shown.swapaxes(0, 1) if turn.swapped else shown)[:: turn.y, :: turn.x]
    for top, band in _bands(image):
        if white is not None:
            band = _deep_grey_to_8_bits(band, white, _tag(image, ExifTags.Base.PhotometricInterpretation) == 0)
        if band.has_transparency_data:
            band = band.convert("RGBA")
            background = Image.new("RGB", band.size, BACKGROUND)
            band = Image.composite(to_srgb(band.convert(mode)), background, band.getchannel("A"))
        else:
            band = to_srgb(band.convert(mode))
        as_stored[top : top + band.height] = np.asarray(band)
    return shown


def _bands(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    rows = max(1, BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _tag(image: Image.Image, tag: int) -> object:
    return getattr(image, "tag_v2", {}).get(tag)


def _grey(band: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.array(band, np.float32), copy=False, posinf=0)


def _white_level(image: Image.Image) -> int:
    """Of 12-bit, 16-bit, 32-bit and float grey, which Pillow's `convert` would clip at 255."""
    if image.mode.startswith("I;16"):
        return 4095 if _tag(image, ExifTags.Base.BitsPerSample) == (12,) else 65_535
    if image.format == "PPM" and image.mode == "I":
        return 65_535
    # These files do not say what white is. Take the first usual scale that fits; float highlights may overshoot.
    scales, headroom = ((1, 255, 65_535), 16) if image.mode == "F" else ((255, 65_535, 2**31 - 1), 1)
    brightest = max(_grey(band).max() for _, band in _bands(image))
    return next((scale for scale in scales if brightest <= scale * headroom), scales[-1])


def _deep_grey_to_8_bits(band: Image.Image, white: int, zero_is_white: bool) -> Image.Image:
    levels = np.rint(_grey(band).clip(0, white) * (255 / white)).astype(np.uint8)
    result = Image.fromarray(255 - levels if zero_is_white else levels)
    if "transparency" in band.info:
        result.putalpha(Image.fromarray(np.asarray(band) != band.info["transparency"]))
    return result


def _srgb_transform(info: dict, mode: str) -> Callable[[Image.Image], Image.Image]:
    if profile := info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that is broken, or is for another colour space
            source, srgb = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, srgb, mode, "RGB").apply
    codes = info.get("nclx_profile") or {}
    table = srgb_table(codes.get("color_primaries"), codes.get("transfer_characteristics"))
    return lambda band: band.convert("RGB") if table is None else band.convert("RGB").filter(table)
