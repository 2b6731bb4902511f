"""Which stream a watcher sees. A rewind is a new session, so the sessions of one world share a channel.

A channel is named after its first session. That one's `channel` column is NULL, and the later ones have its id.
"""

import sqlalchemy as sa

from worldreel.server.live.resume import digest
from worldreel.server.record import sessions
from worldreel.server.record.schema import State
from worldreel.server.record.sessions import Row, c


def channel_of(row: Row) -> str:
    return row.channel or row.id


def has_ended(row: Row) -> bool:
    return row.state in (State.ENDED, State.ERASED)


def latest(db: sa.Connection, session_id: str) -> Row | None:
    """The newest stream in this session's channel. None if there is no such session, or it is no stream."""
    row = sessions.find(db, session_id)
    if row is None or row.kind != "stream":
        return None
    later = sessions.sessions.select().where(c.channel == channel_of(row)).order_by(c.number.desc())
    return db.execute(later.limit(1)).first() or row


def to_go_on_in(db: sa.Connection, user: str | None, walk: str, replaces: str) -> str | None:
    """The channel of a new stream that continues `walk`. None if it is a fork, or another user's channel."""
    row = latest(db, walk)
    is_free = row is not None and row.user == user and (has_ended(row) or row.token_digest == digest(replaces))
    return channel_of(row) if row is not None and is_free else None
