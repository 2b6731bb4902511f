"""A replica's lease: the row by which the others know that it is alive, and so leave its sessions alone."""

import logging
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.record import sessions
from worldreel.server.record.database import Database
from worldreel.server.record.schema import State, now, replicas
from worldreel.server.record.sessions import Row, c

log = logging.getLogger("worldreel.record")

LEASE_S = 8
RENEW_S = 1


class Renewal(NamedTuple):
    peers: Sequence[Row]
    owned: Sequence[
        sa.Row[str, str, str]
    ]  # the id, kind and state of each session that the database says is this replica's
    waiting: int  # in the whole queue
    freed: int  # sessions of replicas that were found to be gone


class Lease:
    def __init__(
        self, config: ServerConfig, database: Database, fingerprint: str, store_id: str, predecessor: str
    ) -> None:
        """`predecessor` last used this data folder. It is gone, since this process holds the folder's lock."""
        self._config, self._database, self._predecessor = config, database, predecessor
        self._joined = False
        self.id = secrets.token_hex(8)
        self.url = ""
        self.peers: dict[str, Row] = {}  # the other replicas, as of the latest renewal
        self._description = {"fingerprint": fingerprint, "store_id": store_id}
        self._renewed_at = self._unbroken_since = -float("inf")

    @property
    def held(self) -> bool:
        """False in a replica that has been frozen or cut off, until it has heard from the database again."""
        return time.monotonic() - self._renewed_at < LEASE_S

    async def renew(self, capacity: int) -> Renewal:
        asked_at = time.monotonic()
        if not self.held:
            self._unbroken_since = asked_at
        # After an outage of the database every lease has lapsed, so the others get time to renew theirs.
        evict = asked_at - self._unbroken_since > LEASE_S
        renewal = await self._database.run(self._renew, capacity, evict)
        self._renewed_at, self._joined = asked_at, True
        self.peers = {peer.id: peer for peer in renewal.peers}
        if renewal.freed:
            log.info("freed %d sessions of replicas that are gone", renewal.freed)
        return renewal

    def has_peer_for(self, fingerprint: str) -> bool:
        return any(peer.fingerprint == fingerprint for peer in self.peers.values())

    async def url_of(self, replica: str) -> str | None:
        """None if it is gone. A lapsed lease does not show that, since all lapse while the database is away."""
        query = sa.select(replicas.c.url).where(replicas.c.id == replica)
        return await self._database.run(lambda db: db.scalar(query))

    async def leave(self) -> None:
        """Whichever replica next renews its lease frees what this one still owns."""
        await self._database.run(lambda db: db.execute(replicas.delete().where(replicas.c.id == self.id)))

    def release(self, db: sa.Connection, which: sa.ColumnElement[bool]) -> int:
        return sessions.release(db, which, self._config.restart_window, self._config.walk_ttl)

    def _join(self, db: sa.Connection) -> None:
        gone = replicas.c.id == self._predecessor if self._database.shared else sa.true()
        db.execute(replicas.delete().where(gone))
        peers = self._peers(db)
        if any(peer.store_id != self._description["store_id"] for peer in peers):
            raise InputError("must be the bucket or shared folder that the database's other replicas use", "store")
        if not peers:  # no viewer could have come back while nothing was running
            detached = sessions.sessions.update().where(c.state == State.DETACHED)
            db.execute(detached.values(expires_at=now() + self._config.restart_window))

    def _renew(self, db: sa.Connection, capacity: int, evict: bool) -> Renewal:
        if not self._joined:
            self._join(db)
        values: dict[str, Any] = {"capacity": capacity, "lease_until": now() + LEASE_S}
        if not db.execute(replicas.update().where(replicas.c.id == self.id).values(values)).rowcount:
            db.execute(replicas.insert().values(id=self.id, url=self.url, **self._description, **values))
        if evict:
            db.execute(replicas.delete().where(replicas.c.lease_until < now()))

        live = c.state.in_(sessions.LIVE)
        orphaned = c.owner.is_not(None) & c.owner.not_in(sa.select(replicas.c.id))
        any_orphan = db.scalar(sa.select(c.id).where(live, orphaned).limit(1)) is not None
        return Renewal(
            peers=self._peers(db),
            freed=self.release(db, orphaned) if any_orphan else 0,
            owned=db.execute(sa.select(c.id, c.kind, c.state).where(live, c.owner == self.id)).all(),
            waiting=sessions.count(db, [State.QUEUED]),
        )

    def _peers(self, db: sa.Connection) -> Sequence[Row]:
        return db.execute(replicas.select().where(replicas.c.id != self.id, replicas.c.lease_until > now())).all()
