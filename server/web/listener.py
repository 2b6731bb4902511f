"""uvicorn and its listening socket, set up so that no connection can stay for ever without doing anything."""

import asyncio
import logging
import math
import resource
import socket
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.errors import overloaded
from worldreel.server.web.incoming import MAX_BODY_BYTES
from worldreel.server.web.websocket import ReportingWebSocket

log = logging.getLogger("worldreel.server")

PING_S = 20
UNSENT_BYTES = 256 * 1024  # the kernel would queue megabytes, and a slow viewer would see every key that much later
MAX_CONNECTIONS = 4096
SPARE_CONNECTIONS = 16  # over the limit, for a burst of connections that are too new to count as idle
OWN_FILES = 128  # for the ranks, the databases and the clips being written
COMPLAIN_EVERY_S = 60


class LimitedListener(socket.socket):
    """A listening socket that takes only as many connections as there are file descriptors for."""

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        self.idle: dict[asyncio.Transport, None] = {}  # connections with no request under way, oldest first
        self._accepted: list[socket.socket] = []
        files = _raise_file_limit(2 * MAX_CONNECTIONS + OWN_FILES)
        self._limit = max(1, min(MAX_CONNECTIONS, (files - OWN_FILES) // 2))  # each may also have a file open
        self._yield_to_loop = False
        self._complained_at = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        # asyncio calls this until it raises, and only afterwards closes the idle connection that made room.
        if self._yield_to_loop:
            self._yield_to_loop = False
            raise BlockingIOError
        connection, address = super().accept()
        self._accepted = [other for other in self._accepted if other.fileno() >= 0]
        if len(self._accepted) >= self._limit:
            self._yield_to_loop = True
            self._make_room(connection)
        self._accepted.append(connection)
        return connection, address

    def _make_room(self, newcomer: socket.socket) -> None:
        if time.monotonic() > self._complained_at + COMPLAIN_EVERY_S:
            self._complained_at = time.monotonic()
            log.warning("%d connections are open, which is the limit, so idle ones are closed", self._limit)
        if self.idle:
            oldest = next(iter(self.idle))
            del self.idle[oldest]
            oldest.close()
        elif len(self._accepted) >= self._limit + SPARE_CONNECTIONS:
            _turn_away(newcomer)
            raise BlockingIOError


def _raise_file_limit(wanted: int) -> int:
    """The usual soft limit of 1024 is there for old programs, and any process may raise its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    if soft < wanted:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def _turn_away(connection: socket.socket) -> None:
    response = overloaded().response()
    headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
    with connection, suppress(OSError):
        connection.setblocking(False)
        connection.send(b"HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\n%s\r\n%s" % (headers, response.body))
        connection.recv(2**16)  # closing on an unread request would reset the connection


def listen(config: ServerConfig) -> LimitedListener:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = LimitedListener(
            socket.create_server((config.host, config.port), family=family, backlog=1024).detach()
        )
    except OSError as error:
        raise InputError(f"cannot listen on {config.host} port {config.port}: {error.strerror}") from error
    # Connections inherit these. The kernel drops a peer that has vanished or takes no more data.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        timeout_ms = int(min(2 * config.client_timeout * 1000, 2**31 - 1))  # our own timeout comes first
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
    return listener


class ImpatientHttp(H11Protocol):
    """Closes a connection whose next request's headers do not arrive. After one byte, uvicorn would wait for ever."""

    patience_s: float
    idle: dict[asyncio.Transport, None]
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def handle_events(self) -> None:
        earlier_request = self.cycle
        super().handle_events()
        if self.cycle is not earlier_request or self not in self.connections:  # a WebSocket is no longer among them
            self._stop_waiting()
        if self.cycle is not earlier_request:
            self.cycle.scope["hang_up"] = self.transport.abort  # type: ignore[typeddict-unknown-key]  # ASGI has no way

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        self._stop_waiting()
        if not self.transport.is_closing():
            self.idle[self.transport] = None
            self._timer = self.loop.call_later(self.patience_s, self.transport.close)

    def _stop_waiting(self) -> None:
        self.idle.pop(self.transport, None)
        if self._timer is not None:
            self._timer.cancel()


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: ServerConfig, listener: LimitedListener) -> None:
        class Http(ImpatientHttp):
            patience_s, idle = config.client_timeout, listener.idle

        options = uvicorn.Config(
            app,
            http=Http,
            ws=ReportingWebSocket,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            ws_max_size=MAX_BODY_BYTES,
            ws_per_message_deflate=False,  # frames do not shrink, and zlib would run on the event loop
            # Small frames take minutes to fill the buffers of a viewer who has stopped reading. Pings notice sooner.
            ws_ping_interval=min(PING_S, config.client_timeout),
            ws_ping_timeout=config.client_timeout,
            timeout_graceful_shutdown=3,
        )
        super().__init__(options)

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # uvicorn would close every connection at once, and we drain first
