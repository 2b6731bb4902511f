"""Camera keys as people type them and as clients send them.

Every reader gives entries of one form: the keys held in one latent frame, as sorted lower-case letters, "" for none.
"""

import json
import re
import reprlib
import unicodedata

from worldreel.engine.errors import InputError

KEYS = "wasdijkl"
MAX_SCRIPT_FRAMES = 100_000
MAX_SCRIPT_CHARACTERS = 2_000_000

_KEY_NAMES = " ".join(KEYS)
# What word processors make of a typed "-" or "*", and the marks that editors leave unseen.
_PLAIN = str.maketrans({"\u2013": "-", "\u2014": "-", "\u2212": "-", "\u00d7": "*", "\ufeff": "", "\u200b": ""})
_QUOTES = "'\"\u2018\u2019\u201c\u201d"
_SEPARATOR = re.compile(r"\n?[,;]\n?|\n|(?<=[0-9]) (?=[a-z-])")  # a count ends its entry, so a space after it is enough
_ENTRY = re.compile(r"(?P<keys>.*?)(?:[*x] ?(?P<count>[0-9]+))?")


def parse_actions(text: str, field: str = "actions") -> list[str]:
    """One entry per latent frame from a script such as "w*6,wl*3,-*3"."""
    _check_characters(text, field)
    entries: list[str] = []
    for number, typed in enumerate(_split(text, field), start=1):
        try:
            keys, count = _parse_entry(typed)
        except InputError as error:
            raise InputError(f"entry {number} ({reprlib.repr(typed)}): {error.reason}", field) from None
        _check_frames(len(entries) + count, field)
        entries += [keys] * count
    return entries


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
    return [entry.strip() for entry in _SEPARATOR.split(text)]


def _parse_entry(typed: str) -> tuple[str, int]:
    match = _ENTRY.fullmatch(typed)
    assert match  # every line matches; what is wrong with it shows in the keys
    digits = (match["count"] or "1").lstrip("0")
    if not digits:
        raise InputError("the count must be 1 or more")
    count = int(digits[:12])  # any longer count is far past the limit too

    keys = match["keys"].strip()
    if keys == "-":
        return "", count
    if not keys:
        raise InputError("it has no keys; write - for no key")
    if "*" in keys or any(letter.isdigit() for letter in keys):
        raise InputError("write the keys, then * and a whole number of frames, as in wl*3")
    keys = "".join(part.strip() for part in keys.split("+"))
    held = held_keys(list(keys.replace(" ", "")), "")
    if " " in keys:
        raise InputError("a space is ambiguous; write wl for keys held together, or w,l for one after the other")
    if len(held) != len(keys) or not held:
        raise InputError("name each key once; write w*2 to hold a key for two frames")
    return held, count


def _check_frames(frames: int, field: str) -> None:
    if frames > MAX_SCRIPT_FRAMES:
        raise InputError(f"the script is longer than the limit of {MAX_SCRIPT_FRAMES:,} latent frames", field)


def _check_characters(text: str, field: str) -> None:
    if len(text) > MAX_SCRIPT_CHARACTERS:
        raise InputError(f"the script is longer than the limit of {MAX_SCRIPT_CHARACTERS:,} characters", field)
