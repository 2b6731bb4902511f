"""A stream as the front end knows it. It needs no ranks to exist, so it outlives them. A clip is one with an end."""

import functools
import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from worldreel.engine.errors import GenerationError
from worldreel.engine.inputs.controls import Controls, Sample
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import Stride, Walk
from worldreel.engine.ledger.rows import Row
from worldreel.engine.shapes import video_frames


class Part(NamedTuple):
    """One latent frame's video frames. Times are on the session's clock."""

    chunk: int
    first_frame: int
    frames: np.ndarray  # uint8 [1 to 4, H, W, 3]
    pose: np.ndarray
    sample: Sample
    sampled_s: float
    denoised_s: float
    decoded_s: float


@dataclass
class MadeChunk:
    parts: list[np.ndarray]
    poses: np.ndarray  # [F, 4, 4], camera-to-world
    row: Row
    sample: Sample
    finite: bool
    earlier_cache_write_ms: float  # of the chunk before, since its own is still to come

    @functools.cached_property
    def frames(self) -> np.ndarray:
        """uint8 [T, H, W, 3]"""
        frames = np.concatenate(self.parts)
        frames.flags.writeable = False
        self.parts = [frames]
        return frames

    def check(self) -> None:
        if not self.finite:
            raise GenerationError(f"chunk {self.row.chunk} came out as NaN or infinite")


@dataclass
class Plan:
    """The inputs of the next new chunk. Once sampled they stay, so that a fault cannot change the chunk."""

    chunk: int
    stride: Stride
    sample: Sample = field(default_factory=Sample)
    sampled_s: float = 0.0


class Session:
    def __init__(self, request: Request, session_id: str | None = None) -> None:
        self.id = session_id or f"session_{secrets.token_hex(12)}"
        self.request, self.chunk_frames, self.chunks = request, request.preset.chunk_frames, request.chunks
        self.walk = Walk(request.origin) if request.walk is None else request.walk.cut()
        self.walk.end_at(request.frames)
        self.controls = Controls(request.prompt, request.script(), self.chunk_frames, self.walk.chunks, self.walk.pose)
        self.made = request.shown_from  # the chunk that its reader gets next
        self.frames_given = self.frames_before(self.made)
        self.cache_write_ms = 0.0  # of its latest chunk
        self._plan: Plan | None = None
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

    def plan(self, chunk: int) -> Plan:
        """A chunk's inputs: the walk's, or for a new chunk the controls' as they stand now."""
        if chunk < self.walk.chunks:
            return Plan(chunk, self.walk.strides[chunk], sampled_s=self.clock())
        if self._plan is None:
            sample = self.controls.sample(now_s := self.clock())
            prompt = self.walk.prompt if sample.prompt in (None, self.walk.prompt) else sample.prompt
            assert prompt is not None
            self._plan = Plan(chunk, Stride(np.stack(sample.motions), np.stack(sample.poses), prompt), sample, now_s)
        return self._plan

    @property
    def planned(self) -> dict[int, Stride]:
        """The new chunk that is being made, if there is one."""
        return {plan.chunk: plan.stride} if (plan := self._plan) else {}

    def record(self, chunk: int, state: bytes) -> None:
        """Keep what denoising came to."""
        if chunk < self.walk.chunks:
            self.walk.regain(chunk, state)
        else:
            self.walk.add(self.plan(chunk).stride, state)
            self._plan = None

    def delivered(self, row: Row) -> None:
        """Call when a chunk's frames have been handed to their reader."""
        row.sent_s = self.clock()
        if self._delivered_s is not None and row.sent_s > self._delivered_s:
            row.delivery_interval_ms = 1000 * (row.sent_s - self._delivered_s)
            row.fps = 1000 * row.frames / row.delivery_interval_ms
        self._delivered_s = row.sent_s
