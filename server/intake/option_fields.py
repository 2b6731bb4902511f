"""The request options of `engine/inputs/options.py`, as the fields of a client's message."""

import io
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, create_model
from pydantic.fields import FieldInfo

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_PIXELS, count_pixels, read_image
from worldreel.engine.inputs.options import (
    FILE_OPTIONS,
    OPTIONS,
    WIRE_NAMES,
    FileKind,
    file_options,
    is_scalar,
    value_type,
)
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import read_walk
from worldreel.server.intake.message import Message, not_bool
from worldreel.server.intake.sources import decode_data_url
from worldreel.server.intake.unpack import parse_json

MAX_ID_LENGTH = 200
MAX_IMAGES = 16
WALK_FIELDS = file_options(FileKind.WALK)
IMAGES_FIELDS = file_options(FileKind.IMAGES)


def uploaded_walks(files: dict[str, bytes]) -> dict[str, Walk]:
    return {field: read_walk(io.BytesIO(files[field])) for field in WALK_FIELDS if field in files}


def read_images(urls: Any, field: str) -> list[np.ndarray] | str | None:
    """Together they may have as many pixels as one start image, so they need no more memory."""
    if urls is None or urls == "none":
        return urls
    is_list = isinstance(urls, list) and len(urls) <= MAX_IMAGES
    if not is_list or not all(isinstance(url, str) and url.startswith("data:") for url in urls):
        raise InputError('must be a short list of data: URLs, or "none"', field)
    files = [decode_data_url(url, field) for url in urls]
    if sum(map(count_pixels, files)) > MAX_IMAGE_PIXELS:
        raise InputError(f"together the images have more than the limit of {MAX_IMAGE_PIXELS:,} pixels", field)
    return [read_image(file, field) for file in files]


def _json_or_text(value: Any, info: ValidationInfo) -> Any:
    """A form can only carry a list or an object as JSON text. Other text is left as the command line would give it."""
    is_json = isinstance(value, str) and value[:1000].lstrip().startswith(("{", "["))
    return parse_json(value, info.field_name) if is_json else value


def _wire_field(name: str, option: FieldInfo) -> tuple[Any, Any]:
    """Its type and its default, as `create_model` takes them."""
    if FILE_OPTIONS.get(name) is FileKind.WALK:
        how = "Give the id of a clip, a stream or an uploaded walk."
        return str | None, Field(None, max_length=MAX_ID_LENGTH, description=f"{option.description} {how}")
    if FILE_OPTIONS.get(name) is FileKind.TRAJECTORY:
        how = "Give an array of poses, a file's JSON or text, a data: URL, or a path in the server's file root."
        return Any, Field(None, description=f"{option.description} {how}")
    how = " Give a list of data: URLs." if name in IMAGES_FIELDS else ""
    field = Field(option.default, description=f"{option.description}{how}")
    if not is_scalar(option):
        return Annotated[Any, BeforeValidator(_json_or_text)], field
    checks = [*option.metadata, BeforeValidator(not_bool)] if value_type(option) in (int, float) else option.metadata
    return Annotated[option.annotation, *checks] if checks else option.annotation, field


# The start image is missing here, since stock clients have several names for it. `VideoParams` has those.
_FIELDS: dict[str, Any] = {
    WIRE_NAMES[name]: _wire_field(name, option) for name, option in OPTIONS.items() if name != "image"
}
OptionFields: Any = create_model("OptionFields", __base__=Message, **_FIELDS)
