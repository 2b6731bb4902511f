"""The fields that start a clip or a stream, under all the names that stock clients use, and the request they mean."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.course import MAX_SPEED
from worldreel.engine.inputs.framing import Fit
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.keys import parse_chunk_script
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.inputs.timing import DEFAULT_FPS, MAX_FPS, MAX_SECONDS, frames_of
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import Size, parse_size
from worldreel.server.config import ServerConfig
from worldreel.server.intake.camera_fields import read_path
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.peer_fields import PeerFields
from worldreel.server.intake.sources import Sources
from worldreel.server.intake.unpack import parse_json

FIELD_NAMES = {"shift": "flow_shift", "steps": "num_inference_steps"}  # of the preset's options
MAX_SIDE = 4096  # H.264 and WebP have limits of their own, which a narrow strip could pass


def _from_text(value: Any, info: ValidationInfo) -> Any:
    """A form can only carry an object as JSON text."""
    return parse_json(value, info.field_name) if isinstance(value, str) else value


def _prompts(value: Any, info: ValidationInfo) -> Any:
    """One prompt may come as it is typed on the command line."""
    return _from_text(value, info) if isinstance(value, str) and value[:1000].lstrip()[:1] in ("{", "[") else value


class ImageReference(Message):
    image_url: str = Field(description="A data: URL, or a URL or path that the server allows.")


class ExtraParams(Message):
    camera_action_script: Any = Field(default=None, description="Keys, nested as [chunk][latent frame][key].")
    action_path: str | None = Field(default=None, description="A camera file or folder in the server's file root.")
    flow_shift: Number | None = None


class VideoParams(PeerFields):
    prompt: str | None = Field(None, description="What the video shows. Required, unless there is a walk.")
    prompts: Annotated[Any, BeforeValidator(_prompts)] = Field(
        None, description='Later prompts by their time, such as {"5s": "night"}. The reply gives their frames.'
    )
    size: str | None = Field(None, description="WIDTHxHEIGHT, in multiples of 16.")
    width: Integer | None = Field(None, ge=16, lt=10**6)
    height: Integer | None = Field(None, ge=16, lt=10**6)
    num_frames: Integer | None = Field(None, ge=1, le=10**9, description="The length. It wins over seconds.")
    seconds: Number | None = Field(None, gt=0, le=MAX_SECONDS, description="The length, at fps.")
    fps: Integer = Field(DEFAULT_FPS, ge=1, le=MAX_FPS, description="The playback rate, by which all seconds count.")
    seed: Integer | None = Field(None, description="Random unless given.")
    image_reference: Annotated[ImageReference | None, BeforeValidator(_from_text)] = None
    input_reference: ImageReference | None = None
    reference_url: str | None = Field(None, description="The start image, as a URL or path.")
    fit: Fit | None = Field(None, description="How the start image fills the video. It is stretched unless given.")
    actions: str | None = Field(None, description='A key script, such as "w*6,d+j:0.5*2s".')
    trajectory: Any = Field(
        None,
        description="A camera path: an array of poses, a camera file's JSON or text, a data: URL, or a path in the "
        "server's file root.",
    )
    poses: Any = Field(None, description="The same as trajectory.")
    intrinsics: Any = Field(None, description="The path's lens: [fx, fy, cx, cy], in pixels of an 832x480 image.")
    fov: Number | None = Field(None, description="The horizontal field of view, from 5 to 170 degrees.")
    speed: Number | None = Field(None, gt=0, le=MAX_SPEED, description="Multiplies how far the camera travels.")
    scale: Number | None = Field(None, ge=0, description="Key steps for each unit of the path.")
    extra_params: Annotated[ExtraParams | None, BeforeValidator(_from_text)] = None
    extra_body: Annotated[ExtraParams | None, BeforeValidator(_from_text)] = None
    walk: str | None = Field(None, max_length=200, description="The id of a clip or stream to go on from.")
    at: Integer | None = Field(None, ge=0, description="How many of the walk's chunks to keep.")
    sink: Integer | None = Field(None, description="Latent frames from the start that are never evicted.")
    window: Integer | None = Field(None, description="Latent frames visible, up to the server's own.")
    chunk_frames: Integer | None = Field(None, description="Latent frames in a chunk, up to the server's own.")
    flow_shift: Number | None = Field(None, description="The schedule's shift.")
    num_inference_steps: Integer | None = Field(None, description="Denoising steps, up to the model's own.")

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
        walk: Walk | None = None,
    ) -> Request:
        """Slow for a large image: call it off the event loop."""
        self.check_peer_fields(config, spec)
        if self.prompt is None and self.prompts is None and walk is None:
            raise InputError("is required", "prompt")
        preset = self._preset(spec)
        chunk_frames = preset.chunk_frames or (walk.origin if walk else spec).preset.chunk_frames
        direction, size = self.direction(Sources(config), files, chunk_frames), self.chosen_size()
        frames = self.num_frames or (self.seconds and frames_of(self.seconds, self.fps))
        if frames and frames > config.max_frames and (not endless or "trajectory" in direction):
            field = "num_frames" if self.num_frames else "seconds"
            raise InputError(f"{frames} frames is over the limit of {config.max_frames} (--max-frames)", field)
        image = read_image(files[image_field], image_field) if image_field in files else None
        request = make_request(
            spec,
            config.largest,
            prompt=self.prompt,
            image=image,
            size=size,
            seed=self.seed,
            fit=self.fit,
            fov=self.fov,
            preset=preset,
            walk=walk,
            at=self.at,
            endless=endless,
            image_field=image_field,
            **direction,
        )
        if max(request.size) > (longest := max(MAX_SIDE, *config.largest)):
            raise InputError(f"{request.size} has a longer side than the limit, {longest}", "size")
        return replace(request, warnings=(*request.warnings, *(f"unknown field {name}" for name in self.unknown())))

    def direction(self, sources: Sources, files: dict[str, bytes], chunk_frames: int) -> dict[str, Any]:
        """The fields of a `Direction`."""
        given = {name: getattr(self, name) for name in ("seconds", "fps", "actions", "speed", "scale", "prompts")}
        given["frames"] = self.num_frames
        parts = {name: getattr(self, name) for name in ("trajectory", "poses", "intrinsics")}
        for name in parts.keys() & files.keys():
            if parts[name] is not None:
                raise InputError("was sent twice", name)
            parts[name] = files[name]
        lens, script = parts.pop("intrinsics"), "extra_params.camera_action_script"
        cameras = {"actions": self.actions, script: self.extra.camera_action_script}
        field, value = _only_one(cameras | {"extra_params.action_path": self.extra.action_path} | parts) or ("", None)
        if field and field not in cameras:
            given["trajectory"] = read_path(value, lens, field, sources)
        elif lens is not None:
            raise InputError("is missing: intrinsics are the lens of a path; for keys, give fov", "poses")
        elif field == script:
            given["keys"] = parse_chunk_script(value, chunk_frames, script)
        return given

    @property
    def extra(self) -> ExtraParams:
        return (_only_one({"extra_params": self.extra_params, "extra_body": self.extra_body}) or ("", ExtraParams()))[1]

    def _preset(self, spec: ModelSpec) -> PresetOptions:
        extra = self.extra
        if None not in (self.flow_shift, extra.flow_shift) and self.flow_shift != extra.flow_shift:
            raise InputError("disagrees with the same field in extra_params", "flow_shift")
        given = {name: getattr(self, FIELD_NAMES.get(name, name)) for name in PresetOptions.model_fields}
        try:
            options = PresetOptions.checked(**given | ({} if extra.flow_shift is None else {"shift": extra.flow_shift}))
            if self.walk is None:
                options.over(spec.preset)  # here, so that a refusal has this route's name for the field
        except InputError as error:
            raise InputError(error.reason, FIELD_NAMES.get(error.field or "", error.field)) from None
        return options

    def chosen_size(self) -> Size | None:
        size = None if self.size is None else parse_size(self.size)
        if self.width is None and self.height is None:
            return size
        if self.width is None or self.height is None:
            raise InputError("width and height go together", "width" if self.width is None else "height")
        if size not in (None, (self.width, self.height)):
            raise InputError(f"is {size}, which disagrees with width and height", "size")
        return parse_size((self.width, self.height), "width" if self.width % 16 else "height")


def _only_one(options: dict[str, Any]) -> tuple[str, Any] | None:
    given = [(field, value) for field, value in options.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"cannot be given together with {given[0][0]}", given[1][0])
    return given[0] if given else None
