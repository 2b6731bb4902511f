"""Paths in numpy's files: a plain .npy, ViPE's .npz, and the .npz in which a client sends a path that it has read."""

import io
import math
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib import format as npy

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import poses_at
from worldreel.engine.inputs.trajectory.checks import (
    INTRINSICS_SIZE,
    MAX_CAMERA_BYTES,
    Trajectory,
    check_count,
    check_dtype,
    check_size,
    make_trajectory,
    numbers,
)

NPZ_PREFIX = b"PK"
PARTS = ("poses", "intrinsics", "size", "fov", "times")  # of our own form, in an archive or in JSON


def from_parts(parts: Mapping[str, Any]) -> Trajectory:
    return make_trajectory(**{name: parts[name] for name in PARTS if name in parts})


def as_npz(path: Trajectory) -> bytes:
    parts: dict[str, Any] = {name: value for name in PARTS if (value := getattr(path, name)) is not None}
    parts |= {"poses": path.poses[:, :3], "source": np.frombuffer(path.source.encode(), np.uint8)}
    if path.size and path.intrinsics is not None:
        parts["intrinsics"] = path.intrinsics * np.tile(np.divide(path.size, INTRINSICS_SIZE), 2)
    np.savez(file := io.BytesIO(), **parts)
    return file.getvalue()


def read_npz(data: bytes, lens: bytes | None) -> Trajectory:
    arrays = _members(data, "poses")
    if "data" in arrays and "inds" in arrays:
        return _vipe(arrays["data"], arrays["inds"], lens)
    if "poses" not in arrays:
        expected = "it holds neither `poses` nor ViPE's `data` and `inds`; save one array with numpy.save"
        raise InputError(f"this is an archive (.npz or torch.save), and {expected}", "poses")
    source = arrays.get("source", np.empty(0)).tobytes()[:200].decode(errors="replace")
    path = replace(from_parts(arrays), source=source)
    return path if lens is None else path.with_lens(read_npy(lens, "intrinsics"))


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
    path = make_trajectory(poses, lens, size, times=frames, source="ViPE, in the order of its frame numbers")
    assert path.times is not None
    check_count(count := int(path.times[-1]) + 1)
    places = np.interp(np.arange(count), path.times, np.arange(len(path.times)))
    return replace(path, poses=poses_at(path.poses, places), times=None)


def _members(data: bytes, field: str) -> dict[str, np.ndarray]:
    found = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in (*PARTS, "source", "data", "inds"):
                member = archive.NameToInfo.get(f"{name}.npy")
                # The other methods unpack a whole block, however little is asked for.
                if member and member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    with archive.open(member) as file:
                        found[name] = file.read(MAX_CAMERA_BYTES + 1)
    except Exception:  # zipfile and zlib fail in many ways
        raise InputError("not a .npz archive, or it is damaged", field) from None
    return {name: read_npy(content, field) for name, content in found.items()}


def read_npy(data: bytes, field: str) -> np.ndarray:
    """Like np.load, which would allocate whatever the header claims before it noticed a short file."""
    if not check_size(data, field).startswith(npy.MAGIC_PREFIX):
        raise InputError("not a .npy file; save the array with numpy.save", field)
    file = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
    except Exception:  # the header is Python source, and its parser fails in many ways
        raise InputError("the .npy header is damaged", field) from None
    check_dtype(dtype, field)
    promised, present = math.prod(shape) * dtype.itemsize, len(data) - file.tell()
    if promised != present:
        cause = "is cut short" if promised > present else "holds more than one array, or is damaged"
        raise InputError(f"the file {cause}: {present:,} bytes follow a header that describes {dtype} {shape}", field)
    try:
        return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the .npy header is damaged: its shape is {shape}", field) from None
