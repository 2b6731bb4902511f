"""WS /v1/realtime_video/generate: the same live stream, for SGLang's clients."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, WebSocket

from worldreel.engine import clock
from worldreel.engine.driver.events import ChunkMade
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import Rig
from worldreel.engine.inputs.controls import Event, Move, key_script
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.server.access.callers import API_KEY, PLAY, allow
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.options import StreamOptions
from worldreel.server.live.packets import Packet
from worldreel.server.live.stream import LiveStream
from worldreel.server.routes import sglang_messages as wire
from worldreel.server.routes.viewer import Viewer

router = APIRouter()


@router.websocket("/v1/realtime_video/generate")
@allow(API_KEY, PLAY)
async def generate(socket: WebSocket) -> None:
    await SglangViewer(socket).serve()


class SglangViewer(Viewer):
    close_codes = Viewer.close_codes | {429: 1008}
    batches: wire.Batches

    def __init__(self, socket: WebSocket) -> None:
        super().__init__(socket)
        self.tap = ""  # the latest keys that no frame has acted on yet
        self.received: Event | None = None  # the latest event with an id
        self.applied: Event | None = None  # the latest of those that a chunk has acted on

    def error_message(self, refusal: Refusal, fatal: bool) -> bytes:
        return wire.error_message(refusal)

    async def say_done(self) -> None:
        """In this protocol, closing the socket says it."""

    async def begin(self) -> LiveStream:
        """A bad `init` may be followed by another, until the deadline for starting."""
        started_at, problem = clock.now(), None
        parse_init = partial(wire.parse_init, spec=self.service.spec)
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

    async def start(self, init: wire.Init) -> LiveStream:
        service, caller = self.service, self.caller.acting_for(init.user)
        await service.queue.check_room()
        files = {"first_frame": init.first_frame} if isinstance(init.first_frame, bytes) else {}
        request = await service.intake.request(caller, init, files, "first_frame", endless=True)
        if init.condition_inputs.camera_actions:  # which do not set the length in this protocol
            request = replace(request, frames=init.num_frames)
        session = await asyncio.to_thread(Session, request)
        self.batches = wire.Batches(init, request.size)
        options = StreamOptions(fps=init.fps, by_clock=init.realtime_output_pacing)
        return await service.streams.start(caller, session, options, self.connection)

    async def handle(self, message: str | bytes) -> None:
        await self.apply(wire.EventMessage.checked(wire.parse(message, "event")))

    async def apply(self, message: wire.EventMessage) -> None:
        inputs, session = message.inputs(), self.stream.session
        event = Event("" if message.event_id is None else str(message.event_id), session.clock())
        if "prompt" in inputs:
            if not isinstance(inputs["prompt"], str):
                raise InputError("must be a string", "prompt")
            event = replace(event, prompt=await asyncio.to_thread(read_prompt, self.service.spec, inputs["prompt"]))
        with session.mailbox.lock:  # the manager's thread reads `tap`
            if "camera_actions" in inputs:
                event = replace(event, move=self.move(inputs["camera_actions"]))
            if event.prompt is None or session.mailbox.begun:
                self.stream.push(event)
            else:  # chunk 0 always has the prompt of `init`
                if event.move is not None:
                    self.stream.push(replace(event, prompt=None))
                session.mailbox.for_second_chunk = replace(event, move=None)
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
        while (packet := await stream.next_packet()) and (chunk := packet.chunk):
            for event, _ in chunk.sample.started:
                if self.applied is None or event.received_s >= self.applied.received_s:
                    self.applied = event
            if self.received and (self.applied is None or self.applied.received_s < self.received.received_s):
                stream.hurry()  # it came while this chunk was being made
            await self.send(packet, chunk)

    async def send(self, packet: Packet, chunk: ChunkMade) -> None:
        session, row, waited_s = self.stream.session, chunk.entry.row, self.stream.waited_s
        names = {"request_id": f"{session.id}_{row.chunk}", "chunk_index": row.chunk}
        event = {} if self.applied is None else {"event_id": int(self.applied.id)}
        payload = await self.stream.encode(self.batches, packet, self.connection)
        messages, batches = self.batches.messages(payload, names | event)
        started_s = session.clock()
        await self.connection.send(*messages)
        self.stream.sent(packet, len(payload.data))
        stats = {
            "session_id": session.id,
            "event_id": event.get("event_id"),
            "num_batches": batches,
            "num_frames": row.frames,
            "raw_bytes": sum(part.nbytes for part in chunk.parts),
            "ws_payload_bytes": sum(map(len, messages)),
            "content_type": wire.CONTENT_TYPES[self.batches.codec],
        }
        times = wire.stage_times(chunk, waited_s, session.clock() - started_s)
        await self.connection.send(wire.pack("chunk_stats", **names, **stats, **times))
