"""What a client sends, as a body or as WebSocket messages: limited in size and pace, and counted in the budget."""

import asyncio
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import Message, Receive

from worldreel.engine.errors import InputError
from worldreel.server import clock
from worldreel.server.errors import Refusal
from worldreel.server.web.budget import HEAVY_BYTES, Budget, Claim, weight

T = TypeVar("T")
Data = TypeVar("Data", bytes, str | bytes)

MAX_BODY_BYTES = 100 * 2**20  # the largest image in base64, or as a file beside two camera files
MIN_UPLOAD_BYTES_PER_S = 16_000


class LongText(bytes):
    """A WebSocket's text message, still in UTF-8: as a `str`, one emoji would make all of it four times as large."""


class Incoming:
    """One HTTP request's or one WebSocket's. A route finds it with `incoming_of`."""

    def __init__(self, connection: HTTPConnection, receive: Receive, budget: Budget, patience_s: float) -> None:
        self.limit = MAX_BODY_BYTES  # a route that streams its body to disk may raise this before it reads
        self._receive, self._budget, self._patience_s = receive, budget, patience_s
        self._claim, self._arriving = Claim(budget), False
        length = connection.headers.get("content-length", "")
        self._announced = int(length) if length.isdecimal() else 0
        self.unfinished = self._announced > 0 or "transfer-encoding" in connection.headers
        self._received, self._started_at = 0, clock.now()
        self._first: Message | None = None

    @contextmanager
    def arrival(self) -> Iterator[None]:
        """All that is received and parsed within stays in the budget until the end."""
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
        """`function(data)`, off the event loop. The budget counts the larger of the data and the result."""

        def run() -> tuple[T, int]:
            return (value := function(data)), weight(value)

        value, size = await self._budget.work(run, heavy=len(data) > HEAVY_BYTES)
        self._claim.add(max(0, size - len(data)))
        return value

    async def piece(self) -> Message:
        """The next part of a body, or of a WebSocket message that has begun."""
        if not self.unfinished:
            return await self._receive()  # after a whole body, only a disconnect can follow
        self._check_size(self._announced)
        behind = clock.now() - self._started_at - self._received / MIN_UPLOAD_BYTES_PER_S
        try:
            async with asyncio.timeout(self._patience_s - max(behind, 0)):
                return self._count(await self._from_client())
        except TimeoutError:
            self.unfinished = False
            raise Refusal(408, "client_timeout", "the request came too slowly") from None

    async def body(self) -> bytes:
        """An HTTP request's whole body."""
        self._check_size(self._announced)
        self._claim.check(self._announced)  # refuse early, but count only what has come: a promise holds no memory
        return await self._gather(await self.piece())

    async def begun(self) -> None:
        """Wait for a WebSocket's next message to begin. From then on it has as long as it keeps moving."""
        if self._first is None:
            if not self._arriving:
                self._claim.release()
            self._first = await self._from_client()
            self._received, self._started_at = 0, clock.now()

    async def message(self) -> Message:
        """A WebSocket's next event, with a message put together from the pieces that the listener passes on."""
        await self.begun()
        first, self._first = self._first, None
        assert first is not None
        if "body" not in first:
            return first
        try:
            data = await self._gather(self._count(first))
            if not first["is_text"]:
                return {"type": "websocket.receive", "bytes": data}
            text = await self._budget.work(LongText, data, heavy=True) if len(data) > HEAVY_BYTES else data.decode()
            return {"type": "websocket.receive", "text": text}
        except ClientDisconnect:
            return {"type": "websocket.disconnect", "code": 1006}
        except UnicodeDecodeError:
            raise InputError("a text message must be UTF-8") from None

    async def discard(self) -> None:
        """Read the rest of a refused body. Most clients cannot see an answer until they have sent everything."""
        with suppress(Refusal):
            while self.unfinished:
                await self.piece()

    def close(self) -> None:
        self._claim.release()

    async def _from_client(self) -> Message:
        self._budget.awaited += (counted := self._arriving)
        try:
            return await self._receive()
        finally:
            self._budget.awaited -= counted

    async def _gather(self, piece: Message) -> bytes:
        with io.BytesIO() as whole:
            while "body" in piece:
                self._claim.add(len(piece["body"]))
                whole.write(piece["body"])
                if not self.unfinished:
                    return whole.getvalue()
                piece = await self.piece()
        raise ClientDisconnect

    def _count(self, piece: Message) -> Message:
        self._received += len(piece.get("body", b""))
        self.unfinished = piece.get("more_body", False)
        self._check_size(self._received)
        return piece

    def _check_size(self, size: int) -> None:
        if size > self.limit:
            raise Refusal(413, "too_large", f"the request is larger than the limit of {self.limit // 2**20} MiB")


def incoming_of(connection: HTTPConnection) -> Incoming:
    return connection.scope["incoming"]
