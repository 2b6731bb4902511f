"""The ledger in SQLite. A thread of its own does the writing, so a chunk never waits for the disk."""

import json
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from worldreel.engine.ledger.database import open_database
from worldreel.engine.ledger.rows import Row, Run

log = logging.getLogger("worldreel.ledger")

FILE = "ledger.sqlite"
MIGRATIONS = [
    """
    CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, started_at REAL NOT NULL, data TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS chunks (
        id INTEGER PRIMARY KEY, run_id TEXT NOT NULL, session_id TEXT NOT NULL, chunk INTEGER NOT NULL,
        size TEXT NOT NULL, steady INTEGER NOT NULL, data TEXT NOT NULL, UNIQUE (session_id, chunk)
    );
    CREATE INDEX IF NOT EXISTS chunks_of_run ON chunks (run_id, steady)
    """
]
REPORT_ROWS = 1000


class Ledger:
    def __init__(self, folder: Path, keep_rows: int | None = None) -> None:
        self._db = open_database(folder / FILE, MIGRATIONS)
        self._db.execute("PRAGMA synchronous = NORMAL")  # a power cut may lose the last rows, but never the file
        self._keep_rows = keep_rows
        self._thread = ThreadPoolExecutor(1, "ledger")

    def add_run(self, run: Run) -> None:
        self._write(
            lambda: self._db.execute(
                "INSERT OR IGNORE INTO runs VALUES (?, ?, ?)", (run.id, time.time(), json.dumps(run.describe()))
            )
        )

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
        found = self._select(f"SELECT data FROM runs WHERE id = coalesce(?, {latest})", run_id)
        return found[0] if found else None

    def session_rows(self, session_id: str, after: int = -1, limit: int = -1) -> list[dict[str, Any]]:
        query = "SELECT data FROM chunks WHERE session_id = ? AND chunk > ? ORDER BY chunk LIMIT ?"
        return self._select(query, session_id, after, limit)

    def run_rows(self, run_id: str, steady_only: bool = False, size: str | None = None) -> list[dict[str, Any]]:
        """The latest `REPORT_ROWS`, oldest first."""
        query = "SELECT data FROM chunks WHERE run_id = ? AND steady >= ? AND size = coalesce(?, size)"
        return self._select(f"{query} ORDER BY id DESC LIMIT ?", run_id, steady_only, size, REPORT_ROWS)[::-1]

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    def _select(self, query: str, *values: object) -> list[dict[str, Any]]:
        # On the writer's thread, so that a reader sees every row that was put before it asked.
        found = self._thread.submit(lambda: self._db.execute(query, values).fetchall()).result()
        return [json.loads(data) for (data,) in found]

    def _write(self, change: Callable[[], object]) -> None:
        def commit() -> None:
            try:
                with self._db:
                    change()
            except sqlite3.Error as error:  # a full disk must not stop the video
                log.warning("a ledger entry was not stored: %s", error)

        self._thread.submit(commit)
