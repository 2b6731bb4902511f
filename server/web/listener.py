"""uvicorn and its listening socket, set up so that no connection can stay for ever without doing anything."""

import asyncio
import socket
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.web.gate import MAX_BODY_BYTES

PING_S = 20
UNSENT_BYTES = 256 * 1024  # the kernel would queue megabytes, and a slow viewer would see every key that much later


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=1024)
    except OSError as error:
        raise InputError(f"cannot listen on {config.host} port {config.port}: {error.strerror}") from error
    # Connections inherit these. The kernel drops a peer that has vanished or takes no more data.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(min(2000 * config.client_timeout, 2e9)))
    return listener


class ImpatientHttp(H11Protocol):
    """Closes a connection whose next request's headers do not arrive. After one byte, uvicorn would wait for ever."""

    patience_s: float
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(self.patience_s, self._give_up, self.cycle)

    def _give_up(self, earlier_request: object) -> None:
        self._timer = None
        if self.cycle is earlier_request and self in self.connections:  # a WebSocket is no longer among them
            self.transport.close()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()


class WebServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        class Http(ImpatientHttp):
            patience_s = config.client_timeout

        options = uvicorn.Config(
            app,
            http=Http,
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
