"""What the server sends on /v1/realtime/video."""

import json
from itertools import pairwise
from typing import Any

from worldreel.engine.driver.session import MadeChunk
from worldreel.engine.ledger.report import STAGES
from worldreel.engine.ledger.rows import early_facts
from worldreel.server.errors import Refusal
from worldreel.server.live.stream import LiveStream
from worldreel.server.video.live import Payload
from worldreel.server.web.gate import request_id

EXTENSIONS = ["ledger", "streaming_pacing", "resume", "endless", "keys", "prompt", "jpeg", "raw", "queue"]
ROW_FIELDS = ("first_frame", "frames", "kv_length", "steady", "precision", "decoder", "deadline_slack_ms", "decoded_s")


def text(kind: str, /, **fields: Any) -> str:
    return json.dumps({"type": kind, "request_id": request_id.get(), **fields})


def error_text(refusal: Refusal, fatal: bool, **fields: Any) -> str:
    body = refusal.body()
    return text("error", message=body["message"], code=refusal.code, param=body["param"], fatal=fatal, **fields)


def start_text(stream: LiveStream, token: str, **fields: Any) -> str:
    request = stream.session.request
    resuming = {"resume_token": token, "resume_window_s": stream.config.resume_window}
    return text(
        "video.start",
        session_id=stream.session.id,
        width=request.size.width,
        height=request.size.height,
        fps=stream.pacer.fps,
        num_frames=request.frames,
        seed=request.seed,
        kv_window=request.preset.window * request.size.tokens,
        extensions=EXTENSIONS,
        warnings=request.warnings,
        first_chunk_index=stream.next_index,
        **fields,
        **(resuming if stream.resumable else {}),
    )


def metadata_text(stream: LiveStream, chunk: MadeChunk, payload: Payload, transport_index: int) -> str:
    return text(
        "video.chunk_metadata",
        kind="media",
        transport_chunk_index=transport_index,
        generation_chunk_index=chunk.row.chunk,
        num_frames=chunk.row.frames,
        byte_length=len(payload.data),
        started_event_ids=[event.id for event, _ in chunk.sample.started],
        active_event_ids=chunk.sample.active,
        completed_event_ids=chunk.sample.completed,
        ledger=_ledger(stream, chunk),
        **({} if payload.lengths is None else {"payload_lengths": payload.lengths}),
        **(_pacing(stream, chunk) if stream.pacer.options else {}),
    )


def _ledger(stream: LiveStream, chunk: MadeChunk) -> dict[str, Any]:
    row, run = chunk.row, stream.scheduler.run
    assert run is not None
    ledger = {name: getattr(row, name) for name in (*ROW_FIELDS, *STAGES, "events")}
    return ledger | early_facts(row, run, chunk.earlier_cache_write_ms)


def _pacing(stream: LiveStream, chunk: MadeChunk) -> dict[str, Any]:
    pacer, moves = stream.pacer, [(event, frame) for event, frame in chunk.sample.started if event.move]
    return {
        "pacing": {
            "lead_seconds": pacer.made_s - pacer.playhead_s,
            "wait_seconds": stream.waited_s,
            "retained_bytes": pacer.retained_bytes,
        },
        "coalesced_event_ids": [event.id for (event, frame), (_, later) in pairwise(moves) if frame == later],
    }
