"""Seconds, which are those of the video as it is played, and the prompts that are given for a time."""

import math
import re
import reprlib
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from worldreel.engine.errors import InputError
from worldreel.engine.shapes import latent_frames, video_frames

DEFAULT_FPS, MAX_FPS = 16, 120
MAX_SECONDS = 10**7
MAX_TIMED_PROMPTS, MAX_TIMED_CHARACTERS = 256, 64_000


class TimedPrompt(NamedTuple):
    prompt: str
    seconds: float  # when it was asked for
    frame: int  # the first video frame that is made with it


def frames_of(seconds: float, fps: int) -> int:
    return max(1, round(seconds * fps))


def parse_prompts(value: object) -> list[tuple[float, str]]:
    """Seconds and text, in order, from {5: "night"}, [(5, "night")], ["5s:night"] or [{"seconds":, "prompt":}]."""
    if value is None:
        return []
    items = list(value.items()) if isinstance(value, Mapping) else [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise InputError(
            f'expected prompts by their time, such as {{"5s": "night"}}, not {reprlib.repr(value)}', "prompts"
        )
    if len(items) > MAX_TIMED_PROMPTS:
        raise InputError(f"{len(items)} are more than the limit of {MAX_TIMED_PROMPTS}", "prompts")
    prompts = sorted(map(_parse_prompt, items))
    if sum(len(text) for _, text in prompts) > MAX_TIMED_CHARACTERS:  # cleaning odd text is slow
        raise InputError(f"together they have more than the limit of {MAX_TIMED_CHARACTERS:,} characters", "prompts")
    return prompts


def _parse_prompt(item: Any) -> tuple[float, str]:
    pair = item
    if isinstance(item, str):
        # Without its unit, the 1 of "1:30s:night" would pass for the time.
        pair = item.split(":", 1) if re.match(r"[^:]*s\s*:", item, re.IGNORECASE) else None
    elif isinstance(item, Mapping):
        pair = item.get("seconds"), item.get("prompt")
    if not isinstance(pair, list | tuple) or len(pair) != 2 or not isinstance(pair[1], str):
        raise InputError(
            f'expected a time in seconds and a prompt, such as "5s:night", not {reprlib.repr(item)}', "prompts"
        )
    time, text = pair
    if isinstance(time, str) and (match := re.fullmatch(r"([0-9]*\.[0-9]+|[0-9]+) ?s?", time[:40].strip().lower())):
        time = float(match[1])
    if isinstance(time, bool) or not isinstance(time, Real) or not 0 <= time <= MAX_SECONDS:  # type: ignore[operator]
        raise InputError(f"{reprlib.repr(time)} is not a time; give seconds from the start, such as 2.5s", "prompts")
    return float(time), text.strip()


def schedule(
    prompts: list[tuple[float, str]], fps: int, chunk_frames: int, first: int, frames: int | None
) -> tuple[TimedPrompt, ...]:
    """Each takes effect with the first chunk that starts no earlier. Times count from frame `first`."""
    timed: list[TimedPrompt] = []
    for seconds, text in prompts:
        wanted = first + round(seconds * fps)
        frame = video_frames(math.ceil(latent_frames(wanted) / chunk_frames) * chunk_frames) if wanted else 0
        rule = f"a prompt changes only where a chunk starts, which is every {4 * chunk_frames / fps:.3g}s"
        if frames is not None and frame >= frames:
            raise InputError(f"{seconds:g}s is too late for a video of {(frames - first) / fps:g}s: {rule}", "prompts")
        if timed and timed[-1].frame == frame:
            raise InputError(f"{timed[-1].seconds:g}s and {seconds:g}s are too close: {rule}", "prompts")
        timed.append(TimedPrompt(text, seconds, frame))
    return tuple(timed)
