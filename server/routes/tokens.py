"""What stands in for the API key: tokens for users, and tickets for a browser's WebSocket."""

from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import Field

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.timing import MAX_SECONDS
from worldreel.server.access.callers import API_KEY, PLAY, WATCH, Caller, allow, caller_of
from worldreel.server.access.reach import check_reach
from worldreel.server.errors import Refusal
from worldreel.server.intake.forms import read_body
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.record import sessions
from worldreel.server.routes.schema import fails, takes
from worldreel.server.service import Service, service_of
from worldreel.server.web.incoming import incoming_of
from worldreel.server.web.tickets import TICKET_S

router = APIRouter(prefix="/v1", tags=["tokens"])

MAX_LIFETIME_S = 7 * 86_400
DEFAULT_MAX_STREAMS = 2  # a stream and one fork
SMALL_BODY_BYTES = 2**20


class TokenParams(Message):
    user: str | None = Field(None, min_length=1, max_length=256, description="Your name for whoever will play.")
    scope: Literal["play", "watch"] = "play"
    session: str | None = Field(None, max_length=200, description="The stream that a watch token shows.")
    expires_in: Integer | None = Field(None, ge=1, le=MAX_LIFETIME_S, description="Seconds (3600).")
    max_streams: Integer | None = Field(None, ge=1, le=10_000, description="The user's streams at once (2).")
    max_seconds: Number | None = Field(None, gt=0, le=MAX_SECONDS, description="Seconds of video in all.")


@dataclass
class NewToken:
    """`token` is the secret, which is shown only now. It goes wherever the API key goes."""

    token: str
    id: str
    scope: str
    user: str | None
    session: str | None
    expires_at: float
    max_streams: int | None
    max_seconds: float | None
    object: Literal["token"] = "token"


@dataclass
class Revocation:
    id: str
    object: Literal["token.deleted"] = "token.deleted"
    deleted: bool = True


@dataclass
class Ticket:
    ticket: str
    expires_in_s: int


@router.post("/tokens", openapi_extra=takes(TokenParams, example={"user": "ann"}), responses=fails(404, 507))
@allow(API_KEY, PLAY)
async def create_token(request: Request) -> NewToken:
    """A short-lived token for one user. A play token may make only watch tokens, for its own user's streams."""
    service, caller, incoming = service_of(request), caller_of(request), incoming_of(request)
    if service.config.api_key is None:
        raise InputError("tokens need a server with --api-key, since without one anybody may do anything")
    incoming.limit = SMALL_BODY_BYTES
    with incoming.arrival():
        params, _ = await read_body(request, TokenParams, {})
    grant = _play_grant(caller, params) if params.scope == PLAY else await _watch_grant(service, caller, params)
    token, secret = await service.tokens.issue(params.expires_in, caller.token, scope=params.scope, **grant)
    return NewToken(secret, **vars(token))


def _play_grant(caller: Caller, params: TokenParams) -> dict[str, object]:
    if caller.role is not API_KEY:
        raise Refusal(403, "not_allowed", "scope: only the API key may make a play token", "scope")
    if params.user is None:
        raise InputError("is required for a play token", "user")
    if "\0" in params.user:
        raise InputError("must not hold a NUL character", "user")
    if params.session is not None:
        raise InputError('goes with scope "watch"', "session")
    max_streams = params.max_streams or DEFAULT_MAX_STREAMS
    return {"user": params.user, "max_streams": max_streams, "max_seconds": params.max_seconds}


async def _watch_grant(service: Service, caller: Caller, params: TokenParams) -> dict[str, object]:
    for limit in ("max_streams", "max_seconds"):
        if getattr(params, limit) is not None:
            raise InputError('goes with scope "play"', limit)
    if params.session is None:
        raise InputError("is required for a watch token", "session")
    await check_reach(service.records, caller, params.session, "session")
    row = await service.records.database.run(sessions.find, params.session)
    if row is None or row.kind != "stream":
        raise Refusal(404, "not_found", "session: there is no stream with this id", "session")
    return {"user": caller.acting_for(params.user).user or row.user, "session": row.id}


@router.delete("/tokens/{token_id}")
@allow(API_KEY, PLAY)
async def revoke_token(request: Request, token_id: str) -> Revocation:
    """Revoke a token, and end all that runs under it. A play token may revoke the watch tokens that it made."""
    service = service_of(request)
    if not await service.tokens.revoke(token_id, parent=caller_of(request).token):
        raise Refusal(404, "not_found", "there is no such token; it may have expired", "token_id")
    await service.guard.check()
    for row in await service.records.database.run(sessions.unfinished_clips, token_id):
        await service.clips.end(row, Refusal(401, "token_revoked", "the token that started this clip was revoked"))
    return Revocation(token_id)


@router.post("/realtime/tickets", responses=fails(400))
@allow(API_KEY, PLAY, WATCH)
async def create_ticket(request: Request) -> Ticket:
    """A ticket that opens one WebSocket, with the rights of whoever asks for it. It takes no options."""
    options = [name for name in request.query_params if name != "replica"]  # which is for a router
    incoming = incoming_of(request)
    incoming.limit = SMALL_BODY_BYTES
    if options or (await request.body()).strip() not in (b"", b"{}", b"null"):
        instead = "for a user, a scope or limits, make a token with POST /v1/tokens"
        raise InputError(f"a ticket takes no options; {instead}", options[0][:100] if options else "body")
    return Ticket(service_of(request).tickets.issue(caller_of(request).token), TICKET_S)
