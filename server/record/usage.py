"""What each session has used: the ledger's rows, added up in the database by session and by minute."""

from collections import deque
from collections.abc import Container, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from worldreel.engine.ledger.report import TOTAL
from worldreel.engine.ledger.rows import Row as LedgerRow
from worldreel.server.record import sessions
from worldreel.server.record.database import Database
from worldreel.server.record.outage import Away
from worldreel.server.record.schema import usage
from worldreel.server.record.sessions import Row, c
from worldreel.server.record.writer import WriteBehind

TOTALS = "frames", "rank_seconds", "flops"
MAX_UNSTORED = 100_000  # chunks. An outage that outlasts these costs the oldest of them
STORED_AT_ONCE = 200

u = usage.c


class Charge(NamedTuple):
    session_id: str
    chunk: int
    minute: int
    frames: int
    rank_seconds: float
    flops: float


class Meter:
    """It is not fenced, since a chunk may be finished after its session has ended or moved.

    Each chunk counts once. So a write can be repeated, and a user does not pay for what a move decodes again.
    """

    def __init__(self, database: Database, ranks: int, recorded: Container[str]) -> None:
        """`recorded` are the sessions that this replica writes. Their rows may be yet to come."""
        self._database, self._ranks, self._recorded = database, ranks, recorded
        self._unstored: deque[Charge] = deque(maxlen=MAX_UNSTORED)
        self.writer = WriteBehind(self._write)

    def count(self, row: LedgerRow) -> None:
        rank_seconds, flops = self._ranks * row.rank_ms / 1000, sum(count[TOTAL] for count in row.nominal.values())
        minute = _minute_of(row.created_at)
        self._unstored.append(Charge(row.session_id, row.chunk, minute, row.frames, rank_seconds, float(flops)))
        self.writer.ask()

    async def _write(self) -> None:
        charges, rowless = list(self._unstored), set[str]()
        for first in range(0, len(charges), STORED_AT_ONCE):
            rowless = await self._database.run_to_end(_add, charges[first : first + STORED_AT_ONCE], rowless)
        awaited = {session_id for session_id in rowless if session_id in self._recorded}
        done = {charge for charge in charges if charge.session_id not in awaited}
        self._unstored = deque((charge for charge in self._unstored if charge not in done), MAX_UNSTORED)
        if awaited:
            raise Away("database")  # so that it tries again


def totals_by_user(db: sa.Connection, user: str | None, start: float | None, end: float | None) -> Sequence[Row]:
    """Of the minutes from the one that holds `start` to the last that begins before `end`."""
    sums = [sa.func.sum(u[name]).label(name) for name in TOTALS]
    query = sa.select(c.user, sa.func.count(u.session_id.distinct()).label("sessions"), *sums)
    query = query.join_from(usage, sessions.sessions, u.session_id == c.id).where(sessions.of_user(user))
    if start is not None:
        query = query.where(u.minute >= _minute_of(start))
    if end is not None:
        query = query.where(u.minute < end)
    return db.execute(query.group_by(c.user).order_by(c.user.nulls_first())).all()


def _minute_of(time: float) -> int:
    return int(time // 60 * 60)


def _add(db: sa.Connection, charges: Sequence[Charge], rowless: set[str]) -> set[str]:
    """Returns the sessions that have no row, with those that are already known to be `rowless`."""
    rowless = set(rowless)
    for charge in sorted(charges):  # every replica locks rows in the same order
        if charge.session_id in rowless:
            continue
        if _add_to_session(db, charge):
            _add_to_minute(db, charge)
        elif sessions.find(db, charge.session_id) is None:
            rowless.add(charge.session_id)
    return rowless


def _add_to_session(db: sa.Connection, charge: Charge) -> bool:
    """False if this chunk has been counted. The session's lock then also guards its minutes."""
    totals = {name: c[name] + getattr(charge, name) for name in TOTALS}
    update = sessions.sessions.update().where(c.id == charge.session_id, c.counted_to <= charge.chunk)
    return bool(db.execute(update.values(counted_to=charge.chunk + 1, chunks=c.chunks + 1, **totals)).rowcount)


def _add_to_minute(db: sa.Connection, charge: Charge) -> None:
    amounts = {name: getattr(charge, name) for name in TOTALS}
    update = usage.update().where(u.session_id == charge.session_id, u.minute == charge.minute)
    if not db.execute(update.values({name: u[name] + amount for name, amount in amounts.items()})).rowcount:
        db.execute(usage.insert().values(session_id=charge.session_id, minute=charge.minute, **amounts))
