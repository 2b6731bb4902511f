"""The messages of /v1/realtime/video: first what clients send, then what the server does."""

import base64
import json
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from worldreel.engine.driver.events import ChunkMade
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import camera, controls
from worldreel.engine.inputs.action import read_action
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.engine.inputs.keys import held_keys
from worldreel.engine.inputs.request import Request
from worldreel.engine.ledger.report import STAGES
from worldreel.engine.ledger.rows import early_facts
from worldreel.engine.shapes import video_frames
from worldreel.server.access.callers import API_KEY, PLAY, WATCH, allow
from worldreel.server.errors import Refusal
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.intake.params import ExtraParams, VideoParams
from worldreel.server.intake.unpack import parse_json
from worldreel.server.live.drive import Drive
from worldreel.server.live.options import StreamOptions
from worldreel.server.live.pacing import PacingOptions
from worldreel.server.live.packets import Packet
from worldreel.server.live.stream import LiveStream
from worldreel.server.video.live import Payload
from worldreel.server.watch.feed import Track
from worldreel.server.watch.watcher import Portion
from worldreel.server.web.gate import request_id
from worldreel.server.web.incoming import LongText

NOT_ECHOED = {"image_reference", "input_reference", "reference_url", "actions", "extra_params", "extra_body"}
NOT_ECHOED |= {"trajectory", "poses", "streaming_pacing", "replaces", "group"}
MAX_ECHOED_CHARACTERS = 100_000
EXTENSIONS = [
    *("ledger", "streaming_pacing", "resume", "endless", "keys", "prompt", "jpeg", "raw", "queue"),
    *("latent_frames", "just_in_time", "drive", "upload", "waiting", "walk", "lockstep", "poses", "watch"),
]
ROW_FIELDS = ("first_frame", "frames", "kv_length", "steady", "precision", "decoder", "deadline_slack_ms", "decoded_s")

Coordinate = Annotated[Number, Field(ge=-10_000, le=10_000)]
Amount = Annotated[Number, Field(ge=-4, le=4)]
Format = Literal["m4s", "jpeg", "raw"]
Token = Annotated[str, Field(max_length=200)]


def parse(message: str | bytes) -> tuple[Any, dict[str, Any]]:
    fields = parse_json(message) if isinstance(message, str | LongText) else None
    if not isinstance(fields, dict):
        raise InputError("a message must be a JSON object, sent as text")
    return fields.pop("type", None), fields


def read_first(message: str | bytes) -> "Start | Resume | Watch":
    match parse(message):
        case "session.start", fields:
            return Start.flattened(fields)
        case "session.resume", fields:
            return Resume.checked(fields)
        case "session.watch", fields:
            watch = Watch.checked(fields)
            if unknown := watch.unknown():
                raise InputError("is not supported", unknown[0])
            return watch
    raise InputError("the first message must be session.start, session.resume or session.watch", "type")


@allow(API_KEY, PLAY)
class Start(VideoParams):
    format: Format = "m4s"
    delivery: Literal["chunk", "latent_frame"] = "chunk"
    image_bytes: Integer | None = Field(None, gt=0, le=MAX_IMAGE_BYTES)
    resumable: bool = False
    replaces: Token | None = None
    lockstep: bool = False
    group: Token | None = None
    latents: bool = False
    repeat_last_chunk: bool = False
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

    def to_request(self, *arguments: Any) -> Request:
        request = super().to_request(*arguments)
        if self.repeat_last_chunk and not request.shown_from:
            raise InputError("goes with a walk that has a chunk", "repeat_last_chunk")
        return replace(request, shown_from=request.shown_from - self.repeat_last_chunk)

    def stream_options(self) -> StreamOptions:
        pacing = self.streaming_pacing
        if self.streaming_buffer_seconds is not None:
            if pacing is not None:
                raise InputError("cannot be given together with streaming_pacing", "streaming_buffer_seconds")
            pacing = PacingOptions.checked({"max_lead_ms": 1000 * self.streaming_buffer_seconds})
        if self.lockstep and pacing is not None and pacing.enabled:
            raise InputError("cannot be given together with pacing", "lockstep")
        if self.group is not None and not self.lockstep:
            raise InputError("goes with lockstep, since only such a stream can wait without its slot", "group")
        names = (self.model_fields_set & Start.model_fields.keys()) - NOT_ECHOED
        echoed = self.model_dump(include=names)
        return StreamOptions(
            fps=self.fps,
            format=self.format,
            by_latent_frame=self.delivery == "latent_frame",
            lockstep=self.lockstep,
            group=self.group,
            latents=self.latents,
            pacing=pacing and PacingOptions(**{name: getattr(pacing, name) for name in PacingOptions.model_fields}),
            resumable=self.resumable,
            echoed={name: value for name, value in echoed.items() if len(str(value)) <= MAX_ECHOED_CHARACTERS},
        )


@allow(API_KEY, PLAY)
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


@allow(API_KEY, PLAY, WATCH)
class Watch(Message):
    session_id: Token
    format: Format = "m4s"


class Watchers(Message):
    """From a replica that relays a stream: how many watch through it."""

    count: Integer = Field(ge=0, le=10**6)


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


def text(kind: str, /, **fields: Any) -> str:
    return json.dumps({"type": kind, "request_id": request_id.get(), **fields})


def error_text(refusal: Refusal, fatal: bool, **fields: Any) -> str:
    body = refusal.body()
    return text("error", message=body["message"], code=refusal.code, param=body["param"], fatal=fatal, **fields)


def start_text(stream: LiveStream, token: str, **fields: Any) -> str:
    session, options, config = stream.session, stream.options, stream.config
    request, preset = session.request, session.request.preset
    resuming = {
        "resume_token": token,
        "resume_window_s": config.resume_window,
        "restart_window_s": config.restart_window,
    }
    next_chunk = stream.buffer.next_index
    last_inputs = session.walk.inputs.get(next_chunk - 1) if next_chunk > request.shown_from else None
    return text(
        "video.start",
        session_id=session.id,
        format=options.format,
        config=options.echoed,
        width=request.size.width,
        height=request.size.height,
        upscale=request.options.upscale,
        fps=options.fps,
        num_frames=request.frames,
        seed=request.seed,
        prompt=(last_inputs or request).prompt.text,
        prompts=request.report()["prompts"],
        camera=request.camera,
        lens=stream.spec.shown_lens(request.origin.size, request.origin.intrinsics),
        preset={
            "chunk_frames": preset.chunk_frames,
            "sink": preset.sink,
            "window": preset.window,
            "flow_shift": preset.shift,
            "num_inference_steps": preset.steps,
        },
        kv_window=preset.reference_tokens + preset.window * request.origin.grid.tokens,
        extensions=EXTENSIONS,
        warnings=request.warnings,
        first_chunk_index=stream.buffer.next_index,
        first_frame=stream.buffer.next_frame,
        **fields,
        **(resuming if options.resumable else {}),
        **({"next_step_chunk_index": stream.next_step_chunk} if options.lockstep else {}),
    )


def metadata_text(stream: LiveStream, packet: Packet, payload: Payload, transport_index: int) -> str:
    return text(
        "video.chunk_metadata",
        kind="media",
        transport_chunk_index=transport_index,
        generation_chunk_index=packet.index,
        first_frame=packet.first_frame,
        num_frames=packet.end_frame - packet.first_frame,
        byte_length=len(payload.data),
        poses=[part.pose.tolist() for part in packet.parts],
        events=packet.events,
        ends_chunk=packet.chunk is not None,
        **({} if payload.lengths is None else {"payload_lengths": payload.lengths}),
        **(_of_chunk(packet, packet.chunk) if packet.chunk else {}),
        **(_latents(packet.chunk) if packet.chunk and stream.options.latents else {}),
        **(_pacing(stream, packet.chunk, len(payload.data)) if packet.chunk and stream.pacer.options else {}),
    )


def _of_chunk(packet: Packet, chunk: ChunkMade) -> dict[str, Any]:
    row, run = chunk.entry.row, chunk.entry.run
    ledger = {name: getattr(row, name) for name in (*ROW_FIELDS, *STAGES, "events")}
    return {
        "started_event_ids": [event.id for event, _ in chunk.sample.started],
        "active_event_ids": chunk.sample.active,
        "completed_event_ids": list(filter(None, chunk.sample.completed)),  # a step has no id
        "ledger": ledger | early_facts(row, run, chunk.earlier_cache_write_ms),
        "previous_mfu": (packet.previous_entry and packet.previous_entry.row.mfu) or None,
    }


def _latents(chunk: ChunkMade) -> dict[str, Any]:
    return {"latents": {"shape": chunk.latents.shape, "data": base64.b64encode(chunk.latents.data).decode()}}


def _pacing(stream: LiveStream, chunk: ChunkMade, size: int) -> dict[str, Any]:
    pacer = stream.pacer
    moves = [(event, frame) for event, frame in chunk.sample.started if event.move]
    replaced = [
        event for (event, frame), (later, then) in pairwise(moves) if frame == then and event.move != later.move
    ]
    return {
        "output_chunk_index": chunk.index,
        "pacing": {
            "lead_seconds": pacer.made_s - pacer.playhead_s,
            "wait_seconds": stream.waited_s,
            "retained_bytes": pacer.retained_bytes + size,
        },
        "coalesced_event_ids": [event.id for event in replaced],
    }


def watch_start_text(session_id: str, track: Track) -> str:
    facts = {name: getattr(track, name) for name in ("format", "codec", "width", "height", "fps")}
    return text("video.start", session_id=session_id, **facts)


def watch_metadata_text(portion: Portion, byte_length: int) -> str:
    lengths = [len(picture.data) for picture in portion.pictures]
    return text(
        "video.chunk_metadata",
        kind="media",
        first_frame=portion.first_frame,
        num_frames=len(lengths),
        frame_numbers=[picture.number for picture in portion.pictures],
        byte_length=byte_length,
        **({} if portion.track.format == "m4s" else {"payload_lengths": lengths}),
    )
