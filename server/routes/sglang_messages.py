"""The messages of SGLang's realtime protocol, in both directions.

Its browser client takes any unknown type for a frame header, and cannot decode a negative integer, a 64-bit integer or
a string of 64 KiB. So there are no other types than these, and every number and string sent is bounded.
"""

from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, Self

import msgpack
import numpy as np
from PIL import Image
from pydantic import Field

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.events import ChunkMade
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.keys import KEYS
from worldreel.engine.shapes import Size, video_frames
from worldreel.server.errors import Refusal
from worldreel.server.intake.message import Integer, Message
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.unpack import parse_msgpack
from worldreel.server.video.frames import POOL
from worldreel.server.video.live import Payload, make_encoder

MAX_INTEGER = 2**32 - 1
INLINE_BYTES = 2**16  # a payload of this size or more is a message of its own
CONTENT_TYPES = {"raw": "application/x-raw-rgb", "webp": "image/webp", "jpeg": "image/jpeg"}
THEIR_NAMES = {"sink": "realtime_causal_sink_size", "window": "realtime_causal_kv_cache_num_frames"}

Script = list[list[str]]  # the keys held in each latent frame


def parse(message: str | bytes, expected: str) -> dict[str, Any]:
    fields = parse_msgpack(message) if type(message) is bytes else None
    if not isinstance(fields, dict):
        raise InputError("a message must be a MessagePack map, sent as binary")
    if fields.pop("type", None) != expected:
        raise InputError(f'must be "{expected}" now', "type")
    return {name: value for name, value in fields.items() if value is not None}


def known_keys(keys: list[str]) -> str:
    """In this protocol an unknown key does nothing, since its clients send other models' keys too."""
    return "".join(sorted(set(keys) & set(KEYS)))


class Conditions(Message):
    camera_actions: Script | None = None


class Init(VideoParams):
    first_frame: bytes | str | None = None
    seed: Integer | None = 42
    max_chunks: Integer | None = Field(None, ge=1, le=10**7)
    condition_inputs: Conditions = Conditions()
    output_compression: Integer | None = Field(None, ge=1, le=100)
    realtime_output_format: Literal["raw", "webp", "jpeg"] = "raw"
    realtime_preview_max_width: Integer | None = Field(None, ge=1)
    realtime_output_pacing: bool = False
    realtime_causal_sink_size: Integer | None = None
    realtime_causal_kv_cache_num_frames: Integer | None = None

    def image_source(self) -> tuple[str, str] | None:
        other = super().image_source()
        if other and self.first_frame is not None:
            raise InputError("cannot be given together with first_frame", other[0])
        return ("first_frame", self.first_frame) if isinstance(self.first_frame, str) else other

    def for_model(self, spec: ModelSpec) -> Self:
        """A copy whose common fields mean what they mean on every other route."""
        if unknown := self.condition_inputs.unknown():
            raise InputError("is not supported", f"condition_inputs.{unknown[0]}")
        frames = self.max_chunks and video_frames(self.max_chunks * (self.chunk_frames or spec.preset.chunk_frames))
        changes: dict[str, Any] = {"num_frames": frames, "seconds": None, "model": None}  # clients send their own
        changes |= {ours: value for ours, name in THEIR_NAMES.items() if (value := getattr(self, name)) is not None}
        if (self.size, self.width, self.height) == (None, None, None):
            changes["size"] = "832x480"
        if script := self.condition_inputs.camera_actions:
            if self.actions is not None:
                raise InputError("cannot be given together with condition_inputs.camera_actions", "actions")
            changes["actions"] = ",".join(known_keys(keys) or "-" for keys in script)
        return self.model_copy(update=changes)


def parse_init(message: str | bytes, spec: ModelSpec) -> Init:
    return Init.checked(parse(message, "init")).for_model(spec)


class Transition(Message):
    actions: list[str]


class KeyState(Message):
    mode: Literal["state"]
    transitions: list[Transition] = Field(min_length=1)


class KeyScript(Message):
    camera_actions: Script


class Composite(Message):
    input_types: list[Literal["prompt", "camera_actions"]] = Field(min_length=1)


class EventMessage(Message):
    kind: Literal["camera_actions", "prompt", "composite_input"]
    payload: Any
    event_id: Annotated[int, Field(strict=True, ge=0, le=MAX_INTEGER)] | None = None

    def inputs(self) -> dict[str, Any]:
        """The prompt, the camera's actions, or both."""
        if self.kind != "composite_input":
            return {self.kind: self.payload}
        if not isinstance(self.payload, dict):
            raise InputError("must be a map", "payload")
        return {kind: self.payload.get(kind) for kind in Composite.checked(self.payload).input_types}


class Batches:
    """An encoder whose payloads leave as frame batches."""

    def __init__(self, init: Init, source: Size) -> None:
        self.codec: str = init.realtime_output_format
        width = min(source.width, init.realtime_preview_max_width or source.width)
        self._source, self._size = source, Size(width, max(1, round(source.height * width / source.width)))
        quality = None if self.codec == "raw" else init.output_compression or {"webp": 90, "jpeg": 95}[self.codec]
        self._encoder = make_encoder(self.codec, *self._size, init.fps, quality=quality)

    def encode(self, frames: np.ndarray) -> Payload:
        if self._size != self._source:
            frames = np.stack(list(POOL.map(self._shrink, frames)))
        return self._encoder.encode(frames)

    def messages(self, payload: Payload, chunk_fields: dict[str, Any]) -> tuple[list[bytes], int]:
        """A chunk's messages, and how many batches they are."""
        assert payload.lengths is not None
        step = 16 if self.codec == "raw" else 6
        groups = [payload.lengths[first : first + step] for first in range(0, len(payload.lengths), step)]
        messages = []
        for index, (start, end) in enumerate(pairwise(accumulate(map(sum, groups), initial=0))):
            place = {"frame_batch_index": index, "num_frame_batches": len(groups)}
            header = chunk_fields | place | {"is_final_frame_batch": index == len(groups) - 1}
            header |= self._describe(groups[index])
            if end - start < INLINE_BYTES:
                messages += [pack("frame_batch", **header, payload=payload.data[start:end])]
            else:
                messages += [pack("frame_batch_header", **header), payload.data[start:end]]
        return messages, len(groups)

    def _shrink(self, frame: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(frame).resize(self._size))

    def _describe(self, lengths: list[int]) -> dict[str, Any]:
        fields = {
            "content_type": CONTENT_TYPES[self.codec],
            "num_frames": len(lengths),
            "total_size": sum(lengths),
            "format": self.codec,
            "encoding": self.codec,
            "width": self._size.width,
            "height": self._size.height,
            "channels": 3,
            "bytes_per_frame": 3 * self._size.area,
        }
        if self.codec == "raw":
            return fields | {"format": "rgb24", "raw_size": sum(lengths)}
        return fields | {
            "payload_lengths": lengths,
            "source_width": self._source.width,
            "source_height": self._source.height,
            "preview_width": self._size.width,
            "preview_height": self._size.height,
        }


def pack(kind: str, /, **fields: Any) -> bytes:
    return msgpack.packb({"type": kind, **fields})


def error_message(refusal: Refusal) -> bytes:
    return pack("error", content=str(refusal)[:2000].encode(errors="replace").decode())


def stage_times(chunk: ChunkMade, waited_s: float, write_s: float) -> dict[str, int]:
    """The ledger's row under the names of `chunk_stats`. A header and its payload are one write here."""
    row = chunk.entry.row
    pixels_ms = row.decode_ms + (row.upscale_ms or 0)
    stages = {
        "request_prepare_ms": row.queue_ms or 0,
        "scheduler_forward_ms": chunk.earlier_cache_write_ms + row.conditioning_ms + row.denoise_ms + pixels_ms,
        "raw_payload_build_ms": row.encode_ms or 0,
        "header_write_ms": 0,
        "raw_write_ms": 1000 * write_s,
    }
    times = stages | {"ws_write_ms": 1000 * write_s, "pace_wait_ms": 1000 * waited_s}
    times["chunk_total_ms"] = sum(stages.values())
    return {name: min(max(round(ms), 0), MAX_INTEGER) for name, ms in times.items()}
