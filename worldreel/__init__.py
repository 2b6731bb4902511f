"""Worldreel streams generated video in real time. These names are its whole Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from worldreel.api import Engine
    from worldreel.client import Client, Clip
    from worldreel.engine.errors import GenerationError, InputError
    from worldreel.stream import Chunk

__all__ = ["Chunk", "Client", "Clip", "Engine", "GenerationError", "InputError"]

# Each name is imported on first use. `Client` then works on Windows, which lacks modules that `Engine` needs, and a
# rank starts without either.
_MODULES = {
    "Chunk": "worldreel.stream",
    "Client": "worldreel.client",
    "Clip": "worldreel.client",
    "Engine": "worldreel.api",
    "GenerationError": "worldreel.engine.errors",
    "InputError": "worldreel.engine.errors",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
