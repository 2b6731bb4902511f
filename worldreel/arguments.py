"""What Python callers and the command line give, as a request for an engine or as fields for a server."""

import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES, read_image
from worldreel.engine.inputs.keys import held_keys, parse_actions
from worldreel.engine.inputs.prompt import check_prompt
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.inputs.trajectory import load_trajectory
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.engine.shapes import Size, parse_size

ImageLike = str | PathLike | bytes | np.ndarray | Image.Image
Actions = str | Sequence[str]
FIELD_NAMES = {"shift": "flow_shift", "steps": "num_inference_steps", "frames": "num_frames"}  # over HTTP


class Shot(TypedDict, total=False):
    """The keywords of `generate`, `clip` and `stream`. None is the same as leaving one out."""

    size: str | tuple[int, int] | None
    frames: int | None
    seed: int | None
    actions: Actions | None
    trajectory: str | PathLike | None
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
    return given


def to_request(
    spec: ModelSpec, largest: Size, prompt: str | None, image: ImageLike | None, shot: Shot, endless: bool
) -> Request:
    given = _given(shot)
    preset = PresetOptions.checked(**{name: given.pop(name, None) for name in PresetOptions.model_fields})
    keys = action_list(given.pop("actions", None))
    if "trajectory" in given:
        given["trajectory"] = load_trajectory(Path(given["trajectory"]).expanduser())
    if not isinstance(given.get("walk"), Walk | None):
        given["walk"] = load_walk(Path(given["walk"]).expanduser())
    picture = None if image is None else image_array(image)
    return make_request(spec, largest, prompt=prompt, image=picture, keys=keys, preset=preset, endless=endless, **given)


def to_fields(prompt: str | None, shot: Shot) -> tuple[dict[str, Any], dict[str, bytes]]:
    """A request's fields and file parts. `walk` is left as it was given, for the client to upload."""
    given, files = _given(shot), {}
    if prompt is not None:
        given["prompt"] = check_prompt(prompt)
    if "size" in given:
        given["size"] = str(parse_size(given["size"]))
    if keys := action_list(given.pop("actions", None)):
        given["actions"] = ",".join(entry or "-" for entry in keys)
    if "trajectory" in given:
        for name, array in vars(load_trajectory(Path(given.pop("trajectory")).expanduser())).items():
            np.save(file := io.BytesIO(), array)
            files[name] = file.getvalue()
    return {FIELD_NAMES.get(name, name): value for name, value in given.items()}, files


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


def action_list(actions: Actions | None) -> list[str]:
    """One entry of held keys for each latent frame."""
    if isinstance(actions, str):
        return parse_actions(actions)
    return [held_keys(entry, "actions") for entry in actions or ()]
