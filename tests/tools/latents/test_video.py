"""Videos are read as a player shows them."""

import av
import numpy as np
import pytest

from worldreel.tools.latents.video import read_frames

PICTURE = np.random.default_rng(0).integers(0, 256, (16, 32, 3), dtype=np.uint8)
ORANGE = np.array([200, 90, 30])


def shown(path, picture, pixels, codec, matrix=None, **tags):
    frame = av.VideoFrame.from_ndarray(picture, format=pixels)
    with av.open(path, "w") as container:
        options = {"qp": "0", "preset": "ultrafast"} if codec == "libx264" else {}
        stream = container.add_stream(codec, 16, options, width=frame.width, height=frame.height, pix_fmt=pixels)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        container.mux([*stream.encode(frame), *stream.encode()])
    [result] = read_frames(path, 1)
    return result


def flat(tmp_path, rgb, red_and_blue, size=(32, 16), full=False, **tags):
    """What is shown for one colour, stored as H.264 with these weights of red and blue in its luma."""
    (r, g, b), (kr, kb) = np.asarray(rgb) / 255, red_and_blue
    y = kr * r + (1 - kr - kb) * g + kb * b
    chroma = [128 + (255 if full else 224) * difference / 2 for difference in ((b - y) / (1 - kb), (r - y) / (1 - kr))]
    values = np.round([255 * y if full else 16 + 219 * y, *chroma]).astype(np.uint8)
    planes = np.tile(values[:, None, None], (1, *size[::-1]))
    return shown(tmp_path / "a.mp4", planes, "yuv444p", "libx264", color_range=1 + full, **tags)[8, 8].astype(int)


BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("x", "y"), [(1, 1), (-1, 1), (1, -1), (-1, -1)])
def test_every_turn_and_mirror(tmp_path, swapped, x, y):
    a, b, c, d = matrix = (0, x, y, 0) if swapped else (x, 0, 0, y)
    rows, columns = np.indices(PICTURE.shape[:2])
    across, down = a * columns + c * rows, b * columns + d * rows
    result = shown(tmp_path / "a.mov", PICTURE, "rgb24", "png", matrix)
    assert np.array_equal(result[down - down.min(), across - across.min()], PICTURE)


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (BT709, {"size": (1280, 16)}),
        (BT709, {"size": (16, 720)}),
        (BT601, {"size": (720, 576)}),
        (BT601, {"size": (1280, 16), "colorspace": 6}),
        (BT709, {"colorspace": 1, "full": True}),
        (BT709, {"size": (1280, 16), "full": True}),
        (BT2020, {"colorspace": 9}),
    ],
)
def test_tags_decide_the_colours_and_without_them_the_size(tmp_path, weights, options):
    assert np.abs(flat(tmp_path, ORANGE, weights, **options) - ORANGE).max() <= 2


def test_a_wide_gamut_becomes_srgb(tmp_path):
    in_p3 = [187, 97, 47]  # ORANGE, by the matrix between the two sets of primaries
    assert np.abs(flat(tmp_path, in_p3, BT709, colorspace=1, color_primaries=12, color_trc=13) - ORANGE).max() <= 4


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 97, 148), (18, 97, 191)])
def test_hdr_keeps_middle_grey_and_leaves_room_above_white(tmp_path, transfer, grey, white):
    """ITU-R BT.2408 puts an 18% grey card at 38% of either signal, and white paper at 58% of PQ or 75% of HLG."""
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    card, paper, lamp = (flat(tmp_path, [level] * 3, BT2020, **tags) for level in (grey, white, 255))
    assert np.abs(card - 100).max() <= 3  # 26 of 203 cd/m2, in sRGB
    assert paper.min() > 215 and lamp.min() > paper.max() + 15


def test_transparency_is_laid_over_white(tmp_path):
    alpha = np.tile(np.array([255, 0], np.uint8), (16, 16))
    result = shown(tmp_path / "a.mov", np.dstack([PICTURE, alpha]), "rgba", "png")
    assert np.array_equal(result[:, ::2], PICTURE[:, ::2]) and (result[:, 1::2] == 255).all()


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_transparent_webm_is_laid_over_white(tmp_path, codec):
    cut_out = np.full((32, 32, 4), [*ORANGE, 255], np.uint8)
    cut_out[:, 16:, 3] = 0
    with av.open(tmp_path / "a.webm", "w") as container:
        stream = container.add_stream(codec, 16, {"auto-alt-ref": "0"}, width=32, height=32, pix_fmt="yuva420p")
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(cut_out, "rgba")), *stream.encode()])
    [result] = read_frames(tmp_path / "a.webm", 1)
    assert np.abs(result[8, 4] - ORANGE).max() <= 4 and result[8, 28].min() >= 250
