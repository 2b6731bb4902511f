"""Opening the SQLite files of a data folder. Each carries its format's version, and only its owner may read it."""

import sqlite3
from contextlib import ExitStack, suppress
from pathlib import Path

from worldreel.engine.errors import InputError

MAX_VERSION = 255  # anything above is not a later format, but noise


class DamagedDatabase(InputError):
    """The file's contents are at fault, and not its disk, its permissions or another process."""


def is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def files_of(file: Path) -> list[Path]:
    """A database, and the two files that SQLite keeps beside it while it is open."""
    return [file.with_name(file.name + ending) for ending in ("", "-wal", "-shm")]


def open_database(file: Path, migrations: list[str]) -> sqlite3.Connection:
    """Bring a file to version len(migrations). Released scripts never change: a new format appends one."""
    make_data_folder(file.parent)
    keep_private(file)
    with ExitStack() as on_failure:
        try:
            db = sqlite3.connect(file, timeout=10, check_same_thread=False)
            on_failure.callback(db.close)
            version = db.execute("PRAGMA user_version").fetchone()[0]
            db.execute("SELECT count(*) FROM sqlite_master")  # reads the schema
            if not 0 <= version <= MAX_VERSION:
                raise DamagedDatabase(f"cannot open {file}: it is damaged (its format is {version})")
            if version > len(migrations):
                raise InputError(f"{file} has format {version}, written by a later Worldreel; upgrade to open it")
            if version == 0:
                db.execute("PRAGMA auto_vacuum = FULL")  # this and the limit below give deleted rows' room back
                db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA journal_size_limit = 4194304")
            for number, script in enumerate(migrations[version:], start=version + 1):
                db.executescript(f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT")
        except UnicodeDecodeError as error:  # SQLite's complaint quoted the damage
            raise DamagedDatabase(f"cannot open {file}: it is damaged (its schema is not text)") from error
        except sqlite3.DatabaseError as error:
            if is_damage(error) or error.sqlite_errorcode == sqlite3.SQLITE_ERROR:  # such as a table that is gone
                raise DamagedDatabase(f"cannot open {file}: it is damaged ({error})") from error
            raise InputError(f"cannot open {file}: {error}", "data_dir") from error
        on_failure.pop_all()
    return db


def make_data_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder} ({error.strerror}); choose another --data-dir", "data_dir") from None


def keep_private(file: Path) -> None:
    """These files hold users' prompts and pictures. SQLite gives its side files the database's mode."""
    with suppress(OSError):  # it exists, or SQLite is about to say why it cannot
        file.touch(0o600, exist_ok=False)
    for path in files_of(file):
        with suppress(OSError):  # not there, not ours, or on a file system without modes
            path.chmod(path.stat().st_mode & 0o700)
