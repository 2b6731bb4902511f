"""What clients send on /v1/realtime/video."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from worldreel.engine.errors import InputError
from worldreel.engine.inputs import camera, controls
from worldreel.engine.inputs.keys import held_keys
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.params import ExtraParams, VideoParams
from worldreel.server.live.pacing import PacingOptions

Coordinate = Annotated[Number, Field(ge=-10_000, le=10_000)]


class Start(VideoParams):
    format: Literal["m4s", "jpeg", "raw"] = "m4s"
    resumable: bool = False
    streaming_pacing: PacingOptions | None = None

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


class Resume(Message):
    resume_token: str = Field(max_length=200)
    last_generation_chunk_index: Integer | None = Field(None, ge=-1)


class Playback(Message):
    position_seconds: Number = Field(ge=0)


class CameraData(Message):
    translation: tuple[Coordinate, Coordinate, Coordinate] | None = None
    rotation: tuple[Coordinate, Coordinate, Coordinate, Coordinate] | None = None
    actions: Any = None


class Camera(Message):
    mode: Literal["target", "velocity", "keys"] = "target"
    data: CameraData = CameraData()

    def move(self, transition_frames: int) -> controls.Move:
        data = self.data
        if self.mode == "keys":
            if data.translation or data.rotation:
                raise InputError("keys mode takes actions, not a pose", "camera.data")
            return controls.hold(held_keys(data.actions, "camera.data.actions"))
        if data.actions is not None:
            raise InputError('needs camera.mode "keys"', "camera.data.actions")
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
    transition_chunks: Integer = Field(1, ge=0, le=10_000)

    def to_event(self, event_id: str, now_s: float, chunk_frames: int) -> controls.Event:
        change = self.event
        if unknown := [name for name in change.unknown() if (change.model_extra or {}).get(name, True) is not None]:
            raise InputError("is not supported", f"event.{unknown[0]}")
        if change.prompt is None and change.multi_modal_data is None:
            raise InputError("needs a prompt, multi_modal_data or both", "event")
        view = change.multi_modal_data.camera if change.multi_modal_data else None
        if self.transition_chunks > 1 and (view is None or view.mode != "target"):
            raise InputError("only a camera target can be spread over several chunks", "transition_chunks")
        return controls.Event(
            event_id,
            now_s,
            move=view.move(max(1, self.transition_chunks * chunk_frames)) if view else None,
        )


class InteractionMessage(Message):
    interaction: Interaction
