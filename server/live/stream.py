"""A live stream: it makes chunks while a viewer takes them, and outlives a dropped connection if it is resumable."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress

from worldreel.engine.driver.session import MadeChunk, Session
from worldreel.engine.errors import InputError, RankError
from worldreel.engine.inputs.controls import Event
from worldreel.engine.ledger.rows import Row
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.connection import Connection
from worldreel.server.live.pacing import Pacer
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.scheduler import MAX_BLAME, Scheduler
from worldreel.server.schedule.turns import Seat

log = logging.getLogger("worldreel.live")

MAX_UNSENT_CHUNKS = 2
REPLAY_BYTES, REPLAY_CHUNKS = 128 * 2**20, 128  # kept for a resume: more than socket buffers can swallow
WATCHED_ROWS = 256


class LiveStream:
    def __init__(
        self,
        config: ServerConfig,
        admission: Admission,
        scheduler: Scheduler,
        metrics: Metrics,
        session: Session,
        pacer: Pacer,
        resumable: bool,
    ) -> None:
        self.config, self.admission, self.scheduler, self.metrics = config, admission, scheduler, metrics
        self.session, self.pacer, self.resumable = session, pacer, resumable
        admission.check_room()
        session.id += config.id_suffix
        self.seat = Seat(admission.enter("stream"), session, lambda: pacer.due)
        self.viewer: Connection | None = None
        self.ended = False  # no more chunks will be made
        self.error: Refusal | None = None
        self.waited_s = 0.0  # for the viewer, before the latest chunk
        self.next_index = 0  # of the chunk that the viewer gets next
        self._chunks: deque[MadeChunk] = deque()
        self._undisplayed: deque[Row] = deque(maxlen=WATCHED_ROWS)
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._generate())
        log.info("%s accepted: %s, %s frames", session.id, session.request.size, session.request.frames or "endless")

    def attach(self, viewer: Connection, next_index: int = 0) -> int:
        """Make this the one viewer. Returns the chunk it starts at, which is later if some are gone."""
        made = self._chunks[-1].row.chunk + 1 if self._chunks else 0
        if next_index > made:
            raise InputError(f"only {made} chunks have been made", "last_generation_chunk_index")
        self.viewer, self.next_index = viewer, max(next_index, made - len(self._chunks))
        self.pacer.played(self.session.frames_before(self.next_index) / self.pacer.fps)
        self.pacer.excuse(self.scheduler.round_s)
        self._notify()
        return self.next_index

    def park(self) -> None:
        self.viewer = None
        self.session.controls.release(self.session.clock())
        self._notify()

    def end(self, error: Exception | None = None) -> None:
        """The one way out. A chunk in progress is finished by the ranks and dropped."""
        if self.ended:
            return
        whole = bool(self._chunks) and self._chunks[-1].row.chunk + 1 == self.session.chunks
        self.ended, self.error = True, None if error is None or whole else as_refusal(error)
        self._task.cancel()
        self.admission.leave(self.seat.place)
        outcome = "failed" if self.error and self.error.status >= 500 else "completed" if whole else "cancelled"
        self.metrics.requests.labels("stream", outcome).inc()
        log.info("%s %s%s", self.session.id, outcome, f": {self.error}" if self.error else "")
        self._notify()

    def stop(self) -> None:
        """End at the viewer's wish, dropping what it has not been sent."""
        self.end()
        self._chunks.clear()

    def push(self, event: Event) -> None:
        if event.move is not None and (run := self.scheduler.run) and not run.spec.dit.camera:
            raise InputError(f"{run.spec.name} has no camera control", "camera")
        self.session.controls.push(event)
        self.pacer.active_at = time.monotonic()

    def hurry(self) -> None:
        """For a viewer that drops what it has buffered when its input takes effect."""
        self.pacer.hurry(self.scheduler.round_s)
        self._notify()

    def played(self, position_s: float) -> None:
        self.pacer.played(position_s)
        now, frame = self.session.clock(), self.pacer.playhead_s * self.pacer.fps

        def shown_at(first_frame: int, row: Row) -> float:  # reports are sparse, so look back from this one
            return max(now - (frame - first_frame) / self.pacer.fps, row.sent_s or 0)

        while self._undisplayed and frame > max(
            [(row := self._undisplayed[0]).first_frame, *(event["first_frame"] for event in row.events)]
        ):
            row.displayed_s = shown_at(self._undisplayed.popleft().first_frame, row)
            for event in row.events:
                latency_s = shown_at(event["first_frame"], row) - event["received_s"]
                self.metrics.key_to_frame.labels("displayed").observe(latency_s)
            self.scheduler.update(row)
        self._notify()

    async def next_chunk(self) -> MadeChunk | None:
        """None once the stream has ended and everything made has been taken."""
        while not self._unsent():
            if self.ended:
                return None
            await self._changed.wait()
        return self._chunks[-self._unsent()]

    def sent(self, chunk: MadeChunk, size: int) -> None:
        row = chunk.row
        if row.sent_s is None:
            self._undisplayed.append(row)
        self.next_index = row.chunk + 1
        self.scheduler.delivered(self.seat, row)
        self.pacer.sent(row.first_frame + row.frames, size)
        keep = max(1, min(REPLAY_CHUNKS, REPLAY_BYTES // chunk.frames.nbytes)) if self.resumable else 1
        while len(self._chunks) - self._unsent() > keep:
            self._chunks.popleft()
        self._notify()

    def _unsent(self) -> int:
        return self._chunks[-1].row.chunk + 1 - self.next_index if self._chunks else 0

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _generate(self) -> None:
        limit = asyncio.timeout(None)
        try:
            await self.seat.place.granted.wait()
            if self.config.stream_timeout is not None:
                limit = asyncio.timeout(self.config.stream_timeout)
            async with limit:
                while not self.session.finished:
                    await self._wait_for_viewer()
                    try:
                        self._add(await self.scheduler.chunk(self.seat))
                    except RankError:
                        if self.seat.blame > MAX_BLAME:
                            raise
            await self.seat.committed.wait()  # so that the ledger is whole when the viewer hears of the end
            self.end()
        except Exception as error:
            self.end(Refusal(408, "stream_timeout", "the stream reached its time limit") if limit.expired() else error)

    def _add(self, chunk: MadeChunk) -> None:
        if (slack_s := self.pacer.made(len(chunk.frames))) is not None:
            chunk.row.deadline_slack_ms = 1000 * slack_s
            self.metrics.missed_deadlines.inc(slack_s < 0)
        self._chunks.append(chunk)
        self._notify()

    async def _wait_for_viewer(self) -> None:
        session, pacer, started = self.session, self.pacer, time.monotonic()
        frames = session.frames_before(session.made + 1) - session.frames_before(session.made)
        while True:
            if self.viewer is None or self._unsent() >= MAX_UNSENT_CHUNKS:
                await self._changed.wait()  # the resume window or the send's deadline bounds this
                pacer.excuse(self.scheduler.round_s)
                continue
            delay_s = pacer.delay(frames, self.scheduler.round_s)
            if delay_s is None:
                assert pacer.options is not None
                delay_s = pacer.active_at + pacer.options.idle_timeout_s - time.monotonic()
                if delay_s <= 0:
                    raise Refusal(408, "idle_timeout", f"playback stood still for {pacer.options.idle_timeout_s:g} s")
            elif delay_s <= 0:
                self.waited_s = time.monotonic() - started
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await self._changed.wait()
