"""COLMAP's images and cameras, as text or binary. An images file is mostly 2D points, which are passed over."""

import io
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import relative
from worldreel.engine.inputs.trajectory.checks import Trajectory, check_count, from_rows, make_trajectory
from worldreel.engine.inputs.trajectory.names import in_name_order
from worldreel.engine.inputs.trajectory.text import MAX_ROW_CHARACTERS, is_comment, is_number, lines_of, to_numbers


class CameraModel(NamedTuple):
    name: str
    parameters: int
    focal_lengths: int


PINHOLES = {
    0: CameraModel("SIMPLE_PINHOLE", 3, 1),
    1: CameraModel("PINHOLE", 4, 2),
    2: CameraModel("SIMPLE_RADIAL", 4, 1),
    3: CameraModel("RADIAL", 5, 1),
    4: CameraModel("OPENCV", 8, 2),
    6: CameraModel("FULL_OPENCV", 12, 2),
}
Image = tuple[str, list[float], float]  # its name; qw, qx, qy, qz, tx, ty, tz; its camera
Camera = tuple[float, CameraModel, list[float]]  # its id; its model; width, height and parameters


def is_binary(head: bytes) -> bool:
    """Both binary files start with a 64-bit count."""
    return head[4:8] == bytes(4)


def is_text(head: bytes) -> bool:
    for _, line in _rows(io.BytesIO(head)):
        return _is_image(line) and "." not in line.split(maxsplit=1)[0]
    return False


def read_colmap(file: BinaryIO, binary: bool, cameras: bytes | None) -> Trajectory:
    images = list(_binary_images(file) if binary else _text_images(file))
    if not images:
        raise InputError("the COLMAP model has no registered images", "poses")
    order, doubts = in_name_order([image[0] for image in images])
    names, rows, ids = zip(*(images[index] for index in order), strict=True)
    poses = relative(from_rows(np.array(rows)[:, [4, 5, 6, 1, 2, 3, 0]]), np.eye(4))  # from world-to-camera
    source = f"COLMAP ({'binary' if binary else 'text'}), in the order of its images' names"
    if cameras is None:
        return make_trajectory(poses, source=source, doubts=doubts)
    for camera, model, values in _binary_cameras(cameras) if is_binary(cameras) else _text_cameras(cameras):
        if camera == ids[0]:
            size, focal, centre = values[:2], values[2 : 2 + model.focal_lengths], values[2 + model.focal_lengths :]
            return make_trajectory(poses, [focal[0], focal[-1], *centre[:2]], size, source=source, doubts=doubts)
    raise InputError(f"COLMAP's cameras file lacks camera {ids[0]:g}, of the image {names[0][:100]!r}", "intrinsics")


def _is_image(line: str) -> bool:
    """A line of points is all numbers, in threes. An image has nine numbers and a name, which may have spaces."""
    cells = line.split(maxsplit=10)
    return len(cells) == 10 or (len(cells) == 11 and not all(map(is_number, (cells[9], line.rsplit(maxsplit=1)[1]))))


def _rows(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """The lines that are neither comments nor titles. A first image whose id is not a number is no title."""
    begun = False
    for number, line in lines_of(file):
        if not is_comment(line):
            if not begun:
                first, *rest = line.split(maxsplit=8)
                begun = is_number(first) or sum(map(is_number, rest)) >= 5
            if begun:
                yield number, line


def _text_images(file: BinaryIO) -> Iterator[Image]:
    lines, points_may_follow = [], False
    for number, line in _rows(file):
        if _is_image(line):
            lines.append((number, line[:MAX_ROW_CHARACTERS]))
            check_count(len(lines))
            points_may_follow = True
        elif points_may_follow and (len(line) > MAX_ROW_CHARACTERS or len(line.split()) % 3 == 0):
            points_may_follow = False
        else:
            raise _not_an_image(number)
    for number, line in lines:
        *cells, name = line.split(maxsplit=9)
        if len(cells) != 9:
            raise _not_an_image(number)
        values = to_numbers(cells, number)
        yield name, values[1:8], values[8]


def _not_an_image(line: int) -> InputError:
    return InputError(f"line {line} is not COLMAP's ID QW QX QY QZ TX TY TZ CAMERA_ID NAME", "poses")


def _text_cameras(data: bytes) -> Iterator[Camera]:
    models = {model.name: model for model in PINHOLES.values()}
    for number, line in _rows(io.BytesIO(data)):
        camera, *cells = line[:MAX_ROW_CHARACTERS].split()
        if len(cells) < 4 or is_number(cells[0]):
            raise InputError(f"line {number} is not COLMAP's ID MODEL WIDTH HEIGHT PARAMS", "intrinsics")
        if (model := models.get(cells[0].upper())) is None:
            raise _not_a_pinhole(cells[0][:40])
        if len(cells) != 3 + model.parameters:
            raise InputError(f"line {number}: a {model.name} camera has {model.parameters} parameters", "intrinsics")
        camera_id, *values = to_numbers([camera, *cells[1:]], number, "intrinsics")
        yield camera_id, model, values


def _binary_images(file: BinaryIO) -> Iterator[Image]:
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    (count,) = _unpack(file, "<Q", "poses")
    if count > end:
        raise _damaged("poses")
    check_count(count)
    for _ in range(count):
        _, *pose, camera = _unpack(file, "<I7dI", "poses")
        name, _, rest = file.read(4096).partition(b"\0")
        file.seek(-len(rest), io.SEEK_CUR)
        (points,) = _unpack(file, "<Q", "poses")
        if file.tell() + 24 * points > end:
            raise _damaged("poses")
        file.seek(24 * points, io.SEEK_CUR)
        yield name.decode(errors="replace"), pose, camera
    if file.tell() != end:
        raise _damaged("poses")


def _binary_cameras(data: bytes) -> Iterator[Camera]:
    file = io.BytesIO(data)
    for _ in range(*_unpack(file, "<Q", "intrinsics")):
        camera, kind, *size = _unpack(file, "<IiQQ", "intrinsics")
        if (model := PINHOLES.get(kind)) is None:
            raise _not_a_pinhole(f"number {kind}")
        yield camera, model, [*size, *_unpack(file, f"<{model.parameters}d", "intrinsics")]


def _unpack(file: BinaryIO, layout: str, field: str) -> tuple[Any, ...]:
    try:
        return struct.unpack(layout, file.read(struct.calcsize(layout)))
    except struct.error:
        raise _damaged(field) from None


def _damaged(field: str) -> InputError:
    return InputError(f"not COLMAP's {'images' if field == 'poses' else 'cameras'}.bin, or it is cut short", field)


def _not_a_pinhole(model: str) -> InputError:
    fix = "fisheye and panoramic cameras cannot be used, so run colmap image_undistorter first"
    return InputError(f"COLMAP's camera model {model} is not a pinhole; {fix}", "intrinsics")
