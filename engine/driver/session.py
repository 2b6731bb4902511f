"""A stream as the front end drives it: commands out, frames and ledger rows back. A clip is one with a known end."""

import secrets
import time
from dataclasses import dataclass

import numpy as np

from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import GenerationError
from worldreel.engine.inputs.controls import Controls, Sample
from worldreel.engine.inputs.request import Request
from worldreel.engine.ledger.rows import Row, Run, complete_row, start_row
from worldreel.engine.link.messages import Close, Decoded, Done, Open, Step
from worldreel.engine.shapes import video_frames


@dataclass
class Chunk:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    row: Row
    sample: Sample
    finite: bool
    earlier_cache_write_ms: float  # of the chunk before, since its own is still to come

    def check(self) -> None:
        if not self.finite:
            raise GenerationError(f"chunk {self.row.chunk} came out as NaN or infinite")


class Session:
    def __init__(self, request: Request, chunk_frames: int, session_id: str | None = None) -> None:
        self.id = session_id or f"session_{secrets.token_hex(12)}"
        self.request, self.chunk_frames = request, chunk_frames
        self.controls = Controls(request.prompt, request.script(chunk_frames), chunk_frames)
        self.chunks = request.chunks(chunk_frames)
        self.made = 0
        self._cache_write_ms = 0.0
        self._started = time.monotonic()
        self._delivered_s: float | None = None

    def clock(self) -> float:
        """Seconds since the session began. Every time in its ledger rows is on this clock."""
        return time.monotonic() - self._started

    @property
    def finished(self) -> bool:
        return self.made == self.chunks

    def frames_before(self, chunk: int) -> int:
        frames = video_frames(chunk * self.chunk_frames)
        return min(frames, self.request.frames or frames)

    def open(self, ranks: Ranks, slot: int) -> None:
        self.slot, request = slot, self.request
        opened = Open(slot=slot, size=request.size, seed=request.seed, intrinsics=request.intrinsics)
        ranks.send(opened, b"" if request.image is None else request.image.tobytes())

    def close(self, ranks: Ranks) -> None:
        ranks.send(Close(slot=self.slot))

    def make_chunk(self, ranks: Ranks, run: Run, sample: Sample, queue_ms: float = 0.0) -> Chunk:
        """Returns when the frames exist. The ranks are then still committing: `finish_chunk` must come next."""
        ranks.send(
            Step(slot=self.slot, motions=[tuple(motion.flat) for motion in sample.motions], prompt=sample.prompt)
        )
        decoded, body = ranks.receive(0, Decoded)
        size, first = self.request.size, self.frames_before(self.made)
        frames = np.frombuffer(body, np.uint8).reshape(decoded.frames, size.height, size.width, 3)
        frames = frames[: self.frames_before(self.made + 1) - first]
        row = start_row(run, self.id, self.made, size, decoded)
        row.first_frame, row.frames, row.queue_ms, row.decoded_s = first, len(frames), queue_ms, self.clock()
        row.events = [
            {"event_id": event.id, "received_s": event.received_s, "first_frame": video_frames(frame)}
            for event, frame in sample.started
        ]
        self.made += 1
        return Chunk(frames, row, sample, decoded.finite, self._cache_write_ms)

    def finish_chunk(self, ranks: Ranks, run: Run, chunk: Chunk) -> None:
        complete_row(chunk.row, run, ranks.from_all(Done))
        self._cache_write_ms = chunk.row.cache_write_ms or 0.0

    def delivered(self, row: Row) -> None:
        """Call when a chunk's frames have been handed to their reader."""
        row.sent_s = self.clock()
        if self._delivered_s is not None and row.sent_s > self._delivered_s:
            row.delivery_interval_ms = 1000 * (row.sent_s - self._delivered_s)
            row.fps = 1000 * row.frames / row.delivery_interval_ms
        self._delivered_s = row.sent_s
