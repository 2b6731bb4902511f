"""The fields that start a clip or a stream: our request options, and the other spellings that stock clients use."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.keys import parse_chunk_script
from worldreel.engine.inputs.options import FILE_OPTIONS, WIRE_NAMES
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.inputs.timing import frames_of
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import parse_size
from worldreel.server.config import ServerConfig
from worldreel.server.intake.camera_fields import read_path
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.option_fields import IMAGES_FIELDS, OptionFields, read_images
from worldreel.server.intake.peer_fields import PeerFields
from worldreel.server.intake.sources import Sources
from worldreel.server.intake.unpack import parse_json

MAX_SIDE = 4096  # H.264 and WebP have limits of their own, which a narrow strip could pass
MAX_STREAM_FRAMES = 10**9
CHUNK_SCRIPT, ACTION_PATH = "extra_params.camera_action_script", "extra_params.action_path"


def _from_text(value: Any, info: ValidationInfo) -> Any:
    """A form can only carry an object as JSON text."""
    return parse_json(value, info.field_name) if isinstance(value, str) else value


class ImageReference(Message):
    image_url: str = Field(description="A data: URL, or a URL or path that the server allows.")


class ExtraParams(Message):
    camera_action_script: Any = Field(default=None, description="Keys, nested as [chunk][latent frame][key].")
    action_path: str | None = Field(default=None, description="A camera file or folder in the server's file root.")
    flow_shift: Number | None = None


class VideoParams(PeerFields, OptionFields):
    width: Integer | None = Field(None, ge=16, lt=10**6)
    height: Integer | None = Field(None, ge=16, lt=10**6)
    image_reference: Annotated[ImageReference | None, BeforeValidator(_from_text)] = None
    input_reference: ImageReference | None = None
    reference_url: str | None = Field(None, description="The start image, as a URL or path.")
    poses: Any = Field(None, description="The same as trajectory.")
    intrinsics: Any = Field(None, description="The path's lens: [fx, fy, cx, cy], in pixels of an 832x480 image.")
    extra_params: Annotated[ExtraParams | None, BeforeValidator(_from_text)] = None
    extra_body: Annotated[ExtraParams | None, BeforeValidator(_from_text)] = None

    @property
    def extra(self) -> ExtraParams:
        given = _only_one({"extra_params": self.extra_params, "extra_body": self.extra_body})
        return given[1] if given else ExtraParams()

    def image_source(self) -> tuple[str, str] | None:
        """The field that names an image by URL or path, and its value."""
        references = {"input_reference": self.input_reference, "image_reference": self.image_reference}
        named = {field: reference.image_url for field, reference in references.items() if reference}
        return _only_one(named | {"reference_url": self.reference_url})

    def to_request(
        self,
        config: ServerConfig,
        spec: ModelSpec,
        files: dict[str, bytes],
        image_field: str,
        endless: bool,
        walks: dict[str, Walk],
    ) -> Request:
        """`walks` are those that its fields name, by field. Slow for a large image: call it off the event loop."""
        self.check_peer_fields(config, spec)
        if self.prompt is None and self.prompts is None and not walks:
            raise InputError("is required", "prompt")
        preset = walks["walk"].origin.preset if "walk" in walks else spec.preset
        options = self.options(Sources(config), files, preset.chunk_frames) | walks
        self._check_length(config, open_ended=endless and "trajectory" not in options)
        if image_field in files:
            options["image"] = read_image(files[image_field], image_field)
        try:
            request = make_request(spec, config.largest, endless=endless, image_field=image_field, **options)
        except InputError as error:
            raise InputError(error.reason, WIRE_NAMES.get(error.field or "", error.field)) from None
        longest = max(MAX_SIDE, *config.largest)
        if max(request.size) > longest:
            field = "size" if max(request.origin.size) > longest else "upscale"
            raise InputError(f"{request.size} has a longer side than the limit, {longest}", field)
        return replace(request, warnings=(*request.warnings, *(f"unknown field {name}" for name in self.unknown())))

    def options(self, sources: Sources, files: dict[str, bytes], default_chunk_frames: int) -> dict[str, Any]:
        """The fields of `RequestOptions` but the start image and the walks, whichever way the client spelled them."""
        options = {name: getattr(self, field) for name, field in WIRE_NAMES.items() if name not in FILE_OPTIONS}
        options |= {name: read_images(getattr(self, name), name) for name in IMAGES_FIELDS}
        options |= {"size": self._size(), "shift": self._shift(), "upscale": self.upscale_factor()}
        return options | self._camera(sources, files, self.chunk_frames or default_chunk_frames)

    def upscale_factor(self) -> int:
        if self.peer_upscale and self.upscale not in (1, self.peer_upscale):
            raise InputError(f"disagrees with enable_upscaling, which asks for {self.peer_upscale}", "upscale")
        return self.peer_upscale or self.upscale

    def _size(self) -> str | None:
        if self.width is None and self.height is None:
            return self.size
        if self.width is None or self.height is None:
            raise InputError("width and height go together", "width" if self.width is None else "height")
        if self.size is not None and parse_size(self.size) != (self.width, self.height):
            raise InputError(f"is {parse_size(self.size)}, which disagrees with width and height", "size")
        return str(parse_size((self.width, self.height), "width" if self.width % 16 else "height"))

    def _shift(self) -> float | None:
        if self.extra.flow_shift is None:
            return self.flow_shift
        if self.flow_shift not in (None, self.extra.flow_shift):
            raise InputError("disagrees with the same field in extra_params", "flow_shift")
        return self.extra.flow_shift

    def _camera(self, sources: Sources, files: dict[str, bytes], chunk_frames: int) -> dict[str, Any]:
        """`actions` or `trajectory`, from the one field or file that moves the camera."""
        scripts = {"actions": self.actions, CHUNK_SCRIPT: self.extra.camera_action_script}
        paths = {ACTION_PATH: self.extra.action_path}
        paths |= {name: self._field_or_file(name, files) for name in ("trajectory", "poses")}
        lens = self._field_or_file("intrinsics", files)
        field, value = _only_one(scripts | paths) or ("actions", None)
        if field in paths:
            return {"trajectory": read_path(value, lens, field, sources)}
        if lens is not None:
            raise InputError("is missing: intrinsics are the lens of a path; for keys, give fov", "poses")
        return {"actions": parse_chunk_script(value, chunk_frames, field) if field == CHUNK_SCRIPT else value}

    def _field_or_file(self, name: str, files: dict[str, bytes]) -> Any:
        if name in files and getattr(self, name) is not None:
            raise InputError("was sent twice", name)
        return files.get(name, getattr(self, name))

    def _check_length(self, config: ServerConfig, open_ended: bool) -> None:
        """A stream holds nothing for the frames to come, unless it follows a path, so it may be far longer."""
        if self.num_frames is not None and self.num_frames > MAX_STREAM_FRAMES:
            raise InputError(f"must be at most {MAX_STREAM_FRAMES:,}", "num_frames")
        frames = self.num_frames or (self.seconds and frames_of(self.seconds, self.fps))
        if frames and frames > config.max_frames and not open_ended:
            field = "num_frames" if self.num_frames else "seconds"
            raise InputError(f"{frames} frames is over the limit of {config.max_frames} (--max-frames)", field)


def _only_one(options: dict[str, Any]) -> tuple[str, Any] | None:
    given = [(field, value) for field, value in options.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"cannot be given together with {given[0][0]}", given[1][0])
    return given[0] if given else None
