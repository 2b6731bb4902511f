"""A live stream: the subscriber that asks for a session's chunks at its viewer's pace, and holds them until sent."""

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from worldreel.engine import clock
from worldreel.engine.driver.events import ChunkMade, FramesDecoded, RanksLost, SessionEvent, State, StateChanged
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.action import action_move
from worldreel.engine.inputs.controls import MAX_PENDING_EVENTS, Event
from worldreel.engine.inputs.prompt import Prompt
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.connection import Connection
from worldreel.server.live.latency import LatencyMeter
from worldreel.server.live.options import StreamOptions
from worldreel.server.live.pacing import Pacer
from worldreel.server.live.packets import Packet, SendBuffer
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.subscribers import on_event_loop
from worldreel.server.video.live import Encoder, Payload

log = logging.getLogger("worldreel.live")

MAX_UNSENT_CHUNKS = 2
MAX_STEPS = 64
REMEMBERED_EVENT_IDS = 10_000
SLOW_PROMPT_S = 1
ROOM_S = 1


class LiveStream:
    """Use it from the event loop. It outlives a dropped connection if it is resumable."""

    def __init__(
        self,
        config: ServerConfig,
        manager: Manager,
        metrics: Metrics,
        session: Session,
        options: StreamOptions,
    ) -> None:
        self.config, self.session, self.options = config, session, options
        self.spec, self._manager, self._metrics = manager.spec, manager, metrics
        by_clock = (options.by_clock or session.chunks is None) and not options.lockstep
        self.pacer = Pacer(options.fps, by_clock, options.pacing)
        self.pacer.made_s = self.pacer.playhead_s = session.frames_given / options.fps
        self.buffer = SendBuffer(session.made, session.frames_given, options.resumable)
        self.viewer: Connection | None = None
        self.watchers = 0  # on all replicas. They only look, and never set the pace
        self.latest_frame: tuple[int, np.ndarray] | None = None  # its number and pixels, for a new watcher
        self.group = options.group and f"group {options.group}"  # streams of one group take slots from each other
        self.admitted = False  # it has left the queue, and the manager has it
        self.following = False  # it makes again what another replica's stream has made, until its viewer comes
        self.on_end: Callable[[], None] | None = None
        self.ended = False  # no more packets will come
        self.error: Refusal | None = None
        self.earlier_slot_s = 0.0  # on other replicas, and of the streams whose slot it took
        self._slot_since: float | None = None
        self._ration: tuple[int, Refusal] | None = None  # no chunk is begun from this frame on, for this reason
        self.waited_s = 0.0  # for the viewer, before the latest chunk
        self.event_ids: dict[str, None] = {}  # the latest that were used, oldest first
        self._latency = LatencyMeter(session, options.fps, metrics)
        self._steps: deque[tuple[list[str] | np.ndarray | None, Prompt | None]] = deque()
        self._asked = False  # for a chunk that has not come yet
        self._held_up = False  # by a viewer that is away, has not stepped or is not reading
        self._latest_at = clock.now()  # when it last asked for a chunk, or got one
        self._fault_s = -1.0
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._changed = asyncio.Event()
        self._context = contextvars.copy_context()

    def admit(self, ahead: bool = False) -> None:
        session, self.admitted = self.session, True
        self._manager.submit(
            session,
            self._context.run(on_event_loop, self._on_event),
            period_s=4 * session.chunk_frames / self.options.fps,
            group=self.group,
            park_after_s=self.config.client_timeout if self.options.lockstep else None,
            ahead=ahead,
        )
        self._update()

    def follow(self) -> None:
        """Make the chunks that the walk has, and no others. Call again when it has gained some."""
        self.following = True
        if self.admitted:
            self._update()
        else:
            self.admit()

    async def followed_to(self, frame: int) -> None:
        while self.following and not self.ended and self.buffer.end_frame < frame:
            await self.changed()

    @property
    def hindrance(self) -> dict[str, Any] | None:
        """What the next chunk waits for, if that is worth telling."""
        session = self.session
        if self._manager.trouble is not None:
            return {"reason": "ranks", "progress": None}
        if not self._asked:
            return None
        if session.state is State.QUEUED:
            return {"reason": "slots", "progress": None}
        if (progress := session.restore_progress) is not None:
            return {"reason": "restoring", "progress": progress}
        if session.demand.waits_for_text and clock.now() - self._latest_at > SLOW_PROMPT_S:
            return {"reason": "prompt", "progress": None}
        return None

    @property
    def slot_seconds(self) -> float:
        """What `--stream-timeout` limits."""
        return self.earlier_slot_s + (0 if self._slot_since is None else clock.now() - self._slot_since)

    def ration(self, end_frame: int, why: Refusal) -> None:
        """End with this error, in place of making a chunk that starts at or after that frame."""
        self._ration = end_frame, why

    @property
    def next_step_chunk(self) -> int:
        """The first chunk that has not been asked for. Those in the walk were, perhaps before a restart."""
        return max(self.session.walk.chunks, self.buffer.end_index + self._asked)

    def attach(self, viewer: Connection, next_frame: int = 0) -> None:
        """Make this the one viewer. It starts later than it asks if some frames are gone."""
        self.viewer, self.following = viewer, False
        self.buffer.go_to(next_frame)
        self._steps.clear()  # the viewer cannot know which of them arrived
        self.pacer.played(self.buffer.next_frame / self.pacer.fps)
        self.pacer.excuse()
        if self.options.lockstep:
            self._manager.allow_parking(self.session, after_s=self.config.client_timeout)
        self._update()

    def detach(self) -> None:
        self.viewer = None
        if self.options.lockstep:
            self._manager.allow_parking(self.session, after_s=0)
            if self._asked:  # a step that was taken keeps the keys that were held for it
                self.session.plan(self.buffer.end_index)
        self.session.mailbox.release_keys(self.session.clock())
        self._update()

    def end(self, error: Exception | None = None, moved: bool = False) -> None:
        """If it has `moved` to another replica, that one reports its outcome."""
        if self.ended:
            return
        self._manager.end(self.session)
        whole = self.buffer.end_frame == self.session.request.frames
        self.ended, self.error = True, None if error is None or whole else as_refusal(error)
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
        outcome = "failed" if self.error and self.error.status >= 500 else "completed" if whole else "cancelled"
        if moved:
            log.info("%s is another replica's", self.session.id)
        else:
            self._metrics.requests.labels("stream", outcome).inc()
            log.info("%s %s%s", self.session.id, outcome, f": {self.error}" if self.error else "")
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end()
        self._update()

    # From the viewer

    async def wait_for_room(self) -> None:
        """More events may come at once than a chunk takes. The next chunk soon makes room."""
        if self.session.mailbox.waiting >= MAX_PENDING_EVENTS:
            self.pacer.excuse(always=True)
            self._update()
            with suppress(TimeoutError):
                async with asyncio.timeout(ROOM_S):
                    while self.session.mailbox.waiting >= MAX_PENDING_EVENTS:
                        await self.changed()

    def push(self, event: Event) -> None:
        if event.move is not None:
            self._check_camera()
        self.session.mailbox.put(event)
        self.pacer.active_at = clock.now()
        self.event_ids[event.id] = None
        if len(self.event_ids) > REMEMBERED_EVENT_IDS:
            del self.event_ids[next(iter(self.event_ids))]

    def step(self, action: list[str] | np.ndarray | None, prompt: Prompt | None) -> None:
        """Ask for one chunk in lockstep."""
        if not self.options.lockstep:
            raise InputError("session.step needs a stream that was started with lockstep", "type")
        if len(self._steps) >= MAX_STEPS:
            raise InputError(f"{MAX_STEPS} steps are already waiting", "type")
        if action is not None:
            self._check_camera()
        self._steps.append((action, prompt))
        self._update()

    def hurry(self) -> None:
        """For a viewer that drops what it has buffered when its input takes effect."""
        self.pacer.hurry()
        self._update()

    def played(self, position_s: float, margin_s: float | None) -> None:
        if margin_s is not None:
            self.pacer.margin_s = margin_s
        self.pacer.played(position_s)
        self._latency.played(self.pacer.playhead_s)
        self._update()

    def _check_camera(self) -> None:
        if self.spec.dit.input == "none":
            raise InputError(f"{self.spec.name} has no camera control", "camera")

    # To the viewer

    async def changed(self) -> None:
        await self._changed.wait()

    async def next_packet(self) -> Packet | None:
        """None once the stream has ended and everything made has been taken."""
        while not self.buffer.unsent:
            if self.ended:
                return None
            await self.changed()
        return self.buffer.unsent[0]

    async def encode(self, encoder: Encoder, packet: Packet, viewer: Connection) -> Payload:
        started_s = self.session.clock()
        payload = await viewer.on_own_thread(lambda: encoder.encode(packet.frames()))
        if not packet.was_sent:
            self._latency.encoded(packet, started_s)
            self.pacer.encoding.add(packet.encode_ms / 1000)
        return payload

    def sent(self, packet: Packet, size: int) -> None:
        if not packet.was_sent:
            self._latency.sent(packet)
        self.buffer.mark_sent()
        self.pacer.sent(packet.end_frame, size)
        self._update()

    # From the manager

    def _on_event(self, event: SessionEvent) -> None:
        if self.ended:
            return
        match event:
            case StateChanged(State.ENDED):
                self.end(self.session.error)
            case StateChanged(State.RESTORING) if self.config.stream_timeout and self._slot_since is None:
                self._slot_since = clock.now()
                timeout = Refusal(408, "stream_timeout", "the stream reached its time limit (--stream-timeout)")
                self._set_timer("stream", self.config.stream_timeout - self.earlier_slot_s, self.end, timeout)
            case FramesDecoded():
                self._on_frames(event)
            case ChunkMade():
                self._on_chunk(event)
            case RanksLost(error):
                self._fault_s = self.session.clock()
                self.pacer.excuse(always=True)
                self._set_timer("fault", self.config.fault_timeout, self._end_unless_recovered, error)
        self._update()

    def _on_frames(self, part: FramesDecoded) -> None:
        self.buffer.parts.append(part)
        self.latest_frame = part.first_frame + len(part.frames) - 1, part.frames[-1]
        ends_chunk = part.first_frame + len(part.frames) == self.session.frames_before(part.chunk + 1)
        if self.options.by_latent_frame and not ends_chunk:  # the last waits a moment for the chunk's row
            self._pack(None)

    def _on_chunk(self, chunk: ChunkMade) -> None:
        self._asked, self._latest_at = False, clock.now()
        packets, row = self._pack(chunk).with_earlier, chunk.entry.row
        slacks_s = [packet.slack_s for packet in packets if packet.slack_s is not None]
        if slacks_s and not self.options.lockstep and not row.recalled:
            chunk.entry.update(deadline_slack_ms=1000 * min(slacks_s))
            self._metrics.missed_deadlines.inc(min(slacks_s) < 0)
        sampled_s = packets[-1].parts[0].sampled_s
        if sampled_s > self._fault_s and not row.recalled:
            # A later packet is due later, by as long as the frames before it play.
            ready_s = max(
                packet.parts[-1].decoded_s - (packet.first_frame - row.first_frame) / self.pacer.fps
                for packet in packets
            )
            self.pacer.making.add(ready_s - sampled_s - (row.text_ms or 0) / 1000)

    def _pack(self, chunk: ChunkMade | None) -> Packet:
        packet = self.buffer.pack(chunk)
        packet.slack_s = self.pacer.made(packet.end_frame - packet.first_frame)
        if self.following:
            self.buffer.mark_sent()  # by the other replica
        return packet

    def _end_unless_recovered(self, error: Exception) -> None:
        if self._manager.trouble is not None:
            self.end(error)

    # To the manager

    def _update(self) -> None:
        """Call after every change. It wakes whoever waits for one, and asks for the next chunk if that is due."""
        self._changed.set()
        self._changed = asyncio.Event()
        if self.ended or self._asked or not self.admitted:
            return
        if self.following and self.buffer.end_index < self.session.walk.chunks:
            return self._ask(None)
        if self._waits_for_viewer():
            self._held_up = True
            self._manager.expect(self.session, None)
            return
        if self._ration is not None and self.buffer.end_frame >= self._ration[0]:
            return self.end(self._ration[1])
        if self._held_up or self._manager.trouble is not None:
            self._held_up = False
            self.pacer.excuse()
        self._pace()

    def _waits_for_viewer(self) -> bool:
        """The resume window, parking and the connection's deadlines bound these waits."""
        all_made = self.buffer.end_index == self.session.chunks
        no_step = self._needs_step() and not self._steps
        return all_made or self.viewer is None or no_step or self.buffer.unsent_chunks >= MAX_UNSENT_CHUNKS

    def _needs_step(self) -> bool:
        return self.options.lockstep and self.buffer.end_index >= self.session.walk.chunks

    def _pace(self) -> None:
        session, pacer, index = self.session, self.pacer, self.buffer.end_index
        frames = session.frames_before(index + 1) - session.frames_before(index)
        delay_s = pacer.delay(frames, self._manager.lead_s(session))
        start_by = None if self.options.lockstep else pacer.expected_start(frames)
        if delay_s is None:  # until more has been played
            assert pacer.options is not None
            idle_timeout_s = pacer.options.idle_timeout_s
            delay_s = pacer.active_at + idle_timeout_s - clock.now()
            if delay_s <= 0:
                return self.end(Refusal(408, "idle_timeout", f"playback stood still for {idle_timeout_s:g} s"))
        if delay_s > 0:
            self._manager.expect(session, start_by)
            self._set_timer("pace", delay_s, self._update)
        else:
            self._ask(start_by)

    def _ask(self, start_by: float | None) -> None:
        session = self.session
        if self._needs_step():
            action, prompt = self._steps.popleft()
            move = None if action is None else action_move(action, self.buffer.end_index)
            try:
                session.mailbox.put(Event("", session.clock(), move, prompt))
            except InputError as error:
                return self.end(error)
        self._asked, self.waited_s, self._latest_at = True, clock.now() - self._latest_at, clock.now()
        self._manager.ask(session, start_by)

    def _set_timer(self, name: str, delay_s: float, callback: Any, *arguments: object) -> None:
        if name in self._timers:
            self._timers[name].cancel()
        self._timers[name] = asyncio.get_running_loop().call_later(delay_s, callback, *arguments)
