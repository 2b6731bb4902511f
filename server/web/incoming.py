"""What a client sends, as a body or as WebSocket messages: limited in size and pace, and counted in the budget."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar, overload

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import Message, Receive
from starlette.websockets import WebSocket

from worldreel.engine import clock
from worldreel.engine.errors import InputError
from worldreel.engine.footprint import footprint
from worldreel.server.errors import Refusal
from worldreel.server.web.budget import HEAVY_BYTES, Budget, Claim

T = TypeVar("T")
Data = TypeVar("Data")

MAX_BODY_BYTES = 100 * 2**20  # the largest image in base64, or as a file beside two camera files
MIN_UPLOAD_BYTES_PER_S = 16_000
MESSAGE_GREW = "websocket.message_grew"  # our own ASGI event, from websocket.py


class LongText(bytes):
    """A WebSocket's text message, still in UTF-8: as a `str`, one emoji would make all of it four times as large."""


class Incoming:
    """What an HTTP request and a WebSocket have in common. A route finds its own with `incoming_of`."""

    def __init__(self, receive: Receive, budget: Budget, timeout_s: float) -> None:
        self._claim = Claim(budget)
        self._receive, self._budget, self._timeout_s = receive, budget, timeout_s
        self._arriving = False
        self._received = 0  # bytes of the body, or of the latest message
        self._started_at = clock.now()

    @contextmanager
    def arrival(self) -> Iterator[None]:
        """Receive and check a request within this. All that it needs stays in the budget until the end."""
        self._budget.check_arrivals()
        self._budget.arrivals += 1
        self._arriving = True
        try:
            yield
        finally:
            self._budget.arrivals -= 1
            self._arriving = False
            self._claim.release()

    async def parse(self, function: Callable[[Data], T], data: Data) -> T:
        """`function(data)`, off the event loop. The budget counts the larger of what was received and the result."""

        def parse_and_weigh() -> tuple[T, int]:
            value = function(data)
            return value, footprint(value)

        value, size = await self._budget.work(parse_and_weigh, heavy=self._received > HEAVY_BYTES)
        self._claim.add(max(0, size - self._received))
        return value

    def close(self) -> None:
        self._claim.release()

    async def _next_event(self) -> Message:
        if not self._arriving:
            return await self._receive()
        self._budget.awaited += 1
        try:
            return await self._receive()
        finally:
            self._budget.awaited -= 1

    async def _next_event_in_time(self) -> Message:
        """A sender may be silent for the timeout, less the time by which it has fallen behind the slowest pace."""
        behind_s = clock.now() - self._started_at - self._received / MIN_UPLOAD_BYTES_PER_S
        try:
            async with asyncio.timeout(self._timeout_s - max(behind_s, 0)):
                return await self._next_event()
        except TimeoutError:
            raise Refusal(408, "client_timeout", "the request came too slowly") from None


class IncomingBody(Incoming):
    """The size is checked here because Starlette's own limit answers in plain text, without the error's code."""

    def __init__(self, request: HTTPConnection, receive: Receive, budget: Budget, timeout_s: float) -> None:
        super().__init__(receive, budget, timeout_s)
        self.limit = MAX_BODY_BYTES  # a route that streams its body to disk may raise this before it reads
        length = request.headers.get("content-length", "")
        self._announced = int(length) if length.isdecimal() else 0
        self.unfinished = self._announced > 0 or "transfer-encoding" in request.headers

    async def receive(self) -> Message:
        """ASGI's `receive`, within the limits."""
        if not self.unfinished:
            return await self._receive()  # after a whole body, only a disconnect can follow
        self._check_size()
        try:
            event = await self._next_event_in_time()
        except Refusal:
            self.unfinished = False  # `discard` must not wait for the rest
            raise
        self._received += len(event.get("body", b""))
        self.unfinished = event.get("more_body", False)
        self._check_size()
        return event

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        """The body as it arrives, counted in the budget."""
        self._check_size()
        # An announced length can be refused early. It is not counted, or idle clients could use up the budget.
        self._claim.check(self._announced)
        while self.unfinished:
            event = await self.receive()
            if event["type"] == "http.disconnect":
                raise ClientDisconnect
            self._claim.add(len(event["body"]))
            yield event["body"]

    async def discard(self) -> None:
        """Read the rest of a refused body. Most clients cannot see an answer until they have sent everything."""
        with suppress(Refusal):
            while self.unfinished:
                await self.receive()

    def _check_size(self) -> None:
        if max(self._announced, self._received) > self.limit:
            raise Refusal(413, "too_large", f"the request is larger than the limit of {self.limit // 2**20} MiB")


class IncomingMessages(Incoming):
    _first_event: Message | None = None  # the start of a message that has not been asked for yet

    async def begun(self) -> None:
        """Wait for the next message to begin. From then on it has as long as it keeps moving."""
        if self._first_event is None:
            if not self._arriving:
                self._claim.release()  # the message before has been dealt with
            self._first_event = await self._next_event()
            self._received, self._started_at = 0, clock.now()

    async def receive(self) -> Message:
        """ASGI's `receive`, within the limits."""
        await self.begun()
        event, self._first_event = self._first_event, None
        assert event is not None
        while event["type"] == MESSAGE_GREW:
            self._count(event["size"])
            event = await self._next_event_in_time()
        if event["type"] != "websocket.receive":
            return event
        self._count(len(event["bytes"]))
        if event["is_text"]:
            return {"type": "websocket.receive", "text": await self._as_text(event["bytes"])}
        return event

    def _count(self, size: int) -> None:
        self._claim.add(size - self._received)
        self._received = size

    async def _as_text(self, data: bytes) -> str | LongText:
        if len(data) > HEAVY_BYTES:
            return await self._budget.work(LongText, data, heavy=True)
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise InputError("a text message must be UTF-8") from None


@overload
def incoming_of(connection: Request) -> IncomingBody: ...
@overload
def incoming_of(connection: WebSocket) -> IncomingMessages: ...
def incoming_of(connection: HTTPConnection) -> Incoming:
    return connection.scope["incoming"]
