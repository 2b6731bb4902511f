"""A live stream's frames as messages, from their decoding until the viewer shows them, and where that time goes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldreel.engine.driver.session import MadeChunk, Part
from worldreel.engine.ledger.rows import Row
from worldreel.engine.shapes import video_frames
from worldreel.server.schedule.metrics import Metrics

REPLAY_BYTES, REPLAY_CHUNKS = 128 * 2**20, 128  # more than socket buffers can swallow
SERVER_PARTS = ("wait_ms", "denoise_ms", "decode_ms", "encode_ms")
WATCHED = 1024  # a viewer need not report its playhead


@dataclass(eq=False)
class Piece:
    """What one message carries: a whole chunk, or one latent frame of it. Times are on the session's clock."""

    index: int  # of its chunk
    first_frame: int
    frames: np.ndarray
    poses: list[np.ndarray]
    events: list[dict[str, Any]]
    sampled_s: float
    decoded_s: float
    earlier: list["Piece"]  # of its chunk
    chunk: MadeChunk | None  # on a chunk's last piece
    previous_row: Row | None
    slack_s: float | None = None
    encode_ms: float = 0.0
    encoded_s: float = 0.0
    was_sent: bool = False

    @property
    def end_frame(self) -> int:
        return self.first_frame + len(self.frames)


class Outbox:
    """The pieces not sent yet, and those kept in case the connection has lost them."""

    def __init__(self, first_index: int, first_frame: int, replays: bool) -> None:
        self.end_index, self.end_frame = first_index, first_frame
        self.parts: list[Part] = []  # decoded, and in no piece yet
        self.unsent: deque[Piece] = deque()
        self._kept: deque[Piece] = deque()
        self._kept_chunks = REPLAY_CHUNKS if replays else 0
        self._unfinished: list[Piece] = []
        self._row: Row | None = None

    @property
    def next_index(self) -> int:
        return self.unsent[0].index if self.unsent else self.end_index

    @property
    def next_frame(self) -> int:
        return self.unsent[0].first_frame if self.unsent else self.end_frame

    @property
    def unsent_chunks(self) -> int:
        return sum(piece.chunk is not None for piece in self.unsent)

    def pack(self, chunk: MadeChunk | None) -> Piece:
        """Make a piece of the parts that have come. With `chunk`, they are its last."""
        parts, self.parts = self.parts, []
        piece = Piece(
            index=parts[0].chunk,
            first_frame=parts[0].first_frame,
            frames=chunk.frames if chunk and len(parts) > 1 else parts[0].frames,
            poses=[part.pose for part in parts],
            events=_events_in(parts),
            sampled_s=parts[0].sampled_s,
            decoded_s=parts[-1].decoded_s,
            earlier=self._unfinished,
            chunk=chunk,
            previous_row=self._row,
        )
        self._unfinished = [] if chunk else [*self._unfinished, piece]
        if chunk is not None:
            self._row, self.end_index = chunk.row, piece.index + 1
            chunk.row.events = [event for each in (*piece.earlier, piece) for event in each.events]
        self.unsent.append(piece)
        self.end_frame = piece.end_frame
        return piece

    def mark_sent(self) -> None:
        piece = self.unsent.popleft()
        self._kept.append(piece)
        piece.was_sent, most_frames = True, REPLAY_BYTES // piece.frames[0].nbytes
        while self._kept and (
            piece.index - self._kept[0].index >= self._kept_chunks
            or (piece.end_frame - self._kept[0].first_frame > most_frames and len(self._kept) > 1)
        ):
            self._kept.popleft()

    def go_to(self, frame: int) -> None:
        """Send next the piece that holds this frame, or else the oldest that there is."""
        pieces = [*self._kept, *self.unsent]
        self._kept = deque(piece for piece in pieces if piece.end_frame <= frame)
        self.unsent = deque(pieces[len(self._kept) :])

    def clear(self) -> None:
        self.unsent.clear()
        self._kept.clear()


def _events_in(parts: Sequence[Part]) -> list[dict[str, Any]]:
    """The ledger's entries for the events that first show in these latent frames, which leave together."""
    last = parts[-1]
    frames = range(parts[0].first_frame, last.first_frame + len(last.frames))
    return [
        {
            "event_id": event.id,
            "received_s": event.received_s,
            "first_frame": video_frames(latent_frame),
            "wait_ms": 1000 * (last.sampled_s - event.received_s),
            "denoise_ms": 1000 * (last.denoised_s - last.sampled_s),
            "decode_ms": 1000 * (last.decoded_s - last.denoised_s),
            "encode_ms": None,
            "display_ms": None,
        }
        for event, latent_frame in last.sample.started
        if video_frames(latent_frame) in frames
    ]


class Unshown:
    """The events and chunks that a viewer has been sent, until its playhead passes them."""

    def __init__(self, fps: int, metrics: Metrics, store: Callable[[Row], None]) -> None:
        self._fps, self._metrics, self._store = fps, metrics, store
        self._first_ready_s = math.inf
        self._events: deque[dict[str, Any]] = deque(maxlen=WATCHED)
        self._rows: deque[tuple[Row, float]] = deque(maxlen=WATCHED // 4)

    def add_events(self, events: list[dict[str, Any]], ready_s: float, now_s: float) -> None:
        """Call for every message. An event from before the first would measure the queue, and is left out."""
        self._first_ready_s = min(self._first_ready_s, ready_s)
        for event in events:
            if event["received_s"] > self._first_ready_s:
                self._metrics.key_to_frame.labels("sent").observe(now_s - event["received_s"])
                self._events.append(event)

    def add_row(self, row: Row, ready_s: float) -> None:
        """`ready_s` is when its first frame left."""
        self._rows.append((row, ready_s))

    def played(self, position_s: float, now_s: float) -> None:
        """A report crosses the same line as a key, so the time between their arrivals is what the viewer waited."""
        frame = position_s * self._fps
        began_s = now_s - position_s  # reports are sparse, so look back from this one
        while self._events and frame > self._events[0]["first_frame"]:
            event = self._events.popleft()
            server_ms = sum(event[part] for part in SERVER_PARTS)
            total_ms = max(server_ms, 1000 * (began_s + event["first_frame"] / self._fps - event["received_s"]))
            event["display_ms"] = total_ms - server_ms
            self._metrics.key_to_frame.labels("displayed").observe(total_ms / 1000)
        while self._rows and frame > _last_awaited(self._rows[0][0]):
            row, ready_s = self._rows.popleft()
            row.displayed_s = max(began_s + row.first_frame / self._fps, ready_s)
            self._store(row)


def _last_awaited(row: Row) -> int:
    return max([row.first_frame, *(event["first_frame"] for event in row.events)])
