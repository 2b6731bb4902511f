"""Worldreel streams generated video in real time. These names are its whole Python interface."""

from engine.errors import GenerationError, InputError
from worldreel.api import Chunk, Engine

__all__ = ["Chunk", "Engine", "GenerationError", "InputError"]
