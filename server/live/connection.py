"""A viewer's WebSocket, with a deadline on every send and a limit on what it may send us."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from starlette.websockets import WebSocket, WebSocketDisconnect

from worldreel.engine import clock
from worldreel.engine.errors import InputError
from worldreel.server.errors import Refusal, resumed_elsewhere
from worldreel.server.tasks import first_of
from worldreel.server.web.incoming import incoming_of

T = TypeVar("T")

START_S = 10
WAITED_HEADER = "x-worldreel-waited-ms"  # how long a relayed viewer had been connected to the other replica
MAX_CONTROL_LENGTH = 128 * 1024
MESSAGES_PER_S, MESSAGE_BURST = 250, 1000


class Gone(Exception):
    """The client has disconnected, or has stopped reading."""


class RateLimit:
    """A token bucket for a viewer's messages."""

    def __init__(self) -> None:
        self._allowance = float(MESSAGE_BURST)
        self._counted_at = clock.now()
        self._paused_s = clock.paused_s()

    def count_message(self) -> None:
        now, paused_s = clock.now(), clock.paused_s()
        if self._allowance < MESSAGE_BURST:
            self._allowance = min(self._allowance + (now - self._counted_at) * MESSAGES_PER_S, MESSAGE_BURST)
        # What a client sent while the server was paused arrives all at once, so a pause may overfill the bucket.
        self._allowance += (paused_s - self._paused_s) * MESSAGES_PER_S
        self._counted_at, self._paused_s = now, paused_s
        self._allowance -= 1
        if self._allowance < 0:
            raise Refusal(429, "rate_limited", f"more than {MESSAGES_PER_S} messages a second")


class Connection:
    def __init__(self, socket: WebSocket, timeout_s: float) -> None:
        self._socket, self._timeout_s = socket, timeout_s
        self._sending = asyncio.Lock()
        self._broken = False  # a send failed, perhaps between a chunk's two messages, so nothing may follow
        self._rate_limit = RateLimit()
        self._thread = ThreadPoolExecutor(1, "viewer")
        self.incoming = incoming_of(socket)
        self.replaced = asyncio.Event()
        self._cut_off_by: Refusal | None = None
        waited_ms = socket.headers.get(WAITED_HEADER, "")[:9]
        self.opened_at = time.monotonic() - (int(waited_ms) / 1000 if waited_ms.isdecimal() else 0)

    async def accept(self) -> None:
        await self._socket.accept()

    async def on_own_thread(self, work: Callable[[], T]) -> T:
        """For encoding, which must not wait behind other requests' work in a shared pool."""
        return await asyncio.wrap_future(self._thread.submit(work))

    async def receive(self) -> str | bytes:
        message = await self._next_message()
        self._rate_limit.count_message()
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
        """The next part of an upload. The rate limit does not apply, since the upload's size is limited."""
        try:
            async with asyncio.timeout(self._timeout_s):
                await self.incoming.begun()
        except TimeoutError:
            raise Refusal(408, "client_timeout", "the image came too slowly") from None
        return await self._next_message()

    async def unread(self) -> list[str | bytes]:
        """The messages that a client which is gone has left behind. It does not wait for more."""
        messages = []
        # Receiving after the disconnect raises RuntimeError.
        with suppress(TimeoutError, Gone, RuntimeError, InputError, Refusal):
            async with asyncio.timeout(0):
                while True:
                    messages.append(await self._next_message())
        return [message for message in messages if len(message) <= MAX_CONTROL_LENGTH]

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
                if self._broken:
                    return
                for message in messages:
                    if isinstance(message, str):
                        await self._socket.send_text(message)
                    else:
                        await self._socket.send_bytes(message)
        except (TimeoutError, WebSocketDisconnect, RuntimeError):  # a send after the close raises RuntimeError
            self._broken = True

    async def close(self, code: int = 1000) -> None:
        self._thread.shutdown(wait=False)
        with suppress(TimeoutError, WebSocketDisconnect, RuntimeError):
            async with asyncio.timeout(1):
                await self._socket.close(code)

    async def run(self, *jobs: Coroutine[Any, Any, None]) -> None:
        """Run until one job ends or another connection takes the stream, and cancel the rest."""
        await first_of(self._until_replaced(), *jobs)

    def cut_off(self, why: Refusal) -> None:
        """Make `run` raise this."""
        self._cut_off_by = why
        self.replaced.set()

    async def _until_replaced(self) -> None:
        await self.replaced.wait()
        raise self._cut_off_by or resumed_elsewhere()
