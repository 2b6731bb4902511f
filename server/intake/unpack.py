"""JSON and MessagePack from a client, within bounds: a small message can otherwise unpack to gigabytes."""

import json
from typing import Any, TypeVar

import msgpack

from worldreel.engine.errors import InputError

T = TypeVar("T", list, dict)

MAX_VALUES = 1_000_000
MAX_DEPTH = 32


def parse_json(text: str | bytes, field: str | None = None) -> Any:
    marks: Any = ",[{" if isinstance(text, str) else b",[{"
    if sum(map(text.count, marks)) > MAX_VALUES:
        raise _too_many(field)
    try:
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(field) from None
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}", field) from None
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
    except ValueError as error:
        raise InputError(f"not valid MessagePack: {str(error)[:200] or type(error).__name__}") from None
    return _shallow(value, None)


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
