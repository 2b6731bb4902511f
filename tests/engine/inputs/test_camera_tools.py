"""The habits of real tools: what a file is taken to mean, and what is said where it could mean something else."""

import json
import re

import numpy as np
import pytest

from tests import cameras
from tests.cameras import LENS, POSES
from worldreel.engine.inputs.camera import rigid
from worldreel.engine.inputs.course import make_course
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.trajectory import as_npz, load_trajectory, read_trajectory

FROM_FIRST = np.linalg.inv(POSES[0]) @ POSES


def read(content):
    return read_trajectory((content if isinstance(content, str) else json.dumps(content)).encode())


def tum(stamps, distances=None):
    distances = np.arange(len(stamps)) / 10 if distances is None else distances
    return "".join(f"{stamp} 0 0 {distance} 0 0 0 1\n" for stamp, distance in zip(stamps, distances, strict=True))


def other_reading(text, warning):
    """What a user gets who does as the warning says."""
    return read(re.search("'(# .*)'", warning)[1] + "\n" + text)


def test_monst3r_is_followed_with_its_lens_and_the_warnings_reach_a_server(tmp_path):
    (tmp_path / "pred_traj.txt").write_text(cameras.monst3r())
    (tmp_path / "pred_intrinsics.txt").write_text("320 0 256 0 270 144 0 0 1\n" * 21)
    path = read_trajectory(as_npz(load_trajectory(tmp_path)))
    np.testing.assert_allclose(path.per_frame(24), FROM_FIRST, atol=1e-5)
    np.testing.assert_allclose(path.intrinsics, LENS)
    frames, order = path.warnings
    assert "read as frames" in frames and "qw first" in order

    in_seconds = other_reading(cameras.monst3r(), frames)
    np.testing.assert_allclose(in_seconds.per_frame(1), FROM_FIRST, atol=1e-5)
    w_last = other_reading(cameras.monst3r(), order)
    np.testing.assert_allclose(w_last.poses[0], np.diag([1, -1, -1, 1]), atol=1e-5)
    assert not in_seconds.doubts and not w_last.doubts


def test_a_timed_path_that_starts_upside_down_keeps_tum_s_order_and_says_so():
    text = "0.0 0 0 0 1 0 0 0\n0.5 0 0 1 1 0 0 0\n"
    path = read(text)
    assert path.poses[0, 2, 2] == -1
    assert other_reading(text, *path.warnings).poses[0, 2, 2] == 1


@pytest.mark.parametrize(
    ("text", "frames", "other"),
    [
        (tum(range(5)), 5, 65),
        (tum([7, 8, 9, 12]), 6, 81),
        (tum([0, 2, 5]), 81, 6),
        ("# timestamp tx ty tz qx qy qz qw\n" + tum(range(5)), 65, 5),
    ],
    ids=["frame numbers", "skipped frames", "keyframes", "called timestamps"],
)
def test_whole_numbers_are_frames_or_seconds_and_a_heading_chooses(text, frames, other):
    path = read(text)
    assert len(path.per_frame(16)) == frames
    assert len(other_reading(text, *path.warnings).per_frame(16)) == other


@pytest.mark.parametrize(
    ("heading", "start", "step"),
    [
        ("", 1403636579763555584, 50_000_000),
        ("", 1403636579763555, 50_000),
        ("", 1403636579763, 50),
        ("", 0, 50_000_000),
        ("", 2_000_000_000, 50_000),
        ("time [ms], x, y, z, qx, qy, qz, qw\n", 0, 50),
    ],
)
def test_timestamps_in_any_unit_keep_their_pace(heading, start, step):
    path = read(heading + tum(range(start, start + 21 * step, step)))
    np.testing.assert_allclose(path.times, np.arange(21) / 20, atol=1e-6)
    assert not path.warnings


def test_a_recorder_may_repeat_a_timestamp():
    path = read(tum([0.5, *(np.arange(20) / 16 + 0.5)]))
    assert len(path.poses) == 20 and "only the first is used" in path.warnings[0]


@pytest.mark.parametrize(("stamp", "warns"), [("0", False), ("", False), ("{i}", False), ("{i}0", True)])
def test_wan_fun_s_files_have_one_pose_for_each_frame(stamp, warns):
    rows = [row.split(" ", 1)[1] for row in cameras.realestate().splitlines(keepends=True)[1:]]
    path = read("\n" + "".join(f"{stamp.format(i=i)} {row}" for i, row in enumerate(rows)))
    np.testing.assert_allclose(path.per_frame(24), POSES, atol=1e-6)
    np.testing.assert_allclose(path.intrinsics, LENS, atol=1e-5)
    assert bool(path.warnings) == warns


def test_a_camera_path_lasts_its_seconds():
    path = read(cameras.camera_path() | {"seconds": 7})
    assert path.times[1] == pytest.approx(7 / 21) and "remove seconds" in path.warnings[0]


def test_the_lists_of_nerfstudio_and_gaussian_splatting():
    for document in (cameras.exported(), cameras.splatting()):
        path = read(document)
        np.testing.assert_allclose(path.poses, POSES, atol=1e-6)
    np.testing.assert_allclose(path.intrinsics, LENS)


@pytest.mark.parametrize("name", ["cam{camera}/{frame:04}.png", "{frame:04}_cam{camera}.png"])
def test_of_a_rig_the_first_camera_is_followed(name):
    images = [(name.format(camera=camera, frame=frame), camera, frame) for frame in range(6) for camera in (1, 0)]
    colmap = "".join(f"1 1 0 0 0 {-camera} 0 {-frame} {camera} {image}\n\n" for image, camera, frame in images)
    poses = [rigid(np.diag([1, -1, -1]), [camera, 0, frame]).tolist() for _, camera, frame in images]
    frames = [{"file_path": image[0], "transform_matrix": pose} for image, pose in zip(images, poses, strict=True)]
    for path in (read(colmap), read({"frames": frames})):
        assert path.poses[:, :3, 3].tolist() == [[0, 0, frame] for frame in range(6)]
        assert re.search("rig of 2 cameras.*cam0.*cam1", *path.warnings)


def test_one_video_in_two_folders_is_no_rig():
    path = read("".join(f"1 1 0 0 0 0 0 {-i} 1 part{i // 5}/{i:04}.png\n\n" for i in range(10)))
    assert len(path.poses) == 10 and not path.warnings


def test_a_chan_file_looks_down_minus_z_and_its_rotation_order_can_be_chosen():
    level = read("".join(f"{i + 1}\t0\t1.5\t{-i}\t0\t0\t0\t27.0\n" for i in range(3)))
    np.testing.assert_allclose((np.linalg.inv(level.poses[0]) @ level.poses[2])[:3, 3], [0, 0, 2])
    assert not level.warnings

    text = "1 0 0 0 0 90 90\n2 0 0 0 0 90 90\n"
    nuke = read(text)  # a roll, and then a turn to the left
    np.testing.assert_allclose(nuke.poses[0, :3, 2], [-1, 0, 0], atol=1e-9)
    blender = other_reading(text, *nuke.warnings)  # a turn to the left, and then one about the world's z
    np.testing.assert_allclose(blender.poses[0, :3, 2], [0, -1, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (tum(np.arange(9) / 16, [0, 1, 2, 3, 30, 31, 32, 33, 34]), "jumps between poses 3 and 4"),
        (tum([0, 0.1, 0.2, 0.3, 3, 3.1], [0, 1, 2, 3, 30, 31]), "gap from 0.3 to 3 seconds"),
        ("# frame x y z qx qy qz qw\n" + tum([0, 1, 2, 3, 30, 31]), "gap from 3 to 30 frames"),
        ([np.eye(4).tolist(), np.diag([-1, 1, -1, 1]).tolist()], "turns by over 45 degrees"),
    ],
    ids=["leap", "gap", "missing frames", "separate views"],
)
def test_a_leap_or_gap_gets_a_warning(content, warning):
    _, _, (said,) = make_course(RequestOptions.checked(trajectory=read(content)), 3, None, endless=False)
    assert warning in said
