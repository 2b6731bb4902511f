"""Every failure that a client is told about, with a stable code."""

import errno
import logging
from dataclasses import dataclass
from typing import Literal

from starlette.responses import JSONResponse

from worldreel.engine.errors import GenerationError, InputError, RankError

log = logging.getLogger("worldreel.server")

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}, 503: {"Retry-After": "5"}}
MEANINGS = {
    400: "A field, a parameter or the body cannot be used",
    401: "The API key or token is missing or wrong, or the token has expired or was revoked",
    403: "A token may not do this or has used up its seconds, or the page's origin is not in --allow-origins",
    404: "There is no such thing, or it has no content yet",
    408: "The body came too slowly",
    409: "The stream has ended",
    413: "The body or a file is over its limit",
    415: "The body is not of a type that this route takes",
    429: "The queue, the user's share of it, the memory for requests or the room for watchers is full: try again",
    500: "Generation failed, or the server did",
    503: "The server is loading, draining or overloaded, or its storage is away: try again",
    507: "The server's disk is full or failing",
}


@dataclass
class Problem:
    """`code` is stable, `message` is for people, and `param` names the field to blame."""

    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str


@dataclass
class ErrorReply:
    """OpenAI's envelope, which its SDK turns into an exception's fields."""

    error: Problem


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, str | None]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        # Messages quote what the client sent, which may hold half of a surrogate pair.
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {"message": message, "type": kind, "param": param, "code": self.code}

    def response(self) -> JSONResponse:
        return JSONResponse({"error": self.body()}, self.status, HEADERS.get(self.status))


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is shutting down")


def resumed_elsewhere() -> Refusal:
    return Refusal(409, "resumed_elsewhere", "another connection has resumed this stream")


def overloaded() -> Refusal:
    return Refusal(503, "overloaded", "the server has as many connections and files open as it may")


def as_refusal(error: BaseException) -> Refusal:
    match error:
        case Refusal():
            return error
        case InputError():
            return Refusal(400, "invalid_request", str(error), error.field)
        case RankError():
            return Refusal(503, "rank_failure", f"{error}; the ranks are being replaced")
        case GenerationError():
            return Refusal(500, "generation_failed", str(error))
        case OSError(errno=errno.EMFILE | errno.ENFILE):
            return overloaded()
        case MemoryError() | OSError(errno=errno.ENOMEM):
            log.error("a request failed because the front end is out of memory")
            return Refusal(503, "overloaded", "the server ran out of memory for this request; try again later")
    log.error("unexpected failure", exc_info=error)
    return Refusal(500, "internal_error", "the server failed unexpectedly; its log has the cause")
