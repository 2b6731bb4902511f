"""Worldreel streams generated video in real time. These names are its whole Python interface."""

from typing import TYPE_CHECKING

from worldreel.api import Engine
from worldreel.engine.errors import GenerationError, InputError
from worldreel.stream import Chunk

if TYPE_CHECKING:
    from worldreel.client import Client, Clip

__all__ = ["Chunk", "Client", "Clip", "Engine", "GenerationError", "InputError"]


def __getattr__(name: str) -> object:
    """Only `Client` needs httpx and websockets, so the ranks and the command line do not load them."""
    if name in ("Client", "Clip"):
        from worldreel import client

        return getattr(client, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
