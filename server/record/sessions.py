"""The transactions on sessions' rows: adding, finding, queueing, taking over, and the owner's fenced writes."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from worldreel.server.record.schema import State, inputs, now, replicas, sessions

Row = sa.Row[*tuple[Any, ...]]
c = sessions.c

ID_PATTERN = re.compile(r"\w[\w.-]{0,199}", re.ASCII)  # an id is also part of its objects' keys
LIVE = State.QUEUED, State.RUNNING
QUEUE_ORDER = c.ahead.desc(), c.number


class Fenced(Exception):
    """The session's epoch has been raised: another replica has it, or someone has deleted it."""

    def __init__(self, row: Row | None) -> None:
        self.row = row  # as it is now


def add(db: sa.Connection, session_id: str, values: Mapping[str, Any]) -> None:
    """Adding it again changes nothing, since the answer to a commit may have been lost."""
    if find(db, session_id) is None:
        db.execute(sessions.insert().values({"id": session_id, "created_at": now(), **values}))


def find(db: sa.Connection, session_id: str) -> Row | None:
    if not ID_PATTERN.fullmatch(session_id):
        return None
    return db.execute(sessions.select().where(c.id == session_id)).first()


def find_all(db: sa.Connection, session_ids: Collection[str]) -> Sequence[Row]:
    return db.execute(sessions.select().where(c.id.in_(session_ids))).all()


def find_by_token(db: sa.Connection, token_digest: str) -> Row | None:
    return db.execute(sessions.select().where(c.token_digest == token_digest)).first()


def write(db: sa.Connection, session_id: str, epoch: int, values: Mapping[str, Any]) -> None:
    """The first statement of each of an owner's transactions. It locks the row, so the others are fenced too."""
    update = sessions.update().where(c.id == session_id, c.epoch == epoch)
    if not db.execute(update.values({"epoch": epoch, **values})).rowcount:  # `values` may be empty
        raise Fenced(find(db, session_id))


def take(db: sa.Connection, seen: Row, owner: str) -> Row | None:
    """Become a session's owner, unless it has changed hands or state since it was `seen`."""
    unchanged = c.id == seen.id, c.epoch == seen.epoch, c.state == seen.state
    taken = {"state": State.RUNNING, "expires_at": None, "leaving": False, "successor": None, "watchers": 0}
    update = sessions.update().where(*unchanged).values(owner=owner, epoch=c.epoch + 1, **taken)
    return db.execute(update.returning(sessions, (now() - c.created_at).label("age_s"))).first()


def end(db: sa.Connection, session_id: str, keep_s: float, **values: Any) -> None:
    """End a session from any replica. Its owner, if it has one, is fenced, and stops within a second."""
    ended = ending(keep_s) | {"ended_at": sa.func.coalesce(c.ended_at, now()), "token_digest": None}
    update = sessions.update().where(c.id == session_id, c.state != State.ERASED)
    db.execute(update.values(epoch=c.epoch + 1, **ended, **values))


def ending(keep_s: float) -> dict[str, Any]:
    """The columns of a session that has just ended, and whose clip or walk is kept for this long."""
    return {"state": State.ENDED, "owner": None, "leaving": False, "ended_at": now(), "expires_at": now() + keep_s}


def release(db: sa.Connection, which: sa.ColumnElement[bool], restart_window_s: float, walk_ttl_s: float) -> int:
    """Free the sessions of an owner that is gone, and return how many there were.

    Epochs stay as they are, so an owner that was only cut off gets back whatever nobody has taken meanwhile.
    """
    live = sessions.update().where(c.state.in_(LIVE), which)
    freed = {"owner": None, "leaving": False}
    outcomes = (
        live.where(c.listed).values(state=State.QUEUED, movable=True, **freed),
        live.where(c.resumable).values(state=State.DETACHED, expires_at=now() + restart_window_s, **freed),
        live.values(ending(walk_ttl_s)),  # its client's connection went with the replica
    )
    return sum(db.execute(outcome).rowcount for outcome in outcomes)


def count(db: sa.Connection, states: Collection[State], besides: Collection[str] = ()) -> int:
    return db.execute(sa.select(sa.func.count()).where(c.state.in_(states), c.id.not_in(besides))).scalar_one()


def queue_positions(db: sa.Connection, session_ids: Collection[str]) -> dict[str, int]:
    """Of those that are in the queue. 1 is next."""
    if not session_ids:
        return {}
    position = sa.func.row_number().over(order_by=QUEUE_ORDER).label("position")
    queue = sa.select(c.id, position).where(c.state == State.QUEUED).subquery()
    return {row.id: row.position for row in db.execute(queue.select().where(queue.c.id.in_(session_ids)))}


def queue_head(db: sa.Connection, replica: str, fingerprint: str, limit: int) -> Sequence[Row]:
    """The oldest waiting sessions that this replica could run."""
    # While a new model rolls out, each model's work goes to its own replicas. Work that has none left fails anywhere.
    fits = (c.fingerprint == fingerprint) | c.fingerprint.not_in(sa.select(replicas.c.fingerprint))
    mine_or_movable = (c.owner == replica) | (c.movable & c.walk_bytes.is_not(None) & fits)
    query = sessions.select().where(c.state == State.QUEUED, mine_or_movable)
    return db.execute(query.order_by(*QUEUE_ORDER).limit(limit)).all()


def wanting_successor(db: sa.Connection, replica: str, fingerprint: str, limit: int) -> Sequence[Row]:
    """Streams of draining replicas, which no other replica is getting ready for."""
    unfollowed = c.successor.is_(None) | c.successor.not_in(sa.select(replicas.c.id))
    wanting = c.state == State.RUNNING, c.leaving, c.owner != replica, c.fingerprint == fingerprint, unfollowed
    return db.execute(sessions.select().where(*wanting).order_by(c.number).limit(limit)).all()


def change_successor(db: sa.Connection, session_id: str, old: str | None, new: str | None) -> bool:
    update = sessions.update().where(c.id == session_id, c.successor.is_not_distinct_from(old))
    return bool(db.execute(update.values(successor=new)).rowcount)


def of_user(user: str | None) -> sa.ColumnElement[bool]:
    """None stands for everyone."""
    return sa.true() if user is None else c.user == user


def newest(db: sa.Connection, user: str | None, live: bool | None, after: str | None, limit: int) -> Sequence[Row]:
    """A page of clips and streams. It is empty if `after` is not one of this user's."""
    query = sessions.select().where(c.kind != "walk", of_user(user))
    if live is not None:
        query = query.where(c.state.in_(LIVE) if live else c.state.not_in(LIVE))
    if after is not None:
        if (last := find(db, after)) is None or user not in (None, last.user):
            return []
        query = query.where(c.number < last.number)
    return db.execute(query.order_by(c.number.desc()).limit(limit)).all()


def listed_clips(
    db: sa.Connection, user: str | None, after: str | None, limit: int, newest_first: bool
) -> Sequence[Row]:
    """Ids sort by age, so a page can follow one whose last clip has been deleted."""
    query = sessions.select().where(c.listed == sa.true(), of_user(user))
    if after is not None:
        after = after.encode(errors="replace").decode().replace("\0", "")  # which PostgreSQL's text cannot hold
        query = query.where(c.id < after if newest_first else c.id > after)
    return db.execute(query.order_by(c.id.desc() if newest_first else c.id).limit(limit)).all()


def clips_of_size(db: sa.Connection, user: str | None, size: int) -> Sequence[Row]:
    query = sessions.select().where(c.listed == sa.true(), of_user(user), c.clip_bytes == size)
    return db.execute(query.order_by(c.id.desc())).all()


def unfinished_clips(db: sa.Connection, token_id: str) -> Sequence[Row]:
    return db.execute(sessions.select().where(c.token_id == token_id, c.kind == "clip", c.state.in_(LIVE))).all()


def add_inputs(db: sa.Connection, session_id: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Consecutive chunks' inputs. They may be there already, if the answer to an earlier commit was lost."""
    forget_inputs(db, session_id, range(rows[0]["chunk"], rows[-1]["chunk"] + 1))
    db.execute(inputs.insert(), [{"session_id": session_id, **row} for row in rows])


def read_inputs(db: sa.Connection, session_id: str, first_chunk: int) -> Sequence[Row]:
    query = inputs.select().where(inputs.c.session_id == session_id, inputs.c.chunk >= first_chunk)
    return db.execute(query.order_by(inputs.c.chunk)).all()


def forget_inputs(db: sa.Connection, session_id: str, chunks: range) -> None:
    within = inputs.c.chunk >= chunks.start, inputs.c.chunk < chunks.stop
    db.execute(inputs.delete().where(inputs.c.session_id == session_id, *within))


def mark_erased(db: sa.Connection, session_ids: Collection[str], clips_too: bool) -> None:
    """Record that these sessions' walks, and perhaps all the rest, are gone from the store."""
    values: dict[str, Any] = {"walk_bytes": None}
    if clips_too:
        values |= dict.fromkeys(("clip_bytes", "details", "controls", "token_digest"))
        values |= {"state": State.ERASED, "listed": False, "epoch": c.epoch + 1}
    db.execute(sessions.update().where(c.id.in_(session_ids)).values(values))
    db.execute(inputs.delete().where(inputs.c.session_id.in_(session_ids)))
