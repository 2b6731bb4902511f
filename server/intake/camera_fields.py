"""The fields and file parts that give a camera path."""

from typing import Any

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.trajectory import Trajectory, from_document, load_trajectory, read_trajectory, renamed
from worldreel.server.intake.sources import Sources, decode_data_url
from worldreel.server.intake.unpack import parse_json


def is_path(value: Any) -> bool:
    """Text is a file's name, unless it is the file itself."""
    return isinstance(value, str) and "\n" not in value and not value.lstrip().startswith(("[", "{", "data:"))


def read_path(value: Any, lens: Any, field: str, sources: Sources) -> Trajectory:
    """`value` and `lens` are each an uploaded file's bytes, or a field."""
    lens_file = lens if isinstance(lens, bytes) else None
    if lens_file is not None and not isinstance(value, bytes | str):
        raise InputError(f"as a file, it goes with a file in {field}; send [fx, fy, cx, cy]", "intrinsics")
    if is_path(lens):
        raise InputError("must be [fx, fy, cx, cy], or a file (with curl, put @ before its path)", "intrinsics")
    try:
        if is_path(value):
            path = load_trajectory(
                sources.path(value, field), lens_file, lambda file: _guard(sources, str(file), field)
            )
        elif isinstance(value, bytes | str):
            path = read_trajectory(value if isinstance(value, bytes) else _contents(value), lens_file)
        else:
            path = from_document(value)
    except InputError as error:
        raise renamed(error, field) from None
    if lens is None or lens_file is not None:
        return path
    return path.with_lens(parse_json(lens, "intrinsics") if isinstance(lens, str) else lens)


def _guard(sources: Sources, name: str, field: str) -> None:
    """Any file of a folder may be a link that leads out of the root, whose own place is not told."""
    try:
        sources.path(name, field)
    except InputError:
        raise InputError("it holds a file that is not in the server's file root", field) from None


def _contents(text: str) -> bytes:
    return decode_data_url(text, "poses") if text.startswith("data:") else text.encode(errors="replace")
