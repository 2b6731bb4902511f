"""A stream's noise: one CPU generator, so a seed means the same on any device and rank count."""

import random

import numpy as np
import torch
from torch import Tensor

from worldreel.engine.shapes import NOISE_WORDS

# The start of a CPU generator's state in torch: a Mersenne Twister, with each word in 64 bits.
LAYOUT = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", NOISE_WORDS - 1)])


class Noise:
    def __init__(self, seed: int, first_chunk: int = 0) -> None:
        """The chunk at which a seed takes over counts too, or coming back to a seed would repeat its noise."""
        self._generator = torch.Generator().manual_seed(seed)
        key = first_chunk * 2**64 + seed
        if key >= 2**32:  # torch would use only the low bits
            self.words = np.array(random.Random(key).getstate()[1], np.uint32)

    def draw(self, count: int, shape: tuple[int, ...]) -> Tensor:
        return torch.stack([torch.randn(shape, generator=self._generator) for _ in range(count)])

    @property
    def words(self) -> np.ndarray:
        """The Twister's 624 words and how many of them are used, as Python's and NumPy's generators give theirs."""
        (state,) = self._generator.get_state().numpy()[: LAYOUT.itemsize].view(LAYOUT)
        return np.append(state["words"], NOISE_WORDS - state["left"]).astype(np.uint32)

    @words.setter
    def words(self, words: np.ndarray) -> None:
        whole = self._generator.get_state()
        state = whole.numpy()[: LAYOUT.itemsize].view(LAYOUT)
        used = min(max(int(words[-1]), 1), NOISE_WORDS - 1)  # it may come from a user's file
        state["words"], state["next"], state["left"] = words[:-1], used, NOISE_WORDS - used
        self._generator.set_state(whole)
