"""Lines and numbers from a text file, in time that is linear in its size."""

import io
import math
import re
from collections.abc import Iterator
from typing import BinaryIO

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.trajectory.checks import MAX_CAMERA_BYTES, MAX_POSES

MAX_LINES = 3 * MAX_POSES  # blank ones and comments too
MAX_ROW_CHARACTERS = 4096
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]{3,7}[!?]|#{3,20})[,;\s]+[-+.0-9]")


def lines_of(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Closes the file."""
    with io.TextIOWrapper(file, "utf-8-sig", errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CAMERA_BYTES), ""), start=1):
            if number > MAX_LINES:
                raise InputError(f"the file has more than the limit of {MAX_LINES:,} lines", "poses")
            if line := line.strip():
                yield number, line


def is_comment(line: str) -> bool:
    """A row that starts with a spreadsheet's #N/A or #REF! is a broken row, and must not vanish."""
    return line.startswith("#") and not _SPREADSHEET_ERROR.match(line)


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def to_numbers(cells: list[str], line: int, field: str = "poses") -> list[float]:
    try:
        values = list(map(float, cells))
        if all(map(math.isfinite, values)):
            return values
    except ValueError:
        pass
    cell = next(cell for cell in cells if not is_number(cell) or not math.isfinite(float(cell)))
    raise InputError(f"line {line}: {cell[:40]!r} is not a number such as -1.5", field)
