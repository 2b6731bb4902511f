"""A resumable stream's walk on disk, chunk by chunk, so that it outlives a server that is killed."""

import io
import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.inputs.walk import Stride, Walk
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.engine.ledger.database import open_database

MIGRATIONS = [
    """
    CREATE TABLE start (walk BLOB NOT NULL, notes TEXT NOT NULL);
    CREATE TABLE strides (chunk INTEGER PRIMARY KEY, motions BLOB NOT NULL, poses BLOB NOT NULL);
    CREATE TABLE prompts (chunk INTEGER PRIMARY KEY, prompt TEXT NOT NULL);
    CREATE TABLE states (chunk INTEGER PRIMARY KEY, state BLOB NOT NULL)
    """
]


class Journal:
    """Holds what the walk holds, and forgets what it forgets. Blocks on the disk: use it from one worker thread."""

    def __init__(self, file: Path, walk: Walk) -> None:
        self._db, self._walk = open_database(file, MIGRATIONS), walk
        self._db.execute("PRAGMA synchronous = OFF")  # enough for a killed process, and a chunk waits for this
        self._strides, self._states = (
            self._db.execute(f"SELECT coalesce(max(chunk) + 1, 0) FROM {table}").fetchone()[0]
            for table in ("strides", "states")
        )
        self._prompt: Prompt | None = None

    def write_notes(self, notes: dict[str, Any]) -> None:
        with self._db:
            if not self._db.execute("UPDATE start SET notes = ?", (json.dumps(notes),)).rowcount:
                write_walk(start := io.BytesIO(), Walk(self._walk.origin))
                self._db.execute("INSERT INTO start VALUES (?, ?)", (start.getvalue(), json.dumps(notes)))

    def write_strides(self, planned: dict[int, Stride]) -> None:
        """The walk's new ones, and that of the chunk being made."""
        known = {chunk: self._walk.strides.get(chunk) for chunk in range(self._strides, self._walk.chunks)} | planned
        with self._db:
            for chunk, stride in known.items():
                if stride is None or chunk < self._strides:
                    continue
                values = chunk, stride.motions.tobytes(), stride.poses.tobytes()
                self._db.execute("INSERT INTO strides VALUES (?, ?, ?)", values)
                if stride.prompt is not self._prompt:
                    words = json.dumps([stride.prompt.text, stride.prompt.ids])
                    self._db.execute("INSERT INTO prompts VALUES (?, ?)", (chunk, words))
                self._strides, self._prompt = chunk + 1, stride.prompt

    def write_states(self) -> None:
        walk, end = self._walk, min(self._walk.chunks, self._strides)
        sink, oldest = walk.origin.preset.sink_chunks, walk.oldest
        with self._db:
            for chunk in range(self._states, end):
                if (state := walk.states.get(chunk)) is not None:
                    self._db.execute("INSERT INTO states VALUES (?, ?)", (chunk, state))
                    self._states = chunk + 1
            (in_force,) = self._db.execute("SELECT max(chunk) FROM prompts WHERE chunk <= ?", (oldest,)).fetchone()
            firsts = {"states": self._states - walk.kept_states, "strides": oldest, "prompts": in_force}
            for table, first in firsts.items():
                self._db.execute(f"DELETE FROM {table} WHERE chunk >= ? AND chunk < ?", (sink, first))

    def close(self) -> None:
        self._db.close()


def read_notes(file: Path) -> dict[str, Any]:
    with closing(open_database(file, MIGRATIONS)) as db:
        return json.loads(_start(db)[1])


def read_journal(file: Path) -> Walk:
    with closing(open_database(file, MIGRATIONS)) as db:
        walk = read_walk(io.BytesIO(_start(db)[0]))
        changes, prompt = list(db.execute("SELECT * FROM prompts ORDER BY chunk DESC")), walk.prompt
        for chunk, *arrays, state in db.execute("SELECT * FROM strides LEFT JOIN states USING (chunk) ORDER BY chunk"):
            while changes and changes[-1][0] <= chunk:
                text, ids = json.loads(changes.pop()[1])
                prompt = Prompt(text, tuple(ids))
            motions, poses = (np.frombuffer(array).reshape(-1, 4, 4) for array in arrays)
            walk.add(Stride(motions, poses, prompt), state, chunk)
        return walk


def _start(db: sqlite3.Connection) -> tuple[bytes, str]:
    if (start := db.execute("SELECT walk, notes FROM start").fetchone()) is None:
        raise sqlite3.DatabaseError("the stream was never stored")
    return start
