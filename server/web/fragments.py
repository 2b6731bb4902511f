"""WebSocket messages, passed on as they arrive, like the pieces of an HTTP body.

uvicorn would hold each message until it is whole, unseen by the budget, and then copy it four times on the event loop.
"""

import asyncio
from functools import cached_property
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, Opcode

from worldreel.server.web.incoming import MIN_UPLOAD_BYTES_PER_S

# The bits of a frame's first two bytes, from section 5.2 of RFC 6455.
FINAL, CONTROL, MASKED, LENGTH = 0x80, 0x08, 0x80, 0x7F


class Fragmenter:
    """Rewrites each data frame as fragments that end where the bytes received so far do. The messages stay the same."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial_header = b""
        self._head, self._mask, self._left = 0, b"", 0  # of the frame under way; no mask if it passes unchanged

    def feed(self, data: bytes, hollow: bool = False) -> bytes:
        """If `hollow`, messages lose their content, which saves copying what nobody will read."""
        rest, output = memoryview(self._partial_header + data), bytearray()
        while rest and (self._left or len(rest) >= _header_size(rest)):
            if not self._left:
                header, rest = rest[: _header_size(rest)], rest[_header_size(rest) :]
                output += self._begin(bytes(header))
            payload, rest = rest[: self._left], rest[self._left :]
            self._left -= len(payload)
            if self._mask:
                payload = payload[:0] if hollow else payload
                output += bytes([self._head & ~FINAL if self._left else self._head, MASKED | LENGTH])
                output += len(payload).to_bytes(8) + self._mask
                turn = len(payload) % 4
                self._head, self._mask = self._head & FINAL, self._mask[turn:] + self._mask[:turn]
            output += payload
        self._partial_header = bytes(rest)
        return bytes(output)

    def _begin(self, header: bytes) -> bytes:
        """A control frame keeps its own header, and so does a frame that the parser must refuse."""
        masked = header[1] & MASKED
        extended = header[2:-4] if masked else header[2:]
        self._head, self._left = header[0], int.from_bytes(extended) if extended else header[1] & LENGTH
        self._mask = header[-4:] if masked and not self._head & CONTROL and self._left <= self._limit else b""
        return b"" if self._mask else header


def _header_size(data: memoryview) -> int:
    second = data[1] if len(data) > 1 else 0
    return 2 + {126: 2, 127: 8}.get(second & LENGTH, 0) + (4 if second & MASKED else 0)


class PiecewiseWebSocket(WebSocketsSansIOProtocol):
    close_timer: asyncio.TimerHandle | None
    _unfinished = False

    @cached_property
    def _fragmenter(self) -> Fragmenter:
        return Fragmenter(self.config.ws_max_size)

    def data_received(self, data: bytes) -> None:
        if self.close_timer is not None and self._unfinished:  # a refused client reads why only after it has sent all
            self.close_timer.cancel()
            extended = self.close_timer.when() + len(data) / MIN_UPLOAD_BYTES_PER_S
            deadline = min(extended, self.loop.time() + self.close_timeout)
            self.close_timer = self.loop.call_at(deadline, self.transport.close)
        super().data_received(self._fragmenter.feed(data, self.close_sent) if self.handshake_initiated else data)

    def handle_cont(self, event: Frame) -> None:
        self._unfinished = not event.fin
        if not self.close_sent:
            piece: Any = {"body": event.data, "more_body": not event.fin, "is_text": event.opcode == Opcode.TEXT}
            self.queue.put_nowait(piece)
            self.read_paused = True
            self.transport.pause_reading()

    handle_text = handle_bytes = handle_cont

    def keepalive_timeout(self) -> None:
        """A pong waits behind a long message, which has a deadline of its own."""
        if self._unfinished and self.ping_timeout is not None:
            self.pong_timer = self.loop.call_later(self.ping_timeout, self.keepalive_timeout)
        else:
            super().keepalive_timeout()
