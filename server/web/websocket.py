"""uvicorn's WebSocket, changed so that a message of 100 MiB is no danger.

uvicorn tells the application nothing until a message is whole. This one also reports how much of a message has
arrived, so that it counts in the memory budget, has a deadline, and can be refused halfway.
"""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, Opcode

from worldreel.server.web.incoming import MESSAGE_GREW, MIN_UPLOAD_BYTES_PER_S

MAX_CONTROL_FRAME_BYTES = 125  # RFC 6455, section 5.5. Anything longer is part of a message
LINGER_S = 3


class ReportingWebSocket(WebSocketsSansIOProtocol):
    close_timer: asyncio.TimerHandle | None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._fragments = bytearray()  # the finished frames of a message that has more to come
        self._is_text = False
        self._dropped_bytes = 0  # how much has come of a message that was under way when we closed

    def data_received(self, data: bytes) -> None:
        if self._dropped_bytes:
            self._linger(len(data))
            return
        super().data_received(data)
        if self.close_sent:
            self._drop_unfinished_message()
        elif self.handshake_initiated and self._is_inside_message():
            self._tell_application({"type": MESSAGE_GREW, "size": self._unfinished_bytes()})

    def handle_cont(self, event: Frame) -> None:
        """Takes every frame of a message. Text stays in UTF-8, since decoding a long one would stall the event loop."""
        if event.opcode != Opcode.CONT:
            self._is_text = event.opcode == Opcode.TEXT
        data, event.data = event.data, b""  # the parser keeps its latest frame until the next one is whole
        if self._fragments or not event.fin:
            self._fragments += data
            data = self._fragments
        if event.fin:
            self._fragments = bytearray()
            if not self.close_sent:
                self._tell_application({"type": "websocket.receive", "bytes": bytes(data), "is_text": self._is_text})

    handle_text = handle_bytes = handle_cont

    async def send(self, message: Any) -> None:
        await super().send(message)
        if self.close_sent:
            self._drop_unfinished_message()

    def connection_lost(self, exc: Exception | None) -> None:
        # The parser and its error refer back to `conn`. In that cycle, what it holds would wait for a collection.
        self.conn.parser.close()
        self.conn.parser_exc = None
        super().connection_lost(exc)

    def keepalive_timeout(self) -> None:
        """A pong waits behind a long message, which has a deadline of its own."""
        if self._is_inside_message() and self.ping_timeout is not None:
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            super().keepalive_timeout()

    def _tell_application(self, event: Any) -> None:
        """Nothing more is read until the application has taken it."""
        self.queue.put_nowait(event)
        self.read_paused = True
        self.transport.pause_reading()

    def _unfinished_bytes(self) -> int:
        return len(self._fragments) + len(self.conn.reader.buffer)

    def _is_inside_message(self) -> bool:
        return self._unfinished_bytes() > MAX_CONTROL_FRAME_BYTES

    def _drop_unfinished_message(self) -> None:
        if self._is_inside_message():
            self._dropped_bytes = self._unfinished_bytes()
            self._fragments = bytearray()
            self.conn.reader.discard()
            self._linger(0)

    def _linger(self, size: int) -> None:
        """Close once the client has stopped sending. Most cannot read why they were refused until then."""
        self._dropped_bytes += size
        if self.close_timer is None or self._dropped_bytes > self.config.ws_max_size:
            return
        deadline = min(self.close_timer.when() + size / MIN_UPLOAD_BYTES_PER_S, self.loop.time() + LINGER_S)
        self.close_timer.cancel()
        self.close_timer = self.loop.call_at(deadline, self.transport.close)
