"""JSON and MessagePack from a client, within bounds: a small message can otherwise unpack to gigabytes."""

import json
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import msgpack
from pydantic_core import from_json

from worldreel.engine.errors import InputError

T = TypeVar("T", list, dict)
Text = TypeVar("Text", str, bytes, str | bytes)

MAX_VALUES = 1_000_000
MAX_DEPTH = 32
NOT_UTF8 = "the text is not UTF-8; save or send it as UTF-8"
SLICE_LENGTH, LONG_BYTES = 2**16, 2**20


def slices(data: Text, start: int = 0) -> Iterator[Text]:
    """One call on a whole large body would hold the GIL, and so stall every stream, from whichever thread."""
    for at in range(start, len(data), SLICE_LENGTH):
        yield data[at : at + SLICE_LENGTH]
        if at > start:
            time.sleep(0)  # lets other threads take the GIL


def parse_json(text: str | bytes, field: str | None = None) -> Any:
    if len(text) > MAX_VALUES and sum(map(_count_values, slices(text))) > MAX_VALUES:
        raise _too_many(field)
    try:
        # `json` would first decode all of it, at four bytes a character if it has one emoji.
        long_utf8 = isinstance(text, bytes) and len(text) > LONG_BYTES and json.detect_encoding(text) == "utf-8"
        value = from_json(text, cache_strings="keys") if long_utf8 else json.loads(text)
    except RecursionError:
        raise _too_deep(field) from None
    except ValueError as error:
        encoding = isinstance(error, UnicodeError) or "invalid unicode" in str(error)
        raise InputError(NOT_UTF8 if encoding else f"not valid JSON: {error}", field) from None
    return _shallow(value, field)


def parse_msgpack(data: bytes) -> Any:
    values = 0

    def count(container: T) -> T:
        nonlocal values
        if (values := values + len(container) + 1) > MAX_VALUES:
            raise _too_many(None)
        return container

    try:
        value = msgpack.unpackb(data, list_hook=count, object_hook=count, max_array_len=100_000, max_map_len=1000)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(NOT_UTF8) from None
    except ValueError as error:
        raise InputError(f"not valid MessagePack: {str(error)[:200] or type(error).__name__}") from None
    return _shallow(value, None)


def _count_values(json_text: Any) -> int:
    return sum(map(json_text.count, ",[{" if isinstance(json_text, str) else b",[{"))


def _shallow(value: Any, field: str | None) -> Any:
    """Whatever compares or prints a value later can then do so without running out of stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list)]
        if not containers:
            return value
        level = [item for container in containers for item in container]
    raise _too_deep(field)


def _too_many(field: str | None) -> InputError:
    return InputError(f"there are more values than the limit of {MAX_VALUES:,}", field)


def _too_deep(field: str | None) -> InputError:
    return InputError(f"values are nested deeper than the limit of {MAX_DEPTH}", field)
