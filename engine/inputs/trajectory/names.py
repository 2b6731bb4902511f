"""Puts poses in order by the names of their pictures, and finds the cameras of a rig among them."""

import re
from collections import defaultdict
from collections.abc import Sequence

_DIGITS = re.compile(r"([0-9]+)")
_MAX_NAME = 512  # the end of a name is what tells it from the others


def in_name_order(names: Sequence[str]) -> tuple[list[int], list[str]]:
    """Which poses make the path, in order, and any warning. Of a rig, they are those of its first camera."""
    parts = [_DIGITS.split(name[-_MAX_NAME:]) for name in names]  # text, number, text, ...
    order = sorted(range(len(names)), key=lambda index: _sort_key(parts[index]))

    cameras: dict[str, dict[int, str]] = defaultdict(dict)
    for index in order:
        camera, frame = _camera_and_frame(parts[index])
        cameras[camera][index] = frame
    if len(cameras) > 1:
        (first_name, first), (second_name, second), *_ = cameras.items()
        shared_frames = set(first.values()) & set(second.values())
        if len(first) > len(cameras) and 2 * len(shared_frames) > len(first):
            found = f"the pictures are from a rig of {len(cameras)} cameras, and only {first_name[-60:]!r} is followed"
            return list(first), [f"{found}; to follow {second_name[-60:]!r}, remove the others' poses from the file"]
    return order, []


def _sort_key(parts: list[str]) -> str:
    """As a file browser has it, where frame_2 comes before frame_10: a number sorts by its length first."""
    key = parts.copy()
    numbers = (digits.lstrip("0") for digits in parts[1::2])
    key[1::2] = [f"0{chr(len(number))}{number}" for number in numbers]
    return "".join(key)


def _camera_and_frame(parts: list[str]) -> tuple[str, str]:
    """The longest number is the frame's, and the rest names the camera, as in cam0/0007.png or 0007_left.png."""
    if len(parts) == 1:
        return parts[0], ""
    place = max(range(1, len(parts), 2), key=lambda place: (len(parts[place]), place))
    return "".join([*parts[:place], "*", *parts[place + 1 :]]), parts[place]
