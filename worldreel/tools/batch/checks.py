"""Checks every line of a batch before anything is made, and that no line's files would overwrite another's."""

import sqlite3
import unicodedata
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from worldreel.engine.errors import InputError
from worldreel.server.video.outputs import files_of, writer_for
from worldreel.tools.batch.lines import Line
from worldreel.tools.batch.makers import Maker
from worldreel.tools.batch.records import read_record, record_file

MAX_PROBLEMS = 20
MAX_FRAMES = 160_000  # a record has each frame's pose, and a longer walk may have forgotten some


class FileUses:
    """Which line reads or writes each file of the output folder. It is kept on disk, as a batch may be huge."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA cache_size = 64")
        self._db.execute("CREATE TABLE uses (name TEXT PRIMARY KEY, line INTEGER, writes INTEGER)")

    def add(self, file: Path, line: int, writes: bool) -> None:
        """Raises unless every use of the file only reads it."""
        # The disks of macOS and Windows take names that differ in case, or in how an accent is encoded, for the same.
        name = unicodedata.normalize("NFC", file.name).casefold()
        earlier = self._db.execute("SELECT line, writes FROM uses WHERE name = ?", (name,)).fetchone()
        if earlier is None:
            self._db.execute("INSERT INTO uses VALUES (?, ?, ?)", (name, line, writes))
            return
        other, other_writes = earlier
        if writes and other_writes:
            shared = f"has the name {file.stem}" if file.suffix == ".json" else f"writes {file.name}"
            raise InputError(f"line {other} {shared} too", "out")
        if writes:
            raise InputError(f"would overwrite {file.name}, which line {other} reads", "out")
        if other_writes:
            raise InputError(f"reads {file.name}, which line {other} would overwrite")

    def close(self) -> None:
        self._db.close()


def check_lines(lines: Iterable[Line], folder: Path, maker: Maker) -> int:
    """The number of lines, if all can be made."""
    problems, total = [], 0
    with closing(FileUses()) as uses:
        for line in lines:
            total += 1
            try:
                _check_line(line, folder, maker, uses)
            except InputError as error:
                problems.append(f"line {line.number}: {error}")
                if len(problems) == MAX_PROBLEMS:
                    problems.append("(later lines were not checked)")
                    break
    if problems or not total:
        raise InputError("\n  ".join(["nothing was made", *(problems or ["the file has no lines"])]), "batch")
    return total


def _check_line(line: Line, folder: Path, maker: Maker, uses: FileUses) -> None:
    video = folder / line.out
    writer_for(video, line.params.fps)
    uses.add(record_file(video), line.number, writes=True)
    if record_file(video).exists() and not read_record(video):
        raise InputError(f"its record would overwrite {record_file(video)}", "out")
    frames = maker.check(line)
    if frames > MAX_FRAMES:
        raise InputError(f"{frames:,} frames is over the limit of {MAX_FRAMES:,} for a clip in a batch", "num_frames")
    for file in line.files_read:
        if file.resolve().parent == folder.resolve():
            uses.add(file.resolve(), line.number, writes=False)
    for file in files_of(video, frames):
        uses.add(file, line.number, writes=True)
