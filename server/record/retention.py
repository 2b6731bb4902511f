"""What is removed, and when. One replica sweeps, and two at once would do no harm."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from worldreel.server.config import ServerConfig
from worldreel.server.record import sessions, walks
from worldreel.server.record.database import Database
from worldreel.server.record.schema import State, now
from worldreel.server.record.sessions import Row, c
from worldreel.server.record.store import Store

MAX_KEPT = 10_000  # clips, and as many walks
ERASED_AT_ONCE = 100


class Doomed(NamedTuple):
    sessions: list[str]  # all of it goes
    walks: list[str]  # a clip outlasts its walk if the walks need the room
    abandoned: list[str]  # detached streams whose viewers never came back


async def sweep(config: ServerConfig, database: Database, store: Store, streams_too: bool) -> None:
    """A replica that has not joined yet must leave detached streams alone, since joining may extend their time."""
    doomed = await database.run(_choose, config)
    for session_ids, clips_too in ((doomed.sessions, True), (doomed.walks, False)):
        for first in range(0, len(session_ids), ERASED_AT_ONCE):
            await erase(database, store, session_ids[first : first + ERASED_AT_ONCE], clips_too)
    if doomed.abandoned and streams_too:
        overdue = sessions.sessions.update().where(c.state == State.DETACHED, c.expires_at < now())
        ended = sessions.ending(config.walk_ttl) | {"token_digest": None}
        await database.run(lambda db: db.execute(overdue.values(ended)))


async def erase(database: Database, store: Store, session_ids: Sequence[str], clips_too: bool = True) -> None:
    """Objects go first, since a full disk needs their room, and so that none is left without a row."""
    for session_id in session_ids:
        if clips_too:
            await store.delete(walks.clip_key(session_id))
        await store.delete_folder(walks.folder_key(session_id))
    await database.run(sessions.mark_erased, session_ids, clips_too)


def _choose(db: sa.Connection, config: ServerConfig) -> Doomed:
    """It reads only sessions that still have something stored, and `MAX_KEPT` bounds those."""
    ended = sa.select(c.id, c.user, c.listed, c.clip_bytes, c.walk_bytes, (c.expires_at < now()).label("expired"))
    in_order = ended.where(c.state == State.ENDED).order_by(c.ended_at, c.number)
    oldest_first: Sequence[Any] = db.execute(in_order).all()
    gone = {row.id for row in oldest_first if row.expired}

    clips = [row for row in oldest_first if row.listed and row.id not in gone]
    # There is room for the newest clip, even if it is over the limit by itself.
    room = max(config.clip_storage_gb * 1e9, clips[-1].clip_bytes or 0) if clips else 0
    gone |= {row.id for row in _surplus(clips, lambda row: row.clip_bytes or 0, room)}

    kept_walks = [row for row in oldest_first if row.walk_bytes is not None and row.id not in gone]
    lost_walks = _surplus(kept_walks, lambda row: row.walk_bytes, config.walk_storage_gb * 1e9)
    gone |= {row.id for row in lost_walks if not (row.listed or row.clip_bytes)}

    overdue = sa.select(c.id).where(c.state == State.DETACHED, c.expires_at < now())
    return Doomed(list(gone), [row.id for row in lost_walks if row.id not in gone], list(db.scalars(overdue)))


def _surplus(oldest_first: Sequence[Row], size_of: Callable[[Row], int], room: float) -> list[Row]:
    """What must go so that the rest fits this many bytes, and `MAX_KEPT`."""
    too_large = _fair_cut(oldest_first, size_of, room)
    cut = {row.id for row in too_large}
    return too_large + _fair_cut([row for row in oldest_first if row.id not in cut], lambda _: 1, MAX_KEPT)


def _fair_cut(oldest_first: Sequence[Row], size_of: Callable[[Row], int], room: float) -> list[Row]:
    """Whoever holds the most loses their oldest, again and again. So one user cannot push out the others'."""
    held: Counter[str | None] = Counter()
    held_with: dict[str, int] = {}  # what a row's user holds in that row and their newer ones
    for row in reversed(oldest_first):
        held[row.user] += size_of(row)
        held_with[row.id] = held[row.user]
    cut, total = [], held.total()
    for row in sorted(oldest_first, key=lambda row: -held_with[row.id]):
        if total <= room:
            break
        cut.append(row)
        total -= size_of(row)
    return cut
