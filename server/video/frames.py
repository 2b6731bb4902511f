"""What every encoder takes and gives, and the threads they share."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from worldreel.engine.cores import usable_cores

CORES = usable_cores()
# Work on the frames of a chunk side by side. One pool for all streams, so that threads do not grow with traffic.
POOL = ThreadPoolExecutor(min(CORES, 16), thread_name_prefix="encode")


class Payload(NamedTuple):
    data: bytes
    lengths: list[int] | None  # each frame's bytes in `data`; None where the format marks its own frames


class Encoder(Protocol):
    """One stream's encoder. Any thread may call it, one call at a time."""

    codec: str

    def encode(self, frames: np.ndarray) -> Payload:
        """All of `frames`, uint8 (T, H, W, 3), with nothing held back for the next call."""
        ...


def check_frames(frames: np.ndarray, width: int, height: int) -> None:
    # FFmpeg would rescale frames of another size without a word.
    if frames.dtype != np.uint8 or frames.shape[1:] != (height, width, 3):
        raise ValueError(f"expected uint8 frames (T, {height}, {width}, 3), not {frames.dtype} {frames.shape}")
