"""What every request passes first: its id, the origin check, and the API key or what stands in for it."""

import hmac
import ipaddress
import logging
import re
import secrets
import time
from contextlib import closing
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from worldreel.server.config import ServerConfig, listed
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.web.budget import Budget
from worldreel.server.web.incoming import Incoming
from worldreel.server.web.logs import request_id

log = logging.getLogger("worldreel.server")

TICKET_S, MAX_TICKETS = 30, 10_000
SIGNED_S = 900  # a video element asks again whenever it seeks
OPEN_PATHS = re.compile(r"/|/health|/ready|/player/.*")


class Tickets:
    """What a page uses in place of the key, since it cannot put a header on a WebSocket or a video element."""

    def __init__(self, suffix: str = "") -> None:
        self._suffix = suffix
        self._expiry: dict[str, float] = {}
        self._secret = secrets.token_bytes(32)  # not the key, which anyone with an address could then guess at

    def issue(self) -> str:
        """A token that opens one WebSocket."""
        if len(self._expiry) >= MAX_TICKETS:
            del self._expiry[next(iter(self._expiry))]
        ticket = secrets.token_urlsafe(24) + self._suffix
        self._expiry[ticket] = time.monotonic() + TICKET_S
        return ticket

    def redeem(self, ticket: str) -> bool:
        return self._expiry.pop(ticket, 0) > time.monotonic()

    def signed(self, path: str) -> str:
        """An address at which `path` can be read for a while."""
        return f"{path}?signature={self._signature(path, str(int(time.time()) + SIGNED_S))}"

    def opens(self, path: str, signature: str) -> bool:
        expires = signature.partition("-")[0]
        expected = self._signature(path, expires)
        return hmac.compare_digest(signature.encode(), expected.encode()) and int(expires) > time.time()

    def _signature(self, path: str, expires: str) -> str:
        return f"{expires}-{hmac.new(self._secret, f'{expires}-{path}'.encode(), 'sha256').hexdigest()}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Gate:
    def __init__(self, app: ASGIApp, config: ServerConfig, tickets: Tickets, metrics: Metrics, budget: Budget) -> None:
        self.app, self.config, self.tickets, self.metrics, self.budget = app, config, tickets, metrics, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        connection = HTTPConnection(scope)
        given = connection.headers.get("x-request-id", "")
        request_id.set(given if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", given) else f"req_{secrets.token_hex(8)}")
        incoming = scope["incoming"] = Incoming(connection, receive, self.budget, self.config.client_timeout)
        with closing(incoming):
            await (self._socket if scope["type"] == "websocket" else self._http)(connection, incoming, send)

    async def _socket(self, connection: HTTPConnection, incoming: Incoming, send: Send) -> None:
        try:
            self._check(connection)
        except Refusal as refusal:
            log.info("WebSocket refused: %s", refusal.code)
            return await WebSocket(connection.scope, incoming.message, send).send_denial_response(refusal.response())
        await self.app(connection.scope, incoming.message, send)

    async def _http(self, connection: HTTPConnection, incoming: Incoming, send: Send) -> None:
        scope, answered = connection.scope, False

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
            elif incoming.unfinished and not message.get("more_body"):
                await send({**message, "more_body": True})
                await incoming.discard()
                message = {"type": "http.response.body"}
            await send(message)

        try:
            self._check(connection)
            await self.app(scope, incoming.piece, answer)
        except Exception as error:  # here, so that even this answer has the envelope and the request's id
            if answered:
                raise
            await as_refusal(error).response()(scope, incoming.piece, answer)

    def _check(self, connection: HTTPConnection) -> None:
        socket, path = connection.scope["type"] == "websocket", connection.scope["path"]
        origin = connection.headers.get("origin")
        changes_things = socket or connection.scope["method"] not in ("GET", "HEAD")
        if origin is not None and changes_things and not self._trusts(origin, connection.headers.get("host", "")):
            raise Refusal(403, "origin_not_allowed", "pages of that origin may not use this server (--allow-origins)")
        if self.config.api_key is None or (not socket and OPEN_PATHS.fullmatch(path)):
            return
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        key, query = self.config.api_key.encode(), connection.query_params
        if scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode("latin-1"), key):
            return
        if socket and self.tickets.redeem(query.get("ticket", "")):
            return
        if changes_things or "signature" not in query:
            raise Refusal(401, "invalid_api_key", "send the API key as `Authorization: Bearer KEY`")
        if not self.tickets.opens(path, query["signature"]):
            raise Refusal(401, "invalid_api_key", "this address has expired or was changed; ask for the video again")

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
