"""Paths in JSON: transforms.json from nerfstudio or Blender, camera_path.json, and plain lists of poses."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.trajectory.arrays import from_parts
from worldreel.engine.inputs.trajectory.checks import (
    Trajectory,
    by_name,
    check_fov,
    make_trajectory,
    numbers,
    one_number,
)

MAX_JSON_VALUES = 1_000_000  # each becomes a Python object many times its size
PictureSize = Callable[[str], tuple[int, int] | None]  # of the picture that a frame names, if it can be found

_NOT_PINHOLES = ("fisheye", "equirect", "omnidirectional", "vr180", "pano", "ortho")


def read_json(data: bytes, picture_size: PictureSize | None) -> Trajectory:
    if data.count(b",") + data.count(b"[") + data.count(b"{") > MAX_JSON_VALUES:
        raise InputError(f"the JSON has more than the limit of {MAX_JSON_VALUES:,} values; use a .npy file", "poses")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error!s:.200})", "poses") from None
    return from_document(document, picture_size)


def from_document(document: Any, picture_size: PictureSize | None = None) -> Trajectory:
    """An array of poses, or the contents of a JSON file."""
    if not isinstance(document, Mapping):
        return make_trajectory(document)
    if "camera_path" in document:
        return _camera_path(document)
    if "poses" in document:
        return from_parts(document)
    if "frames" in document:
        return _transforms(document, picture_size)
    expected = "`frames` (transforms.json), `camera_path` (nerfstudio's viewer) or `poses`"
    raise InputError(f"the JSON object has none of {expected}", "poses")


def _transforms(document: Mapping, picture_size: PictureSize | None) -> Trajectory:
    frames = _entries(document, "frames", "transform_matrix")
    frames = [frames[i] for i in by_name([str(frame.get("file_path", "")) for frame in frames])]
    poses = _from_opengl([frame["transform_matrix"] for frame in frames])
    camera = {**document, **frames[0]}
    _check_pinhole("fisheye" if camera.get("is_fisheye") else camera.get("camera_model"))
    source = "transforms.json in OpenGL axes, in the order of its frames' names"
    given = {
        name: one_number(camera[name], name)
        for name in ("fl_x", "fl_y", "cx", "cy", "w", "h", "camera_angle_x")
        if name in camera
    }
    size = (given["w"], given["h"]) if "w" in given and "h" in given else None
    size = size or (picture_size(str(camera.get("file_path"))) if picture_size else None)
    fov = check_fov(math.degrees(given["camera_angle_x"])) if "camera_angle_x" in given else None
    if size is None and fov is None and "fl_x" in given:
        raise InputError("fl_x is in pixels, so add the pictures' width and height as w and h", "intrinsics")
    if size is None or (fov is None and "fl_x" not in given):
        return make_trajectory(poses, fov=fov, source=source)
    fx = given["fl_x"] if fov is None else given.get("fl_x", focal_length(size[0], fov))
    lens = [fx, given.get("fl_y", fx), given.get("cx", size[0] / 2), given.get("cy", size[1] / 2)]
    return make_trajectory(poses, lens, size, source=source)


def _camera_path(document: Mapping) -> Trajectory:
    _check_pinhole(document.get("camera_type"))
    cameras = _entries(document, "camera_path", "camera_to_world")
    poses = _from_opengl([camera["camera_to_world"] for camera in cameras])
    lens = size = times = None
    if "fov" in cameras[0]:
        if not {"render_width", "render_height"} <= document.keys():
            raise InputError("the fov is vertical, so add render_width and render_height", "intrinsics")
        size = [one_number(document[name], name) for name in ("render_width", "render_height")]
        focal = focal_length(size[1], check_fov(one_number(cameras[0]["fov"], "fov")))
        lens = [focal, focal, size[0] / 2, size[1] / 2]
    if timing := next((name for name in ("fps", "seconds") if name in document), None):
        if (value := one_number(document[timing], timing)) < 1e-6:
            raise InputError("must be above 0", timing)
        times = np.arange(len(cameras)) / (value if timing == "fps" else len(cameras) / value)
    return make_trajectory(poses, lens, size, times=times, source="nerfstudio's camera_path.json")


def focal_length(pixels: float, degrees: float) -> float:
    """At which this many pixels span this angle."""
    return pixels / (2 * math.tan(math.radians(degrees) / 2))


def _entries(document: Mapping, name: str, matrix: str) -> list[Mapping]:
    entries = document[name]
    if not isinstance(entries, list) or not entries:
        raise InputError(f"`{name}` must be a list of one or more objects with a `{matrix}`", "poses")
    for index, entry in enumerate(entries):
        if not isinstance(entry, Mapping) or matrix not in entry:
            raise InputError(f"{name}[{index}] has no `{matrix}`", "poses")
    return entries


def _from_opengl(matrices: list) -> np.ndarray:
    values = numbers(matrices, "poses")
    if values.size not in (12 * len(matrices), 16 * len(matrices)):
        raise InputError("each matrix must be 4x4 or 3x4", "poses")
    poses = values.reshape(len(matrices), -1, 4)
    # A camera that is scaled in Blender keeps its scale in its matrix.
    poses[:, :3, :3] *= [1, -1, -1] / np.maximum(np.linalg.norm(poses[:, :3, :3], axis=1, keepdims=True), 1e-12)
    return poses


def _check_pinhole(model: object) -> None:
    if isinstance(model, str) and any(word in model.lower() for word in _NOT_PINHOLES):
        raise InputError(f"the camera is {model[:40]!r}, and only a perspective camera can be used", "intrinsics")
