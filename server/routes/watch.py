"""The three ways to watch a live stream: live.mp4, live.mjpeg, and `session.watch` on the stream's own socket."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import NoReturn

from fastapi import APIRouter, Request
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from worldreel.engine.errors import InputError
from worldreel.server.access.callers import API_KEY, PLAY, WATCH, allow, caller_of
from worldreel.server.access.reach import check_reach
from worldreel.server.errors import as_refusal
from worldreel.server.live.connection import MAX_CONTROL_LENGTH, Connection
from worldreel.server.routes import realtime_messages as wire
from worldreel.server.routes.schema import fails, sends
from worldreel.server.service import service_of
from worldreel.server.tasks import first_of
from worldreel.server.watch.watcher import Portion, Watcher
from worldreel.server.web.gate import REPLICA_HEADER

router = APIRouter(prefix="/v1/sessions/{session_id}", tags=["watching"])

MP4, MJPEG, BOUNDARY = "video/mp4", "multipart/x-mixed-replace", "frame"
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the second is for nginx
LAST_WRITE_S = 1


@asynccontextmanager
async def join(connection: HTTPConnection, session_id: str, format: str) -> AsyncIterator[Watcher]:
    """Every watcher comes through here."""
    is_replica = REPLICA_HEADER in connection.headers  # the gate has checked it
    service, caller = service_of(connection), caller_of(connection)
    await check_reach(service.records, caller, session_id, "session_id")
    async with service.broadcasts.watching(session_id, format, is_replica) as watcher:
        with service.guard.holding(caller, watcher.end):
            yield watcher


# Over HTTP


@router.get("/live.mp4", response_class=Response, responses=sends(MP4) | fails(409, 429))
@allow(API_KEY, PLAY, WATCH)
async def live_mp4(request: Request, session_id: str) -> Response:
    """A live stream as it is played: H.264 in one fragmented MP4, for FFmpeg, VLC or a video element."""
    return LiveResponse(join(request, session_id, "m4s"), MP4, Portion.data)


@router.get("/live.mjpeg", response_class=Response, responses=sends(MJPEG) | fails(409, 429))
@allow(API_KEY, PLAY, WATCH)
async def live_mjpeg(request: Request, session_id: str) -> Response:
    """A live stream as it is played: one JPEG after another, for an img element."""
    return LiveResponse(join(request, session_id, "jpeg"), f"{MJPEG}; boundary={BOUNDARY}", _as_parts)


def _as_parts(portion: Portion) -> bytes:
    part = b"--%s\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n"
    return b"".join(part % (BOUNDARY.encode(), len(picture.data), picture.data) for picture in portion.pictures)


class LiveResponse(Response):
    """It ends when the stream does. For any other reason it is cut off, which tells a client to connect again."""

    def __init__(
        self, joining: AbstractAsyncContextManager[Watcher], media_type: str, as_bytes: Callable[[Portion], bytes]
    ) -> None:
        self._joining, self._as_bytes = joining, as_bytes
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(UNBUFFERED)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timeout_s = service_of(HTTPConnection(scope)).config.client_timeout
        with suppress(TimeoutError):
            async with self._joining as watcher:
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                await first_of(self._write(watcher, send, timeout_s), _until_gone(receive), watcher.ended.wait())
            if watcher.error is None:
                async with asyncio.timeout(LAST_WRITE_S):
                    return await send({"type": "http.response.body"})
        scope["hang_up"]()
        await _until_gone(receive)

    async def _write(self, watcher: Watcher, send: Send, timeout_s: float) -> None:
        has_begun = False
        while True:
            while (portion := watcher.take()) is None:
                await watcher.feed.changed()
            if portion.opens_track and has_begun and self.media_type == MP4:
                return  # one MP4 cannot change its size or its frame rate
            has_begun = True
            async with asyncio.timeout(timeout_s):
                await send({"type": "http.response.body", "body": self._as_bytes(portion), "more_body": True})


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


# Over a WebSocket


async def watch_on_socket(socket: HTTPConnection, connection: Connection, watch: wire.Watch) -> None:
    """Raises the refusal that ended it, if one did."""
    async with join(socket, watch.session_id, watch.format) as watcher:
        await first_of(_play(connection, watcher, watch), _listen(connection, watcher), watcher.ended.wait())
    if watcher.error is not None:
        raise watcher.error
    await connection.send(wire.text("session.done"))


async def _play(connection: Connection, watcher: Watcher, watch: wire.Watch) -> NoReturn:
    told = 0
    while True:
        if told != watcher.feed.watchers:
            told = watcher.feed.watchers
            await connection.send(wire.text("session.watchers", count=told))
        elif (portion := watcher.take()) is not None:
            data = portion.data()
            start = [wire.watch_start_text(watch.session_id, portion.track)] if portion.opens_track else []
            await connection.send(*start, wire.watch_metadata_text(portion, len(data)), data)
        else:
            await watcher.feed.changed()


async def _listen(connection: Connection, watcher: Watcher) -> None:
    """Until the watcher says stop. It cannot change the stream."""
    while True:
        message = await connection.receive()
        try:
            if len(message) > MAX_CONTROL_LENGTH:
                raise InputError(f"a control message may have {MAX_CONTROL_LENGTH} characters")
            match wire.parse(message):
                case "session.stop", _:
                    return
                case "session.ping", _:
                    await connection.send(wire.text("session.pong"))
                case "session.watchers", fields if watcher.is_replica:
                    watcher.stands_for = wire.Watchers.checked(fields).count
                case _:
                    raise InputError("must be session.ping or .stop, since a watcher cannot steer", "type")
        except InputError as error:
            await connection.send(wire.error_text(as_refusal(error), fatal=False))
