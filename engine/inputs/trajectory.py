"""A recorded camera path: `poses.npy` and `intrinsics.npy`, read and checked."""

import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from worldreel.engine.errors import InputError

MAX_CAMERA_BYTES = 16 * 2**20  # for each file
MAX_POSES = 131_072
INTRINSICS_SIZE = (832, 480)  # intrinsics are in pixels of this image, whatever size is generated

_MAX_MAGNITUDE = 1e12
_ROUNDING = 0.02  # how far from orthonormal a rotation may be; three decimals or float16 stay well inside
_LAST_ROW = np.array([0.0, 0.0, 0.0, 1.0])


@dataclass(frozen=True, eq=False)
class Trajectory:
    poses: np.ndarray  # float64 (N, 4, 4): camera to world in OpenCV axes, one per video frame
    intrinsics: np.ndarray  # float64 (4,): fx, fy, cx, cy


def load_trajectory(folder: Path) -> Trajectory:
    """Read `poses.npy` and `intrinsics.npy` from a folder."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} is not a folder; give the one that holds poses.npy and intrinsics.npy", "trajectory"
        )
    return read_trajectory(_file_bytes(folder, "poses"), _file_bytes(folder, "intrinsics"))


def read_trajectory(poses: bytes, intrinsics: bytes) -> Trajectory:
    """Read the contents of the two .npy files."""
    return make_trajectory(_read_npy(poses, "poses"), _read_npy(intrinsics, "intrinsics"))


def make_trajectory(poses: ArrayLike, intrinsics: ArrayLike) -> Trajectory:
    """Check the two arrays and bring them to one form."""
    pose_values, lens_values = _numbers(poses, "poses"), _numbers(intrinsics, "intrinsics")
    try:
        return Trajectory(_poses(pose_values), _intrinsics(lens_values))
    except InputError:
        if _usable(poses=lens_values, intrinsics=pose_values):
            raise InputError("poses and intrinsics are swapped", "poses") from None
        raise


def _usable(poses: np.ndarray, intrinsics: np.ndarray) -> bool:
    try:
        _poses(poses)
        _intrinsics(intrinsics)
    except InputError:
        return False
    return True


def _file_bytes(folder: Path, field: str) -> bytes:
    path = folder / f"{field}.npy"
    if not path.is_file():
        raise InputError(f"there is no {path.name} in {folder}", field)
    with path.open("rb") as file:
        return file.read(MAX_CAMERA_BYTES + 1)


def _read_npy(data: bytes, field: str) -> np.ndarray:
    """Like np.load, which would allocate whatever the header claims before it noticed a short file."""
    if len(data) > MAX_CAMERA_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_CAMERA_BYTES >> 20} MiB", field)
    if data.startswith(b"PK"):
        raise InputError("this is an archive (.npz or torch.save); save one array with numpy.save", field)
    if not data.startswith(npy.MAGIC_PREFIX):
        raise InputError("not a .npy file; save the array with numpy.save", field)
    file = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except Exception:  # the header is Python source, and its parser fails in many ways
        raise InputError("the .npy header is damaged", field) from None
    _check_dtype(dtype, field)
    promised, present = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
    if promised != present:
        cause = "is cut short" if promised > present else "holds more than one array, or is damaged"
        raise InputError(f"the file {cause}: {present:,} bytes follow a header that describes {dtype} {shape}", field)
    try:
        return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the .npy header is damaged: its shape is {shape}", field) from None


def _check_dtype(dtype: np.dtype, field: str) -> None:
    if dtype.kind not in "fiu":
        found = "Python objects" if dtype.hasobject else str(dtype)
        raise InputError(f"expected an array of floats or integers, not of {found}", field)


def _numbers(value: ArrayLike, field: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"not an array of numbers with rows of equal length ({error})", field) from None
    _check_dtype(array.dtype, field)
    if array.size == 0:
        raise InputError("the array is empty", field)
    if array.size > MAX_POSES * 16:
        raise InputError(f"shape {array.shape} is more than the limit of {MAX_POSES:,} poses", field)
    with np.errstate(all="ignore"):
        array = array.astype(np.float64, order="C")
    unusable = ~(np.abs(array) <= _MAX_MAGNITUDE)
    if unusable.any():
        index = [int(i) for i in np.unravel_index(unusable.argmax(), array.shape)]
        found = array[tuple(index)]
        cause = "NaN" if np.isnan(found) else "infinite" if np.isinf(found) else f"too large ({found:g})"
        raise InputError(f"the value at {index} is {cause}", field)
    while array.ndim > 1 and len(array) == 1:  # batch axes
        array = array[0]
    return array


def _poses(values: np.ndarray) -> np.ndarray:
    if values.shape in ((4, 4), (3, 4)):
        values = values[None]
    elif values.ndim in (1, 2) and values.shape[-1] in (12, 16):  # a matrix on each line, as KITTI writes them
        values = values.reshape(-1, values.shape[-1] // 4, 4)
    if values.shape[1:] == (4, 3):
        raise InputError(f"shape {values.shape} looks transposed; the position belongs in the last column", "poses")
    if values.shape[1:] not in ((4, 4), (3, 4)):
        raise InputError(f"expected camera-to-world matrices, (N, 4, 4) or (N, 3, 4), not {values.shape}", "poses")
    if len(values) > MAX_POSES:
        raise InputError(f"shape {values.shape} is more than the limit of {MAX_POSES:,} poses", "poses")

    if values.shape[1] == 4:
        wrong_last_row = np.abs(values[:, 3] - _LAST_ROW).max(axis=1) > 1e-4
        if wrong_last_row.any() and np.allclose(values[:, :, 3], _LAST_ROW, atol=1e-4):
            raise InputError("the matrices are transposed; the position belongs in the last column", "poses")
        _refuse_first(wrong_last_row, "does not end in the row 0, 0, 0, 1")

    poses = np.tile(np.eye(4), (len(values), 1, 1))
    poses[:, :3] = values[:, :3]
    rotations = poses[:, :3, :3]
    error = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max(axis=(1, 2))
    _refuse_first(error > _ROUNDING, "is not rigid: its 3x3 part is scaled, sheared or not a rotation")
    _refuse_first(np.linalg.det(rotations) < 0, "is mirrored; use OpenCV axes: x right, y down, z forward")
    # A rotation that was rounded on saving becomes the nearest true one, so that its transpose is its inverse.
    rounded = error > 1e-5
    left, _, right = np.linalg.svd(rotations[rounded])
    rotations[rounded] = left @ right
    return poses


def _refuse_first(wrong: np.ndarray, cause: str) -> None:
    if wrong.any():
        raise InputError(f"pose {wrong.argmax()} {cause}", "poses")


def _intrinsics(values: np.ndarray) -> np.ndarray:
    """The first frame's fx, fy, cx, cy: the model takes one lens for the whole path."""
    if values.ndim in (2, 3) and values.shape[-2:] == (3, 3):
        lens = _from_camera_matrix(values.reshape(-1, 3, 3)[0])
    elif values.ndim in (1, 2) and values.shape[-1] == 4:
        lens = values.reshape(-1, 4)[0].copy()
    else:
        expected = "fx, fy, cx, cy as (4,) or (N, 4), or camera matrices as (3, 3) or (N, 3, 3)"
        raise InputError(f"expected {expected}, not {values.shape}", "intrinsics")

    fx, fy, cx, cy = lens
    width, height = INTRINSICS_SIZE
    found = f"fx, fy, cx, cy = {fx:g}, {fy:g}, {cx:g}, {cy:g}"
    if min(fx, fy) <= 0:
        raise InputError(f"{found}: the focal lengths must be positive", "intrinsics")
    if min(fx, fy) < 10 or (0 < cx <= 1 and 0 < cy <= 1):
        raise InputError(f"{found} look normalised; multiply fx and cx by {width}, fy and cy by {height}", "intrinsics")
    if not (0 < cx < width and 0 < cy < height):
        fix = f"give pixels of an {width}x{height} image, counted from its top left corner"
        raise InputError(f"{found}: the principal point is outside the image; {fix}", "intrinsics")
    return lens


def _from_camera_matrix(k: np.ndarray) -> np.ndarray:
    if np.allclose(k[:, 2], (0, 0, 1)) and k[2, :2].any():
        raise InputError("the camera matrix is transposed; cx and cy belong in the last column", "intrinsics")
    if not np.allclose(k[2], (0, 0, 1), atol=1e-4) or max(abs(k[0, 1]), abs(k[1, 0])) > 0.01 * abs(k[0, 0]):
        raise InputError("a camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], without skew", "intrinsics")
    return np.array([k[0, 0], k[1, 1], k[0, 2], k[1, 2]])
