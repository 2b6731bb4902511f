"""TUM's eight columns, as trackers write them: the quaternion in either order, and times in any unit or in frames."""

import re

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.trajectory.checks import Trajectory, by_frame_number, from_rows, make_trajectory

COLUMNS = 8

# Where a file has its time, tx, ty, tz, qx, qy, qz and qw.
_W_LAST, _W_FIRST = [0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 5, 6, 7, 4]
_PER_SECOND = {"seconds": 1, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_UNITS = {  # by a word in the name of the first column
    **{unit: unit for unit in _PER_SECOND},
    **{"s": "seconds", "sec": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"},
    **dict.fromkeys(("frame", "frames", "index", "idx"), "frames"),
}
_UNIX_TIMES = (9e8, 4e9)  # this century, in seconds since 1970


def read_tum(table: np.ndarray, headings: list[str]) -> Trajectory:
    """A heading that names the columns settles both questions. Otherwise the numbers do, with a warning."""
    time_name, named = _named_columns(headings)
    stamps = table[:, named[0] if named else 0]
    unit = next((_UNITS[word] for word in reversed(re.split("[^a-z]+", time_name)) if word in _UNITS), None)
    other_unit = None
    if (stamps == stamps[0]).all():
        stamps, unit = np.arange(len(stamps)), "frames"  # the writer had no times to give
    elif unit is None:
        unit, other_unit = _guess_unit(stamps, called_time=time_name.startswith("t") or "time" in time_name)
    columns, other_columns = (named, None) if named else _guess_order(table[stamps.argmin(), 4:], unit)

    doubts = []
    if other_unit:
        doubts.append(f"the path's whole-numbered times were read as {unit}; {_how_to_choose(other_unit, columns)}")
    if other_columns:
        taken = "first, as MonST3R writes them" if columns == _W_FIRST else "last, as in TUM"
        doubts.append(f"the path's quaternions were read with qw {taken}; {_how_to_choose(unit, other_columns)}")

    source = "TUM with qw first" if columns == _W_FIRST else "TUM"
    source += "" if unit == "seconds" else f", in {unit}"
    times = (stamps - stamps.min()) / _PER_SECOND.get(unit, 1)
    path = make_trajectory(from_rows(table[:, columns[1:]]), times=times, source=source, doubts=doubts)
    return by_frame_number(path) if unit == "frames" else path


def _named_columns(headings: list[str]) -> tuple[str, list[int] | None]:
    """The time column's name and the columns' places, from the first heading that names them all."""
    for heading in headings:
        # A name may be followed by its unit, as in "time [ns]".
        names = re.findall(r"[\w.]+(?: ?[\[(]\w*[\])])?", heading.lower())
        bare = [re.split(r"[ \[(]", name)[0].replace("_", "") for name in names]
        for position in (["tx", "ty", "tz"], ["x", "y", "z"]):
            wanted = [*position, "qx", "qy", "qz", "qw"]
            if set(wanted) <= set(bare):
                places = [bare.index(name) for name in wanted]
                start = max(0, max(places) + 1 - COLUMNS)  # other words may stand before and after the names
                if min(places) >= start and len(names) >= COLUMNS:
                    (time,) = set(range(start, start + COLUMNS)) - set(places)
                    return names[time], [place - start for place in (time, *places)]
    for heading in headings:
        quaternion_axes = [name[-1] for name in re.findall(r"\w+", heading.lower()) if "q" in name[:-1]]
        if "wx" in "".join(quaternion_axes):
            fix = f"if these are a camera's poses in OpenCV's axes, start the file with {_heading('time', _W_FIRST)}"
            raise InputError(f"the heading has qw before qx, in names that are not TUM's; {fix}", "poses")
    return "", None


def _guess_order(first_quaternion: np.ndarray, unit: str) -> tuple[list[int], list[int] | None]:
    """The likeliest order, and the other if that could be meant too. Trackers start where qw is about 1."""
    first, _, _, last = np.abs(first_quaternion)
    if unit == "frames" and first > last:
        return _W_FIRST, _W_LAST
    doubtful = first > 0.9 or (unit == "frames" and last < 0.9)
    return _W_LAST, _W_FIRST if doubtful else None


def _guess_unit(stamps: np.ndarray, called_time: bool) -> tuple[str, str | None]:
    """The likeliest unit, and another if that could be meant too."""
    step = np.median(np.diff(np.unique(stamps)))
    for unit, per_second in _PER_SECOND.items():
        if _UNIX_TIMES[0] < stamps.max() / per_second < _UNIX_TIMES[1] and step / per_second < 10:
            return unit, None
    if step >= 1000:  # a clock of the recorder's own, with poses that are less than a second apart
        return ("microseconds" if step < 1e6 else "nanoseconds"), None
    if (stamps % 1).any():
        return "seconds", None
    if step == 1 and len(stamps) > 2 and not called_time:
        return "frames", "seconds"
    return "seconds", "frames"


def _how_to_choose(unit: str, columns: list[int]) -> str:
    return f"for the other reading, start the file with {_heading(unit, columns)}"


def _heading(time_name: str, columns: list[int]) -> str:
    names = dict(zip(columns, (time_name, "tx", "ty", "tz", "qx", "qy", "qz", "qw"), strict=True))
    return f"'# {' '.join(names[place] for place in range(COLUMNS))}'"
