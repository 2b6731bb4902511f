"""Finds a path's files in a folder, and tells their format from their contents."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from numpy.lib.format import MAGIC_PREFIX
from PIL import Image

from worldreel.engine.errors import InputError, is_our_trouble
from worldreel.engine.inputs.trajectory import colmap
from worldreel.engine.inputs.trajectory.arrays import NPZ_PREFIX, read_npy, read_npz
from worldreel.engine.inputs.trajectory.checks import (
    MAX_CAMERA_BYTES,
    Trajectory,
    check_size,
    make_trajectory,
    taken_for,
)
from worldreel.engine.inputs.trajectory.documents import PictureSize, read_json
from worldreel.engine.inputs.trajectory.tables import FORMATS, read_lens_table, read_table

# Where a folder keeps its poses. The first pattern that matches decides.
_PLACES = [
    "poses.npy",
    "transforms.json",
    "transforms*.json",
    "camera_path.json",
    *(f"{folder}images.{kind}" for folder in ("", "sparse/", "sparse/*/", "[0-9]*/") for kind in ("bin", "txt")),
    "pose/*.npz",
    "pred_traj.txt",
    "cameras.json",
]


def load_trajectory(
    path: Path, lens: bytes | None = None, guard: Callable[[Path], object] = lambda _: None
) -> Trajectory:
    """Read a file, or the one that a folder holds. `lens` is a file's contents, in place of the one beside it.

    `guard` sees each file before it is opened, and may refuse it.
    """

    def opened(file: Path) -> BinaryIO:
        guard(file)
        return file.open("rb")

    def picture_size(name: str) -> tuple[int, int] | None:
        for file in (poses.parent / name, poses.parent / f"{name}.png"):  # Blender's export leaves the suffix out
            with suppress(OSError, ValueError, Image.DecompressionBombError):
                if file.is_file():
                    with opened(file) as data, Image.open(data, formats=("PNG", "JPEG")) as picture:
                        return picture.size
        return None

    try:
        poses = _poses_file(path)
        if lens is None and (lens_file := _lens_file(poses)):
            with opened(lens_file) as file:
                lens = file.read(MAX_CAMERA_BYTES + 1)
        with opened(poses) as file:
            return _read(file, lens, "poses" if poses.name == "poses.npy" else "trajectory", picture_size)
    except OSError as error:
        if is_our_trouble(error):
            raise
        raise InputError(f"cannot read {path.name}: {error.strerror}", "trajectory") from error


def read_trajectory(poses: bytes, intrinsics: bytes | None = None) -> Trajectory:
    """Read the contents of a file, and of the one that holds its lens if the format has two."""
    return _read(io.BytesIO(poses), intrinsics, "poses", None)


def renamed(error: InputError, field: str) -> InputError:
    """A reader's error, under the name by which the path was given."""
    if error.field in ("intrinsics", field):
        return error
    return InputError(error.reason if error.field in ("poses", "trajectory") else str(error), field)


def _poses_file(path: Path) -> Path:
    if path.name in ("cameras.bin", "cameras.txt") and path.with_stem("images").is_file():
        path = path.with_stem("images")
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(f"there is no file or folder {path}", "trajectory")
    for pattern in _PLACES:
        found = sorted(file for file in path.glob(pattern) if file.is_file())
        if len(found) > 1:
            names = ", ".join(str(file.relative_to(path)) for file in found[:5])
            raise InputError(f"the folder holds {len(found)} paths, so name one file: {names}", "trajectory")
        if found:
            return found[0]
    raise InputError(f"the folder has no poses.npy or other known path; name a camera file of {FORMATS}", "trajectory")


def _lens_file(poses: Path) -> Path | None:
    beside = {
        "poses.npy": "intrinsics.npy",
        "images.bin": "cameras.bin",
        "images.txt": "cameras.txt",
        "pred_traj.txt": "pred_intrinsics.txt",
    }
    if poses.name in beside:
        file = poses.with_name(beside[poses.name])
    elif poses.suffix == ".npz" and poses.absolute().parent.name == "pose":
        file = poses.absolute().parents[1] / "intrinsics" / poses.name
    else:
        return None
    return file if file.is_file() else None


def _read(file: BinaryIO, lens: bytes | None, field: str, picture_size: PictureSize | None) -> Trajectory:
    try:
        return _recognise(file, lens and check_size(lens, "intrinsics"), picture_size)
    except InputError as error:
        raise renamed(error, field) from None


def _recognise(file: BinaryIO, lens: bytes | None, picture_size: PictureSize | None) -> Trajectory:
    data = file.read(MAX_CAMERA_BYTES + 1)
    if not (head := data[: 2**16]):
        raise InputError("the file is empty", "poses")
    is_json = re.match(rb"[\s\0]*[\[{]", head.lstrip(b"\xef\xbb\xbf\xff\xfe"))  # after any byte order mark
    if head.startswith(NPZ_PREFIX):
        return read_npz(check_size(data, "poses"), lens)
    if head.startswith(MAGIC_PREFIX):
        return make_trajectory(read_npy(data, "poses"), None if lens is None else read_npy(lens, "intrinsics"))
    binary = colmap.is_binary(head) and any(head)
    if binary or (not is_json and colmap.is_text(head)):
        file.seek(0)
        with taken_for(f"COLMAP's images.{'bin' if binary else 'txt'}"):
            return colmap.read_colmap(file, binary, lens)
    check_size(data, "poses")
    if not is_json and b"\0" in head:
        found = f"it has NUL bytes, and is not a .npy file, nor a camera file of {FORMATS}"
        raise InputError(f"{found}; if it is text, save it as UTF-8", "poses")
    path = read_json(data, picture_size) if is_json else read_table(data)
    if lens is None:
        return path
    if lens.startswith(MAGIC_PREFIX):
        return path.with_lens(read_npy(lens, "intrinsics"))
    return path.with_lens(*read_lens_table(lens))
