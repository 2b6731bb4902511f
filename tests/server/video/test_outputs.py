"""Each kind of file, read back by another library where there is one."""

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from worldreel.engine.errors import InputError
from worldreel.server.video.outputs import WRITERS, numbered, open_writer

ROWS, COLUMNS = np.mgrid[:32, :48]
FRAMES = np.stack([np.dstack([3 * COLUMNS + 6 * t, 5 * ROWS, 0 * ROWS + 15 * t]) for t in range(16)]).astype(np.uint8)


def read_back(path):
    """Its frames, and how many seconds they play for."""
    if path.suffix == ".npy":
        return np.load(path), 1
    if path.suffix == ".png":
        return np.stack([Image.open(file) for file in sorted(path.parent.iterdir())]), 1
    if path.suffix in (".gif", ".webp"):
        with Image.open(path) as file:
            assert (file.format.lower(), file.info["loop"]) == (path.suffix[1:], 0)
            shown = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(file)]
        return np.stack([frame for frame, _ in shown]), sum(ms for _, ms in shown) / 1000
    with av.open(str(path)) as file:
        assert path.suffix[1:] in file.format.name
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]), file.duration / 1e6


@pytest.mark.parametrize("suffix", WRITERS)
def test_the_name_chooses_the_format_and_equal_frames_give_equal_files(suffix, tmp_path):
    for folder in "ab":
        with open_writer(tmp_path / folder / f"x{suffix}", (48, 32), 16) as writer:
            writer.write(FRAMES[:9])
            writer.write(FRAMES[9:])
            assert not list((tmp_path / folder).glob("x*"))
    frames, seconds = read_back(tmp_path / f"a/x{suffix}")
    assert frames.shape == FRAMES.shape and seconds == pytest.approx(1, abs=0.011)
    assert np.abs(frames.astype(int) - FRAMES).mean() <= (0 if suffix in (".npy", ".png") else 3)
    first, second = ([file.read_bytes() for file in sorted((tmp_path / folder).iterdir())] for folder in "ab")
    assert first == second


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_failure_leaves_nothing(suffix, tmp_path):
    with pytest.raises(KeyboardInterrupt), open_writer(tmp_path / f"x{suffix}", (48, 32), 16) as writer:
        writer.write(FRAMES)
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_where_a_frames_number_goes(tmp_path):
    names = [numbered(tmp_path / name, 7).name for name in ("x.png", "%05d.png", "a%d.png", "take#1_###.png")]
    assert names == ["x_0007.png", "00007.png", "a7.png", "take#1_007.png"]


@pytest.mark.parametrize(
    ("name", "fps", "field"), [("x.avi", 16, "out"), ("x", 16, "out"), ("x.gif", 60, "fps"), ("x.webp", 91, "fps")]
)
def test_what_cannot_be_written_is_refused(name, fps, field, tmp_path):
    with pytest.raises(InputError, match=f"^{field}: "):
        open_writer(tmp_path / name, (48, 32), fps)
