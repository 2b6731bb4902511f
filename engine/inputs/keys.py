"""Camera keys as people type them and as clients send them.

Every reader gives entries of one form: the keys held in one latent frame, as sorted lower-case letters, "" for none.
Keys that are held by another amount than 1 follow with it, as in "d+j:0.5".
"""

import json
import re
import reprlib
import unicodedata

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.timing import DEFAULT_FPS

KEYS = "wasdijkl"
MAX_AMOUNT = 10
MAX_SCRIPT_FRAMES = 100_000
MAX_SCRIPT_CHARACTERS = 2_000_000

_KEY_NAMES = " ".join(KEYS)
# What word processors make of a typed "-" or "*", and the marks that editors leave unseen.
_PLAIN = str.maketrans({"\u2013": "-", "\u2014": "-", "\u2212": "-", "\u00d7": "*", "\ufeff": "", "\u200b": ""})
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)"
_LENGTH = rf"[*x] ?(?:(?P<count>[0-9]+)|(?P<seconds>{_NUMBER})s)"
_SPACE_AFTER_LENGTH = re.compile(rf"({_LENGTH}) (?=[a-z-])")  # a length ends its entry, so a space after it is enough
_SEPARATOR = re.compile(r"\n?[,;]\n?|\n")
_ENTRY = re.compile(rf"(?P<keys>.*?)(?:{_LENGTH})?")


def parse_actions(text: str, field: str = "actions", fps: int = DEFAULT_FPS, from_image: bool = True) -> list[str]:
    """One entry per latent frame from a script such as "w*6,l:0.5*2s,-*3".

    Entry 0 of a video is its image, which takes no time. A script that goes on from a walk has no such entry.
    """
    _check_characters(text, field)
    entries: list[str] = []
    end = 0.0  # in latent frames and not rounded, so that lengths in seconds add up
    for number, typed in enumerate(_split(text, field), start=1):
        try:
            keys, count, seconds = _parse_entry(typed)
            end += count if seconds is None else seconds * fps / 4 + (from_image and number == 1)
            total = int(min(end + 0.5, MAX_SCRIPT_FRAMES + 1))
            if total == len(entries):
                raise InputError(f"it is shorter than one latent frame, which lasts {4 / fps:.3g}s")
        except InputError as error:
            raise InputError(f"entry {number} ({reprlib.repr(typed)}): {error.reason}", field) from None
        _check_frames(total, field)
        entries += [keys] * (total - len(entries))
    return entries


def parse_entry(value: object, field: str) -> str:
    """The entry for one latent frame: held keys, or keys with amounts, such as "w+l:0.5"."""
    if not isinstance(value, str) or ":" not in value:
        return held_keys(value, field)
    try:
        return _parse_keys(value.lower())
    except InputError as error:
        raise InputError(f"{reprlib.repr(value)}: {error.reason}", field) from None


def amounts(entry: str) -> dict[str, float]:
    """How far each key of an entry is held."""
    terms = (term.partition(":") for term in entry.split("+"))
    return {key: float(amount or 1) for keys, _, amount in terms for key in keys}


def held_keys(value: object, field: str) -> str:
    """The entry for a JSON list of keys, such as ["w", "L"], or for a string of them, such as "wl"."""
    if not isinstance(value, str | list | tuple):
        raise InputError(f'expected a list of keys such as ["w", "l"], not {reprlib.repr(value)}', field)
    if value == "-":
        return ""
    held = set()
    for key in value:
        if not isinstance(key, str) or len(key) != 1 or key.lower() not in KEYS:
            raise InputError(f"{reprlib.repr(key)} is not a key; the keys are {_KEY_NAMES}", field)
        held.add(key.lower())
    return "".join(sorted(held))


def parse_chunk_script(value: object, chunk_frames: int, field: str) -> list[str]:
    """One entry per latent frame from lists nested as [chunk][frame][key], parsed already or as JSON text."""
    if isinstance(value, str):
        _check_characters(value, field)
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not valid JSON ({error})", field) from None
    if not isinstance(value, list | tuple) or not value:
        example = json.dumps([[["w"]] * chunk_frames])
        raise InputError(f"expected a list of one or more chunks, such as {example}", field)
    _check_frames(len(value) * chunk_frames, field)

    entries = []
    for index, chunk in enumerate(value):
        if not isinstance(chunk, list | tuple) or len(chunk) != chunk_frames:
            expected = f"{chunk_frames} lists of keys, one per latent frame"
            raise InputError(f"chunk {index} must hold {expected}, not {reprlib.repr(chunk)}", field)
        for frame, keys in enumerate(chunk):
            try:
                if isinstance(keys, str):
                    # ["w", "a", "l"] may be three frames, or one frame that has lost a level of nesting.
                    raise InputError(f'expected a list of keys such as ["w", "l"], not {reprlib.repr(keys)}')
                entries.append(held_keys(keys, field))
            except InputError as error:
                raise InputError(f"chunk {index}, frame {frame}: {error.reason}", field) from None
    return entries


def _split(text: str, field: str) -> list[str]:
    # Quotes come along when a command is pasted into a shell that does not remove them.
    text = unicodedata.normalize("NFKC", text).translate(_PLAIN).lower().strip().strip(_QUOTES)
    lines = (" ".join(line.split()) for line in text.splitlines())
    text = "\n".join(filter(None, lines)).rstrip(",; \n")
    if not text:
        raise InputError('the script is empty; write one such as "w*6,wl*3,-*3", where - is no key', field)
    return [entry.strip() for entry in _SEPARATOR.split(_SPACE_AFTER_LENGTH.sub(r"\1,", text))]


def _parse_entry(typed: str) -> tuple[str, int, float | None]:
    """Its keys, and its length as a count or else in seconds."""
    match = _ENTRY.fullmatch(typed)
    assert match  # every line matches; what is wrong with it shows in the keys
    digits = (match["count"] or "1").lstrip("0")
    if not digits:
        raise InputError("the count must be 1 or more")
    count = int(digits[:12])  # any longer count is far past the limit too
    return _parse_keys(match["keys"].strip()), count, float(match["seconds"]) if match["seconds"] else None


def _parse_keys(text: str) -> str:
    if text == "-":
        return ""
    if not text:
        raise InputError("it has no keys; write - for no key")
    held: dict[str, float] = {}
    named = 0
    for term in text.split("+"):
        keys, colon, amount = (part.strip() for part in term.partition(":"))
        if "*" in term or any(letter.isdigit() for letter in keys):
            raise InputError("write the keys, then * and a whole number of frames or seconds, as in wl*3 or w:0.5*2s")
        letters = held_keys(list(keys.replace(" ", "")), "")
        if " " in keys or " " in amount:
            raise InputError("a space is ambiguous; write w+l for keys held together, or w,l for one after the other")
        if colon and not (keys and re.fullmatch(_NUMBER, amount) and 1e-6 <= float(amount) <= MAX_AMOUNT):
            raise InputError(f"an amount follows its keys, and is above 0 and at most {MAX_AMOUNT}, as in w:0.5")
        held |= dict.fromkeys(letters, round(float(amount or 1), 6))
        named += len(keys)
    if len(held) != named or not held:
        raise InputError("name each key once; write w*2 to hold a key for two frames")
    whole = "".join(key for key in sorted(held) if held[key] == 1)
    others = [f"{key}:{held[key]:f}".rstrip("0").rstrip(".") for key in sorted(held) if held[key] != 1]
    return "+".join(filter(None, [whole, *others]))


def _check_frames(frames: int, field: str) -> None:
    if frames > MAX_SCRIPT_FRAMES:
        raise InputError(f"the script is longer than the limit of {MAX_SCRIPT_FRAMES:,} latent frames", field)


def _check_characters(text: str, field: str) -> None:
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise InputError(f"the script is longer than the limit of {MAX_SCRIPT_CHARACTERS:,} characters", field)
