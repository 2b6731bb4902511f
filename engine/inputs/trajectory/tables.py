"""Paths with one pose on each line of text, told apart by their columns."""

import io
import re

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import relative
from worldreel.engine.inputs.trajectory import tum
from worldreel.engine.inputs.trajectory.chan import is_chan, read_chan
from worldreel.engine.inputs.trajectory.checks import (
    INTRINSICS_SIZE,
    Trajectory,
    check_count,
    make_trajectory,
    numbers,
    taken_for,
)
from worldreel.engine.inputs.trajectory.text import MAX_ROW_CHARACTERS, is_comment, is_number, lines_of, to_numbers

FORMATS = "COLMAP, nerfstudio, 3DGS, RealEstate10K, TUM, Nuke or ViPE"
_JSON_KEYS = (b'"transform_matrix"', b'"camera_to_world"', b'"transform":', b'"rotation":', b'"poses":')
_MATRIX_COLUMNS = (12, 16)
_REALESTATE_COLUMNS = (18, 19)  # some of Wan-Fun's files leave out the timestamp
_MAX_HEADINGS = 1000  # with more titles than these, the file is some other text
_MAX_COLUMNS = 64
_MAX_VALUE = 1e20  # today's time in nanoseconds is below this


def read_table(data: bytes) -> Trajectory:
    if any(key in data for key in _JSON_KEYS):
        raise InputError("it looks like JSON, but has other text before its first { or [", "poses")
    table, headings = _read_rows(data)
    columns = table.shape[1]
    if is_chan(table):
        with taken_for("Nuke's .chan"):
            return read_chan(table, headings)
    if columns == tum.COLUMNS:
        with taken_for("TUM's timestamp tx ty tz qx qy qz qw"):
            return tum.read_tum(table, headings)
    if columns in _REALESTATE_COLUMNS:
        with taken_for("RealEstate10K"):
            return _realestate(table)
    if columns in _MATRIX_COLUMNS:
        with taken_for(source := "a camera-to-world matrix on each line, in OpenCV axes"):
            return make_trajectory(table, source=source)
    raise _unknown(f"its rows have {columns} columns, where TUM has 8, a matrix 12 or 16, and RealEstate10K 19")


def read_lens_table(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The first camera matrix of MonST3R's pred_intrinsics.txt, and the size of its pictures."""
    try:
        matrix = _read_rows(data)[0][0].reshape(3, 3)
    except ValueError:
        expected = "a .npy file, or text with the nine numbers of a camera matrix on each line"
        raise InputError(f"not {expected}", "intrinsics") from None
    return matrix, 2 * matrix[:2, 2]  # the file has no size, but the principal point is kept in the middle


def _read_rows(data: bytes) -> tuple[np.ndarray, list[str]]:
    """The numbers, and the lines above them: titles, the columns' names, or RealEstate10K's address."""
    headings: list[str] = []
    lines: list[tuple[int, str]] = []
    for number, line in lines_of(io.BytesIO(data)):
        if is_comment(line) or (not lines and _is_title(line)):
            if not lines and len(headings) < _MAX_HEADINGS:
                headings.append(line[:MAX_ROW_CHARACTERS])
            elif not line.startswith("#"):
                break
        elif line.strip('",; \t'):
            lines.append((number, line))
            check_count(len(lines))
    if not lines:
        raise _unknown("it has no line of numbers")

    columns = len(_cells(lines[0][1]))
    if columns > _MAX_COLUMNS:
        raise _unknown(f"line {lines[0][0]} has more than {_MAX_COLUMNS} columns")
    table = np.empty((len(lines), columns))
    for index, (number, line) in enumerate(lines):
        cells = _cells(line)
        if len(cells) != columns:
            raise InputError(f"line {number} has {len(cells)} columns, and those before it {columns}", "poses")
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"line {number} is longer than the limit of {MAX_ROW_CHARACTERS} characters", "poses")
        table[index] = to_numbers(cells, number)
    if (too_large := (np.abs(table) > _MAX_VALUE).any(axis=1)).any():
        raise InputError(f"line {lines[too_large.argmax()][0]} has a number that is too large", "poses")
    return table, headings


def _is_title(line: str) -> bool:
    """A first row with a bad cell is still a row, and is refused as a later one would be."""
    words = re.findall(r'[^,;\s"]+', line[:MAX_ROW_CHARACTERS])[:_MAX_COLUMNS]
    numeric = sum(bool(re.match(r"[-+.]{0,2}\d", word)) for word in words)
    return not words or (numeric < 6 and not all(map(is_number, words)))


def _cells(line: str) -> list[str]:
    """Commas separate only where nothing else does, so that a decimal comma is refused and not misread."""
    line = line[:MAX_ROW_CHARACTERS]
    if (comment := line.find("#", 1)) > 0 and not line.startswith("#"):
        line = line[:comment]
    line = line.replace('"', " ").strip(",; \t")
    if "," not in line:
        return line.replace(";", " ").split()
    return re.split(r"\s*,\s+|\s+,\s*|[;\s]+" if re.search(r"[;\s]", line) else ",", line)


def _realestate(table: np.ndarray) -> Trajectory:
    """Its timestamps are in microseconds. Files made for Wan-Fun or CameraCtrl may have zeros or frame numbers."""
    stamps = table[:, 0] if table.shape[1] == 19 else np.zeros(len(table))
    rows = table[stamps.argsort(kind="stable"), -18:]
    poses = relative(make_trajectory(rows[:, 6:]).poses, np.eye(4))  # from world-to-camera
    lens = numbers(rows[0, :4], "intrinsics") * np.tile(INTRINSICS_SIZE, 2)

    stamps, source = np.sort(stamps), "RealEstate10K"
    steps = np.diff(stamps)
    if len(steps) and np.median(steps) >= 1000:
        return make_trajectory(poses, lens, times=(stamps - stamps[0]) / 1e6, source=source)
    doubts = []
    if not np.isin(steps, (0, 1)).all():
        taken = "the timestamps are too close to be microseconds, so each pose makes one frame"
        doubts.append(f"{taken}; to keep their pace, write them in microseconds")
    return make_trajectory(poses, lens, source=source, doubts=doubts)


def _unknown(cause: str) -> InputError:
    return InputError(f"not a .npy file, nor a camera file of {FORMATS}: {cause}", "poses")
