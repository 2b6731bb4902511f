"""The database's tables, which are the same in SQLite and PostgreSQL.

A new table needs only its declaration here. A change to a released table also needs a step in `UPGRADES`.
"""

import secrets
from collections.abc import Callable
from enum import StrEnum

import sqlalchemy as sa
from sqlalchemy import Column
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from worldreel.engine.errors import InputError

# UPGRADES[0] takes format 1 to format 2, and so on.
UPGRADES: list[Callable[[sa.Connection], None]] = []
VERSION = 1 + len(UPGRADES)
UPGRADE_LOCK = 0x776F726C64  # any number that other users of a PostgreSQL server are unlikely to choose

Id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")  # sorts by bytes, whatever the server's locale
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")  # SQLite numbers only an INTEGER key by itself
Json = sa.JSON(none_as_null=True)


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"  # its owner's manager has it
    DETACHED = "detached"  # a resumable stream that is not being made; it waits for its viewer until `expires_at`
    ENDED = "ended"  # its clip and walk are kept until `expires_at`
    ERASED = "erased"  # only its user, times and totals are left


metadata = sa.MetaData()

settings = sa.Table(
    "settings",
    metadata,
    Column("name", Id, primary_key=True),
    Column("value", sa.Text, nullable=False),
)

replicas = sa.Table(
    "replicas",
    metadata,
    Column("id", Id, primary_key=True),  # new for each start of a server
    Column("url", sa.Text, nullable=False),  # at which the other replicas reach it
    Column("fingerprint", sa.Text, nullable=False),  # of its model
    Column("store_id", sa.Text, nullable=False),
    Column("capacity", sa.Integer, nullable=False),  # its slots and its share of the queue; 0 while it drains
    Column("lease_until", sa.Double, nullable=False),
)

sessions = sa.Table(
    "sessions",
    metadata,
    Column("number", Serial, primary_key=True),  # the queue's order
    Column("id", Id, nullable=False, unique=True),
    Column("kind", sa.Text, nullable=False),  # clip, stream, or walk for an uploaded one
    Column("state", sa.Text, nullable=False),
    Column("user", sa.Text),
    Column("token_id", Id),  # of the play token that started it
    Column("request_id", sa.Text),
    Column("created_at", sa.Double, nullable=False),
    Column("ended_at", sa.Double),
    Column("expires_at", sa.Double),
    # Who may write it. Each takeover raises the epoch, and each of the owner's writes is conditional on the epoch.
    Column("owner", Id),
    Column("epoch", sa.Integer, nullable=False, default=0),
    # Who may take it.
    Column("fingerprint", sa.Text, nullable=False, default=""),
    Column("movable", sa.Boolean, nullable=False, default=False),  # another replica may take it from the queue
    Column("ahead", sa.Boolean, nullable=False, default=False),  # it has had a slot, so it goes to the queue's front
    Column("leaving", sa.Boolean, nullable=False, default=False),  # its owner is draining, and wants a successor
    Column("successor", Id),
    # What it is, and how far it has come.
    Column("listed", sa.Boolean, nullable=False, default=False),  # a clip of GET /v1/videos
    Column("resumable", sa.Boolean, nullable=False, default=False),
    Column("token_digest", Id),
    Column("details", Json),  # a clip's job, or a stream's options
    Column("controls", Json),  # a stream's accepted input that no stored chunk has used up
    Column("frame_limit", sa.BigInteger),
    Column("slot_seconds", sa.Double, nullable=False, default=0),  # towards --stream-timeout, with those it replaced
    Column("clip_bytes", sa.BigInteger),
    Column("walk_bytes", sa.BigInteger),  # NULL while the store has no walk of it
    # Who watches it.
    Column("channel", Id),  # after a rewind, the first of the streams that its watchers have followed
    Column("watchers", sa.Integer, nullable=False, default=0),  # while it is live
    # Its totals, which any replica adds to.
    Column("counted_to", sa.BigInteger, nullable=False, default=0),  # no chunk before this one may be added again
    Column("chunks", sa.BigInteger, nullable=False, default=0),
    Column("frames", sa.BigInteger, nullable=False, default=0),
    Column("rank_seconds", sa.Double, nullable=False, default=0),
    Column("flops", sa.Double, nullable=False, default=0),
    sa.Index("sessions_by_state", "state", "number"),
    sa.Index("listed_clips", "id", postgresql_where=sa.text("listed"), sqlite_where=sa.text("listed = 1")),
    sa.Index("sessions_by_channel", "channel", "number"),
    sa.Index("sessions_by_token", "token_digest"),
    sa.Index("sessions_by_play_token", "token_id"),
    sa.Index("sessions_by_user", "user", postgresql_using="hash"),  # a name may be too long for a B-tree
)

inputs = sa.Table(
    "inputs",
    metadata,
    Column("session_id", Id, primary_key=True),
    Column("chunk", sa.BigInteger, primary_key=True),
    Column("motions", sa.LargeBinary, nullable=False),
    Column("poses", sa.LargeBinary, nullable=False),
    Column("prompt", Json),  # NULL: that of the chunk before
)

usage = sa.Table(
    "usage",
    metadata,
    Column("session_id", Id, primary_key=True),
    Column("minute", sa.BigInteger, primary_key=True, index=True),  # the Unix time at which it began
    Column("frames", sa.BigInteger, nullable=False),
    Column("rank_seconds", sa.Double, nullable=False),
    Column("flops", sa.Double, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    Column("id", Id, primary_key=True),
    Column("digest", Id, nullable=False, unique=True),
    Column("scope", sa.Text, nullable=False),
    Column("user", sa.Text),
    Column("session", Id),  # that a watch token shows
    Column("parent", Id, index=True),  # the play token that made it
    Column("expires_at", sa.Double, nullable=False, index=True),
    Column("revoked", sa.Boolean, nullable=False, default=False),
    Column("max_streams", sa.Integer),
    Column("max_seconds", sa.Double),
    sa.Index("tokens_by_user", "user", postgresql_using="hash"),
)

used_tickets = sa.Table(
    "used_tickets",
    metadata,
    Column("nonce", Id, primary_key=True),
    Column("expires_at", sa.Double, nullable=False, index=True),
)


class now(FunctionElement[float]):
    """Unix time by the database's clock, so that replicas need not agree on the time."""

    type = sa.Double()
    inherit_cache = True


@compiles(now, "sqlite")
def _now_in_sqlite(*_: object, **__: object) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(now, "postgresql")
def _now_in_postgresql(*_: object, **__: object) -> str:
    return "date_part('epoch', statement_timestamp())"


def upgrade(db: sa.Connection) -> str:
    """Bring a database to this version's format, and return the secret that its replicas share."""
    if db.dialect.name == "postgresql":  # several replicas may start at once
        db.execute(sa.select(sa.func.pg_advisory_xact_lock(UPGRADE_LOCK)))
    settings.create(db, checkfirst=True)
    version = int(_setting(db, "format", str(VERSION)))
    if version > VERSION:
        raise InputError(f"has format {version}, written by a later Worldreel; upgrade to open it", "database")
    for step in UPGRADES[version - 1 :]:
        step(db)
    if version < VERSION:
        db.execute(settings.update().where(settings.c.name == "format").values(value=str(VERSION)))
    metadata.create_all(db)
    return _setting(db, "secret", secrets.token_hex(32))


def _setting(db: sa.Connection, name: str, default: str) -> str:
    """A value that all replicas share. The first to ask for it sets it."""
    value = db.scalar(sa.select(settings.c.value).where(settings.c.name == name))
    if value is None:
        db.execute(settings.insert().values(name=name, value=default))
    return default if value is None else value
