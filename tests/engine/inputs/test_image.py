import io
import random
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES, count_pixels, fit_image, read_image

TESTS = Path(__file__).parents[2]
COLOURS = np.array([[(200, 0, 0), (0, 200, 0)], [(0, 0, 200), (128, 128, 128)]], np.uint8)
GREYS = np.array([[0, 64], [128, 255]], np.uint8)
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM"]


@pytest.fixture(autouse=True)
def several_bands(monkeypatch):
    monkeypatch.setattr("worldreel.engine.inputs.viewer.BAND_PIXELS", 900)


def patches(values=COLOURS):
    return Image.fromarray(values.repeat(16, 0).repeat(32, 1))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def assert_shows(data, expected, within=0):
    image = read_image(data)
    assert (image.shape, image.dtype) == ((32, 64, 3), np.uint8)
    expected = np.asarray(expected, int).reshape(2, 2, -1)
    assert np.abs(image[8::16, 16::32] - expected).max() <= within


def linear_profile(space):
    """An ICC profile with gamma 1. The RGB one also has its red and green primaries exchanged."""

    def xyz(*values):
        return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(v * 65536) for v in values))

    white, line = xyz(0.9642, 1, 0.8249), b"curv" + bytes(8)
    tags = {b"wtpt": white, b"kTRC": line}
    if space == b"RGB ":
        tags = {b"wtpt": white, b"rTRC": line, b"gTRC": line, b"bTRC": line}
        tags[b"gXYZ"], tags[b"rXYZ"] = xyz(0.4361, 0.2225, 0.0139), xyz(0.3851, 0.7169, 0.0971)
        tags[b"bXYZ"] = xyz(0.1431, 0.0606, 0.7141)
    table, body = struct.pack(">I", len(tags)), b""
    for name, value in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(value))
        body += value
    size = 128 + len(table) + len(body)
    header = struct.pack(">I4xI4s4s4s12x4s28x", size, 0x02100000, b"mntr", space, b"XYZ ", b"acsp") + white[8:]
    return header.ljust(128, b"\0") + table + body


def webp_claiming(width, height):
    data = saved(patches(), "WEBP", lossless=True)
    return data[:21] + struct.pack("<I", width - 1 | height - 1 << 14) + data[25:]


def png_claiming(width, height):
    data = saved(patches())
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_keeps_its_colours(format):
    lossy = format in ("JPEG", "WEBP", "AVIF", "HEIF")
    assert_shows(saved(patches(), format, quality=95) if lossy else saved(patches(), format), COLOURS, 3 * lossy)


def test_a_real_photograph():
    image = read_image((TESTS / "data/photo.jpg").read_bytes())
    red, green, blue = image.mean(axis=(0, 1))
    assert image.shape == (400, 600, 3) and red > green > blue  # coffee on a wooden table


STORED_AS = {  # how a camera stores the upright picture under each EXIF orientation
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_orientation_is_applied_once(format):
    for orientation, store in STORED_AS.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = Image.fromarray(store(np.asarray(patches())))
        assert_shows(saved(stored, format, exif=exif.tobytes()), COLOURS, 8)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_a_colour_profile_is_converted_to_srgb(format):
    stored = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (128, 128, 128)]], np.uint8)
    shown = [(0, 255, 0), (255, 0, 0), (0, 0, 255), (188, 188, 188)]
    # Near black, gamma 1 turns a lossy codec's error of 2 levels into 22.
    within = 1 if format in ("PNG", "TIFF") else 22
    assert_shows(saved(patches(stored), format, icc_profile=linear_profile(b"RGB ")), shown, within)


def test_a_wide_gamut_named_by_its_code_is_converted_too():
    in_p3 = patches(np.full((2, 2, 3), (187, 97, 47), np.uint8))
    data = saved(in_p3, "HEIF", quality=95, save_nclx_profile=True, color_primaries=12, transfer_characteristics=13)
    assert_shows(data, [(200, 90, 30)] * 4, 4)


def test_a_grey_profile_is_converted_too():
    assert_shows(saved(patches(GREYS), icc_profile=linear_profile(b"GRAY")), [0, 137, 188, 255], 1)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    "options",
    [
        {"icc_profile": b"not a profile"},
        {"icc_profile": linear_profile(b"GRAY")},
        {"exif": b"Exif\0\0not a table"},
        {"exif": b"Exif\0\0II*\0\x08\0\0\0\xff\xff"},
    ],
)
def test_broken_metadata_does_not_hide_the_picture(options):
    assert_shows(saved(patches(), **options), COLOURS)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("LAB", "TIFF"), ("P", "PNG")])
def test_other_colour_modes(mode, format):
    colours = COLOURS // 2 + 80  # 8-bit Lab cannot hold the edge of the sRGB gamut
    stored = patches(colours).quantize(4) if mode == "P" else patches(colours).convert(mode)
    assert_shows(saved(stored, format), colours, 4)


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [
        ("u1", 255, "PNG"),
        ("<u2", 65535, "PNG"),
        ("<u2", 65535, "PPM"),
        ("<u2", 65535, "TIFF"),
        (">u2", 65535, "TIFF"),
        ("i4", 255, "TIFF"),
        ("i4", 65535, "TIFF"),
        ("f4", 1, "TIFF"),
        ("f4", 255, "TIFF"),
    ],
)
def test_grey_of_any_depth(dtype, white, format):
    assert_shows(saved(patches((GREYS * (white / 255)).astype(dtype)), format), GREYS)


def test_a_dark_16_bit_image_stays_dark():
    assert_shows(saved(patches(GREYS.astype(np.uint16))), [0, 0, 0, 1])


@pytest.mark.parametrize("white", [1, 255])
def test_floats_outside_the_range_are_clipped(white):
    assert_shows(saved(patches(np.array([[-1, np.nan], [0.2, 5]], np.float32) * white), "TIFF"), [0, 0, 51, 255])


def test_scans_in_which_zero_is_white():
    assert_shows(saved(patches(GREYS > 100), "TIFF", compression="group4", tiffinfo={262: 0}), [0, 0, 255, 255])
    assert_shows(saved(patches(GREYS.astype(np.uint16) * 257), "TIFF", tiffinfo={262: 0}), 255 - GREYS)


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_transparency_is_laid_over_white(format, options):
    stored = np.dstack([COLOURS, np.array([[255, 0], [128, 0]], np.uint8)])
    shown = [(200, 0, 0), (255, 255, 255), (127, 127, 227), (255, 255, 255)]
    assert_shows(saved(patches(stored), format, **options), shown)


def test_a_large_webp_follows_the_same_rules_unless_it_is_animated(monkeypatch):
    monkeypatch.setattr("worldreel.engine.inputs.image.LARGE_WEBP_PIXELS", 100)
    test_orientation_is_applied_once("WEBP")
    test_a_colour_profile_is_converted_to_srgb("WEBP")
    test_transparency_is_laid_over_white("WEBP", {"lossless": True})
    test_a_truncated_file_is_refused("WEBP")
    with pytest.raises(InputError, match="an animated WebP may have at most"):
        test_the_first_of_several_frames("WEBP")


def test_other_kinds_of_transparency():
    shown = [(200, 0, 0), (255, 255, 255), (0, 0, 200), (128, 128, 128)]
    palette = patches().quantize(4)
    assert_shows(saved(patches(), transparency=(0, 200, 0)), shown)
    assert_shows(saved(palette, transparency=palette.getpixel((40, 0))), shown)
    assert_shows(saved(palette, "GIF", transparency=palette.getpixel((40, 0))), shown)
    assert_shows(saved(patches(np.dstack([GREYS, 255 - GREYS[::-1]]))), [128, 255, 128, 255])
    assert_shows(saved(patches(GREYS.astype(np.uint16) * 257), transparency=64 * 257), [0, 255, 128, 255])


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_the_first_of_several_frames(format):
    assert_shows(saved(patches(), format, save_all=True, append_images=[patches(255 - COLOURS)]), COLOURS, 8)


def test_an_animated_png_shows_its_animation_not_its_stand_in():
    frames = [patches(), patches(COLOURS // 2)]
    assert_shows(saved(patches(255 - COLOURS), save_all=True, default_image=True, append_images=frames), COLOURS)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a JPEG, PNG"),
        (saved(patches(), "EPS"), "not a JPEG, PNG"),
        (png_claiming(11_000, 11_000), "11000x11000 is more than the limit of 120,000,000 pixels"),
        (png_claiming(60_000, 60_000), "limit of 120,000,000 pixels"),
        (png_claiming(1, 100_000_000), "side longer"),
        (webp_claiming(11_000, 11_000), "limit of 120,000,000 pixels"),
        (b"version https://git-lfs.github.com/spec/v1", "it is a Git LFS pointer"),
    ],
    ids=["empty", "svg", "eps", "large", "huge", "thin", "webp", "lfs"],
)
def test_refusals_name_the_field_and_the_cause(data, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read_image(data, "input_reference")
    assert refusal.value.field == "input_reference" and count_pixels(data) == 0


def test_too_many_bytes():
    with pytest.raises(InputError, match="64 MiB"):
        read_image(bytes(MAX_IMAGE_BYTES + 1))


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_refused(format):
    data = saved(Image.open(TESTS / "data/photo.jpg").resize((96, 64)), format)
    for kept in (0.02, 0.5, 0.9):
        with pytest.raises(InputError):
            read_image(data[: int(len(data) * kept)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_a_picture_or_an_input_error(format):
    rng = random.Random(format)
    clean = saved(patches(), format)
    refused = 0
    for _ in range(100):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(min(len(data), rng.choice([40, 400, len(data)])))] = rng.randrange(256)
        try:
            image = read_image(bytes(data))
        except InputError:
            refused += 1
        else:
            assert (image.dtype, image.shape[2:]) == (np.uint8, (3,)) and image.size
    assert refused


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True}])
def test_a_jpeg_needs_all_its_pixels_but_not_its_end_marker(options):
    thumbnail = b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + saved(patches(), "JPEG")  # with markers of its own
    whole = saved(Image.open(TESTS / "data/photo.jpg").resize((96, 64)), "JPEG", exif=thumbnail, **options)
    for trailer in (b"", b"\0\0\x01\x0aImage_UTC_Data" + bytes(range(255, 0, -1)) + b"SEFT", saved(patches(), "JPEG")):
        assert np.array_equal(read_image(whole[:-2] + trailer), read_image(whole))
    last_restart = [whole.rindex(b"\xff\xd2")] if "restart_marker_rows" in options else []
    for length in [len(whole) * 3 // 4, len(whole) - 40, *last_restart]:
        with pytest.raises(InputError, match="cut short"):
            read_image(whole[:length])
        assert count_pixels(whole[:length]) == 96 * 64


def test_fit_matches_the_golden_image():
    fitted = fit_image(read_image((TESTS / "golden/image.png").read_bytes()), 96, 64)
    assert fitted.dtype == np.float32 and fitted.flags.c_contiguous
    np.testing.assert_allclose(fitted, np.load(TESTS / "golden/path/tensors.npz")["image"], rtol=0, atol=1e-5)


def test_fit_at_the_same_size_only_rescales():
    image = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    np.testing.assert_allclose(fit_image(image, 48, 32), image.transpose(2, 0, 1) / 127.5 - 1, rtol=0, atol=1e-7)


def test_fit_stretches_a_single_pixel():
    fitted = fit_image(np.array([[[255, 0, 51]]], np.uint8), 32, 16)
    np.testing.assert_allclose(fitted, np.broadcast_to([[[1]], [[-1]], [[-0.6]]], (3, 16, 32)), rtol=0, atol=1e-6)


OUT_OF_MEMORY = """
import re, resource, sys
from worldreel.engine.inputs.image import read_image
from worldreel.server.errors import as_refusal

photo = open(sys.argv[1], "rb").read()
used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 32 * 2**20,) * 2)
try:
    read_image(photo)
except Exception as error:
    print(as_refusal(error).status, as_refusal(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_lack_of_memory_is_not_blamed_on_the_photo(tmp_path):
    Image.new("RGB", (4000, 4000), "grey").save(tmp_path / "a.jpg")
    done = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY, tmp_path / "a.jpg"], capture_output=True, text=True)
    assert done.stdout.startswith("503 the server ran out of memory"), done
