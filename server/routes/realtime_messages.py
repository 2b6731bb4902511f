"""What clients send on /v1/realtime/video."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from worldreel.engine.inputs.action import read_action

from worldreel.engine.errors import InputError
from worldreel.engine.inputs import camera, controls
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.engine.inputs.keys import held_keys
from worldreel.engine.shapes import video_frames
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.params import ExtraParams, VideoParams
from worldreel.server.intake.unpack import parse_json
from worldreel.server.live.drive import Drive
from worldreel.server.live.pacing import PacingOptions
from worldreel.server.live.stream import Manner
from worldreel.server.web.incoming import LongText

NOT_ECHOED = {"image_reference", "input_reference", "reference_url", "actions", "extra_params", "extra_body"}
MAX_ECHOED_CHARACTERS = 100_000

Coordinate = Annotated[Number, Field(ge=-10_000, le=10_000)]
Amount = Annotated[Number, Field(ge=-4, le=4)]
Token = Annotated[str, Field(max_length=200)]


def parse(message: str | bytes) -> tuple[Any, dict[str, Any]]:
    fields = parse_json(message) if isinstance(message, str | LongText) else None
    if not isinstance(fields, dict):
        raise InputError("a message must be a JSON object, sent as text")
    return fields.pop("type", None), fields


def read_first(message: str | bytes) -> "Start | Resume":
    kind, fields = parse(message)
    if kind not in ("session.start", "session.resume"):
        raise InputError("the first message must be session.start or session.resume", "type")
    return Start.flattened(fields) if kind == "session.start" else Resume.checked(fields)


class Start(VideoParams):
    format: Literal["m4s", "jpeg", "raw"] = "m4s"
    delivery: Literal["chunk", "latent_frame"] = "chunk"
    image_bytes: Integer | None = Field(None, gt=0, le=MAX_IMAGE_BYTES)
    resumable: bool = False
    replaces: Token | None = None
    lockstep: bool = False
    streaming_pacing: PacingOptions | None = None
    streaming_buffer_seconds: Number | None = Field(None, gt=0, le=600)

    @classmethod
    def flattened(cls, fields: dict[str, Any]) -> "Start":
        """Stock clients also put fields in `video_params` and `sampling_params`."""
        fields = {name: value for name, value in fields.items() if value is not None}
        for group in ("video_params", "sampling_params"):
            inner = fields.pop(group, {})
            if not isinstance(inner, dict):
                raise InputError("must be an object", group)
            for name, value in inner.items():
                nested = name in ExtraParams.model_fields and name not in cls.model_fields
                place = fields.setdefault("extra_params", {}) if nested else fields
                if value is not None and (not isinstance(place, dict) or place.setdefault(name, value) != value):
                    raise InputError("disagrees with the same field outside it", f"{group}.{name[:100]}")
        return cls.checked(fields)

    def manner(self) -> Manner:
        pacing = self.streaming_pacing
        if self.streaming_buffer_seconds is not None:
            if pacing is not None:
                raise InputError("cannot be given together with streaming_pacing", "streaming_buffer_seconds")
            pacing = PacingOptions.checked({"max_lead_ms": 1000 * self.streaming_buffer_seconds})
        if self.lockstep and pacing is not None and pacing.enabled:
            raise InputError("cannot be given together with pacing", "lockstep")
        names = (self.model_fields_set & Start.model_fields.keys()) - NOT_ECHOED - {"streaming_pacing", "replaces"}
        echoed = self.model_dump(include=names)
        return Manner(
            fps=self.fps,
            format=self.format,
            by_latent_frame=self.delivery == "latent_frame",
            lockstep=self.lockstep,
            pacing=pacing and PacingOptions(**{name: getattr(pacing, name) for name in PacingOptions.model_fields}),
            resumable=self.resumable,
            echoed={name: value for name, value in echoed.items() if len(str(value)) <= MAX_ECHOED_CHARACTERS},
        )


class Resume(Message):
    resume_token: Token
    keep_token: bool = False
    received_frames: Integer | None = Field(None, ge=0)
    last_generation_chunk_index: Integer | None = Field(None, ge=-1)

    def next_frame(self, chunk_frames: int, made_frames: int) -> int:
        last = self.last_generation_chunk_index
        if last is None:
            if (self.received_frames or 0) > made_frames:
                raise InputError(f"only {made_frames} frames have been made", "received_frames")
            return self.received_frames or 0
        if self.received_frames is not None:
            raise InputError("cannot be given together with last_generation_chunk_index", "received_frames")
        if last >= 0 and video_frames(last * chunk_frames) >= made_frames:
            raise InputError("is of a chunk that has not been made", "last_generation_chunk_index")
        return min(video_frames((last + 1) * chunk_frames), made_frames)


class Playback(Message):
    position_seconds: Number = Field(ge=0)
    margin_seconds: Number | None = Field(None, ge=0, le=5)


class Step(Message):
    prompt: str | None = None
    actions: Any = None
    motions: Any = None

    def action(self, chunk_frames: int) -> list[str] | np.ndarray | None:
        if unknown := self.unknown():
            raise InputError("is not supported", unknown[0])
        if self.actions is not None and self.motions is not None:
            raise InputError("cannot be given together with actions", "motions")
        field, value = ("motions", self.motions) if self.actions is None else ("actions", self.actions)
        return None if value is None else read_action(value, chunk_frames, field)


class CameraData(Message):
    translation: tuple[Coordinate, Coordinate, Coordinate] | None = None
    rotation: tuple[Coordinate, Coordinate, Coordinate, Coordinate] | None = None
    actions: Any = None
    right: Amount = 0
    forward: Amount = 0
    yaw: Amount = 0
    pitch: Amount = 0
    look: tuple[Coordinate, Coordinate] = (0, 0)


class Camera(Message):
    mode: Literal["target", "velocity", "keys", "drive"] = "target"
    data: CameraData = CameraData()

    def move(self, transition_frames: int, drive: Drive) -> controls.Move:
        data = self.data
        if self.mode in ("keys", "drive") and (data.translation or data.rotation):
            raise InputError(f"{self.mode} mode takes no pose", "camera.data")
        if self.mode != "keys" and data.actions is not None:
            raise InputError('needs camera.mode "keys"', "camera.data.actions")
        if self.mode == "drive":
            return drive.move
        if amounts := sorted(data.model_fields_set - {"translation", "rotation", "actions"}):
            raise InputError('needs camera.mode "drive"', f"camera.data.{amounts[0]}")
        if self.mode == "keys":
            return controls.hold(held_keys(data.actions, "camera.data.actions"))
        quaternion = np.array(data.rotation or (0, 0, 0, 1), dtype=float)
        if np.linalg.norm(quaternion) < 1e-6:
            raise InputError("must be a quaternion (x, y, z, w) that is not zero", "camera.data.rotation")
        pose = camera.rigid(camera.from_quaternion(quaternion), np.array(data.translation or (0, 0, 0)))
        return controls.velocity(pose) if self.mode == "velocity" else controls.target(pose, transition_frames)


class MultiModalData(Message):
    camera: Camera


class Change(Message):
    prompt: str | None = None
    multi_modal_data: MultiModalData | None = None


class Interaction(Message):
    event_id: str | None = Field(None, min_length=1, max_length=200)
    event: Change
    transition_chunks: Integer | None = Field(None, ge=0, le=10_000)  # only a target is spread over them

    def move(self, chunk_frames: int, drive: Drive) -> controls.Move | None:
        change = self.event
        if unknown := [name for name in change.unknown() if (change.model_extra or {}).get(name, True) is not None]:
            raise InputError("is not supported", f"event.{unknown[0]}")
        if change.multi_modal_data is None:
            if change.prompt is None:
                raise InputError("needs a prompt, multi_modal_data or both", "event")
            return None
        chunks = 1 if self.transition_chunks is None else self.transition_chunks
        return change.multi_modal_data.camera.move(max(1, chunks * chunk_frames), drive)

    def steer(self, drive: Drive) -> None:
        """Call once the event has been accepted."""
        if (given := self.event.multi_modal_data) is not None and given.camera.mode == "drive":
            data = given.camera.data
            drive.steer((data.right, data.forward, data.yaw, data.pitch), data.look)


class InteractionMessage(Message):
    interaction: Interaction
