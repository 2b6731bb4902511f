"""Who a request is from, whether its route allows them, and whether the ids in its path are theirs."""

import hmac
from collections.abc import Sequence

from starlette.requests import HTTPConnection
from starlette.routing import BaseRoute, Match
from starlette.types import Scope

from worldreel.server.access.callers import ANYONE, API_KEY, WATCH, Caller, allowed
from worldreel.server.access.reach import check_reach
from worldreel.server.access.tokens import Tokens
from worldreel.server.errors import Refusal
from worldreel.server.record.records import Records
from worldreel.server.web.tickets import Tickets

SESSION_PARAMETERS = "session_id", "video_id"  # a route that names its parameter so need not check whose it is


class Door:
    def __init__(self, routes: Sequence[BaseRoute], records: Records, tokens: Tokens, tickets: Tickets) -> None:
        self._routes, self._records, self._tokens, self._tickets = routes, records, tokens, tickets
        self._api_key = records.config.api_key

    async def admit(self, connection: HTTPConnection) -> Caller:
        match = self._match(connection.scope)
        endpoint = match.get("endpoint")
        if ANYONE in allowed(endpoint) and connection.scope["type"] == "http":
            return Caller(ANYONE)
        caller = await self._identify(connection, takes_query=WATCH in allowed(endpoint))
        if caller is None:
            self._check_signature(connection)
            return Caller(ANYONE)
        if match or caller.role is not API_KEY:  # the API key may be told that there is no such route
            caller.check(endpoint, "this route")
        for name, value in match.get("path_params", {}).items():
            if name in SESSION_PARAMETERS:
                await check_reach(self._records, caller, value, name)
        return caller

    def _match(self, scope: Scope) -> Scope:
        """The route that the router will choose: the first that fits, or else the first that has the path."""
        matches = [route.matches(scope) for route in self._routes]
        fitting = [found for wanted in (Match.FULL, Match.PARTIAL) for match, found in matches if match is wanted]
        return fitting[0] if fitting else {}

    async def _identify(self, connection: HTTPConnection, takes_query: bool) -> Caller | None:
        """What a browser opens by its address cannot have a header, so the routes for watchers take `?token=`."""
        scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
        secret, query = secret.strip() if scheme.lower() == "bearer" else "", connection.query_params
        if self._api_key is None or hmac.compare_digest(secret.encode("latin-1"), self._api_key.encode()):
            return Caller(API_KEY)
        token = await self._tokens.by_secret(secret or (query.get("token", "") if takes_query else ""))
        ticket = query.get("ticket", "")
        if token is None and connection.scope["type"] == "websocket" and await self._tickets.redeem(ticket):
            if not (token_id := self._tickets.token_id(ticket)):
                return Caller(API_KEY)
            token = await self._tokens.by_id(token_id)
        return None if token is None else Caller.holding(token)

    def _check_signature(self, connection: HTTPConnection) -> None:
        signature = connection.query_params.get("signature")
        if signature is None or connection.scope.get("method") not in ("GET", "HEAD"):
            raise Refusal(401, "invalid_api_key", "send the API key or a token as `Authorization: Bearer SECRET`")
        if not self._tickets.opens(connection.scope["path"], signature):
            raise Refusal(401, "invalid_api_key", "this address has expired or was changed; ask for the video again")
