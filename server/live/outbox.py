"""A live stream's frames as messages: those not sent yet, and those kept in case the connection has lost them."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldreel.engine.driver.session import MadeChunk, Part
from worldreel.engine.ledger.rows import Row
from worldreel.server.live.latency import events_in

REPLAY_BYTES, REPLAY_CHUNKS = 128 * 2**20, 128  # more than socket buffers can swallow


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
            events=events_in(parts),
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
