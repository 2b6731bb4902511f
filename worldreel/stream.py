"""What `Engine` and `Client` both give back: a stream and its chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.action import read_action
from worldreel.engine.inputs.keys import held_keys
from worldreel.video import save_video

Action = str | Sequence[Any] | np.ndarray


@dataclass(frozen=True)
class Chunk:
    index: int
    frames: np.ndarray  # uint8 (T, H, W, 3), read-only
    ledger: dict[str, Any]
    poses: np.ndarray = field(default_factory=lambda: np.empty((0, 4, 4)))  # camera-to-world, for each latent frame
    latents: np.ndarray | None = None  # float32 (C, F, h, w), normalised, read-only. An older server sends none


class Stream(ABC):
    """An iterator of chunks that can be steered between them. Close it to stop early."""

    seed: int
    size: tuple[int, int]
    num_frames: int | None
    prompts: tuple[dict[str, Any], ...] = ()  # each timed prompt, with the frame at which it takes effect
    _chunk_frames: int
    _has_camera: bool
    _fps: int

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        return self._next(None)

    def step(self, action: Action) -> Chunk:
        """The next chunk, with the camera doing this during it: keys, amounts or motions."""
        self._need_camera("action")
        try:
            return self._next(read_action(action, self._chunk_frames))
        except StopIteration:
            raise GenerationError("the stream has ended") from None

    def hold(self, keys: str | Sequence[str]) -> None:
        """Hold these keys, such as "wl", from the next chunk on. "" lets go."""
        self._need_camera("keys")
        self._hold(held_keys(keys, "keys"))

    def save(self, path: str | PathLike, latents: bool = True) -> None:
        """As x.walk, the walk so far. Under a video's name, the chunks that are still to come."""
        path = Path(path).expanduser()
        if path.suffix.lower() == ".walk":
            path.parent.mkdir(parents=True, exist_ok=True)
            return self._save_walk(path, latents)
        if self.num_frames is None:
            raise InputError("an endless stream is saved as x.walk, of which a clip can then be made", "path")
        if not latents:
            raise InputError("only a .walk file has latents", "latents")
        save_video(path, (chunk.frames for chunk in self), self._fps)

    @abstractmethod
    def set_prompt(self, prompt: str) -> None:
        """Change the prompt from the next chunk on."""

    @abstractmethod
    def fork(self, seed: int | None = None) -> "Stream":
        """An endless stream that goes on from here by itself, with no key held. A new `seed` gives it other noise."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _need_camera(self, field: str) -> None:
        if not self._has_camera:
            raise InputError("this model has no camera control", field)

    def _ask_ahead(self, action: list[str] | np.ndarray) -> None:  # noqa: B027 (only a server gains by it)
        """Say early what the next `step` will be."""

    @abstractmethod
    def _next(self, action: list[str] | np.ndarray | None) -> Chunk: ...

    @abstractmethod
    def _hold(self, keys: str) -> None: ...

    @abstractmethod
    def _save_walk(self, path: Path, latents: bool) -> None: ...
