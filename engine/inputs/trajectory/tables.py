"""Paths with one pose on each line of text: TUM, RealEstate10K and bare matrices, told apart by their columns."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import relative
from worldreel.engine.inputs.trajectory.checks import (
    INTRINSICS_SIZE,
    MAX_CAMERA_BYTES,
    Trajectory,
    check_count,
    from_rows,
    make_trajectory,
    numbers,
)

FORMATS = "COLMAP, transforms.json, camera_path.json, RealEstate10K, TUM or ViPE"
_TUM_COLUMNS, _REALESTATE_COLUMNS, _MATRIX_COLUMNS = 8, 19, (12, 16)


def lines_of(file: BinaryIO, comments: bool = False) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Closes the file."""
    with io.TextIOWrapper(file, "utf-8-sig", errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CAMERA_BYTES), ""), start=1):
            if (line := line.strip()) and (comments or not line.startswith("#")):
                yield number, line


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def to_numbers(cells: list[str], line: int, field: str = "poses") -> list[float]:
    try:
        return [float(cell) for cell in cells]
    except ValueError:
        cell = next(cell for cell in cells if not is_number(cell))
        raise InputError(f"line {line}: {cell[:40]!r} is not a number such as -1.5", field) from None


def read_table(data: bytes) -> Trajectory:
    if b'"transform_matrix"' in data or b'"camera_to_world"' in data:
        raise InputError("it looks like JSON, but has other text before its first {", "poses")
    rows: list[list[float]] = []
    heading = ""
    for number, line in lines_of(io.BytesIO(data), comments=True):
        cells = _cells(line.partition("#")[0])
        if not cells or not (rows or re.match(r"[-+.]*[0-9]", cells[0])):
            heading = heading if rows else line  # a title, the columns' names, or RealEstate10K's address
            continue
        if not rows:
            if len(cells) not in (_TUM_COLUMNS, _REALESTATE_COLUMNS, *_MATRIX_COLUMNS):
                raise _unknown(f"line {number} has {len(cells)} columns, where TUM has 8 and RealEstate10K 19")
        elif len(cells) != len(rows[0]):
            raise InputError(f"line {number} has {len(cells)} columns, and those before it {len(rows[0])}", "poses")
        rows.append(to_numbers(cells, number))
        check_count(len(rows))
    if not rows:
        raise _unknown("it has no line of numbers")
    table = np.array(rows)
    if table.shape[1] == _TUM_COLUMNS:
        return _tum(table, heading)
    if table.shape[1] == _REALESTATE_COLUMNS:
        return _realestate(table)
    return make_trajectory(table, source="a camera-to-world matrix on each line, in OpenCV axes")


def _cells(line: str) -> list[str]:
    """Commas separate only where nothing else does, so that a decimal comma is refused and not misread."""
    line = line[:4096].replace('"', " ").strip(",; \t")
    return re.split(r"\s*,\s+|\s+,\s*|[;\s]+" if re.search(r"[;\s]", line) else ",", line) if line else []


def _tum(table: np.ndarray, heading: str) -> Trajectory:
    """TUM's own order, unless a heading names the same columns in another, as EuRoC's does with qw first."""
    names = [name.replace("_", "") for name in _cells(heading.lower().lstrip("#").strip())]
    for position in (["tx", "ty", "tz"], ["x", "y", "z"]):
        wanted = [*position, "qx", "qy", "qz", "qw"]
        if len(names) == _TUM_COLUMNS and set(wanted) <= set(names):
            columns = [names.index(name) for name in wanted]
            table = table[:, [*set(range(_TUM_COLUMNS)) - set(columns), *columns]]
            break
    else:
        if re.search(r"q\w*w\b.*q\w*x\b", heading[:4096].lower()):
            raise InputError("the heading has qw before qx; TUM's columns are timestamp tx ty tz qx qy qz qw", "poses")
    if np.abs(table[:, 0]).max() > 1e11:
        raise InputError(f"TUM's timestamps are in seconds, and {table[0, 0]:g} is not", "poses")
    return make_trajectory(from_rows(table[:, 1:]), times=table[:, 0], source="TUM")


def _realestate(table: np.ndarray) -> Trajectory:
    world_to_camera = make_trajectory(table[:, 7:]).poses
    lens = numbers(table[table[:, 0].argmin(), 1:5], "intrinsics") * np.tile(INTRINSICS_SIZE, 2)
    return make_trajectory(relative(world_to_camera, np.eye(4)), lens, times=table[:, 0] / 1e6, source="RealEstate10K")


def _unknown(cause: str) -> InputError:
    return InputError(f"not a .npy file, nor one of {FORMATS}: {cause}", "poses")
