"""Opening the SQLite files of a data folder. Each carries its format's version."""

import sqlite3
from pathlib import Path

from worldreel.engine.errors import InputError


def open_database(file: Path, migrations: list[str]) -> sqlite3.Connection:
    """Bring a file to version len(migrations). Released scripts never change: a new format appends one."""
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        db = sqlite3.connect(file, timeout=10, check_same_thread=False)
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(migrations):
            db.close()
            raise InputError(f"{file} has format {version}, written by a later Worldreel; upgrade to open it")
        if version == 0:
            db.execute("PRAGMA auto_vacuum = FULL")  # this and the limit below give deleted rows' room back
            db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA journal_size_limit = 4194304")
        for number, script in enumerate(migrations[version:], start=version + 1):
            db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT")
    except sqlite3.DatabaseError as error:
        raise InputError(f"cannot open {file}: {error}") from error
    return db
