import errno
import io
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from worldreel.engine.errors import InputError
from worldreel.server.video.live import FORMATS, make_encoder
from worldreel.server.video.mp4 import Mp4Writer

TESTS = Path(__file__).parents[2]
WIDTH, HEIGHT = 96, 64
COLOURS = np.array([(200, 0, 0), (0, 200, 0), (0, 0, 200), (128, 128, 128), (0, 0, 0), (255, 255, 255)], np.uint8)


def patch_colours(count):
    """(count, 2, 3, 3). The patches move on in every frame, so a lost or repeated frame shows."""
    return np.stack([np.roll(COLOURS, index, axis=0).reshape(2, 3, 3) for index in range(count)])


def patch_frames(count):
    return patch_colours(count).repeat(32, 1).repeat(32, 2)


def assert_patches(frames, count, within):
    assert np.shape(frames) == (count, HEIGHT, WIDTH, 3)
    assert np.abs(np.asarray(frames, int)[:, 16::32, 16::32] - patch_colours(count)).max() <= within


def photo_pan(count):
    photo = np.asarray(Image.open(TESTS / "data/photo.jpg"))
    return np.stack([photo[40:280, 4 * index : 4 * index + 416] for index in range(count)])


def decode(data):
    with av.open(io.BytesIO(data)) as container:
        return list(container.decode(video=0)), container.streams.video[0].profile


def rgb(frames):
    return [frame.to_ndarray(format="rgb24") for frame in frames]


def assert_video(frames, count, fps, first_frame=0):
    assert_patches(rgb(frames), count, within=3)
    assert [frame.pts * frame.time_base for frame in frames] == [Fraction(first_frame + i, fps) for i in range(count)]
    first = frames[0]
    assert (first.format.name, first.key_frame) == ("yuv420p", True)
    assert (first.colorspace, first.color_primaries, first.color_trc, first.color_range) == (1, 1, 1, 1)
    # BT.709 gives green 200 a luma of 139; BT.601 would give 117.
    assert abs(int(first.to_ndarray()[16, 48]) - 139) <= 1


def box_names(data):
    names, offset = [], 0
    while offset < len(data):
        size, name = struct.unpack_from(">I4s", data, offset)
        names.append(name.decode())
        offset += size
    assert offset == len(data)
    return names


@pytest.mark.parametrize(("format", "within"), [("raw", 0), ("jpeg", 2), ("webp", 3)])
def test_whole_frame_formats(format, within):
    encoder = make_encoder(format, WIDTH, HEIGHT, 16)
    data, lengths = encoder.encode(patch_frames(9))
    assert encoder.codec == format and sum(lengths) == len(data)
    parts = [data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]
    if format == "raw":
        frames = [np.frombuffer(part, np.uint8).reshape(HEIGHT, WIDTH, 3) for part in parts]
    else:
        frames = [np.asarray(Image.open(io.BytesIO(part), formats=[format])) for part in parts]
    assert_patches(frames, 9, within)


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_quality_is_honoured(format):
    low, high = (make_encoder(format, 416, 240, 16, quality=q).encode(photo_pan(1)).data for q in (20, 95))
    assert len(low) < len(high) / 2


@pytest.mark.parametrize(
    ("format", "quality", "field"), [("gif", None, "format"), ("m4s", 80, "quality"), ("jpeg", 0, "quality")]
)
def test_an_option_that_cannot_be_honoured_is_refused(format, quality, field):
    with pytest.raises(InputError, match=f"^{field}: "):
        make_encoder(format, WIDTH, HEIGHT, 16, quality=quality)


@pytest.mark.parametrize("format", FORMATS)
def test_frames_of_any_layout_but_only_the_stated_size(format):
    frames = patch_frames(2)
    planar = np.ascontiguousarray(frames.transpose(3, 0, 1, 2)).transpose(1, 2, 3, 0)
    read_only = np.frombuffer(frames.tobytes(), np.uint8).reshape(frames.shape)  # as they come off a socket
    assert len({make_encoder(format, WIDTH, HEIGHT, 16).encode(f).data for f in (frames, planar, read_only)}) == 1
    with pytest.raises(ValueError, match="expected uint8 frames"):
        make_encoder(format, WIDTH, HEIGHT, 16).encode(frames[:, :32])


@pytest.mark.parametrize(("fps", "first_frame"), [(16, 0), (1, 0), (7, 21), (120, 10**8)])
def test_m4s_sends_every_frame_with_its_chunk(fps, first_frame):
    encoder = make_encoder("m4s", WIDTH, HEIGHT, fps, first_frame=first_frame)
    codec, frames, stream = encoder.codec, patch_frames(33), b""
    for start, end in pairwise([0, 9, 21, 33]):
        data, lengths = encoder.encode(frames[start:end])
        assert lengths is None
        assert box_names(data) == ["ftyp", "moov"] * (start == 0) + ["moof", "mdat"] * (end - start)
        stream += data
        decoded, profile = decode(stream)
        assert_video(decoded, end, fps, first_frame)
    assert profile == "Constrained Baseline"
    assert codec == "avc1." + stream.split(b"avcC")[1][1:4].hex().upper()


def test_m4s_marks_its_key_frames():
    data = make_encoder("m4s", WIDTH, HEIGHT, 4).encode(patch_frames(20)).data
    is_sync = [not struct.unpack_from(">I", run, 20)[0] & 0x10000 for run in data.split(b"trun")[1:]]
    assert is_sync == [frame.key_frame for frame in decode(data)[0]] == [index % 8 == 0 for index in range(20)]


@pytest.mark.parametrize(("width", "height"), [(16, 16), (832, 480), (480, 832), (16, 4096)])
def test_small_large_and_thin_sizes(width, height, tmp_path):
    frames = np.full((2, height, width, 3), (0, 200, 0), np.uint8)
    with Mp4Writer(tmp_path / "clip.mp4", width, height, 16) as writer:
        writer.write(frames)
    for data in ((tmp_path / "clip.mp4").read_bytes(), make_encoder("m4s", width, height, 16).encode(frames).data):
        assert np.abs(np.asarray(rgb(decode(data)[0]), int) - frames).max() <= 3


def test_streams_encoded_side_by_side_equal_one_alone():
    frames = photo_pan(12)

    def stream(_):
        encoder = make_encoder("m4s", 416, 240, 16)
        return encoder.encode(frames[:6]).data + encoder.encode(frames[6:]).data

    alone = stream(None)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(stream, range(3))) == {alone}
    assert np.abs(np.asarray(rgb(decode(alone)[0]), int) - frames).mean() < 4


def test_only_h264_needs_pyav():
    script = "import sys; from worldreel.server.video.live import make_encoder; make_encoder('jpeg', 16, 16, 16)"
    subprocess.run([sys.executable, "-c", f"{script}; assert not {{'av', 'torch'}} & set(sys.modules)"], check=True)


@pytest.mark.parametrize(("fps", "count"), [(16, 21), (1, 1), (7, 2), (120, 50)])
def test_mp4_appears_whole_at_close(fps, count, tmp_path):
    path = tmp_path / "a clip: 100%d é.mp4"
    with Mp4Writer(path, WIDTH, HEIGHT, fps) as writer:
        writer.write(patch_frames(count)[:9])
        writer.write(patch_frames(count)[9:])
        assert not path.exists()
    writer.close()
    writer.abort()
    assert list(tmp_path.iterdir()) == [path]
    data = path.read_bytes()
    assert box_names(data).index("moov") < box_names(data).index("mdat")
    assert_video(decode(data)[0], count, fps)
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.frames, stream.average_rate) == ("h264", count, fps)
        assert stream.duration * stream.time_base == Fraction(count, fps)


def test_a_failed_mp4_leaves_the_old_file(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), Mp4Writer(path, WIDTH, HEIGHT, 16) as writer:
        writer.write(patch_frames(40))
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="at least one frame"):
        Mp4Writer(path, WIDTH, HEIGHT, 16).close()
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("name", ["missing/clip.mp4", "."])
def test_a_bad_path_fails_before_any_frame(name, tmp_path):
    with pytest.raises(OSError) as failure:
        Mp4Writer(tmp_path / name, WIDTH, HEIGHT, 16)
    assert failure.value.filename == str(tmp_path / name)


FULL_DISK = """
import resource, sys
from pathlib import Path
import numpy as np
from worldreel.server.video.mp4 import Mp4Writer

def write(path):
    with Mp4Writer(path, 192, 128, 16) as writer:
        writer.write(np.random.default_rng(0).integers(0, 256, (30, 128, 192, 3), np.uint8))

whole = Path(sys.argv[1], "whole.mp4")
write(whole)
size = whole.stat().st_size
for room in (0, size // 2, size - 2000, size - 1):  # the last runs out while the index moves to the front
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, size))
    try:
        write(whole.with_name("cut.mp4"))
    except OSError as error:
        print(error.errno)
"""


def test_a_disk_that_fills_raises_and_leaves_nothing(tmp_path):
    result = subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path], capture_output=True, text=True)
    assert (result.stdout.split(), result.stderr) == ([str(errno.EFBIG)] * 4, "")
    assert [path.name for path in tmp_path.iterdir()] == ["whole.mp4"]
