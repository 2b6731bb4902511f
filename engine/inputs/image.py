"""The first image: from a file's bytes to the picture a viewer would show, and from that to the model's input."""

import io
import re
import warnings

import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from worldreel.engine.checkpoints.files.kinds import HEAD, impostor
from worldreel.engine.errors import InputError, is_our_trouble
from worldreel.engine.inputs.viewer import Orientation, as_shown

MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 120_000_000
LARGE_WEBP_PIXELS = 64_000_000
MAX_IMAGE_SIDE = 65_535  # every row costs memory, however few pixels it has

# An allow-list: Pillow knows many more, and hands some of them (EPS) to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_FORMAT_NAMES = "JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF or PNM"
_UPRIGHT = {  # by EXIF orientation
    2: Orientation(-1, 1),
    3: Orientation(-1, -1),
    4: Orientation(1, -1),
    5: Orientation(1, 1, swapped=True),
    6: Orientation(1, -1, swapped=True),
    7: Orientation(-1, -1, swapped=True),
    8: Orientation(-1, 1, swapped=True),
}
_OUT_OF_MEMORY = re.compile("out of memory|bad_alloc|cannot allocate", re.IGNORECASE)  # in the decoders' words
_JPEG_END = b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # the others belong to a scan's own data
_JPEG_SCAN, _JPEG_TABLES = b"\xff\xda", (b"\xff\xc4", b"\xff\xdb", b"\xff\xdd")
_JPEG_NOISE = b"".join(bytes(range(37, 255, 3)) + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8))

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
        with _decode(data, field) as image:
            return as_shown(image, _turn_upright(image))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_IMAGE_PIXELS:,} pixels", field) from None
    except Image.UnidentifiedImageError:
        cause = f": it is {what}" if (what := impostor(data[:HEAD])) else ", or its header is damaged"
        raise InputError(f"not a {_FORMAT_NAMES} image{cause}", field) from None
    except Exception as error:  # each decoder has its own exceptions for a broken file
        cause = str(error).strip() or type(error).__name__
        if is_our_trouble(error):
            raise
        if _OUT_OF_MEMORY.search(cause):
            raise MemoryError(cause) from error
        raise InputError(f"the image is damaged or cut short ({cause})", field) from error


def count_pixels(data: bytes) -> int:
    """From the header alone, to know what `read_image` will cost. 0 for a file that it will refuse at once."""
    try:
        with _open(data, "image") as image:
            return image.width * image.height
    except Exception:
        return 0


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


def _open(data: bytes, field: str) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"{width}x{height} is more than the limit of {MAX_IMAGE_PIXELS:,} pixels", field)
    if max(width, height) > MAX_IMAGE_SIDE:
        raise InputError(f"{width}x{height} has a side longer than the limit of {MAX_IMAGE_SIDE:,} pixels", field)
    return image


def _decode(data: bytes, field: str) -> Image.Image:
    image = _open(data, field)
    if image.format == "WEBP" and image.width * image.height > LARGE_WEBP_PIXELS:
        if getattr(image, "is_animated", False):
            raise InputError(f"an animated WebP may have at most {LARGE_WEBP_PIXELS:,} pixels", field)
        return _large_webp(data, image.info)
    if image.info.get("default_image"):
        image.seek(1)  # an animated PNG whose still image is only a stand-in for old viewers
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        # Some cameras leave out the end marker. Given one, libjpeg makes up whatever is missing, so every pixel is
        # there only if noise before the marker changes nothing.
        image.close()
        scans = data[: _end_of_scans(data)]
        with_noise = _open(scans + _JPEG_NOISE + _JPEG_END, field).histogram()
        image = _open(scans + _JPEG_END, field)
        if image.histogram() != with_noise:
            raise
    return image


def _large_webp(data: bytes, info: dict) -> Image.Image:
    """Pillow would hold four copies of the picture, which is 1.9 GB at the limit. FFmpeg holds two."""
    import av  # slow to load

    with av.open(io.BytesIO(data), "r", format="webp_pipe") as file:
        image = Image.fromarray(next(file.decode(video=0)).to_ndarray(format="rgba"))
    image.info = info
    return image


def _end_of_scans(jpeg: bytes) -> int:
    """Where a JPEG's picture ends, and whatever a camera appended begins."""
    position, scanning = 2, False
    while (marker := _JPEG_MARKER.search(jpeg, position)) is not None:
        if scanning and marker[0] not in (_JPEG_SCAN, *_JPEG_TABLES):
            return marker.start()
        scanning |= marker[0] == _JPEG_SCAN
        position = marker.end() + int.from_bytes(jpeg[marker.end() : marker.end() + 2])
    return len(jpeg)


def _turn_upright(image: Image.Image) -> Orientation:
    # Not ImageOps.exif_transpose: it also rewrites the other tags, and fails on those that cameras get wrong.
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1), Orientation())
    except Exception:  # viewers show a picture whose metadata is broken
        return Orientation()
