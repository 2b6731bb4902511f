"""The kinds of caller, and how a route or a message says which of them may use it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TypeVar

from starlette.requests import HTTPConnection

from worldreel.engine.errors import InputError
from worldreel.server.errors import Refusal

T = TypeVar("T")


class Role(StrEnum):
    ANYONE = "anyone"
    API_KEY = "api_key"  # everyone, on a server that has none
    PLAY = "play"
    WATCH = "watch"


ANYONE, API_KEY, PLAY, WATCH = Role.ANYONE, Role.API_KEY, Role.PLAY, Role.WATCH

_declared: dict[object, frozenset[Role]] = {}


def allow(*roles: Role) -> Callable[[T], T]:
    """Says who may use a route, or send a socket's first message. Without it, nobody may."""

    def declare(target: T) -> T:
        _declared[target] = frozenset(roles)
        return target

    return declare


def allowed(target: object) -> frozenset[Role]:
    return _declared.get(target, frozenset())


@dataclass(frozen=True)
class Token:
    """What a token grants. Its secret is not kept."""

    id: str
    scope: str
    user: str | None  # a watch token has none if its session has none
    session: str | None
    expires_at: float
    max_streams: int | None
    max_seconds: float | None


@dataclass(frozen=True)
class Caller:
    role: Role
    user: str | None = None  # whose sessions it starts
    token: Token | None = None

    @classmethod
    def holding(cls, token: Token) -> "Caller":
        return cls(Role(token.scope), token.user, token)

    @property
    def columns(self) -> dict[str, str | None]:
        """For the row of a session that it starts."""
        return {"user": self.user, "token_id": None if self.token is None else self.token.id}

    @property
    def only_user(self) -> str | None:
        """The one user whose sessions a list may show it. None for the API key, which sees all."""
        return None if self.role is API_KEY else self.user or ""

    def owns(self, user: str | None) -> bool:
        """Whether it may use this user's sessions."""
        return self.role is API_KEY or (self.role is PLAY and user == self.user)

    def check(self, target: object, what: str) -> None:
        if not allowed(target) & {self.role, ANYONE}:
            holder = "the API key" if self.role is API_KEY else f"a {self.role} token"
            raise Refusal(403, "not_allowed", f"{holder} may not use {what}")

    def acting_for(self, user: str | None) -> "Caller":
        """The API key may name any user. A token names its own."""
        if not user:
            return self
        if self.role is not API_KEY and user != self.user:
            raise InputError("is not this token's user; leave it out", "user")
        return replace(self, user=user.replace("\0", "\ufffd"))  # PostgreSQL's text cannot hold that character


def caller_of(connection: HTTPConnection) -> Caller:
    return connection.scope["caller"]
