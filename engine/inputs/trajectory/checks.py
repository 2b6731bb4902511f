"""What every reader ends in: poses, a lens and times in one form, checked."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import (
    MAX_COORDINATE,
    from_quaternion,
    nearest_rigid,
    poses_at,
    rigid,
    rotation_error,
)
from worldreel.engine.inputs.trajectory.jumps import gap_warnings, leap_warnings

MAX_CAMERA_BYTES = 16 * 2**20  # for each file
MAX_POSES = 131_072
INTRINSICS_SIZE = (832, 480)  # intrinsics are in pixels of this image, whatever size is generated
OPENGL_AXES = (1, -1, -1)  # times a rotation's columns, which then are OpenCV's

_ROUNDING = 0.02  # how far from orthonormal a rotation may be; three decimals or float16 stay well inside
_LAST_ROW = np.array([0.0, 0.0, 0.0, 1.0])
_SAME_TIME_S = 1e-4  # timestamps are commonly written with four decimals
_REPEATED_TIMES = 0.1  # the share of poses that a recorder may stamp with the time of the one before
_QUOTE = reprlib.Repr()
_QUOTE.maxlevel, _QUOTE.maxlist, _QUOTE.maxdict = 3, 3, 3


@dataclass(frozen=True, eq=False)
class Trajectory:
    poses: np.ndarray  # float64 (N, 4, 4): camera to world in OpenCV axes
    intrinsics: np.ndarray | None = None  # float64 (4,): fx, fy, cx, cy
    size: tuple[float, float] | None = None  # of the camera's pictures, if the file says
    fov: float | None = None  # horizontal and in degrees, from a file that says no more of its lens
    times: np.ndarray | None = None  # rising, in seconds from 0. None: one pose for each video frame
    source: str = ""  # what the file was taken for, in words
    doubts: tuple[str, ...] = ()  # where the file could be read in two ways: which was taken, and how to choose

    @property
    def warnings(self) -> list[str]:
        gaps = [] if self.times is None else gap_warnings(self.times)
        return [*self.doubts, *gaps, *leap_warnings(self.poses, self.times)]

    def per_frame(self, fps: int) -> np.ndarray:
        """One pose for each video frame."""
        if self.times is None:
            return self.poses
        count = int((self.times[-1] + _SAME_TIME_S) * fps) + 1
        if count > MAX_POSES:
            limit = f"more than the limit of {MAX_POSES:,} frames; are its timestamps in seconds?"
            raise InputError(f"the path lasts {self.times[-1]:,.0f}s, which is {limit}", "trajectory")
        wanted = np.arange(count) / fps
        places = np.interp(wanted, self.times, np.arange(len(self.times)))
        on_a_pose = np.abs(self.times[places.round().astype(int)] - wanted) <= _SAME_TIME_S
        return poses_at(self.poses, np.where(on_a_pose, places.round(), places))

    def describe(self) -> str | None:
        """What its file was taken for, unless that was a plain array."""
        timing = "one for each frame" if self.times is None else f"over {self.times[-1]:.4g}s"
        lens = "no lens" if self.intrinsics is None and self.fov is None else "a lens"
        return f"{self.source}: {len(self.poses)} poses, {timing}, and {lens}" if self.source else None

    def with_lens(self, intrinsics: ArrayLike, size: ArrayLike | None = None) -> "Trajectory":
        """In place of the file's own."""
        picture = None if size is None else _size(size)
        return replace(self, intrinsics=_intrinsics(numbers(intrinsics, "intrinsics"), picture), size=picture, fov=None)


def make_trajectory(
    poses: ArrayLike,
    intrinsics: ArrayLike | None = None,
    size: ArrayLike | None = None,
    fov: ArrayLike | None = None,
    times: ArrayLike | None = None,
    source: str = "",
    doubts: Sequence[str] = (),
) -> Trajectory:
    """Check the arrays and bring them to one form. `intrinsics` are in pixels of `size`, if that is given."""
    pose_values = numbers(poses, "poses")
    lens_values = None if intrinsics is None else numbers(intrinsics, "intrinsics")
    picture = None if size is None else _size(size)
    try:
        path = Trajectory(_poses(pose_values), None if lens_values is None else _intrinsics(lens_values, picture))
    except InputError:
        if lens_values is not None and _usable(poses=lens_values, intrinsics=pose_values):
            raise InputError("poses and intrinsics are swapped", "poses") from None
        raise
    degrees = None if fov is None else check_fov(one_number(fov, "fov"))
    path = replace(path, size=picture, fov=degrees, source=source, doubts=tuple(doubts))
    return path if times is None else _in_time(path, numbers(times, "times").ravel())


def by_frame_number(path: Trajectory) -> Trajectory:
    """A path whose `times` are frame numbers, with a pose for each frame that they leave out."""
    assert path.times is not None
    check_count(count := int(path.times[-1]) + 1)
    places = np.interp(np.arange(count), path.times, np.arange(len(path.times)))
    doubts = (*path.doubts, *gap_warnings(path.times, "frames"))
    return replace(path, poses=poses_at(path.poses, places), times=None, doubts=doubts)


@contextmanager
def taken_for(source: str) -> Iterator[None]:
    """A refusal says what the file was taken for, since that may be the mistake."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error.reason} (the file was taken for {source})", error.field) from None


def check_fov(degrees: float) -> float:
    if not 5 <= degrees <= 170:
        raise InputError(f"a field of view must be from 5 to 170 degrees, not {degrees:g}", "fov")
    return degrees


def check_size(data: bytes, field: str) -> bytes:
    if len(data) > MAX_CAMERA_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_CAMERA_BYTES >> 20} MiB", field)
    return data


def check_count(poses: int) -> None:
    if poses > MAX_POSES:
        raise InputError(f"there are more than the limit of {MAX_POSES:,} poses", "poses")


def one_number(value: Any, field: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if abs(number := float(value)) <= MAX_COORDINATE:
            return number
    raise InputError(f"expected a number, not {reprlib.repr(value)}", field)


def from_rows(rows: np.ndarray) -> np.ndarray:
    """Poses from rows of x, y, z, qx, qy, qz, qw."""
    rows = numbers(rows, "poses").reshape(-1, 7)
    lengths = np.linalg.norm(rows[:, 3:], axis=1)
    _refuse_first(np.abs(lengths - 1) > _ROUNDING, "has a quaternion whose length is not 1")
    return rigid(from_quaternion(rows[:, 3:]), rows[:, :3])


def _size(value: ArrayLike) -> tuple[float, float]:
    size = numbers(value, "size")
    if size.shape != (2,) or size.min() < 1:
        raise InputError("expected the width and height of the camera's pictures, in pixels", "size")
    return size[0].item(), size[1].item()


def _in_time(path: Trajectory, times: np.ndarray) -> Trajectory:
    if len(times) != len(path.poses):
        raise InputError(f"there are {len(times)} for {len(path.poses)} poses", "times")
    order = times.argsort(kind="stable")
    poses, times = path.poses[order], times[order] - times.min()
    again = np.append(False, np.diff(times) == 0)
    moved = np.append(False, np.abs(np.diff(poses, axis=0)).max(axis=(1, 2), initial=0) > 0)
    clashes, doubts = again & moved, path.doubts
    if clashes.any():
        found = f"pose {order[clashes.argmax()]} has the time of another pose"
        if clashes.mean() > _REPEATED_TIMES:
            raise InputError(f"{found}, as do {clashes.sum() - 1} more; were the timestamps rounded?", "poses")
        doubts = (*doubts, f"{found}; of poses with the same time, only the first is used")
    return replace(path, poses=poses[~again], times=times[~again], doubts=doubts)


def _usable(poses: np.ndarray, intrinsics: np.ndarray) -> bool:
    try:
        _poses(poses)
        _intrinsics(intrinsics, None)
    except InputError:
        return False
    return True


def check_dtype(dtype: np.dtype, field: str) -> None:
    if dtype.kind not in "fiu":
        found = "Python objects" if dtype.hasobject else str(dtype)
        raise InputError(f"expected an array of floats or integers, not of {found}", field)


def numbers(value: ArrayLike, field: str) -> np.ndarray:
    try:
        # Left to itself, numpy would pad every item of a list to the length of the longest text in it.
        array = np.asarray(value, np.float64 if isinstance(value, list | tuple) else None)
    except (ValueError, TypeError, RuntimeError, OverflowError):
        raise InputError(f"not an array of numbers with rows of equal length: {_QUOTE.repr(value)}", field) from None
    check_dtype(array.dtype, field)
    if array.size == 0:
        raise InputError("the array is empty", field)
    if array.size > MAX_POSES * 16:
        raise InputError(f"shape {array.shape} is more than the limit of {MAX_POSES:,} poses", field)
    with np.errstate(all="ignore"):
        array = array.astype(np.float64, order="C")
    unusable = ~(np.abs(array) <= MAX_COORDINATE)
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
    check_count(len(values))

    if values.shape[1] == 4:
        wrong_last_row = np.abs(values[:, 3] - _LAST_ROW).max(axis=1) > 1e-4
        if wrong_last_row.any() and np.allclose(values[:, :, 3], _LAST_ROW, atol=1e-4):
            raise InputError("the matrices are transposed; the position belongs in the last column", "poses")
        _refuse_first(wrong_last_row, "does not end in the row 0, 0, 0, 1")

    poses = np.tile(np.eye(4), (len(values), 1, 1))
    poses[:, :3] = values[:, :3]
    error = rotation_error(poses)
    _refuse_first(error > _ROUNDING, "is not rigid: its 3x3 part is scaled, sheared or not a rotation")
    _refuse_first(np.linalg.det(poses[:, :3, :3]) < 0, "is mirrored; use OpenCV axes: x right, y down, z forward")
    rounded = error > 1e-5
    poses[rounded] = nearest_rigid(poses[rounded])
    return poses


def _refuse_first(wrong: np.ndarray, cause: str) -> None:
    if wrong.any():
        raise InputError(f"pose {wrong.argmax()} {cause}", "poses")


def _intrinsics(values: np.ndarray, size: tuple[float, float] | None) -> np.ndarray:
    """The first frame's fx, fy, cx, cy: the model takes one lens for the whole path."""
    if values.ndim in (2, 3) and values.shape[-2:] == (3, 3):
        lens = _from_camera_matrix(values.reshape(-1, 3, 3)[0])
    elif values.ndim in (1, 2) and values.shape[-1] == 4:
        lens = values.reshape(-1, 4)[0].copy()
    else:
        expected = "fx, fy, cx, cy as (4,) or (N, 4), or camera matrices as (3, 3) or (N, 3, 3)"
        raise InputError(f"expected {expected}, not {values.shape}", "intrinsics")

    fx, fy, cx, cy = lens
    width, height = size or INTRINSICS_SIZE
    found = f"fx, fy, cx, cy = {fx:g}, {fy:g}, {cx:g}, {cy:g}"
    if min(fx, fy) <= 0:
        raise InputError(f"{found}: the focal lengths must be positive", "intrinsics")
    if min(fx, fy) < 10 or (0 < cx <= 1 and 0 < cy <= 1):
        fix = f"multiply fx and cx by {width:g}, fy and cy by {height:g}"
        raise InputError(f"{found} look normalised; {fix}", "intrinsics")
    if not (0 < cx < width and 0 < cy < height):
        fix = f"give pixels of the {width:g}x{height:g} image, counted from its top left corner"
        raise InputError(f"{found}: the principal point is outside the image; {fix}", "intrinsics")
    return lens * np.tile(np.divide(INTRINSICS_SIZE, (width, height)), 2)


def _from_camera_matrix(k: np.ndarray) -> np.ndarray:
    if np.allclose(k[:, 2], (0, 0, 1)) and k[2, :2].any():
        raise InputError("the camera matrix is transposed; cx and cy belong in the last column", "intrinsics")
    if not np.allclose(k[2], (0, 0, 1), atol=1e-4) or max(abs(k[0, 1]), abs(k[1, 0])) > 0.01 * abs(k[0, 0]):
        raise InputError("a camera matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], without skew", "intrinsics")
    return np.array([k[0, 0], k[1, 1], k[0, 2], k[1, 2]])
