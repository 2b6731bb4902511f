"""The fields that start a clip or a stream, under all the names that stock clients use, and the request they mean."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.keys import parse_actions, parse_chunk_script
from worldreel.engine.inputs.request import DEFAULT_FPS, MAX_FPS, Request, make_request
from worldreel.engine.inputs.trajectory import Trajectory, load_trajectory, read_trajectory
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import parse_size
from worldreel.server.config import ServerConfig
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.peer_fields import PeerFields
from worldreel.server.intake.sources import Sources
from worldreel.server.intake.unpack import parse_json

FIELD_NAMES = {"shift": "flow_shift", "steps": "num_inference_steps"}  # of the preset's options
MAX_SIDE = 4096  # H.264 and WebP have limits of their own, which a narrow strip could pass


def _from_text(value: Any, info: ValidationInfo) -> Any:
    """A form can only carry an object as JSON text."""
    return parse_json(value, info.field_name) if isinstance(value, str) else value


class ImageReference(Message):
    image_url: str


class ExtraParams(Message):
    camera_action_script: Any = None
    action_path: str | None = None
    flow_shift: Number | None = None


class VideoParams(PeerFields):
    prompt: str | None = None  # only a walk may go without
    size: str | None = None
    width: Integer | None = Field(None, ge=16, lt=10**6)
    height: Integer | None = Field(None, ge=16, lt=10**6)
    num_frames: Integer | None = Field(None, ge=1, le=10**9)
    seconds: Number | None = Field(None, gt=0, le=10**7)
    fps: Integer = Field(DEFAULT_FPS, ge=1, le=MAX_FPS)
    seed: Integer | None = None
    image_reference: Annotated[ImageReference | None, BeforeValidator(_from_text)] = None
    input_reference: ImageReference | None = None
    reference_url: str | None = None
    actions: str | None = None
    extra_params: Annotated[ExtraParams | None, BeforeValidator(_from_text)] = None
    extra_body: Annotated[ExtraParams | None, BeforeValidator(_from_text)] = None
    walk: str | None = Field(None, max_length=200)  # a session's id
    at: Integer | None = Field(None, ge=0)
    sink: Integer | None = None
    window: Integer | None = None
    chunk_frames: Integer | None = None
    flow_shift: Number | None = None
    num_inference_steps: Integer | None = None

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
        _, extra = _only_one({"extra_params": self.extra_params, "extra_body": self.extra_body}) or ("", ExtraParams())
        self.check_peer_fields(config, spec)
        if self.prompt is None and walk is None:
            raise InputError("is required", "prompt")
        preset = self._preset(spec, extra)
        chunk_frames = preset.chunk_frames or (walk.origin if walk else spec).preset.chunk_frames
        keys, trajectory = self._camera(config, chunk_frames, extra, files)
        size, frames = self._size(), self._frames()
        if frames and frames > config.max_frames and (not endless or trajectory is not None):
            field = "num_frames" if self.seconds is None else "seconds"
            raise InputError(f"{frames} frames is over the limit of {config.max_frames} (--max-frames)", field)
        image = read_image(files[image_field], image_field) if image_field in files else None
        request = make_request(
            spec,
            config.largest,
            prompt=self.prompt,
            image=image,
            size=size,
            frames=frames,
            seed=self.seed,
            keys=keys,
            trajectory=trajectory,
            preset=preset,
            walk=walk,
            at=self.at,
            endless=endless,
            image_field=image_field,
        )
        if max(request.size) > (longest := max(MAX_SIDE, *config.largest)):
            raise InputError(f"{request.size} has a longer side than the limit, {longest}", "size")
        return replace(request, warnings=(*request.warnings, *(f"unknown field {name}" for name in self.unknown())))

    def _preset(self, spec: ModelSpec, extra: ExtraParams) -> PresetOptions:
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

    def _size(self) -> tuple[int, int] | None:
        size = None if self.size is None else parse_size(self.size)
        if self.width is None and self.height is None:
            return size
        if self.width is None or self.height is None:
            raise InputError("width and height go together", "width" if self.width is None else "height")
        if size not in (None, (self.width, self.height)):
            raise InputError(f"is {size}, which disagrees with width and height", "size")
        return parse_size((self.width, self.height), "width" if self.width % 16 else "height")

    def _frames(self) -> int | None:
        if self.seconds is None:
            return self.num_frames
        frames = max(1, round(self.seconds * self.fps))
        if self.num_frames not in (None, frames):
            raise InputError(f"means {frames} frames at {self.fps} fps, but num_frames is {self.num_frames}", "seconds")
        return frames

    def _camera(
        self, config: ServerConfig, chunk_frames: int, extra: ExtraParams, files: dict[str, bytes]
    ) -> tuple[list[str], Trajectory | None]:
        if ("poses" in files) != ("intrinsics" in files):
            raise InputError("poses and intrinsics go together", "intrinsics" if "poses" in files else "poses")
        script, path = "extra_params.camera_action_script", "extra_params.action_path"
        sources = {"actions": self.actions, script: extra.camera_action_script, path: extra.action_path}
        field, value = _only_one(sources | {"poses": files.get("poses")}) or (None, "")
        if field == "actions":
            return parse_actions(value), None
        if field == script:
            return parse_chunk_script(value, chunk_frames, script), None
        if field == path:
            sources_of_server = Sources(config)
            for name in ("poses.npy", "intrinsics.npy"):  # either may be a link that leads out
                sources_of_server.path(f"{value}/{name}", path)
            try:
                return [], load_trajectory(sources_of_server.path(value, path))
            except OSError as error:
                raise InputError(f"cannot be read: {error.strerror}", path) from error
        return [], read_trajectory(files["poses"], files["intrinsics"]) if field else None


def _only_one(options: dict[str, Any]) -> tuple[str, Any] | None:
    given = [(field, value) for field, value in options.items() if value is not None]
    if len(given) > 1:
        raise InputError(f"cannot be given together with {given[0][0]}", given[1][0])
    return given[0] if given else None
