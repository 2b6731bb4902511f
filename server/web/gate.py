"""What every request passes first: its id, the origin check, and the door."""

import ipaddress
import logging
import re
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from worldreel.server.access.callers import caller_of
from worldreel.server.config import ServerConfig, listed
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.web.budget import Budget
from worldreel.server.web.door import Door
from worldreel.server.web.incoming import IncomingBody, IncomingMessages
from worldreel.server.web.logs import request_id

log = logging.getLogger("worldreel.server")

REPLICA_HEADER = "x-worldreel-replica"  # a replica that calls another says which one it means


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Gate:
    def __init__(
        self, app: ASGIApp, config: ServerConfig, door: Door, metrics: Metrics, budget: Budget, replica: str
    ) -> None:
        self.replica = replica
        self.app, self.config, self.door, self.metrics, self.budget = app, config, door, metrics, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        connection = HTTPConnection(scope)
        given = connection.headers.get("x-request-id", "")
        request_id.set(given if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", given) else f"req_{secrets.token_hex(8)}")
        timeout_s = self.config.client_timeout
        try:
            if scope["type"] == "websocket":
                scope["incoming"] = IncomingMessages(receive, self.budget, timeout_s)
                await self._socket(connection, scope["incoming"], send)
            else:
                scope["incoming"] = IncomingBody(connection, receive, self.budget, timeout_s)
                await self._http(connection, scope["incoming"], send)
        finally:
            scope.pop("incoming").close()  # it refers to the scope, and the cycle would keep any unread message

    async def _socket(self, connection: HTTPConnection, incoming: IncomingMessages, send: Send) -> None:
        try:
            await self._check(connection)
        except Refusal as refusal:
            log.info("WebSocket refused: %s", refusal.code)
            return await WebSocket(connection.scope, incoming.receive, send).send_denial_response(refusal.response())
        await self.app(connection.scope, incoming.receive, send)

    async def _http(self, connection: HTTPConnection, incoming: IncomingBody, send: Send) -> None:
        scope, answered = connection.scope, False

        async def answer(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                headers = MutableHeaders(scope=message)
                headers.update({"x-request-id": request_id.get(), "x-content-type-options": "nosniff"})
                if "location" in headers:  # a path alone, since only a proxy knows the scheme and host that it serves
                    target = urlsplit(headers["location"])._replace(scheme="", netloc="")
                    headers["location"] = self.config.root_path + target.geturl()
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
            await self._check(connection)
            await self.app(scope, incoming.receive, answer)
        except Exception as error:  # here, so that even this answer has the envelope and the request's id
            if answered:
                raise
            await as_refusal(error).response()(scope, incoming.receive, answer)

    async def _check(self, connection: HTTPConnection) -> None:
        socket = connection.scope["type"] == "websocket"
        if connection.headers.get(REPLICA_HEADER, self.replica) != self.replica:
            raise Refusal(421, "wrong_replica", "another replica is at this address; see --advertise-url")
        origin = connection.headers.get("origin")
        changes_things = socket or connection.scope["method"] not in ("GET", "HEAD")
        if origin is not None and changes_things and not self._trusts(origin, connection.headers.get("host", "")):
            raise Refusal(403, "origin_not_allowed", "pages of that origin may not use this server (--allow-origins)")
        connection.scope["caller"] = await self.door.admit(connection)
        if REPLICA_HEADER in connection.headers and caller_of(connection).token is not None:
            raise Refusal(403, "not_allowed", "a token may not speak for a replica")

    def _trusts(self, origin: str, host: str) -> bool:
        if {origin.lower(), "*"} & set(listed(self.config.allow_origins)):
            return True
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        # Any site can point its own name at 127.0.0.1, so an unlocked local server trusts only local names.
        local_only = self.config.api_key is None and is_loopback(self.config.host)
        default_port = ":443" if page.scheme == "https" else ":80"  # which a proxy may write out, and a browser not
        same_host = page.netloc.lower() == host.lower().removesuffix(default_port)
        return same_host and (is_loopback(page.hostname) or not local_only)
