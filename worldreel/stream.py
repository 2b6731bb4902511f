"""What `Engine` and `Client` both give back: a stream and its chunks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Chunk:
    index: int
    frames: np.ndarray  # uint8 (T, H, W, 3), read-only
    ledger: dict[str, Any]
    poses: np.ndarray = field(default_factory=lambda: np.empty((0, 4, 4)))  # camera-to-world, for each latent frame


class Stream(ABC):
    """An iterator of chunks that can be steered between them. Close it to stop early."""

    seed: int
    size: tuple[int, int]
    num_frames: int | None

    @abstractmethod
    def __next__(self) -> Chunk: ...

    @abstractmethod
    def hold(self, keys: str | Sequence[str]) -> None:
        """Hold these keys, such as "wl", from the next chunk on. "" lets go."""

    @abstractmethod
    def set_prompt(self, prompt: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
