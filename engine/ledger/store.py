"""The ledger in SQLite. A thread of its own does the writing, so a chunk never waits for the disk."""

import json
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from worldreel.engine.errors import InputError
from worldreel.engine.ledger.database import DamagedDatabase, files_of, is_damage, open_database
from worldreel.engine.ledger.rows import Row, Run

log = logging.getLogger("worldreel.ledger")

FILE = "ledger.sqlite"
DAMAGED_FILE = "ledger.damaged.sqlite"
MIGRATIONS = [
    """
    CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, started_at REAL NOT NULL, data TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS chunks (
        id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, session_id TEXT NOT NULL, chunk INTEGER NOT NULL,
        size TEXT NOT NULL, steady INTEGER NOT NULL, data TEXT NOT NULL, UNIQUE (session_id, chunk)
    );
    CREATE INDEX IF NOT EXISTS chunks_of_run ON chunks (run_id, steady)
    """,
    # So that no question costs more than its answer. A session's number is the id of its first row.
    """
    CREATE INDEX IF NOT EXISTS chunks_of_size ON chunks (run_id, steady, size);
    CREATE TABLE IF NOT EXISTS sessions (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, chunks INTEGER NOT NULL);
    INSERT OR IGNORE INTO sessions SELECT min(id), session_id, count(*) FROM chunks GROUP BY session_id;
    CREATE TRIGGER IF NOT EXISTS chunk_added AFTER INSERT ON chunks BEGIN
        INSERT INTO sessions VALUES (new.id, new.session_id, 1) ON CONFLICT (id) DO UPDATE SET chunks = chunks + 1;
    END;
    CREATE TRIGGER IF NOT EXISTS chunk_dropped AFTER DELETE ON chunks BEGIN
        UPDATE sessions SET chunks = chunks - 1 WHERE id = old.session_id;
        DELETE FROM sessions WHERE id = old.session_id AND chunks = 0;
    END
    """,
]
REPORT_ROWS = 1000


class Ledger:
    """With `keep_rows` it is an engine's own, which replaces a damaged file. A mere reader reports the damage."""

    def __init__(self, folder: Path, keep_rows: int | None = None) -> None:
        self.file, self._keep_rows = folder / FILE, keep_rows
        self._runs: list[tuple[str, float, str]] = []  # a fresh file needs them again
        try:
            self._open()
        except DamagedDatabase as error:
            self._start_afresh(error)
        self._thread = ThreadPoolExecutor(1, "ledger")

    def add_run(self, run: Run) -> None:
        values = run.id, time.time(), json.dumps(run.describe())

        def write() -> None:
            self._runs.append(values)
            self._store_runs()

        self._write(write)

    def put(self, row: Row) -> None:
        """Add a row, or update it once more is known."""
        values = row.run_id, row.session_id, row.chunk, row.size, row.steady, json.dumps(vars(row))

        def write() -> None:
            self._db.execute(
                "INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, ?) "
                "ON CONFLICT (session_id, chunk) DO UPDATE SET data = excluded.data, run_id = excluded.run_id",
                values,
            )
            self._db.execute("DELETE FROM chunks WHERE id <= (SELECT max(id) FROM chunks) - ?", (self._keep_rows,))

        self._write(write)

    def run(self, run_id: str | None = None) -> dict[str, Any] | None:
        """A run's description. By default the latest that made a chunk."""
        latest = "(SELECT run_id FROM chunks ORDER BY id DESC LIMIT 1)"
        found = self._objects(f"SELECT data FROM runs WHERE id = coalesce(?, {latest})", run_id)
        return found[0] if found else None

    def sessions(
        self, limit: int = 20, after: str | None = None, only: list[str] | None = None
    ) -> list[dict[str, Any]]:
        """The streams and clips that still have rows, latest start first. `after` is the last id of the page before."""
        end = "(SELECT data FROM chunks WHERE session_id = sessions.id ORDER BY chunk {} LIMIT 1)"
        earlier = "?1 IS NULL" if after is None else "number < (SELECT number FROM sessions WHERE id = ?1)"
        chosen = "?3 IS NULL" if only is None else "id IN (SELECT value FROM json_each(?3))"
        query = f"""
            SELECT json_object(
                'id', page.id, 'run_id', runs.id, 'model', json_extract(runs.data, '$.model'),
                'size', json_extract(last, '$.size'), 'chunks', chunks,
                'created_at', json_extract(first, '$.created_at'), 'updated_at', json_extract(last, '$.created_at')
            ) FROM (
                SELECT *, {end.format("ASC")} AS first, {end.format("DESC")} AS last FROM sessions
                WHERE {earlier} AND {chosen} AND json_valid(first) AND json_valid(last)
                ORDER BY number DESC LIMIT ?2
            ) AS page LEFT JOIN runs ON runs.id = json_extract(last, '$.run_id') AND json_valid(runs.data)
            ORDER BY number DESC
        """
        sessions = self._objects(query, after, limit, None if only is None else json.dumps(only))
        for session in sessions:
            if (session["model"] or "").startswith(("/", ".", "~")):  # release 0.1.0 stored a folder's path
                session["model"] = Path(session["model"]).name
        return sessions

    def session_rows(self, session_id: str, after: int = -1, limit: int = -1) -> list[dict[str, Any]]:
        query = "SELECT data FROM chunks WHERE session_id = ? AND chunk > ? ORDER BY chunk LIMIT ?"
        return self._objects(query, session_id, after, limit)

    def run_rows(self, run_id: str, steady_only: bool = False, size: str | None = None) -> list[dict[str, Any]]:
        """The latest `REPORT_ROWS` steady rows and as many of the others, oldest first."""
        # Only with every column fixed does an index give the latest rows without sorting them all.
        sized = "?2 IS NULL" if size is None else "size = ?2"
        latest = f"SELECT id FROM chunks WHERE run_id = ?1 AND steady = {{}} AND {sized} ORDER BY id DESC LIMIT ?3"
        wanted = " OR ".join(f"id IN ({latest.format(steady)})" for steady in ([1] if steady_only else [0, 1]))
        return self._objects(f"SELECT data FROM chunks WHERE {wanted} ORDER BY id", run_id, size, REPORT_ROWS)

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    def _open(self) -> None:
        self._db = open_database(self.file, MIGRATIONS)
        self._db.execute("PRAGMA synchronous = NORMAL")  # a power cut may lose the last rows, but never the file
        self._db.text_factory = bytes  # damaged text is then one bad row, and not a failed query

    def _store_runs(self) -> None:
        self._db.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", self._runs)

    def _start_afresh(self, damage: DamagedDatabase) -> None:
        """Measurements are not worth a server: keep the file for whoever wants to recover it, and go on."""
        if self._keep_rows is None:
            raise damage
        kept = self.file.with_name(DAMAGED_FILE)
        for old, new in zip(files_of(self.file), files_of(kept), strict=True):
            new.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                old.rename(new)
        log.warning("%s. It is kept as %s, and a new ledger begins", damage, kept.name)
        self._open()
        with self._db:
            self._store_runs()

    def _transaction(self, work: Callable[[], Any]) -> Any:
        """Opening a file reads little of it, so most damage is found here."""
        try:
            with self._db:
                return work()
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            self._db.close()
            self._start_afresh(DamagedDatabase(f"{self.file} is damaged ({error})"))
        with self._db:
            return work()

    def _objects(self, query: str, *values: object) -> list[dict[str, Any]]:
        # On the writer's thread, so that a reader sees every row that was put before it asked.
        found = self._thread.submit(self._transaction, lambda: self._db.execute(query, values).fetchall()).result()
        objects = []
        for (data,) in found:
            with suppress(ValueError, TypeError):  # SQLite does not notice damage inside a value
                objects.append(json.loads(data))
        return objects

    def _write(self, change: Callable[[], object]) -> None:
        def commit() -> None:
            try:
                self._transaction(change)
            except (sqlite3.Error, InputError, OSError) as error:  # a full disk must not stop the video
                log.warning("a ledger entry was not stored: %s", error)

        self._thread.submit(commit)
