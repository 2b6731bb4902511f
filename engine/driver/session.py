"""A stream as the front end knows it. It needs no ranks to exist, so it outlives them. A clip is one with an end."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from worldreel.engine.driver.events import State, Subscriber
from worldreel.engine.driver.mailbox import Mailbox
from worldreel.engine.driver.scheduler import Demand
from worldreel.engine.inputs.controls import Controls, Sample
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import ChunkInputs, Walk
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.ledger.rows import Row
from worldreel.engine.shapes import video_frames


@dataclass
class Plan:
    """The inputs of the next new chunk. Once sampled they stay, so that a fault cannot change the chunk."""

    chunk: int
    inputs: ChunkInputs
    sample: Sample = field(default_factory=Sample)
    sampled_s: float = 0.0


class Session:
    """Anyone may read it, and post to its mailbox. Only the manager changes it."""

    def __init__(
        self,
        request: Request,
        session_id: str | None = None,
        first_frame: int | None = None,
        age_s: float = 0.0,
    ) -> None:
        """A resumed stream gives a `first_frame` if that is inside a chunk. `age_s` is how long it has been queued."""
        self.id = session_id or f"session_{secrets.token_hex(12)}"
        self.request, self.chunk_frames, self.chunks = request, request.preset.chunk_frames, request.chunks
        self.walk = walk = Walk(request.origin) if request.walk is None else request.walk.cut()
        walk.end_at(request.frames)
        controls = Controls(request.prompt, request.script(), self.chunk_frames, walk.chunks, walk.pose)
        self.mailbox = Mailbox(controls, begun=walk.chunks > 0)

        self.state = State.PARKED
        self.error: Exception | None = None  # why it ended, unless it was finished or cancelled
        self.subscribers: list[Subscriber] = []
        self.demand = Demand(tokens=request.origin.grid.tokens * self.chunk_frames)
        self.group = self.id  # the sessions of a group take slots from each other
        self.park_after_s: float | None = None  # None: it keeps its slot, however long it is idle
        self.blame = 0.0  # rises with each rank fault in its own turn, and fades as it makes chunks
        self.restore_progress: float | None = None  # from 0 to 1, while its turns show nothing new

        self.made = request.shown_from  # the chunk that its subscribers get next
        self.frames_given = first_frame or self.frames_before(self.made)
        self.cache_write_ms = 0.0  # of its latest chunk
        self.on_plan: Callable[[], object] | None = None  # called on any thread when a new chunk has got its inputs
        self._plan: Plan | None = None
        self._started = time.monotonic() - age_s
        self._delivered_s: float | None = None

    def clock(self) -> float:
        """Seconds since the session began. Every time in its ledger rows is on this clock."""
        return time.monotonic() - self._started

    @property
    def finished(self) -> bool:
        return self.made == self.chunks

    @property
    def place(self) -> ChunkInputs | None:
        """Its walk's last inputs, once it has caught up with it. Sessions in one place have the same state."""
        return self.walk.inputs.get(self.made - 1) if self.made == self.walk.chunks else None

    def frames_before(self, chunk: int) -> int:
        frames = video_frames(chunk * self.chunk_frames)
        return min(frames, self.request.frames or frames)

    def plan(self, chunk: int) -> Plan:
        """A chunk's inputs: the walk's, or for a new chunk the mailbox's as they stand now. Safe from any thread."""
        with self.mailbox.lock:
            if chunk < self.walk.chunks:
                return Plan(chunk, self.walk.inputs[chunk], sampled_s=self.clock())
            if self._plan is None:
                self._plan = self._sample(chunk)
                if (on_plan := self.on_plan) is not None:
                    on_plan()
            return self._plan

    def _sample(self, chunk: int) -> Plan:
        now_s = self.clock()
        sample = self.mailbox.sample(now_s)
        prompt = self.walk.prompt if sample.prompt in (None, self.walk.prompt) else sample.prompt
        assert prompt is not None
        return Plan(chunk, ChunkInputs(np.stack(sample.motions), np.stack(sample.poses), prompt), sample, now_s)

    @property
    def planned(self) -> bool:
        """Whether a new chunk has its inputs, and is still to be made."""
        return self._plan is not None

    def inputs_from(self, first_chunk: int) -> tuple[list[tuple[int, ChunkInputs]], dict[str, Any]]:
        """The inputs of these chunks, the one being made included, and the saved controls as they stand after them."""
        with self.mailbox.lock:
            walk, plan = self.walk, self._plan
            chunks = [chunk for chunk in range(first_chunk, walk.chunks) if chunk in walk.inputs]
            planned = [(plan.chunk, plan.inputs)] if plan is not None and plan.chunk >= first_chunk else []
            return [(chunk, walk.inputs[chunk]) for chunk in chunks] + planned, self.mailbox.saved()

    def record(self, chunk: int, state: bytes) -> None:
        """Keep what denoising came to."""
        with self.mailbox.lock:
            if chunk < self.walk.chunks:
                self.walk.regain(chunk, state)
            else:
                self.walk.add(self.plan(chunk).inputs, state)
                self._plan = None

    def delivered(self, entry: LedgerEntry, **fields: Any) -> Row:
        """The subscriber that sets the pace calls this when it has handed a chunk over, with what else it measured."""
        now_s, before_s = self.clock(), self._delivered_s
        self._delivered_s = now_s
        if before_s is not None and now_s > before_s:
            fields |= {"delivery_interval_ms": 1000 * (now_s - before_s), "fps": entry.row.frames / (now_s - before_s)}
        return entry.update(sent_s=now_s, **fields)
