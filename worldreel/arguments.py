"""Keywords from Python and the command line, as a request for an engine or as fields for a server."""

import base64
import io
import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES, read_image
from worldreel.engine.inputs.keys import parse_actions
from worldreel.engine.inputs.options import (
    FILE_OPTIONS,
    FORK_OPTIONS,
    OPTIONS,
    WIRE_NAMES,
    FileKind,
    RequestOptions,
    is_scalar,
)
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.inputs.timing import MAX_FPS
from worldreel.engine.inputs.trajectory import Trajectory, as_npz, from_document, load_trajectory, renamed
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.engine.shapes import Size

log = logging.getLogger("worldreel")

ImageLike = str | PathLike | bytes | np.ndarray | Image.Image
TrajectoryLike = str | PathLike | ArrayLike | Mapping[str, Any]
WalkLike = str | PathLike | Walk
Keywords = Mapping[str, Any]  # by the names of `RequestOptions`, with files as the types above


def to_request(spec: ModelSpec, largest: Size, keywords: Keywords, endless: bool) -> Request:
    readers: dict[FileKind, Callable] = {
        FileKind.IMAGE: image_array,
        FileKind.IMAGES: partial(_each_image, image_array),
        FileKind.TRAJECTORY: _trajectory,
        FileKind.WALK: as_walk,
    }
    values, files = _split(keywords)
    values |= _convert(files, readers)
    return make_request(spec, largest, endless=endless, **values)


def request_fields(keywords: Keywords, upload_walk: Callable[[WalkLike], str]) -> dict[str, Any]:
    """Fields that a form and a stream's first message can both carry. The start image is sent apart from them."""
    values, files = _split(keywords)
    options = RequestOptions.checked(**values)
    if options.actions is not None:
        parse_actions(options.actions, fps=MAX_FPS)  # a mistake shows before anything is uploaded
    fields: dict[str, Any] = {"fps": options.fps}
    for name, value in options.given().items():
        fields[name] = value if is_scalar(OPTIONS[name]) else json.dumps(value)
    senders: dict[FileKind, Callable] = {
        FileKind.IMAGES: _images_as_text,
        FileKind.TRAJECTORY: lambda path: data_url(as_npz(_trajectory(path))),
        FileKind.WALK: upload_walk,
    }
    fields |= _convert(files, senders)
    return {WIRE_NAMES[name]: value for name, value in fields.items()}


def fork_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a stream's first fields that its forks inherit."""
    inherited = {WIRE_NAMES[name] for name in FORK_OPTIONS}
    return {name: value for name, value in fields.items() if name in inherited}


def data_url(data: bytes) -> str:
    return f"data:;base64,{base64.b64encode(data).decode()}"


def _split(keywords: Keywords) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain values that were given, and the files. None is the same as leaving a keyword out."""
    if unknown := keywords.keys() - {*OPTIONS, "flow_shift"}:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    values = {name: value for name, value in keywords.items() if value is not None}
    if "flow_shift" in values:  # the APIs' name for it, which Python takes too
        shift = values.pop("flow_shift")
        if values.setdefault("shift", shift) != shift:
            raise InputError("disagrees with shift", "flow_shift")
    files = {name: values.pop(name) for name in FILE_OPTIONS if name in values}
    return values, files


def _convert(files: dict[str, Any], converters: dict[FileKind, Callable]) -> dict[str, Any]:
    converted = {}
    for name, file in files.items():
        kind = FILE_OPTIONS[name]
        try:
            converted[name] = converters[kind](file)
        except InputError as error:
            # A reader blames its kind of file, such as "walk", and this option may have another name.
            raise InputError(error.reason, name if error.field in (None, "image", "walk") else error.field) from None
    return converted


def _each_image(convert: Callable[[ImageLike], Any], images: Any) -> list[Any] | str:
    pictures = list(images) if isinstance(images, list | tuple) else [images]
    is_none = len(pictures) == 1 and isinstance(pictures[0], str) and pictures[0] == "none"
    return "none" if is_none else [convert(picture) for picture in pictures]


def _images_as_text(images: Any) -> str:
    urls = _each_image(lambda image: data_url(image_bytes(image)), images)
    return urls if isinstance(urls, str) else json.dumps(urls)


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


def as_walk(value: WalkLike) -> Walk:
    return value if isinstance(value, Walk) else load_walk(Path(value).expanduser())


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
