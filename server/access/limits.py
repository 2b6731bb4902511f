"""How much a play token may use. All of it is counted in the database, so it holds across replicas."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import sqlalchemy as sa

from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.server.access import tokens
from worldreel.server.access.callers import Caller, Token
from worldreel.server.errors import Refusal
from worldreel.server.record import schema, sessions
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State
from worldreel.server.record.sessions import c

QUEUE_SHARES = 4  # one user's unfinished clips may take a quarter of the queue
ROUNDING_FRAMES = 3  # a clip's length is rounded up to a whole latent frame


class Newcomer(NamedTuple):
    """A session that asks for a place."""

    id: str
    kind: str
    frames: int | None = None  # a clip's
    replaces: str | None = None  # the id of a stream that gives up its place to it


class Limits:
    def __init__(self, records: Records) -> None:
        self._records = records

    async def admit(self, caller: Caller, new: Newcomer, free_places: int) -> int | None:
        """Refuse a token's session, or add its row. Returns the frames that the token has left, if they are limited.

        The check and the row are one transaction, so requests that arrive together cannot all take the last place.
        """
        if (token := caller.token) is None:
            return None
        besides = [*self._ended_here(), *filter(None, [new.replaces])]
        row = {"kind": new.kind, "state": State.RUNNING, "owner": self._records.lease.id, "frame_limit": new.frames}

        def transaction(db: sa.Connection) -> int | None:
            _lock_user(db, token)
            frames_left = _check_seconds(db, token, new)
            held = _held_by(db, token, besides)
            if new.kind == "stream":
                _check_streams(token, held)
            if new.replaces is None:
                self._check_share(new, held, free_places)
            sessions.add(db, new.id, row | caller.columns)
            return frames_left

        return await self._records.database.run(transaction)

    async def check_return(self, caller: Caller) -> None:
        """For a stream that had lost its place, and is being resumed."""
        if caller.token is not None:
            _check_streams(caller.token, await self._records.database.run(_held_by, caller.token, self._ended_here()))

    def _ended_here(self) -> list[str]:
        """Their rows may not say so yet."""
        return [name for name, recorder in self._records.recorders.items() if not (recorder.live or recorder.fenced)]

    def _check_share(self, new: Newcomer, held: Counter[str], free_places: int) -> None:
        most_clips = max(1, self._records.config.max_queue // QUEUE_SHARES)
        if new.kind == "clip" and held["clip"] >= most_clips:
            raise Refusal(429, "queue_full", f"this user has its share of the queue: {most_clips} unfinished clips")
        if held and held.total() >= free_places:
            raise Refusal(429, "queue_full", "this user has its share of the queue: the rest is kept for others")


def frames_allowed(max_seconds: float) -> int:
    """A second has the usual number of frames whatever a request's `fps`, since frames are what costs."""
    return round(max_seconds * DEFAULT_FPS)


def frames_used(db: sa.Connection, token_id: str, besides: str = "") -> int:
    """A clip counts in full from the moment that it is accepted, and for what was made once it has ended."""
    frames: Any = sa.case(((c.kind == "clip") & c.state.in_(sessions.LIVE), c.frame_limit), else_=c.frames)
    return int(db.scalar(sa.select(sa.func.sum(frames)).where(c.token_id == token_id, c.id != besides)) or 0)


def out_of_seconds(max_seconds: float, detail: str = "they are used up") -> Refusal:
    message = f"max_seconds: this token is good for {max_seconds:g} s of video, and {detail}"
    return Refusal(403, "limit_reached", message, "max_seconds")


def _lock_user(db: sa.Connection, token: Token) -> None:
    """One user's admissions take turns, even with different tokens. So does a revocation of this one."""
    t = schema.tokens.c
    theirs = sa.select(t.id).where(t.user == token.user, t.scope == token.scope)
    db.execute(theirs.order_by(t.id).with_for_update())
    if refusal := tokens.lapse_of(tokens.read(db, [token.id])[0]):
        raise refusal


def _held_by(db: sa.Connection, token: Token, besides: Collection[str]) -> Counter[str]:
    """How many of each kind of session its user has, running or waiting, under any token."""
    live = sa.select(c.kind).where(c.state.in_(sessions.LIVE), c.user == token.user, c.id.not_in(besides))
    return Counter(db.scalars(live))


def _check_streams(token: Token, held: Counter[str]) -> None:
    if token.max_streams is not None and held["stream"] >= token.max_streams:
        message = f"max_streams: this token allows its user {token.max_streams} at once; stop one first"
        raise Refusal(429, "limit_reached", message, "max_streams")


def _check_seconds(db: sa.Connection, token: Token, new: Newcomer) -> int | None:
    if token.max_seconds is None:
        return None
    left = frames_allowed(token.max_seconds) - frames_used(db, token.id)
    if left <= 0:
        raise out_of_seconds(token.max_seconds)
    if new.frames is not None and new.frames > left + ROUNDING_FRAMES:
        detail = f"the clip needs {new.frames / DEFAULT_FPS:.1f} s where {left / DEFAULT_FPS:.1f} s are left"
        raise out_of_seconds(token.max_seconds, detail)
    return left
