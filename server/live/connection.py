"""A viewer's WebSocket, with a deadline on every send and a limit on what it may send us."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from worldreel.server import clock
from worldreel.server.errors import Refusal
from worldreel.server.web.incoming import incoming_of

START_S = 10
MAX_CONTROL_LENGTH = 128 * 1024
MESSAGES_PER_S, MESSAGE_BURST, MAX_BACKLOG_S = 250, 1000, 120


class Gone(Exception):
    """The client has disconnected, or has stopped reading."""


class Connection:
    def __init__(self, socket: WebSocket, timeout_s: float) -> None:
        self._socket, self._timeout_s = socket, timeout_s
        self._sending = asyncio.Lock()
        self._broken = False  # a send failed, perhaps between a chunk's two messages, so nothing may follow
        self._allowance, self._counted_at = float(MESSAGE_BURST), time.monotonic()
        self.incoming = incoming_of(socket)
        self.replaced = asyncio.Event()

    async def receive(self) -> str | bytes:
        message = await self._next_message()
        now = time.monotonic()  # which goes on in a pause of the machine, as the client does
        earned = min(now - self._counted_at, MAX_BACKLOG_S) * MESSAGES_PER_S
        # After a silence, all that was sent during it may arrive at once.
        self._allowance = min(self._allowance + earned, max(self._allowance, earned, MESSAGE_BURST)) - 1
        self._counted_at = now
        if self._allowance < 0:
            raise Refusal(429, "rate_limited", f"more than {MESSAGES_PER_S} messages a second")
        return message

    async def receive_start(self, started_at: float | None = None) -> str | bytes:
        """The limit is for its first byte. After that it has as long as it keeps moving."""
        try:
            async with asyncio.timeout_at((started_at or clock.now()) + START_S):
                await self.incoming.begun()
        except TimeoutError:
            raise Refusal(408, "start_timeout", f"no stream was started within {START_S} s") from None
        return await self.receive()

    async def receive_piece(self) -> str | bytes:
        """The next part of an upload, whose size limits its number."""
        try:
            async with asyncio.timeout(self._timeout_s):
                await self.incoming.begun()
        except TimeoutError:
            raise Refusal(408, "client_timeout", "the image came too slowly") from None
        return await self._next_message()

    async def _next_message(self) -> str | bytes:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            raise Gone
        return message["text"] if message.get("text") is not None else message["bytes"]

    async def send(self, *messages: str | bytes) -> None:
        """Nothing comes between these messages, even if the caller is cancelled."""
        await asyncio.shield(self._send(messages))
        if self._broken:
            raise Gone

    async def _send(self, messages: tuple[str | bytes, ...]) -> None:
        try:
            async with asyncio.timeout(self._timeout_s), self._sending:
                for message in () if self._broken else messages:
                    await (self._socket.send_text if isinstance(message, str) else self._socket.send_bytes)(message)  # type: ignore[arg-type]
        except (TimeoutError, WebSocketDisconnect, RuntimeError):  # the last is a send after the close
            self._broken = True

    async def close(self, code: int = 1000) -> None:
        with suppress(TimeoutError, WebSocketDisconnect, RuntimeError):
            async with asyncio.timeout(1):
                await self._socket.close(code)

    async def run(self, *jobs: Coroutine[Any, Any, None]) -> None:
        """Run until one job ends or another connection takes the stream, and cancel the rest."""
        tasks = [asyncio.create_task(job) for job in (self._until_replaced(), *jobs)]  # which wins a tie
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        next(task for task in tasks if task in done).result()

    async def _until_replaced(self) -> None:
        await self.replaced.wait()
        raise Refusal(409, "resumed_elsewhere", "another connection has resumed this stream")


def close_code(refusal: Refusal) -> int:
    return {429: 1013, 500: 1011, 503: 1012}.get(refusal.status, 1008)
