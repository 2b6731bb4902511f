"""Every failure that a client is told about, with a stable code."""

import errno
import logging

from starlette.responses import JSONResponse

from worldreel.engine.errors import GenerationError, InputError, RankError

log = logging.getLogger("worldreel.server")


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
        """In OpenAI's envelope, which its SDK turns into an exception's fields."""
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "2"}, 503: {"Retry-After": "5"}}
        return JSONResponse({"error": self.body()}, self.status, headers.get(self.status))


def shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "the server is shutting down")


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
    log.error("unexpected failure", exc_info=error)
    return Refusal(500, "internal_error", "the server failed unexpectedly; its log has the cause")
