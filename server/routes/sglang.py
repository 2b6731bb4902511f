"""WS /v1/realtime_video/generate: the same live stream, for SGLang's clients."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, WebSocket

from worldreel.engine.driver.session import MadeChunk, Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import Rig
from worldreel.engine.inputs.controls import Event, Move, key_script
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import Request
from worldreel.server import clock
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.connection import MAX_CONTROL_LENGTH, Connection, Gone, close_code
from worldreel.server.live.outbox import Piece
from worldreel.server.live.registry import Entry
from worldreel.server.live.stream import LiveStream, Manner
from worldreel.server.routes import sglang_messages as wire
from worldreel.server.service import Service, service_of

router = APIRouter()


@router.websocket("/v1/realtime_video/generate")
async def generate(socket: WebSocket) -> None:
    service = service_of(socket)
    await socket.accept()
    await Adapter(service, Connection(socket, service.config.client_timeout)).serve()


class Adapter:
    stream: LiveStream
    batches: wire.Batches
    request: Request  # the budget counts its image for as long as it is kept

    def __init__(self, service: Service, connection: Connection) -> None:
        self.service, self.connection = service, connection
        self.tap = ""  # the latest keys that no frame has acted on yet
        self.early_prompt: Event | None = None
        self.received: Event | None = None  # the latest event with an id
        self.applied: Event | None = None  # the latest of those that a chunk has acted on

    async def serve(self) -> None:
        code = 1000
        try:
            entry = await self.begin()
            self.stream = entry.stream
            try:
                await self.connection.run(self.listen(), self.play())
            finally:
                self.service.streams.viewer_left(entry, self.connection, for_good=True)
        except Gone:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            code = 1008 if refusal.status == 429 else close_code(refusal)
            with suppress(Gone):
                await self.connection.send(wire.error_message(refusal))
        await self.connection.close(code)

    async def begin(self) -> Entry:
        """A bad `init` may be followed by another, until the deadline for starting."""
        started_at, problem = clock.now(), None
        parse_init = partial(wire.parse_init, spec=self.service.spec)
        with self.connection.incoming.arrival():
            while True:
                try:
                    message = await self.connection.receive_start(started_at)
                except Refusal as refusal:
                    raise problem or refusal from None  # the browser client shows only the last error
                try:
                    return await self.start(await self.connection.incoming.parse(parse_init, message))
                except InputError as error:
                    problem = as_refusal(InputError(error.reason, wire.THEIR_NAMES.get(error.field or "", error.field)))
                    await self.connection.send(wire.error_message(problem))

    async def start(self, init: wire.Init) -> Entry:
        service = self.service
        service.admission.check_room()
        files = {"first_frame": init.first_frame} if isinstance(init.first_frame, bytes) else {}
        self.request = request = await service.intake.request(init, files, "first_frame", endless=True)
        if init.condition_inputs.camera_actions:  # which do not set the length in this protocol
            request = replace(request, frames=init.num_frames)
        session = await asyncio.to_thread(Session, request)
        self.batches = wire.Batches(init, request.size)
        manner = Manner(fps=init.fps, by_clock=init.realtime_output_pacing)
        return await service.streams.start(session, manner, self.connection)

    async def listen(self) -> None:
        while True:
            message = await self.connection.receive()
            try:
                if len(message) > MAX_CONTROL_LENGTH:
                    raise InputError(f"an event may have {MAX_CONTROL_LENGTH} bytes")
                await self.handle(wire.EventMessage.checked(wire.parse(message, "event")))
            except InputError as error:
                await self.connection.send(wire.error_message(as_refusal(error)))

    async def handle(self, message: wire.EventMessage) -> None:
        inputs, session = message.inputs(), self.stream.session
        event = Event("" if message.event_id is None else str(message.event_id), session.clock())
        if "prompt" in inputs:
            if not isinstance(inputs["prompt"], str):
                raise InputError("must be a string", "prompt")
            event = replace(event, prompt=await asyncio.to_thread(read_prompt, self.service.spec, inputs["prompt"]))
        if "camera_actions" in inputs:
            event = replace(event, move=self.move(inputs["camera_actions"]))
        wait = event.prompt is not None and not session.made  # chunk 0 always has the prompt of `init`
        if event.move or not wait:
            self.stream.push(replace(event, prompt=None) if wait else event)
        if wait:
            self.early_prompt = replace(event, move=None)
        elif event.prompt is not None:
            self.early_prompt = None
        if event.id:
            self.received = event
            self.stream.hurry()

    def move(self, actions: Any) -> Move:
        if not isinstance(actions, dict):
            script = wire.KeyScript.checked({"camera_actions": actions}).camera_actions
            self.tap = ""
            return key_script([wire.known_keys(keys) for keys in script])
        sets = [wire.known_keys(step.actions) for step in wire.KeyState.checked(actions).transitions]
        self.tap = next(filter(None, reversed(sets)), self.tap)

        def step(rig: Rig, frame: int) -> np.ndarray:
            """The last set is held. If it is empty, keys that were only tapped still get one frame."""
            tap, self.tap = self.tap, ""
            return rig.press(sets[-1] or ("" if frame else tap))

        return Move(step)

    async def play(self) -> None:
        stream = self.stream
        while (piece := await stream.next_piece()) and (chunk := piece.chunk):
            if self.early_prompt is not None:
                stream.session.controls.push(self.early_prompt)
                self.early_prompt = None
            for event, _ in chunk.sample.started:
                if self.applied is None or event.received_s >= self.applied.received_s:
                    self.applied = event
            if self.received and (self.applied is None or self.applied.received_s < self.received.received_s):
                stream.hurry()  # it came while this chunk was being made
            await self.send(piece, chunk)
        if stream.error is not None:
            raise stream.error

    async def send(self, piece: Piece, chunk: MadeChunk) -> None:
        session, row, waited_s = self.stream.session, chunk.row, self.stream.waited_s
        names = {"request_id": f"{session.id}_{row.chunk}", "chunk_index": row.chunk}
        event = {} if self.applied is None else {"event_id": int(self.applied.id)}
        payload = await self.stream.encode(self.batches, piece)
        messages, batches = self.batches.messages(payload, names | event)
        started_s = session.clock()
        await self.connection.send(*messages)
        self.stream.sent(piece, len(payload.data))
        stats = {
            "session_id": session.id,
            "event_id": event.get("event_id"),
            "num_batches": batches,
            "num_frames": row.frames,
            "raw_bytes": chunk.frames.nbytes,
            "ws_payload_bytes": sum(map(len, messages)),
            "content_type": wire.CONTENT_TYPES[self.batches.codec],
        }
        times = wire.stage_times(chunk, waited_s, session.clock() - started_s)
        await self.connection.send(wire.pack("chunk_stats", **names, **stats, **times))
