"""What the server sends on /v1/realtime/video."""

import json
from itertools import pairwise
from typing import Any

from worldreel.engine.driver.session import MadeChunk
from worldreel.engine.ledger.report import STAGES
from worldreel.engine.ledger.rows import early_facts
from worldreel.server.errors import Refusal
from worldreel.server.live.outbox import Piece
from worldreel.server.live.stream import LiveStream
from worldreel.server.video.live import Payload
from worldreel.server.web.gate import request_id

EXTENSIONS = [
    *("ledger", "streaming_pacing", "resume", "endless", "keys", "prompt", "jpeg", "raw", "queue"),
    *("latent_frames", "just_in_time", "drive", "upload", "waiting", "walk", "lockstep", "poses"),
]
ROW_FIELDS = ("first_frame", "frames", "kv_length", "steady", "precision", "decoder", "deadline_slack_ms", "decoded_s")


def text(kind: str, /, **fields: Any) -> str:
    return json.dumps({"type": kind, "request_id": request_id.get(), **fields})


def error_text(refusal: Refusal, fatal: bool, **fields: Any) -> str:
    body = refusal.body()
    return text("error", message=body["message"], code=refusal.code, param=body["param"], fatal=fatal, **fields)


def start_text(stream: LiveStream, token: str, **fields: Any) -> str:
    session, manner, config = stream.session, stream.manner, stream.config
    request, preset = session.request, session.request.preset
    resuming = {
        "resume_token": token,
        "resume_window_s": config.resume_window,
        "restart_window_s": config.restart_window,
    }
    stride = (
        session.walk.strides.get(stream.outbox.next_index - 1)
        if stream.outbox.next_index > request.shown_from
        else None
    )
    return text(
        "video.start",
        session_id=session.id,
        format=manner.format,
        config=manner.echoed,
        width=request.size.width,
        height=request.size.height,
        fps=manner.fps,
        num_frames=request.frames,
        seed=request.seed,
        prompt=(stride or request).prompt.text,
        prompts=request.report()["prompts"],
        camera=request.camera,
        preset={
            "chunk_frames": preset.chunk_frames,
            "sink": preset.sink,
            "window": preset.window,
            "flow_shift": preset.shift,
            "num_inference_steps": preset.steps,
        },
        kv_window=preset.window * request.size.tokens,
        extensions=EXTENSIONS,
        warnings=request.warnings,
        first_chunk_index=stream.outbox.next_index,
        first_frame=stream.outbox.next_frame,
        **fields,
        **(resuming if manner.resumable else {}),
    )


def metadata_text(stream: LiveStream, piece: Piece, payload: Payload, transport_index: int) -> str:
    return text(
        "video.chunk_metadata",
        kind="media",
        transport_chunk_index=transport_index,
        generation_chunk_index=piece.index,
        first_frame=piece.first_frame,
        num_frames=len(piece.frames),
        byte_length=len(payload.data),
        poses=[pose.tolist() for pose in piece.poses],
        events=piece.events,
        ends_chunk=piece.chunk is not None,
        **({} if payload.lengths is None else {"payload_lengths": payload.lengths}),
        **(_of_chunk(stream, piece, piece.chunk) if piece.chunk else {}),
        **(_pacing(stream, piece.chunk, len(payload.data)) if piece.chunk and stream.pacer.options else {}),
    )


def _of_chunk(stream: LiveStream, piece: Piece, chunk: MadeChunk) -> dict[str, Any]:
    row, run = chunk.row, stream.scheduler.run
    assert run is not None
    ledger = {name: getattr(row, name) for name in (*ROW_FIELDS, *STAGES, "events")}
    return {
        "started_event_ids": [event.id for event, _ in chunk.sample.started],
        "active_event_ids": chunk.sample.active,
        "completed_event_ids": list(filter(None, chunk.sample.completed)),  # a step has no id
        "ledger": ledger | early_facts(row, run, chunk.earlier_cache_write_ms),
        "previous_mfu": (piece.previous_row and piece.previous_row.mfu) or None,
    }


def _pacing(stream: LiveStream, chunk: MadeChunk, size: int) -> dict[str, Any]:
    pacer = stream.pacer
    moves = [(event, frame) for event, frame in chunk.sample.started if event.move]
    replaced = [
        event for (event, frame), (later, then) in pairwise(moves) if frame == then and event.move != later.move
    ]
    return {
        "output_chunk_index": chunk.row.chunk,
        "pacing": {
            "lead_seconds": pacer.made_s - pacer.playhead_s,
            "wait_seconds": stream.waited_s,
            "retained_bytes": pacer.retained_bytes + size,
        },
        "coalesced_event_ids": [event.id for event in replaced],
    }
