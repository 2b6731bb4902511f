"""What the manager tells a session's subscribers. Events and their arrays never change, so any thread may keep them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from worldreel.engine.inputs.controls import Sample
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.ledger.rows import Row


class State(StrEnum):
    QUEUED = "queued"  # waits for a slot
    RESTORING = "restoring"  # has a slot, which does not hold its world yet
    RUNNING = "running"
    PARKED = "parked"  # has no slot, and needs none until a chunk is asked for
    ENDED = "ended"


@dataclass(frozen=True)
class StateChanged:
    state: State


@dataclass(frozen=True, eq=False)
class FramesDecoded:
    """One latent frame's video frames. Each comes once, in order. Times are on the session's clock."""

    chunk: int
    first_frame: int
    frames: np.ndarray  # uint8 [1 to 4, H, W, 3]
    pose: np.ndarray
    sample: Sample
    sampled_s: float
    denoised_s: float
    decoded_s: float


@dataclass(frozen=True, eq=False)
class ChunkMade:
    """All of a chunk's frames exist. The ranks are still committing it."""

    index: int
    parts: tuple[np.ndarray, ...]  # the video frames of each latent frame
    poses: np.ndarray  # [F, 4, 4], camera-to-world
    latents: np.ndarray  # float32 [C, F, h, w], normalised
    sample: Sample
    entry: LedgerEntry
    earlier_cache_write_ms: float  # of the chunk before, since its own is still to come

    def frames(self) -> np.ndarray:
        """The parts joined into a new array: uint8 [T, H, W, 3]."""
        return np.concatenate(self.parts)


@dataclass(frozen=True, eq=False)
class ChunkCommitted:
    row: Row


@dataclass(frozen=True)
class RanksLost:
    """The session goes on from its walk once new ranks are ready."""

    error: Exception


SessionEvent = StateChanged | FramesDecoded | ChunkMade | ChunkCommitted | RanksLost

# It is called with the manager's lock held, on whichever thread caused the event, so it must only pass the event on.
Subscriber = Callable[[SessionEvent], object]
