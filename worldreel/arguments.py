"""What Python callers and the command line give, as a request for an engine or as fields for a server."""

import base64
import io
import json
import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES, read_image
from worldreel.engine.inputs.keys import parse_actions, parse_entry
from worldreel.engine.inputs.prompt import check_prompt
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.inputs.timing import DEFAULT_FPS, MAX_FPS, parse_prompts
from worldreel.engine.inputs.trajectory import Trajectory, as_npz, from_document, load_trajectory, renamed
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.engine.shapes import Size, parse_size

log = logging.getLogger("worldreel")

ImageLike = str | PathLike | bytes | np.ndarray | Image.Image
Actions = str | Sequence[str]
TrajectoryLike = str | PathLike | ArrayLike | Mapping[str, Any]
Prompts = Mapping[Any, str] | Sequence[Any]
FIELD_NAMES = {"shift": "flow_shift", "steps": "num_inference_steps", "frames": "num_frames"}  # over HTTP


class Shot(TypedDict, total=False):
    """The keywords of `generate`, `clip` and `stream`. None is the same as leaving one out."""

    size: str | tuple[int, int] | None
    frames: int | None
    seconds: float | None
    seed: int | None
    prompts: Prompts | None  # by their time in seconds
    fit: str | None
    fov: float | None
    actions: Actions | None
    trajectory: TrajectoryLike | None
    speed: float | None
    scale: float | None
    walk: str | PathLike | Walk | None
    at: int | None
    sink: int | None
    window: int | None
    chunk_frames: int | None
    shift: float | None
    flow_shift: float | None  # the same, as the routes name it
    steps: int | None


def _given(shot: Shot) -> dict[str, Any]:
    if unknown := shot.keys() - Shot.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    given: dict[str, Any] = {name: value for name, value in shot.items() if value is not None}
    if "flow_shift" in given and given.setdefault("shift", shift := given.pop("flow_shift")) != shift:
        raise InputError("disagrees with shift", "flow_shift")
    if "trajectory" in given:
        given["trajectory"] = _trajectory(given["trajectory"])
    if not isinstance(given.get("actions", ""), str):
        given["keys"] = [parse_entry(entry, "actions") for entry in given.pop("actions")]
    return given


def _trajectory(value: TrajectoryLike) -> Trajectory:
    if isinstance(value, str | PathLike):
        path = load_trajectory(Path(value).expanduser())
    else:
        try:
            path = from_document(value)
        except InputError as error:
            raise renamed(error, "trajectory") from None
    if taken_for := path.describe():
        log.warning("trajectory: read as %s", taken_for)
    return path


def to_request(
    spec: ModelSpec,
    largest: Size,
    prompt: str | None,
    image: ImageLike | None,
    shot: Shot,
    endless: bool,
    fps: int = DEFAULT_FPS,
) -> Request:
    given = _given(shot)
    preset = PresetOptions.checked(**{name: given.pop(name, None) for name in PresetOptions.model_fields})
    if not isinstance(given.get("walk"), Walk | None):
        given["walk"] = load_walk(Path(given["walk"]).expanduser())
    picture = None if image is None else image_array(image)
    return make_request(spec, largest, prompt=prompt, image=picture, preset=preset, endless=endless, fps=fps, **given)


def request_fields(prompt: str | None, shot: Shot) -> dict[str, Any]:
    """For a server. `walk` is left as it was given, for the client to upload."""
    given = _given(shot)
    if prompt is not None:
        given["prompt"] = check_prompt(prompt)
    if "size" in given:
        given["size"] = str(parse_size(given["size"]))
    if keys := given.pop("keys", None):
        given["actions"] = ",".join(entry or "-" for entry in keys)
    elif "actions" in given:
        parse_actions(given["actions"], fps=MAX_FPS)  # a mistake shows before anything is uploaded
    if "prompts" in given:
        given["prompts"] = json.dumps(parse_prompts(given["prompts"]))
    if "trajectory" in given:  # as a field, which a stream's first message can carry too
        given["trajectory"] = f"data:;base64,{base64.b64encode(as_npz(given['trajectory'])).decode()}"
    return {FIELD_NAMES.get(name, name): value for name, value in given.items()}


def image_bytes(image: ImageLike) -> bytes:
    """An image file's bytes."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image_array(image))
    if isinstance(image, Image.Image):  # TIFF holds every mode, with the orientation and the colour profile
        file = io.BytesIO()
        kept = image.convert("RGBA") if "transparency" in image.info else image
        orientation = Image.Exif()
        orientation[0x0112] = image.getexif().get(0x0112, 1)
        kept.save(file, "TIFF", compression="tiff_lzw", exif=orientation, icc_profile=image.info.get("icc_profile"))
        return file.getvalue()
    if isinstance(image, bytes):
        return image
    try:
        with Path(image).expanduser().open("rb") as opened:
            return opened.read(MAX_IMAGE_BYTES + 1)  # enough to be refused
    except OSError as error:
        raise InputError(f"cannot read {image}: {error.strerror}", "image") from error


def image_array(image: ImageLike) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        return read_image(image_bytes(image))
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"an array must be uint8 (H, W, 3), not {image.dtype} {image.shape}", "image")
    return image
