"""The first image: from a file's bytes to the picture a viewer would show, and from that to the model's input."""

import io
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageCms
from pillow_heif import register_heif_opener

from worldreel.engine.errors import InputError

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 120_000_000
MAX_IMAGE_SIDE = 65_535  # every row costs memory, however few pixels it has
BACKGROUND = (255, 255, 255)

# An allow-list: Pillow knows many more, and hands some of them (EPS) to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF or PNM"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

register_heif_opener()
# Pillow starts warning below our own limit, at the size of a 108-megapixel phone photo.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(data: bytes, field: str = "image") -> np.ndarray:
    """The picture in `data`, upright and in sRGB, as uint8 (H, W, 3). Transparency is laid over white."""
    if not data:
        raise InputError("the file is empty", field)
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB", field)
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_size(*image.size, field)
            return np.array(_as_shown(image))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels", field) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"not a {_FORMAT_NAMES} image, or its header is damaged", field) from None
    except Exception as error:  # each decoder has its own exceptions for a broken file
        cause = str(error).strip() or type(error).__name__
        raise InputError(f"the image is damaged or cut short ({cause})", field) from error


def fit_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Stretch uint8 (H, W, 3) to float32 (3, height, width), around [-1, 1], as the model was trained to see it.

    This is PyTorch's bicubic interpolation, without antialiasing or clamping. It reads 16 source pixels for each
    output pixel, so its cost does not depend on the size of the photo.
    """
    rows, row_weights = _cubic_taps(image.shape[0], height)
    columns, column_weights = _cubic_taps(image.shape[1], width)
    fitted = np.zeros((height, width, 3))
    for row, row_weight in zip(rows, row_weights, strict=True):
        for column, column_weight in zip(columns, column_weights, strict=True):
            fitted += image[np.ix_(row, column)] * np.outer(row_weight, column_weight)[..., None]
    return np.ascontiguousarray((fitted / 127.5 - 1).transpose(2, 0, 1), dtype=np.float32)


def _cubic_taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices and weights, each (4, target), of the source samples behind every target sample."""
    # PyTorch rounds the scale and the positions to float32, which shows at sharp edges.
    scale = float(np.float32(source / target))
    position = (scale * (np.arange(target) + 0.5) - 0.5).astype(np.float32).astype(np.float64)
    taps = np.floor(position) + np.arange(-1, 3)[:, None]
    x = np.abs(taps - position)
    a = -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    return taps.clip(0, source - 1).astype(np.intp), weights


def _check_size(width: int, height: int, field: str) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"{width}x{height} is more than the limit of {MAX_IMAGE_PIXELS:,} pixels", field)
    if max(width, height) > MAX_IMAGE_SIDE:
        raise InputError(f"{width}x{height} has a side longer than the limit of {MAX_IMAGE_SIDE:,} pixels", field)


def _as_shown(image: Image.Image) -> Image.Image:
    if image.info.get("default_image"):
        image.seek(1)  # an animated PNG whose still image is only a stand-in for old viewers
    image.load()
    turn = _turn_upright(image)
    profile = image.info.get("icc_profile")

    if image.mode.startswith(("I", "F")):
        image = _deep_grey_to_8_bits(image)
    plain_mode = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != plain_mode:
        image = image.convert(plain_mode)

    image = _to_srgb(image, profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha)
    return image if turn is None else image.transpose(turn)


def _turn_upright(image: Image.Image) -> Image.Transpose | None:
    # Not ImageOps.exif_transpose: it also rewrites the other tags, and fails on those that cameras get wrong.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture whose metadata is broken
        return None


def _deep_grey_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 12-bit, 16-bit, 32-bit and float grey, which Pillow's `convert` would clip at 255."""
    samples = np.asarray(image)
    grey = np.nan_to_num(samples.astype(np.float32), copy=False, posinf=0)
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 2 ** tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    elif image.format == "PPM" and image.mode == "I":
        white = 65_535
    else:
        # These files do not say what white is. Take the first usual scale that fits; float highlights may overshoot.
        scales, headroom = ((1, 255, 65_535), 16) if image.mode == "F" else ((255, 65_535, 2**31 - 1), 1)
        brightest = grey.max()
        white = next((scale for scale in scales if brightest <= scale * headroom), scales[-1])
    np.clip(grey, 0, white, out=grey)
    grey *= 255 / white
    levels = np.rint(grey, out=grey).astype(np.uint8)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # a scanner's "white is zero"
        levels = 255 - levels
    result = Image.fromarray(levels)
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(samples != image.info["transparency"]))
    return result


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        try:
            source, srgb = ImageCms.getOpenProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, srgb, image.mode, "RGB").apply(image)
        except ImageCms.PyCMSError:
            pass  # viewers ignore a profile that is broken, or is for another colour space
    return image if image.mode == "RGB" else image.convert("RGB")
