"""Paths in JSON: those of nerfstudio, Blender and 3D Gaussian Splatting, and plain lists of poses."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import rigid
from worldreel.engine.inputs.trajectory.arrays import from_parts
from worldreel.engine.inputs.trajectory.checks import (
    OPENGL_AXES,
    Trajectory,
    check_count,
    check_fov,
    make_trajectory,
    numbers,
    one_number,
    taken_for,
)
from worldreel.engine.inputs.trajectory.names import in_name_order

MAX_JSON_VALUES = 1_000_000  # each becomes a Python object many times its size
PictureSize = Callable[[str], tuple[int, int] | None]  # of the picture that a frame names, if it can be found

_NOT_PINHOLES = ("fisheye", "equirect", "omnidirectional", "vr180", "pano", "ortho")


def read_json(data: bytes, picture_size: PictureSize | None) -> Trajectory:
    if data.count(b",") + data.count(b"[") + data.count(b"{") > MAX_JSON_VALUES:
        raise InputError(f"the JSON has more than the limit of {MAX_JSON_VALUES:,} values; use a .npy file", "poses")
    try:
        document = json.loads(data)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON, at line {error.lineno}, column {error.colno}", "poses") from None
    except UnicodeDecodeError:
        raise InputError("not valid JSON: save it as UTF-8", "poses") from None
    except (ValueError, RecursionError):
        raise InputError("not valid JSON: it is nested too deeply, or a number is too long", "poses") from None
    return from_document(document, picture_size)


def from_document(document: Any, picture_size: PictureSize | None = None) -> Trajectory:
    """An array of poses, or the contents of a JSON file."""
    if isinstance(document, list) and document and isinstance(document[0], Mapping):
        return _camera_list(document)
    if not isinstance(document, Mapping):
        return make_trajectory(document)
    if "camera_path" in document:
        with taken_for("nerfstudio's camera_path.json"):
            return _camera_path(document)
    if "poses" in document:
        return from_parts(document)
    if "frames" in document:
        with taken_for("transforms.json"):
            return _transforms(document, picture_size)
    expected = "`frames` (transforms.json), `camera_path` (nerfstudio's viewer) or `poses`"
    raise InputError(f"the JSON object has none of {expected}", "poses")


def _camera_list(cameras: list) -> Trajectory:
    if "transform" in cameras[0]:
        with taken_for(source := "a list from ns-export cameras"):
            cameras, doubts = _by_name(_entries(cameras, "cameras", "transform"), "file_path")
            poses = _from_opengl([camera["transform"] for camera in cameras])
            return make_trajectory(poses, source=f"{source}, in the order of its frames' names", doubts=doubts)
    if "position" in cameras[0] and "rotation" in cameras[0]:
        with taken_for("3DGS's cameras.json"):
            return _gaussian_splatting(cameras)
    expected = "`transform` (ns-export cameras) nor `position` and `rotation` (3DGS's cameras.json)"
    raise InputError(f"the objects in the JSON list have neither {expected}", "poses")


def _gaussian_splatting(cameras: list) -> Trajectory:
    """Camera to world, in OpenCV's axes."""
    cameras, doubts = _by_name(_entries(cameras, "cameras", "position", "rotation"), "img_name")
    rotations = numbers([camera["rotation"] for camera in cameras], "poses")
    positions = numbers([camera["position"] for camera in cameras], "poses")
    if (rotations.size, positions.size) != (9 * len(cameras), 3 * len(cameras)):
        raise InputError("each rotation must be a 3x3 matrix, and each position three numbers", "poses")
    lens = size = None
    if all(name in cameras[0] for name in ("fx", "fy", "width", "height")):
        fx, fy, *size = (one_number(cameras[0][name], name) for name in ("fx", "fy", "width", "height"))
        lens = [fx, fy, size[0] / 2, size[1] / 2]
    poses = rigid(rotations.reshape(-1, 3, 3), positions.reshape(-1, 3))
    source = "3DGS's cameras.json, in the order of its images' names"
    return make_trajectory(poses, lens, size, source=source, doubts=doubts)


def _transforms(document: Mapping, picture_size: PictureSize | None) -> Trajectory:
    frames, doubts = _by_name(_entries(document["frames"], "frames", "transform_matrix"), "file_path")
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
        return make_trajectory(poses, fov=fov, source=source, doubts=doubts)
    fx = given["fl_x"] if fov is None else given.get("fl_x", focal_length(size[0], fov))
    lens = [fx, given.get("fl_y", fx), given.get("cx", size[0] / 2), given.get("cy", size[1] / 2)]
    return make_trajectory(poses, lens, size, source=source, doubts=doubts)


def _camera_path(document: Mapping) -> Trajectory:
    _check_pinhole(document.get("camera_type"))
    cameras = _entries(document["camera_path"], "camera_path", "camera_to_world")
    poses = _from_opengl([camera["camera_to_world"] for camera in cameras])
    lens = size = None
    if "fov" in cameras[0]:
        if not {"render_width", "render_height"} <= document.keys():
            raise InputError("the fov is vertical, so add render_width and render_height", "intrinsics")
        size = [one_number(document[name], name) for name in ("render_width", "render_height")]
        focal = focal_length(size[1], check_fov(one_number(cameras[0]["fov"], "fov")))
        lens = [focal, focal, size[0] / 2, size[1] / 2]
    fps, doubts = _playback_rate(document, len(cameras))
    times = None if fps is None else np.arange(len(cameras)) / fps
    return make_trajectory(poses, lens, size, times=times, source="nerfstudio's camera_path.json", doubts=doubts)


def _playback_rate(document: Mapping, count: int) -> tuple[float | None, list[str]]:
    """ns-render plays the poses over `seconds`, and never reads `fps`. The viewer writes the two so that they agree."""
    given = {name: one_number(document[name], name) for name in ("fps", "seconds") if name in document}
    for name, value in given.items():
        if value < 1e-6:
            raise InputError("must be above 0", name)
    fps, seconds = given.get("fps"), given.get("seconds")
    if seconds is None or (fps and abs(fps * seconds - count) <= 1):
        return fps, []
    taken = f"the path's seconds and fps disagree, and it lasts its {seconds:g} seconds, as in ns-render"
    return count / seconds, [f"{taken}; to go by fps, remove seconds"] if fps else []


def focal_length(pixels: float, degrees: float) -> float:
    """At which this many pixels span this angle."""
    return pixels / (2 * math.tan(math.radians(degrees) / 2))


def _entries(entries: object, name: str, *keys: str) -> list[Mapping]:
    if not isinstance(entries, list) or not entries:
        raise InputError(f"`{name}` must be a list of one or more objects with a `{keys[0]}`", "poses")
    check_count(len(entries))
    for index, entry in enumerate(entries):
        for key in keys:
            if not isinstance(entry, Mapping) or key not in entry:
                raise InputError(f"{name}[{index}] has no `{key}`", "poses")
    return entries


def _by_name(entries: list[Mapping], key: str) -> tuple[list[Mapping], list[str]]:
    order, doubts = in_name_order([str(entry.get(key, "")) for entry in entries])
    return [entries[index] for index in order], doubts


def _from_opengl(matrices: list) -> np.ndarray:
    values = numbers(matrices, "poses")
    if values.size not in (12 * len(matrices), 16 * len(matrices)):
        raise InputError("each matrix must be 4x4 or 3x4", "poses")
    poses = values.reshape(len(matrices), -1, 4)
    # A camera that is scaled in Blender keeps its scale in its matrix.
    poses[:, :3, :3] *= OPENGL_AXES / np.maximum(np.linalg.norm(poses[:, :3, :3], axis=1, keepdims=True), 1e-12)
    return poses


def _check_pinhole(model: object) -> None:
    if isinstance(model, str) and any(word in model.lower() for word in _NOT_PINHOLES):
        raise InputError(f"the camera is {model[:40]!r}, and only a perspective camera can be used", "intrinsics")
