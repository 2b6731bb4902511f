"""The connection to SQLite or PostgreSQL. Transactions run on threads, so that the event loop never waits."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from worldreel.engine.errors import InputError
from worldreel.engine.ledger.database import is_damage, keep_private
from worldreel.server.record.outage import Away, DiskFailure, Outage
from worldreel.server.record.schema import upgrade

P = ParamSpec("P")
T = TypeVar("T")

FILE = "sessions.sqlite"
PATIENCE_S = 5
POSTGRESQL_CONNECTIONS = 4
BAD_URL = "must be postgresql://USER:PASSWORD@HOST/NAME, with any @, : or / in the password percent-encoded"


class Database:
    """Each call is one transaction: `work` gets a connection, and what it did is committed unless it raises."""

    def __init__(self, url: str | None, home: Path) -> None:
        self.shared = url is not None
        self._engine = _sqlite(home / FILE) if url is None else _postgresql(url)
        self._threads = ThreadPoolExecutor(POSTGRESQL_CONNECTIONS if self.shared else 1, "database")
        address = self._engine.url
        self._outage = Outage("database", [address.password, *address.normalized_query.get("password", ())])
        try:
            with self._engine.begin() as db:
                self.secret = upgrade(db)
        except sa.exc.DBAPIError as error:
            self.close()
            raise self._cannot_open(error.orig or error) from None

    async def run(self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Gives up after `PATIENCE_S`, though the transaction may still be committed later."""
        try:
            async with asyncio.timeout(PATIENCE_S):
                return await self.run_to_end(work, *args, **kwargs)
        except TimeoutError as error:
            self._outage.begin(error)
            raise Away("database") from None

    async def run_to_end(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Waits for the outcome however long it takes, for a writer whose transactions must stay in order."""

        def transaction() -> T:
            with self._engine.begin() as db:
                return work(db, *args, **kwargs)

        try:
            result = await asyncio.wrap_future(self._threads.submit(transaction))
        except sa.exc.DBAPIError as error:
            cause = error.orig or error
            self._outage.begin(cause)
            raise Away("database") if self.shared else DiskFailure(cause) from None
        self._outage.end()
        return result

    async def sync(self) -> None:
        """Make what has been committed outlast a power cut. PostgreSQL does so at each commit."""
        if not self.shared:
            await asyncio.wrap_future(self._threads.submit(_sync_log, str(self._engine.url.database)))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._engine.dispose()

    def _cannot_open(self, error: BaseException) -> InputError:
        reason, file = self._outage.describe(error), self._engine.url.database
        if self.shared:
            return InputError(f"cannot be opened: {reason}", "database")
        if isinstance(error, sqlite3.Error) and is_damage(error):
            return InputError(f"{file} is damaged ({reason}); move it away to start with no clips or walks")
        return InputError(f"cannot open {file}: {reason}", "data_dir")


def _sqlite(file: Path) -> sa.Engine:
    keep_private(file)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(file)),
        poolclass=sa.StaticPool,
        connect_args={"check_same_thread": False, "isolation_level": None},
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.execute("PRAGMA auto_vacuum = FULL")  # gives the room of deleted rows back
            connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA journal_size_limit = 4194304")
        connection.execute("PRAGMA synchronous = NORMAL")  # enough for a killed process, and frames wait for commits

    @sa.event.listens_for(engine, "begin")
    def begin(db: sa.Connection) -> None:
        db.exec_driver_sql("BEGIN")  # Python's own would leave reads and CREATE TABLE outside the transaction

    return engine


def _sync_log(file: str) -> None:
    with open(f"{file}-wal", "rb") as log:
        os.fsync(log.fileno())


def _postgresql(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):  # their words may quote the password
        raise InputError(BAD_URL, "database") from None
    if url.drivername not in ("postgresql", "postgres", "postgresql+psycopg") or text.count("@") > 1:
        raise InputError(BAD_URL, "database")
    # A server that vanishes must not hold a thread for the many minutes that TCP would wait.
    timeouts = {"connect_timeout": "3", "tcp_user_timeout": "10000", "keepalives_idle": "5", "keepalives_interval": "1"}
    try:
        engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query}),
            pool_size=POSTGRESQL_CONNECTIONS,
            pool_pre_ping=True,  # or each connection would fail once after a restart of the server
            hide_parameters=True,
        )
    except ImportError:
        raise InputError("needs PostgreSQL's driver: pip install 'psycopg[binary]'", "database") from None

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # A replica that freezes inside a transaction would otherwise keep its rows locked against a takeover.
        connection.execute("SET idle_in_transaction_session_timeout = '3s'")
        connection.commit()

    return engine
