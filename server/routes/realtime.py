"""WS /v1/realtime/video: one connection is one stream."""

import asyncio
import secrets
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from fastapi import APIRouter, WebSocket

from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.intake.unpack import parse_json
from worldreel.server.live.connection import MAX_CONTROL_LENGTH, Connection, Gone, close_code, encode
from worldreel.server.live.pacing import Pacer
from worldreel.server.live.registry import Entry
from worldreel.server.live.stream import LiveStream
from worldreel.server.routes.realtime_messages import InteractionMessage, Playback, Resume, Start
from worldreel.server.routes.realtime_replies import error_text, metadata_text, start_text, text
from worldreel.server.service import Service, service_of
from worldreel.server.video.live import make_encoder

router = APIRouter()

NOT_ECHOED = {"image_reference", "input_reference", "reference_url", "actions", "extra_params", "extra_body"}
REMEMBERED_EVENT_IDS = 10_000
QUEUE_POLL_S, QUEUE_REMINDER_S = 0.1, 10


@dataclass
class Details:
    """What a resumed connection needs from the first one."""

    format: str
    config: dict[str, Any]
    event_ids: OrderedDict[str, None] = field(default_factory=OrderedDict)


@router.websocket("/v1/realtime/video")
async def realtime_video(socket: WebSocket) -> None:
    service = service_of(socket)
    await socket.accept()
    await Viewer(service, Connection(socket, service.config.client_timeout)).serve()


def parse(message: str | bytes) -> tuple[Any, dict[str, Any]]:
    fields = parse_json(message) if isinstance(message, str) else None
    if not isinstance(fields, dict):
        raise InputError("a message must be a JSON object, sent as text")
    return fields.pop("type", None), fields


class Viewer:
    entry: Entry
    stream: LiveStream
    details: Details

    def __init__(self, service: Service, connection: Connection) -> None:
        self.service, self.connection = service, connection
        self.binary_messages = 0
        self.stopped_s: float | None = None

    async def serve(self) -> None:
        code = 1000
        try:
            resumed = await self.begin()
            for_good = True
            try:
                await self.connection.run(self.listen(), self.play(resumed))
                for_good = False  # its last chunks may yet be lost on the way
                await self.say_done()
            except Gone:
                for_good = False
            finally:
                self.service.streams.viewer_left(self.entry, self.connection, for_good or self.stopped_s is not None)
        except Gone:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            code = close_code(refusal)
            with suppress(Gone):
                await self.connection.send(error_text(refusal, fatal=True))
        await self.connection.close(code)

    async def begin(self) -> bool:
        """Start or resume a stream, and say which."""
        service = self.service
        with service.intake.arrival():
            kind, fields = parse(await self.connection.receive_start())
            if kind == "session.resume":
                resume = Resume.checked(fields)
                last = resume.last_generation_chunk_index
                self.entry = service.streams.resume(
                    resume.resume_token, self.connection, 0 if last is None else last + 1
                )
            elif kind == "session.start":
                start = Start.flattened(fields)
                service.admission.check_room()
                request = await service.intake.request(start, {}, "image_reference", endless=True)
                session = await asyncio.to_thread(Session, request)
                pacer = Pacer(start.fps, by_clock=request.frames is None, options=start.streaming_pacing)
                known = {name for name in start.model_fields_set - NOT_ECHOED if name in Start.model_fields}
                details = Details(start.format, start.model_dump(include=known - {"streaming_pacing"}))
                stream = service.live_stream(session, pacer, start.resumable)
                self.entry = service.streams.add(stream, self.connection, details)
            else:
                raise InputError("the first message must be session.start or session.resume", "type")
        self.stream, self.details = self.entry.stream, self.entry.details
        return kind == "session.resume"

    async def listen(self) -> None:
        while self.stopped_s is None:
            message = await self.connection.receive()
            try:
                if len(message) > MAX_CONTROL_LENGTH:
                    raise Refusal(413, "too_large", f"a control message may have {MAX_CONTROL_LENGTH} characters")
                reply = await self.handle(*parse(message))
            except (InputError, Refusal) as error:
                reply = error_text(as_refusal(error), fatal=False)
            if reply is not None:
                await self.connection.send(reply)

    async def handle(self, kind: Any, fields: dict[str, Any]) -> str | None:
        match kind:
            case "session.interaction":
                return await self.interact(fields)
            case "session.ping":
                return text("session.pong", clock_s=self.stream.session.clock())
            case "session.playback":
                self.stream.played(Playback.checked(fields).position_seconds)
            case "session.stop":
                self.stopped_s = self.stream.session.clock()
                self.stream.end()
            case _:
                raise InputError("must be session.interaction, .playback, .ping or .stop once a stream runs", "type")
        return None

    async def interact(self, fields: dict[str, Any]) -> str:
        session, seen = self.stream.session, self.details.event_ids
        given = fields["interaction"].get("event_id") if isinstance(fields.get("interaction"), dict) else None
        event_id = given[:200] if isinstance(given, str) else f"event_{secrets.token_hex(8)}"
        try:
            interaction = InteractionMessage.checked(fields).interaction
            if event_id in seen:
                conflict = Refusal(409, "event_id_conflict", "event_id: was already used in this stream", "event_id")
                return error_text(conflict, fatal=False, event_id=event_id)
            event = interaction.to_event(event_id, session.clock(), session.chunk_frames)
            if (words := interaction.event.prompt) is not None:
                prompt = await asyncio.to_thread(read_prompt, self.service.spec, words, "event.prompt")
                event = replace(event, prompt=prompt)
            self.stream.push(event)
        except InputError as error:
            return error_text(
                Refusal(400, "interaction_failed", str(error), error.field), fatal=False, event_id=event_id
            )
        seen[event_id] = None
        if len(seen) > REMEMBERED_EVENT_IDS:
            seen.popitem(last=False)
        return text("session.interaction.queued", event_id=event_id)

    async def play(self, resumed: bool) -> None:
        stream, size = self.stream, self.stream.session.request.size
        await self.wait_in_queue()
        first_frame = stream.session.frames_before(stream.next_index)
        encoder = await asyncio.to_thread(
            make_encoder, self.details.format, *size, stream.pacer.fps, first_frame=first_frame
        )
        described = {"format": self.details.format, "codec": encoder.codec, "config": self.details.config}
        await self.connection.send(start_text(stream, self.entry.token, resumed=resumed, **described))
        while chunk := await stream.next_chunk():
            payload = await encode(encoder, chunk)
            metadata = metadata_text(stream, chunk, payload, self.binary_messages)
            self.binary_messages += 1
            await self.connection.send(metadata, payload.data)
            if stream.viewer is self.connection:
                stream.sent(chunk, len(payload.data))
        if stream.error is not None:
            raise stream.error

    async def wait_in_queue(self) -> None:
        stream, told, told_s = self.stream, None, 0.0
        while position := self.service.admission.position(stream.seat.place):
            if position != told or stream.session.clock() - told_s > QUEUE_REMINDER_S:
                told, told_s = position, stream.session.clock()
                await self.connection.send(text("session.queued", position=position))
            with suppress(TimeoutError):
                async with asyncio.timeout(QUEUE_POLL_S):
                    await stream.seat.place.granted.wait()
        if stream.error is not None:
            raise stream.error

    async def say_done(self) -> None:
        latency_s = None if self.stopped_s is None else self.stream.session.clock() - self.stopped_s
        done = text(
            "session.done", chunks=self.binary_messages, stopped=latency_s is not None, stop_latency_s=latency_s
        )
        await self.connection.send(done)
