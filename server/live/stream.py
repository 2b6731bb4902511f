"""A live stream: it makes chunks while a viewer takes them, and outlives a dropped connection if it is resumable."""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import BaseModel

from worldreel.engine.driver.session import MadeChunk, Part, Session
from worldreel.engine.errors import InputError, RankError
from worldreel.engine.inputs.action import action_move
from worldreel.engine.inputs.controls import MAX_PENDING_EVENTS, Event
from worldreel.engine.inputs.prompt import Prompt
from worldreel.server import clock
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.connection import Connection
from worldreel.server.live.outbox import Outbox, Piece, Unshown
from worldreel.server.live.pacing import Pacer, PacingOptions
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.scheduler import MAX_BLAME, Scheduler
from worldreel.server.schedule.turns import Seat
from worldreel.server.video.live import Encoder, Payload

log = logging.getLogger("worldreel.live")

MAX_UNSENT_CHUNKS = 2
MAX_STEPS = 64
SLOW_PROMPT_S = 1
ROOM_S = 1


class Manner(BaseModel):
    """How a viewer wants its stream."""

    fps: int
    format: str = "raw"
    by_latent_frame: bool = False
    by_clock: bool = False  # even though it has a length
    lockstep: bool = False
    pacing: PacingOptions | None = None
    resumable: bool = False
    echoed: dict[str, Any] = {}  # the fields that started it


class LiveStream:
    def __init__(
        self,
        config: ServerConfig,
        admission: Admission,
        scheduler: Scheduler,
        metrics: Metrics,
        session: Session,
        manner: Manner,
        ahead: bool = False,
    ) -> None:
        pacer = Pacer(manner.fps, (manner.by_clock or session.chunks is None) and not manner.lockstep, manner.pacing)
        self.config, self.admission, self.scheduler, self.metrics = config, admission, scheduler, metrics
        self.session, self.pacer, self.manner = session, pacer, manner
        self.seat = Seat(
            admission.enter("stream", ahead),
            session,
            period_s=4 * session.chunk_frames / pacer.fps,
            start_by=lambda: None if manner.lockstep else pacer.start_by(),
            on_fault=self._on_fault,
            on_part=self._on_part,
        )
        self.outbox = Outbox(session.made, session.frames_given, manner.resumable)
        pacer.made_s = pacer.playhead_s = session.frames_given / pacer.fps
        self.viewer: Connection | None = None
        self.ended = False  # no more chunks will be made
        self.error: Refusal | None = None
        self.waited_s = 0.0  # for the viewer, before the latest chunk
        self._steps: deque[tuple[list[str] | np.ndarray | None, Prompt | None]] = deque()
        self._unshown = Unshown(pacer.fps, metrics, scheduler.update)
        self._fault_s = -1.0
        self._giving_up: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._generate())
        log.info("%s accepted: %s, %s frames", session.id, session.request.size, session.request.frames or "endless")

    @property
    def hindrance(self) -> dict[str, Any] | None:
        """What the next chunk waits for, if that is worth telling."""
        if self.scheduler.trouble is not None:
            return {"reason": "ranks", "progress": None}
        if self.seat.turn is None:
            return None
        if (progress := self.scheduler.restore_progress(self.seat)) is not None:
            return {"reason": "restoring", "progress": progress}
        slow = self.seat.needs_text and clock.now() - self.seat.asked_at > SLOW_PROMPT_S
        return {"reason": "prompt", "progress": None} if slow else None

    def attach(self, viewer: Connection, next_frame: int = 0) -> None:
        """Make this the one viewer. It starts later than it asks if some frames are gone."""
        self.viewer = viewer
        self.outbox.go_to(next_frame)
        self._steps.clear()  # the viewer cannot know which of them arrived
        self.pacer.played(self.outbox.next_frame / self.pacer.fps)
        self.pacer.excuse()
        self._notify()

    def park(self) -> None:
        self.viewer = None
        self.session.controls.release(self.session.clock())
        self._notify()

    def end(self, error: Exception | None = None) -> None:
        """The one way out. A chunk in progress is finished by the ranks and dropped."""
        if self.ended:
            return
        self.ended, self.error = True, None if error is None or self._whole else as_refusal(error)
        self._task.cancel()
        if self._giving_up is not None:
            self._giving_up.cancel()
        self.admission.leave(self.seat.place)
        outcome = "failed" if self.error and self.error.status >= 500 else "completed" if self._whole else "cancelled"
        self.metrics.requests.labels("stream", outcome).inc()
        log.info("%s %s%s", self.session.id, outcome, f": {self.error}" if self.error else "")
        self._notify()

    async def wait_for_room(self) -> None:
        """After a pause, more events may come at once than a chunk takes. The next chunk soon makes room."""
        if self.session.controls.waiting >= MAX_PENDING_EVENTS:
            self.pacer.excuse(always=True)
            self._notify()
            with suppress(TimeoutError):
                async with asyncio.timeout(ROOM_S):
                    while self.session.controls.waiting >= MAX_PENDING_EVENTS:
                        await self._changed.wait()

    def push(self, event: Event) -> None:
        if event.move is not None:
            self._check_camera()
        self.session.controls.push(event)
        self.pacer.active_at = clock.now()

    def step(self, action: list[str] | np.ndarray | None, prompt: Prompt | None) -> None:
        """Ask for one chunk in lockstep."""
        if not self.manner.lockstep:
            raise InputError("session.step needs a stream that was started with lockstep", "type")
        if len(self._steps) >= MAX_STEPS:
            raise InputError(f"{MAX_STEPS} steps are already waiting", "type")
        if action is not None:
            self._check_camera()
        self._steps.append((action, prompt))
        self._notify()

    def hurry(self) -> None:
        """For a viewer that drops what it has buffered when its input takes effect."""
        self.pacer.hurry()
        self._notify()

    def played(self, position_s: float, margin_s: float | None) -> None:
        if margin_s is not None:
            self.pacer.margin_s = margin_s
        self.pacer.played(position_s)
        self._unshown.played(self.pacer.playhead_s, self.session.clock())
        self._notify()

    async def next_piece(self) -> Piece | None:
        """None once the stream has ended and everything made has been taken."""
        while not self.outbox.unsent:
            if self.ended:
                return None
            await self._changed.wait()
        return self.outbox.unsent[0]

    async def encode(self, encoder: Encoder, piece: Piece) -> Payload:
        started_s = self.session.clock()
        payload = await asyncio.to_thread(encoder.encode, piece.frames)
        if not piece.was_sent:
            piece.encoded_s = self.session.clock()
            piece.encode_ms = 1000 * (piece.encoded_s - started_s)
            self.pacer.encoding.add(piece.encoded_s - started_s)
            for event in piece.events:
                event["encode_ms"] = 1000 * (piece.encoded_s - piece.decoded_s)
            if piece.chunk is not None:
                piece.chunk.row.encode_ms = sum(each.encode_ms for each in (*piece.earlier, piece))
        return payload

    def sent(self, piece: Piece, size: int) -> None:
        if not piece.was_sent:
            self._unshown.add_events(piece.events, piece.encoded_s, self.session.clock())
            if piece.chunk is not None:
                self._unshown.add_row(piece.chunk.row, [*piece.earlier, piece][0].encoded_s)
                self.scheduler.delivered(self.seat, piece.chunk.row)
        self.outbox.mark_sent()
        self.pacer.sent(piece.end_frame, size)
        self._notify()

    @property
    def _whole(self) -> bool:
        return self.outbox.end_frame == self.session.request.frames

    @property
    def _needs_step(self) -> bool:
        """A chunk that the walk has already was asked for before a restart."""
        return self.manner.lockstep and self.session.made >= self.session.walk.chunks

    def _check_camera(self) -> None:
        if (run := self.scheduler.run) and not run.spec.dit.camera:
            raise InputError(f"{run.spec.name} has no camera control", "camera")

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _generate(self) -> None:
        limit = asyncio.timeout(None)
        try:
            await self.seat.place.granted.wait()
            self.scheduler.seat(self.seat)
            if self.config.stream_timeout is not None:
                limit = asyncio.timeout(self.config.stream_timeout)
            async with limit:
                while not self.session.finished:
                    await self._wait_for_viewer()
                    if self._needs_step:
                        self._take_step(*self._steps.popleft())
                    self._pack(await self._make_chunk())
            await self.seat.committed.wait()  # so that the ledger is whole when the viewer hears of the end
            self.end()
        except Exception as error:
            self.end(Refusal(408, "stream_timeout", "the stream reached its time limit") if limit.expired() else error)

    async def _wait_for_viewer(self) -> None:
        session, pacer, started = self.session, self.pacer, clock.now()
        frames = session.frames_before(session.made + 1) - session.frames_before(session.made)
        while True:
            unasked = self._needs_step and not self._steps
            if self.viewer is None or unasked or self.outbox.unsent_chunks >= MAX_UNSENT_CHUNKS:
                await self._changed.wait()  # the resume window or the connection's deadlines bound this
                pacer.excuse()
                continue
            if self.scheduler.trouble is not None:
                pacer.excuse()
            delay_s = pacer.delay(frames, self.scheduler.turns.lead_s(self.seat))
            if delay_s is None:
                assert pacer.options is not None
                delay_s = pacer.active_at + pacer.options.idle_timeout_s - clock.now()
                if delay_s <= 0:
                    raise Refusal(408, "idle_timeout", f"playback stood still for {pacer.options.idle_timeout_s:g} s")
            elif delay_s <= 0:
                self.waited_s = clock.now() - started
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await self._changed.wait()

    def _take_step(self, action: list[str] | np.ndarray | None, prompt: Prompt | None) -> None:
        session = self.session
        move = None if action is None else action_move(action, session.made)
        session.controls.push(Event("", session.clock(), move, prompt))

    async def _make_chunk(self) -> MadeChunk:
        while True:
            try:
                return await self.scheduler.chunk(self.seat)
            except RankError:
                if self.seat.blame > MAX_BLAME:
                    raise

    def _on_fault(self, error: Exception) -> None:
        self._fault_s = self.session.clock()
        self.pacer.excuse(always=True)
        if self._giving_up is not None:
            self._giving_up.cancel()
        self._giving_up = asyncio.get_running_loop().call_later(self.config.fault_timeout, self._give_up, error)
        self._notify()

    def _give_up(self, error: Exception) -> None:
        if self.scheduler.trouble is not None:
            self.end(error)

    def _on_part(self, part: Part) -> None:
        if not self.ended:
            self.outbox.parts.append(part)
            last = part.first_frame + len(part.frames) == self.session.frames_before(part.chunk + 1)
            if self.manner.by_latent_frame and not last:  # the last waits a moment for the chunk's row
                self._pack(None)

    def _pack(self, chunk: MadeChunk | None) -> None:
        piece, fps = self.outbox.pack(chunk), self.pacer.fps
        piece.slack_s = self.pacer.made(len(piece.frames))
        if chunk is not None:
            pieces, row = [*piece.earlier, piece], chunk.row
            if (slacks_s := [each.slack_s for each in pieces if each.slack_s is not None]) and not self.manner.lockstep:
                row.deadline_slack_ms = 1000 * min(slacks_s)
                self.metrics.missed_deadlines.inc(min(slacks_s) < 0)
            if piece.sampled_s > self._fault_s and not row.recalled:
                ready_s = max(each.decoded_s - (each.first_frame - row.first_frame) / fps for each in pieces)
                self.pacer.making.add(ready_s - piece.sampled_s - (row.text_ms or 0) / 1000)
        self._notify()
