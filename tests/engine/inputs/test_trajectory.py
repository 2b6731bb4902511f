import io
import random
from pathlib import Path

import numpy as np
import pytest

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.trajectory import (
    MAX_CAMERA_BYTES,
    MAX_POSES,
    load_trajectory,
    make_trajectory,
    read_trajectory,
)

GOLDEN = Path(__file__).parents[2] / "golden/path"
POSES = np.load(GOLDEN / "poses.npy")[:5]
LENS = np.array([500.0, 450.0, 416.0, 240.0])
K = np.array([[500.0, 0, 416], [0, 450, 240], [0, 0, 1]])


def npy(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def header_only(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    return npy(header, np.lib.format.write_array_header_1_0)


def changed(array, index, value):
    array = array.astype(np.float64)
    array[index] = value
    return array


def test_the_golden_folder_is_read_unchanged():
    trajectory = load_trajectory(GOLDEN)
    assert trajectory.poses.dtype == trajectory.intrinsics.dtype == np.float64
    np.testing.assert_array_equal(trajectory.poses, np.load(GOLDEN / "poses.npy"))
    np.testing.assert_array_equal(trajectory.intrinsics, np.load(GOLDEN / "intrinsics.npy")[0])


@pytest.mark.parametrize(
    "poses",
    [
        POSES.astype(">f8"),
        POSES.astype(np.longdouble),
        np.asfortranarray(POSES),
        POSES[:, :3],
        POSES[None],
        POSES.reshape(-1, 16),
        POSES[:, :3].reshape(-1, 12),
    ],
)
def test_poses_as_people_save_them(poses):
    np.testing.assert_array_equal(read_trajectory(npy(poses), npy(LENS)).poses, POSES)


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("lens", [LENS, LENS.astype(">i2"), K, K.astype(np.uint16)])
def test_intrinsics_as_people_save_them(lens, count):
    per_frame = np.stack([lens] * count)
    for form in (lens, per_frame, per_frame[None], np.asfortranarray(per_frame)):
        trajectory = read_trajectory(npy(POSES[:count]), npy(form))
        np.testing.assert_array_equal(trajectory.intrinsics, LENS)
        np.testing.assert_array_equal(trajectory.poses, POSES[:count])


@pytest.mark.parametrize("poses", [POSES.astype(np.float16), POSES.round(3)])
def test_rounded_rotations_become_true_ones(poses):
    read = make_trajectory(poses.tolist(), LENS).poses
    np.testing.assert_allclose(read, POSES, rtol=0, atol=2e-3)
    rotations = read[:, :3, :3]
    np.testing.assert_allclose(rotations @ rotations.swapaxes(1, 2), [np.eye(3)] * 5, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("poses", "lens", "message"),
    [
        (changed(POSES, (2, 1, 3), np.nan), LENS, r"poses: the value at \[2, 1, 3\] is NaN"),
        (changed(POSES, (2, 1, 3), 1e300), LENS, "poses: .* too large"),
        (POSES.swapaxes(1, 2), LENS, "poses: .* transposed"),
        (POSES[:, :3].swapaxes(1, 2), LENS, "poses: .* transposed"),
        (changed(POSES, (3, 3, 3), 0), LENS, "poses: pose 3 does not end in"),
        (changed(POSES, (1, 0), 2 * POSES[1, 0]), LENS, "poses: pose 1 is not rigid"),
        (POSES * [1, -1, 1, 1], LENS, "poses: pose 0 is mirrored"),
        (np.zeros((5, 7)), LENS, r"poses: expected .* not \(5, 7\)"),
        (POSES[:0], LENS, "poses: .* empty"),
        (np.zeros((MAX_POSES + 1, 3, 4), np.int8), LENS, "poses: .* limit of 131,072 poses"),
        ([[1, 2], [3]], LENS, "poses: .* equal length"),
        (POSES.astype(complex), LENS, "poses: .* not of complex"),
        (np.stack([LENS] * 4), POSES, "poses: .* swapped"),
        (K, POSES, "poses: .* swapped"),
        (POSES, POSES, "intrinsics: expected"),
        (POSES, changed(LENS, 0, np.inf), "intrinsics: .* infinite"),
        (POSES, LENS / [832, 480, 832, 480], "intrinsics: .* normalised"),
        (POSES, LENS * [1, -1, 1, 1], "intrinsics: .* positive"),
        (POSES, [1200, 1200, 960, 540], "intrinsics: .* 832x480"),
        (POSES, K.T, "intrinsics: .* transposed"),
        (POSES, changed(K, (0, 1), 50), "intrinsics: .* skew"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(poses, lens, message):
    with pytest.raises(InputError, match=f"^{message}"):
        make_trajectory(poses, lens)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"1 0 0 0\n", "not a .npy file"),
        (npy(POSES, np.savez), "archive"),
        (npy(np.array({"poses": POSES})), "Python objects"),
        (npy(POSES)[:20], "header is damaged"),
        (npy(POSES)[:-4], "cut short"),
        (npy(POSES) * 2, "more than one array"),
        (header_only((10**12, 4, 4)), "cut short"),
        (header_only((-2, -2)) + bytes(32), "header is damaged"),
        (bytes(MAX_CAMERA_BYTES + 1), "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_cause(data, cause):
    with pytest.raises(InputError, match=f"^poses: .*{cause}"):
        read_trajectory(data, npy(LENS))


def test_the_lens_is_optional_and_the_poses_are_not(tmp_path):
    with pytest.raises(InputError, match=r"^trajectory: the folder has no poses\.npy"):
        load_trajectory(tmp_path)
    with pytest.raises(InputError, match="there is no file or folder"):
        load_trajectory(tmp_path / "poses.npy")
    (tmp_path / "poses.npy").write_bytes(npy(POSES))
    assert load_trajectory(tmp_path).intrinsics is None
    (tmp_path / "intrinsics.npy").write_bytes(npy(LENS))
    np.testing.assert_array_equal(load_trajectory(tmp_path / "poses.npy").intrinsics, LENS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning", "error::RuntimeWarning")
def test_damage_gives_a_valid_path_or_an_input_error():
    rng = random.Random(0)
    clean = [npy(POSES), npy(K)]
    refused = 0
    for _ in range(1000):
        files = [bytearray(data) for data in clean]
        data = rng.choice(files)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"\xff\x7f0-,("])
        try:
            trajectory = read_trajectory(*map(bytes, files))
        except InputError:
            refused += 1
        else:
            assert np.isfinite(trajectory.poses).all() and (trajectory.intrinsics > 0).all()
            np.testing.assert_allclose(np.linalg.det(trajectory.poses), 1, atol=1e-4)
    assert 0 < refused < 1000
