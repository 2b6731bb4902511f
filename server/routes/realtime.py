"""WS /v1/realtime/video: one connection is one stream."""

import asyncio
import io
import secrets
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, WebSocket

from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.controls import Event
from worldreel.engine.inputs.prompt import Prompt, read_prompt
from worldreel.server import clock
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.connection import MAX_CONTROL_LENGTH, Connection, Gone, close_code
from worldreel.server.live.drive import Drive
from worldreel.server.live.outbox import Piece
from worldreel.server.live.registry import Entry
from worldreel.server.live.stream import LiveStream
from worldreel.server.routes import realtime_messages as wire
from worldreel.server.service import Service, service_of
from worldreel.server.video.live import make_encoder
from worldreel.server.web.incoming import LongText

router = APIRouter()

MIN_PIECE_BYTES = 16 * 1024
POLL_S, QUEUE_REMINDER_S, WAITING_REMINDER_S = 0.1, 10, 2


@router.websocket("/v1/realtime/video")
async def realtime_video(socket: WebSocket) -> None:
    service = service_of(socket)
    await socket.accept()
    await Viewer(service, Connection(socket, service.config.client_timeout)).serve()


class Viewer:
    entry: Entry
    stream: LiveStream
    drive: Drive

    def __init__(self, service: Service, connection: Connection) -> None:
        self.service, self.connection = service, connection
        self.binary_messages = 0
        self.stopped_s: float | None = None
        self.told: dict[str, Any] | None = None
        self.told_at = 0.0

    async def serve(self) -> None:
        code, hope = 1000, {}
        try:
            resume = await self.begin()
            for_good = True
            try:
                await self.connection.run(self.listen(), self.play(resume))
                for_good = False  # its last chunks may yet be lost on the way
                await self.say_done()
            except Gone:
                for_good = False
            finally:
                hope = {"resumable": True} if self.entry.outlives_server else {}
                self.service.streams.viewer_left(self.entry, self.connection, for_good or self.stopped_s is not None)
        except Gone:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            code = close_code(refusal)
            with suppress(Gone):
                await self.connection.send(wire.error_text(refusal, fatal=True, **hope))
        await self.connection.close(code)

    async def begin(self) -> wire.Resume | None:
        """Start or resume a stream. Nothing large of a start is kept."""
        incoming = self.connection.incoming
        with incoming.arrival():
            first = await incoming.parse(wire.read_first, await self.connection.receive_start())
            if isinstance(first, wire.Resume):
                self.entry = await self.service.streams.resume(first.resume_token, self.connection, first.next_frame)
            else:
                self.entry = await self.start(first)
        self.stream = self.entry.stream
        self.drive = Drive(self.stream.session.chunk_frames)
        return first if isinstance(first, wire.Resume) else None

    async def start(self, start: wire.Start) -> Entry:
        service, manner = self.service, start.manner()
        service.streams.check_room(start.replaces)
        files = {} if start.image_bytes is None else {"image_bytes": await self.upload(start.image_bytes)}
        request = await service.intake.request(start, files, next(iter(files), "image_reference"), endless=True)
        session = await asyncio.to_thread(Session, request)
        return await service.streams.start(session, manner, self.connection, start.replaces)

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

    async def listen(self) -> None:
        while self.stopped_s is None:
            message = await self.connection.receive()
            try:
                if len(message) > MAX_CONTROL_LENGTH:
                    raise Refusal(413, "too_large", f"a control message may have {MAX_CONTROL_LENGTH} characters")
                reply = await self.handle(*wire.parse(message))
            except (InputError, Refusal) as error:
                reply = wire.error_text(as_refusal(error), fatal=False)
            if reply is not None:
                await self.connection.send(reply)

    async def handle(self, kind: Any, fields: dict[str, Any]) -> str | None:
        stream, session = self.stream, self.stream.session
        match kind:
            case "session.interaction":
                return await self.interact(fields)
            case "session.step":
                step = wire.Step.checked(fields)
                action = step.action(session.chunk_frames)
                stream.step(action, await self.read(step.prompt, "prompt"))
                if action is not None:
                    self.service.streams.steered(self.entry)
            case "session.ping":
                return wire.text("session.pong", clock_s=session.clock())
            case "session.playback":
                playback = wire.Playback.checked(fields)
                stream.played(playback.position_seconds, playback.margin_seconds)
            case "session.stop":
                self.stopped_s = session.clock()
                stream.end()
            case _:
                known = "session.interaction, .step, .playback, .ping or .stop"
                raise InputError(f"must be {known} once a stream runs", "type")
        return None

    async def interact(self, fields: dict[str, Any]) -> str:
        session, seen = self.stream.session, self.entry.event_ids
        given = fields["interaction"].get("event_id") if isinstance(fields.get("interaction"), dict) else None
        event_id = given[:200] if isinstance(given, str) else f"event_{secrets.token_hex(8)}"
        try:
            interaction = wire.InteractionMessage.checked(fields).interaction
            if event_id in seen:
                conflict = Refusal(409, "event_id_conflict", "event_id: was already used in this stream", "event_id")
                return wire.error_text(conflict, fatal=False, event_id=event_id)
            received_s, move = session.clock(), interaction.move(session.chunk_frames, self.drive)
            prompt = await self.read(interaction.event.prompt, "event.prompt")
            await self.stream.wait_for_room()
            self.stream.push(Event(event_id, received_s, move, prompt))
            interaction.steer(self.drive)
        except InputError as error:
            failure = Refusal(400, "interaction_failed", str(error), error.field)
            return wire.error_text(failure, fatal=False, event_id=event_id)
        self.entry.remember(event_id)
        if move is not None:
            self.service.streams.steered(self.entry)
        warnings = {"warnings": prompt.warnings} if prompt and prompt.warnings else {}
        return wire.text("session.interaction.queued", event_id=event_id, **warnings)

    async def read(self, words: str | None, field: str) -> Prompt | None:
        return None if words is None else await asyncio.to_thread(read_prompt, self.service.spec, words, field)

    async def play(self, resume: wire.Resume | None) -> None:
        stream, manner = self.stream, self.stream.manner
        await self.wait_in_queue()
        encoder = await asyncio.to_thread(
            make_encoder, manner.format, *stream.session.request.size, manner.fps, first_frame=stream.outbox.next_frame
        )
        if resume is None or not resume.keep_token:
            await self.service.streams.issue_token(self.entry)
        started = wire.start_text(stream, self.entry.token, resumed=resume is not None, codec=encoder.codec)
        await self.connection.send(started)
        while piece := await self.next_piece():
            # Frames that a viewer has seen must be ones that the next server can make again.
            payload, _ = await asyncio.gather(stream.encode(encoder, piece), self.service.walks.written(stream.session))
            metadata = wire.metadata_text(stream, piece, payload, self.binary_messages)
            self.binary_messages += 1
            await self.connection.send(metadata, payload.data)
            if stream.viewer is self.connection:
                stream.sent(piece, len(payload.data))
        if stream.error is not None:
            raise stream.error

    async def wait_in_queue(self) -> None:
        stream = self.stream
        while position := self.service.admission.position(stream.seat.place):
            reason = "slots" if self.service.scheduler.trouble is None else "loading"
            await self.tell("session.queued", {"position": position, "reason": reason}, QUEUE_REMINDER_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    await stream.seat.place.granted.wait()
        if stream.error is not None:
            raise stream.error

    async def next_piece(self) -> Piece | None:
        self.told = None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S):
                    return await self.stream.next_piece()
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
