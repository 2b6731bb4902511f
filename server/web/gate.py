"""What every request passes first: its id, the API key, the origin check, and limits on its body."""

import asyncio
import hmac
import ipaddress
import logging
import re
import secrets
import time
from contextvars import ContextVar
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from worldreel.server.config import ServerConfig, listed
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.schedule.metrics import Metrics

log = logging.getLogger("worldreel.server")
request_id: ContextVar[str] = ContextVar("request_id", default="-")

MAX_BODY_BYTES = 100 * 2**20  # the largest image in base64, or as a file beside two camera files
MIN_UPLOAD_BYTES_PER_S = 16_000
TICKET_S, MAX_TICKETS = 30, 10_000
OPEN_PATHS = re.compile(r"/|/health|/ready|/player/.*")


class Tickets:
    """Browsers cannot put a header on a WebSocket, so they trade the key for a token that works once."""

    def __init__(self, suffix: str = "") -> None:
        self._suffix = suffix
        self._expiry: dict[str, float] = {}

    def issue(self) -> str:
        if len(self._expiry) >= MAX_TICKETS:
            del self._expiry[next(iter(self._expiry))]
        ticket = secrets.token_urlsafe(24) + self._suffix
        self._expiry[ticket] = time.monotonic() + TICKET_S
        return ticket

    def redeem(self, ticket: str) -> bool:
        return self._expiry.pop(ticket, 0) > time.monotonic()


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Gate:
    def __init__(self, app: ASGIApp, config: ServerConfig, tickets: Tickets, metrics: Metrics) -> None:
        self.app, self.config, self.tickets, self.metrics = app, config, tickets, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        connection = HTTPConnection(scope)
        given = connection.headers.get("x-request-id", "")
        request_id.set(given if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", given) else f"req_{secrets.token_hex(8)}")
        answered = False

        async def answer(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                MutableHeaders(scope=message).update(
                    {"x-request-id": request_id.get(), "x-content-type-options": "nosniff"}
                )
                self.metrics.responses.labels(message["status"]).inc()
                routine = scope["method"] == "GET" and message["status"] in (200, 304, 503)  # probes and polls
                level = logging.DEBUG if routine else logging.INFO
                log.log(level, "%s %.200r %d", scope["method"], scope["path"], message["status"])
            await send(message)

        try:
            self._check(connection)
        except Refusal as refusal:
            if scope["type"] == "websocket":
                log.info("WebSocket refused: %s", refusal.code)
                return await WebSocket(scope, receive, send).send_denial_response(refusal.response())
            return await refusal.response()(scope, receive, answer)
        if scope["type"] == "websocket":
            return await self.app(scope, receive, send)
        try:
            await self.app(scope, self._limited(receive), answer)
        except Exception as error:  # here, so that even this answer has the envelope and the request's id
            if answered:
                raise
            await as_refusal(error).response()(scope, receive, answer)

    def _check(self, connection: HTTPConnection) -> None:
        socket = connection.scope["type"] == "websocket"
        origin = connection.headers.get("origin")
        changes_things = socket or connection.scope["method"] not in ("GET", "HEAD")
        if origin is not None and changes_things and not self._trusts(origin, connection.headers.get("host", "")):
            raise Refusal(403, "origin_not_allowed", "pages of that origin may not use this server (--allow-origins)")
        key = self.config.api_key
        if key is not None and (socket or not OPEN_PATHS.fullmatch(connection.scope["path"])):
            scheme, _, token = connection.headers.get("authorization", "").partition(" ")
            bearer = scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), key.encode())
            if not bearer and not (socket and self.tickets.redeem(connection.query_params.get("ticket", ""))):
                raise Refusal(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY`")
        length = connection.headers.get("content-length", "")
        if length.isdecimal() and int(length) > MAX_BODY_BYTES:
            raise _too_large()

    def _trusts(self, origin: str, host: str) -> bool:
        if {origin.lower(), "*"} & set(listed(self.config.allow_origins)):
            return True
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        # Any site can point its own name at 127.0.0.1, so an unlocked local server trusts only local names.
        local_only = self.config.api_key is None and is_loopback(self.config.host)
        return page.netloc.lower() == host.lower() and (is_loopback(page.hostname) or not local_only)

    def _limited(self, receive: Receive) -> Receive:
        received, whole, started = 0, False, time.monotonic()

        async def limited() -> Message:
            nonlocal received, whole
            if whole:
                return await receive()  # only a disconnect can follow
            behind = time.monotonic() - started - received / MIN_UPLOAD_BYTES_PER_S
            try:
                async with asyncio.timeout(self.config.client_timeout - max(behind, 0)):
                    message = await receive()
            except TimeoutError:
                raise Refusal(408, "client_timeout", "the request's body came too slowly") from None
            received, whole = received + len(message.get("body", b"")), not message.get("more_body")
            if received > MAX_BODY_BYTES:
                raise _too_large()
            return message

        return limited


def _too_large() -> Refusal:
    return Refusal(413, "too_large", f"the request is larger than the limit of {MAX_BODY_BYTES // 2**20} MiB")
