"""A batch's lines: the HTTP API's fields, with the files that they name in place of uploads."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from worldreel.arguments import data_url
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.trajectory import MAX_CAMERA_BYTES, as_npz, load_trajectory
from worldreel.engine.inputs.walk_file import MAX_WALK_BYTES
from worldreel.server.config import ServerConfig
from worldreel.server.intake.camera_fields import is_path
from worldreel.server.intake.option_fields import IMAGES_FIELDS, WALK_FIELDS, uploaded_walks
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.sources import Sources, decode_data_url
from worldreel.server.intake.unpack import parse_json

MAX_LINE_BYTES = 100 * 2**20
IMAGE = "input_reference"


@dataclasses.dataclass
class Line:
    """Nothing is parsed until it is asked for, so that each line's mistakes are raised where it is checked."""

    number: int
    text: bytes
    folder: Path  # where its paths start
    files_read: list[Path] = dataclasses.field(default_factory=list)  # filled by `request`

    @cached_property
    def fields(self) -> dict[str, Any]:
        if len(self.text) > MAX_LINE_BYTES:
            raise InputError(f"is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
        fields = parse_json(self.text)
        if not isinstance(fields, dict):
            raise InputError('must be one JSON object, such as {"prompt": "a lake"}')
        return {"out": f"{self.number:05}.mp4"} | {name: value for name, value in fields.items() if value is not None}

    @cached_property
    def out(self) -> str:
        name = self.fields["out"]
        plain = isinstance(name, str) and name.isprintable() and "/" not in name and not name.startswith(".")
        if not plain or not 0 < len(name.encode()) <= 200:
            raise InputError("must be a file's name, such as orbit.mp4, with no folder", "out")
        return name

    @cached_property
    def params(self) -> VideoParams:
        params = VideoParams.checked({name: value for name, value in self.fields.items() if name != "out"})
        if unknown := params.unknown():
            raise InputError("is not a field of the HTTP API", unknown[0])
        has_walk = any(getattr(params, field) is not None for field in WALK_FIELDS)
        if params.seed is None and not has_walk:  # a random one would differ after a kill
            params.seed = int(_hash(self.fields)[:8], 16)
        return params

    @cached_property
    def request(self) -> tuple[VideoParams, dict[str, bytes]]:
        """Its fields with no path left among them, and its file parts."""
        params, files = self.params.model_copy(deep=True), {}
        if source := params.image_source():
            field, name = source
            is_data = name.lower().startswith("data:")
            files[IMAGE] = decode_data_url(name, field) if is_data else self._read(name, field, MAX_IMAGE_BYTES)
            setattr(params, field, None)
        for field, limit in ({"intrinsics": MAX_CAMERA_BYTES} | dict.fromkeys(WALK_FIELDS, MAX_WALK_BYTES)).items():
            if is_path(name := getattr(params, field)):
                files[field] = self._read(name, field, limit)
                setattr(params, field, None)
        for field in IMAGES_FIELDS:
            if isinstance(names := getattr(params, field), list):
                setattr(params, field, [self._as_data_url(name, field) for name in names])
        for holder, field in ((params, "trajectory"), (params, "poses"), (params.extra, "action_path")):
            if is_path(name := getattr(holder, field)) and "trajectory" not in files:
                files["trajectory"] = as_npz(load_trajectory(self._path(name, field), files.pop("intrinsics", None)))
                setattr(holder, field, None)
        return params, files

    def with_prompt(self, default: str | None) -> tuple[VideoParams, dict[str, bytes]]:
        """Unlike a request to a server, a line may leave its prompt to the model."""
        params, files = self.request
        if params.prompt is None and not files.keys() & WALK_FIELDS:
            params = params.model_copy(update={"prompt": default})
        return params, files

    def options(self, default_chunk_frames: int) -> RequestOptions:
        """What it asks for, but for its image, whichever way it spelled that."""
        params, files = self.request
        walks = uploaded_walks(files)
        chunk_frames = walks["walk"].origin.preset.chunk_frames if "walk" in walks else default_chunk_frames
        no_server_files = Sources(ServerConfig.model_construct())
        return RequestOptions.checked(**params.options(no_server_files, files, chunk_frames), **walks)

    def digest(self, setup: object) -> str:
        """Of `setup` and of all that the line says, its files' contents included."""
        params, files = self.request
        parts = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        return _hash([setup, self.out, params.model_dump(exclude_defaults=True), parts])[:32]

    def _as_data_url(self, name: Any, field: str) -> Any:
        """Anything but a path is left for the field's own check."""
        return data_url(self._read(name, field, MAX_IMAGE_BYTES)) if is_path(name) else name

    def _path(self, name: str, field: str) -> Path:
        if not name.isprintable() or name.startswith(("http://", "https://")):
            raise InputError("must be the path of a file; a batch fetches nothing", field)
        self.files_read.append(self.folder / os.path.expanduser(name))
        return self.files_read[-1]

    def _read(self, name: str, field: str, limit: int) -> bytes:
        try:
            with self._path(name, field).open("rb") as file:
                return file.read(limit + 1)  # enough to be refused
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}", field) from error


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_lines(file: IO[bytes], folder: Path) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), start=1):
        if b"\0" in text[:100]:
            raise InputError("is not UTF-8 text; save it as UTF-8", "batch")
        if text.removeprefix(b"\xef\xbb\xbf").strip():
            yield Line(number, text, folder)
