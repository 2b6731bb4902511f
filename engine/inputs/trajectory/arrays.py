"""Paths in numpy's files: a plain .npy, ViPE's .npz, and the .npz in which a client sends a path that it has read."""

import io
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib import format as npy

from worldreel.engine.errors import InputError, is_our_trouble
from worldreel.engine.inputs.archives import open_zip, pieces, read_npy_header
from worldreel.engine.inputs.trajectory.checks import (
    INTRINSICS_SIZE,
    MAX_CAMERA_BYTES,
    Trajectory,
    by_frame_number,
    check_dtype,
    check_size,
    make_trajectory,
    numbers,
    taken_for,
)

NPZ_PREFIX = b"PK"
PARTS = ("poses", "intrinsics", "size", "fov", "times")  # of our own form, in an archive or in JSON


def from_parts(parts: Mapping[str, Any]) -> Trajectory:
    return make_trajectory(**{name: parts[name] for name in PARTS if name in parts})


def as_npz(path: Trajectory) -> bytes:
    parts: dict[str, Any] = {name: value for name in PARTS if (value := getattr(path, name)) is not None}
    parts |= {"poses": path.poses[:, :3], "source": _as_array(path.source)}
    parts |= {"doubts": _as_array("\n".join(path.doubts))} if path.doubts else {}
    if path.size and path.intrinsics is not None:
        parts["intrinsics"] = path.intrinsics * np.tile(np.divide(path.size, INTRINSICS_SIZE), 2)
    np.savez(file := io.BytesIO(), **parts)
    return file.getvalue()


def read_npz(data: bytes, lens: bytes | None) -> Trajectory:
    arrays = _members(data, "poses")
    if "data" in arrays and "inds" in arrays:
        with taken_for("ViPE's poses"):
            return _vipe(arrays["data"], arrays["inds"], lens)
    if "poses" not in arrays:
        expected = "it holds neither `poses` nor ViPE's `data` and `inds`; save one array with numpy.save"
        raise InputError(f"this is an archive (.npz or torch.save), and {expected}", "poses")
    doubts = _as_text(arrays.get("doubts"), 2000).splitlines()[:8]
    path = from_parts(arrays)
    path = replace(path, source=_as_text(arrays.get("source"), 200), doubts=(*doubts, *path.doubts))
    return path if lens is None else path.with_lens(read_npy(lens, "intrinsics"))


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def _as_text(array: np.ndarray | None, limit: int) -> str:
    return "" if array is None else array.tobytes()[:limit].decode(errors="replace")


def _vipe(poses: np.ndarray, frames: np.ndarray, lens_file: bytes | None) -> Trajectory:
    if poses.ndim != 3:
        raise InputError(f"ViPE's poses are (N, 4, 4), not {poses.shape}; give the file in its pose folder", "poses")
    lens = size = None
    if lens_file is not None:
        lenses = _members(lens_file, "intrinsics").get("data")
        if lenses is None or lenses.shape[1:] != (4,):
            raise InputError(
                "expected ViPE's fx, fy, cx, cy; fisheye and panoramic cameras cannot be used", "intrinsics"
            )
        lens = numbers(lenses[:1], "intrinsics")
        size = 2 * lens[2:]  # the file has no size, but ViPE keeps the principal point in the middle
    source = "ViPE, in the order of its frame numbers"
    return by_frame_number(make_trajectory(poses, lens, size, times=frames, source=source))


def _members(data: bytes, field: str) -> dict[str, np.ndarray]:
    found = {}
    try:
        with open_zip(io.BytesIO(data)) as archive:
            for name in (*PARTS, "source", "doubts", "data", "inds"):
                if member := archive.NameToInfo.get(f"{name}.npy"):
                    if member.file_size > MAX_CAMERA_BYTES:
                        raise InputError(f"{name} is larger than the limit of {MAX_CAMERA_BYTES >> 20} MiB", field)
                    with archive.open(member) as file:
                        found[name] = b"".join(pieces(file))
    except Exception as error:  # zipfile and zlib fail in many ways
        if isinstance(error, InputError) or is_our_trouble(error):
            raise
        raise InputError("not a .npz archive, or it is damaged", field) from None
    return {name: read_npy(content, field) for name, content in found.items()}


def read_npy(data: bytes, field: str) -> np.ndarray:
    """Like np.load, which would allocate whatever the header claims before it noticed a short file."""
    if not check_size(data, field).startswith(npy.MAGIC_PREFIX):
        raise InputError("not a .npy file; save the array with numpy.save", field)
    file = io.BytesIO(data)
    try:
        shape, fortran_order, dtype = read_npy_header(file)
    except ValueError as error:
        raise InputError(str(error), field) from None
    check_dtype(dtype, field)
    promised, present = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
    if promised != present:
        cause = "is cut short" if promised > present else "holds more than one array, or is damaged"
        raise InputError(f"the file {cause}: {present:,} bytes follow a header that describes {dtype} {shape}", field)
    try:
        return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the .npy header is damaged: its shape is {shape}", field) from None
