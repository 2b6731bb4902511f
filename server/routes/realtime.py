"""WS /v1/realtime/video: one connection is one stream."""

import asyncio
import io
import json
import secrets
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket

from worldreel.engine import clock
from worldreel.engine.driver.events import State
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.controls import Event
from worldreel.engine.inputs.prompt import Prompt, read_prompt
from worldreel.server.access.callers import API_KEY, PLAY, WATCH, allow
from worldreel.server.errors import Refusal
from worldreel.server.live.connection import Gone
from worldreel.server.live.drive import Drive
from worldreel.server.live.packets import Packet
from worldreel.server.live.stream import LiveStream
from worldreel.server.routes import realtime_messages as wire
from worldreel.server.routes.viewer import Viewer
from worldreel.server.video.live import make_encoder
from worldreel.server.web.incoming import LongText

router = APIRouter()

MIN_PIECE_BYTES = 16 * 1024
POLL_S, QUEUE_REMINDER_S, WAITING_REMINDER_S = 0.1, 10, 2


@router.websocket("/v1/realtime/video")
@allow(API_KEY, PLAY, WATCH)
async def realtime_video(socket: WebSocket) -> None:
    await RealtimeViewer(socket).serve()


class RealtimeViewer(Viewer):
    drive: Drive

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket)
        self.resume: wire.Resume | None = None
        self.unhandled: list[str] = []
        self.binary_messages = 0
        self.told: dict[str, Any] | None = None
        self.told_at = 0.0
        self.told_watchers = 0

    def error_message(self, refusal: Refusal, fatal: bool) -> str:
        return wire.error_text(refusal, fatal, **({"resumable": True} if self.outlives_server else {}))

    async def begin(self) -> LiveStream | wire.Watch:
        first = await self.connection.incoming.parse(wire.read_first, await self.connection.receive_start())
        self.caller.check(type(first), "this message")
        if isinstance(first, wire.Watch):
            return first
        if isinstance(first, wire.Resume):
            stream = await self.come_back(first)
        else:
            stream = await self.start(first)
        self.drive = Drive(stream.session.chunk_frames)
        return stream

    async def come_back(self, resume: wire.Resume) -> LiveStream:
        """A stream may have to be read from the record first, and a client gives up a socket that stays silent."""

        async def reassure() -> None:
            with suppress(Gone):
                while True:
                    await asyncio.sleep(WAITING_REMINDER_S)
                    await self.connection.send(wire.text("session.waiting", reason="restoring", progress=0))

        self.resume, self.resumable = resume, True
        fields = resume.model_dump(include=set(wire.Resume.model_fields))
        self.to_relay = [json.dumps({"type": "session.resume", **fields})]
        reassuring = asyncio.create_task(reassure())
        try:
            return await self.service.takeover.resume(
                self.caller, resume.resume_token, self.connection, resume.next_frame
            )
        finally:
            reassuring.cancel()

    async def start(self, start: wire.Start) -> LiveStream:
        service, options = self.service, start.stream_options()
        caller = self.caller.acting_for(start.user)
        replaces = start.replaces and await service.streams.own_token(caller, start.replaces)
        await service.streams.check_room(replaces)
        files = {} if start.image_bytes is None else {"image_bytes": await self.upload(start.image_bytes)}
        request = await service.intake.request(caller, start, files, next(iter(files), "image_reference"), endless=True)
        session = await asyncio.to_thread(Session, request)
        channel = await service.broadcasts.channel_for(caller.user, start.walk, replaces)
        return await service.streams.start(
            caller, session, options, self.connection, start.walk, replaces, movable=True, channel=channel
        )

    async def upload(self, size: int) -> bytes:
        with io.BytesIO() as image:
            while left := size - image.tell():
                piece = await self.connection.receive_piece()
                if isinstance(piece, str | LongText) or not min(left, MIN_PIECE_BYTES) <= len(piece) <= left:
                    expected = f"binary messages of {MIN_PIECE_BYTES} bytes or more"
                    raise InputError(f"the last {left} bytes of the image must follow, in {expected}", "image_bytes")
                image.write(piece)
                await self.connection.send(wire.text("session.upload", received_bytes=image.tell()))
            return image.getvalue()

    async def handle(self, message: str | bytes) -> None:
        stream, session = self.stream, self.stream.session
        kind, fields = wire.parse(message)
        if kind in ("session.interaction", "session.step") and not stream.admitted:
            await self.pin(str(message))
        match kind:
            case "session.interaction":
                if (reply := await self.interact(fields)) is not None:
                    await self.connection.send(reply)
            case "session.step":
                step = wire.Step.checked(fields)
                action = step.action(session.chunk_frames)
                stream.step(action, await self.read(step.prompt, "prompt"))
            case "session.ping":
                await self.connection.send(wire.text("session.pong", clock_s=session.clock()))
            case "session.playback":
                playback = wire.Playback.checked(fields)
                stream.played(playback.position_seconds, playback.margin_seconds)
            case "session.stop":
                self.stopped_s = session.clock()
                stream.end()
            case _:
                known = "session.interaction, .step, .playback, .ping or .stop"
                raise InputError(f"must be {known} once a stream runs", "type")

    async def handle_unread(self) -> None:
        """A page says stop and closes at once. That frees the slot, even if a send fails before the stop is read."""
        for message in await self.connection.unread():
            with suppress(InputError, Refusal):
                if wire.parse(message)[0] == "session.stop" and self.stream.viewer is self.connection:
                    await self.handle(message)

    async def interact(self, fields: dict[str, Any]) -> str | None:
        session = self.stream.session
        given = fields["interaction"].get("event_id") if isinstance(fields.get("interaction"), dict) else None
        event_id = given[:200] if isinstance(given, str) else f"event_{secrets.token_hex(8)}"
        try:
            interaction = wire.InteractionMessage.checked(fields).interaction
            if event_id in self.stream.event_ids:
                conflict = Refusal(409, "event_id_conflict", "event_id: was already used in this stream", "event_id")
                return wire.error_text(conflict, fatal=False, event_id=event_id)
            received_s, move = session.clock(), interaction.move(session.chunk_frames, self.drive)
            prompt = await self.read(interaction.event.prompt, "event.prompt")
            await self.stream.wait_for_room()
            with session.mailbox.lock:  # so that no chunk takes the event without its amounts
                self.stream.push(Event(event_id, received_s, move, prompt))
                interaction.steer(self.drive)
        except InputError as error:
            failure = Refusal(400, "interaction_failed", str(error), error.field)
            return wire.error_text(failure, fatal=False, event_id=event_id)
        notes: dict[str, Any] = {"warnings": prompt.warnings} if prompt and prompt.warnings else {}
        if not await self.service.streams.keep_controls(self.stream):
            if self.stream.ended:  # another replica has it, and the viewer must send this again there
                return None
            notes["stored"] = False
        return wire.text("session.interaction.queued", event_id=event_id, **notes)

    async def pin(self, message: str) -> None:
        """A stream that gets input while it waits stays on this replica. If it has just moved, the input follows."""
        self.unhandled = [message]
        if not await self.service.streams.pin(self.stream):
            await self.connection.replaced.wait()  # until `play` has begun to relay, which cancels this
        self.unhandled = []

    async def read(self, words: str | None, field: str) -> Prompt | None:
        return None if words is None else await asyncio.to_thread(read_prompt, self.service.spec, words, field)

    async def play(self) -> None:
        stream, options = self.stream, self.stream.options
        await self.wait_in_queue()
        await self.follow_if_moved()
        if stream.error is not None and not stream.buffer.unsent:
            return
        size, first_frame = stream.session.request.size, stream.buffer.next_frame
        encoder = await self.connection.on_own_thread(
            lambda: make_encoder(options.format, *size, options.fps, first_frame=first_frame)
        )
        streams = self.service.streams
        resumed = self.resume is not None and streams.was_told(stream)  # else it was relayed here from the queue
        token = await streams.token(stream, renew=self.resume is None or not self.resume.keep_token)
        await self.connection.send(wire.start_text(stream, token, resumed=resumed, codec=encoder.codec))
        while packet := await self.next_packet():
            storing = streams.keep_inputs(stream, packet.index)
            may_leave, payload = await asyncio.gather(storing, stream.encode(encoder, packet, self.connection))
            if not may_leave:  # another replica makes this chunk, perhaps from other input
                return
            metadata = wire.metadata_text(stream, packet, payload, self.binary_messages)
            self.binary_messages += 1
            await self.connection.send(metadata, payload.data)
            if stream.viewer is self.connection:
                stream.sent(packet, len(payload.data))

    async def wait_in_queue(self) -> None:
        """A member of a group begins without a slot, since the others make way only when it asks for a chunk."""
        manager, stream = self.service.manager, self.stream
        needs_slot = stream.options.group is None
        while not stream.ended and (not stream.admitted or (needs_slot and stream.session.state is State.QUEUED)):
            if position := manager.position(stream.session) or self.service.queue.position(stream.session.id):
                reason = "slots" if manager.trouble is None else "loading"
                await self.tell("session.queued", {"position": position, "reason": reason}, QUEUE_REMINDER_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await self.stream.changed()

    async def follow_if_moved(self) -> None:
        """Raises `Elsewhere` if another replica has taken the stream from the queue."""
        entry = self.service.streams.entries.get(self.stream)
        if entry is None or entry.moved_to is None:
            return
        keep_token = self.resume is None or self.resume.keep_token
        resume = {"resume_token": entry.token, "keep_token": keep_token, "received_frames": entry.details.next_frame}
        self.resumable = self.stream.options.resumable
        try:
            await self.service.relays.try_owner(entry.moved_to, self.connection)
        finally:
            self.to_relay = [json.dumps({"type": "session.resume", **resume}), *self.unhandled]

    async def next_packet(self) -> Packet | None:
        self.told = None
        while True:
            if self.told_watchers != self.stream.watchers:
                self.told_watchers = self.stream.watchers
                await self.connection.send(wire.text("session.watchers", count=self.told_watchers))
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    return await self.stream.next_packet()
            if hindrance := self.stream.hindrance:
                await self.tell("session.waiting", hindrance, WAITING_REMINDER_S)

    async def tell(self, kind: str, fields: dict[str, Any], reminder_s: float) -> None:
        """Say why nothing comes: when that changes, and now and then."""
        if fields != self.told or clock.now() - self.told_at > reminder_s:
            self.told, self.told_at = fields, clock.now()
            await self.connection.send(wire.text(kind, **fields))

    async def say_done(self) -> None:
        latency_s = None if self.stopped_s is None else self.stream.session.clock() - self.stopped_s
        done = wire.text(
            "session.done", chunks=self.binary_messages, stopped=latency_s is not None, stop_latency_s=latency_s
        )
        await self.connection.send(done)
