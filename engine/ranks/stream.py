"""One rank's share of everything that a stream remembers."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.models.dit import to_patches
from worldreel.engine.models.rays import pixel_directions
from worldreel.engine.models.rope import rope_table
from worldreel.engine.ranks.noise import Noise
from worldreel.engine.shapes import LATENT_CHANNELS, tokens_per_rank


class Positions(NamedTuple):
    rope: Tensor  # [2, frames * share, head_dim / 2]
    slots: Tensor  # [frames]: where in the ring the chunk goes


class Draws(NamedTuple):
    noise: Tensor  # [steps, frames * share, 64]
    words: np.ndarray  # the generator's, after them


class StreamState:
    """Its tensors are views of a slot's buffers. Nothing is cleared: each is written before it matters."""

    text_kv: Tensor  # [layers, 2, 1, heads, rows, head_dim]
    text_bias: Tensor | None = None
    new_text: Tensor | None = None  # the encoder's rows for a prompt that is not yet in `text_kv`

    def __init__(
        self, opened: Open, image: Tensor | None, buffers: Buffers, spec: ModelSpec, group: Group, kernels: Kernels
    ) -> None:
        self.slot, self.size, self.intrinsics, self.preset = opened.slot, opened.size, opened.intrinsics, opened.preset
        self.buffers, self.spec, self.group = buffers, spec, group
        self.share = tokens_per_rank(self.size, group.size)
        self.chunk = 0
        self.encoded = 0  # latent frames of the image condition
        self.noise = Noise(opened.seed)
        dit, preset = spec.dit, self.preset
        self.latent_shape = LATENT_CHANNELS, preset.chunk_frames, self.size.height // 8, self.size.width // 8
        ring = dit.layers, 2, preset.window, self.size.tokens, dit.heads // group.size, dit.head_dim
        self.ring = buffers.get("ring", ring, kernels.cache_dtype)
        self.condition = buffers.get("condition", (preset.chunk_frames, self.share, 4 * (dit.in_channels - 16)))
        self.image = None if image is None else buffers.put("image", image.permute(1, 2, 0))
        directions = pixel_directions(self.size, self.intrinsics).flatten(1)
        self.directions = buffers.put("directions", self.own(directions).unflatten(1, (3, -1)))

    def own(self, tokens: Tensor) -> Tensor:
        """This rank's stretch of [..., tokens, channels], padded with zeros."""
        mine = tokens[..., self.group.rank * self.share : (self.group.rank + 1) * self.share, :]
        return F.pad(mine, (0, 0, 0, self.share - mine.shape[-2]))

    def go_to(self, chunk: int) -> None:
        if chunk != self.chunk:
            self.chunk = chunk
            self._forget("positions", "draws")

    def resume_noise(self, words: np.ndarray) -> None:
        self.noise.words = words
        self._forget("draws")

    @cached_property
    def positions(self) -> Positions:
        count = self.preset.chunk_frames
        frames = range(self.chunk * count, (self.chunk + 1) * count)
        tokens, columns = torch.arange(self.share) + self.group.rank * self.share, self.size.width // 16
        rope = rope_table(self.spec.dit.head_dim, torch.tensor(frames)[:, None], tokens // columns, tokens % columns)
        slots = torch.tensor([self.preset.ring_slot(frame) for frame in frames])
        return Positions(self.buffers.stage(rope.flatten(1, 2)), self.buffers.stage(slots))

    @cached_property
    def draws(self) -> Draws:
        """Every rank draws the whole chunk's noise, and keeps its stretch."""
        noise = self.own(to_patches(self.noise.draw(self.preset.steps, self.latent_shape))).flatten(1, 2)
        return Draws(self.buffers.stage(noise), self.noise.words)

    def copy_from(self, other: "StreamState") -> None:
        """Stand where another stream of the same walk does."""
        self.buffers.copy_from(other.buffers)
        self.go_to(other.chunk)
        self.draws, self.noise.words = other.draws, other.draws.words
        self.text_kv = self.buffers.get("text", other.text_kv.shape, other.text_kv.dtype)
        self.text_bias, self.new_text, self.encoded = other.text_bias, other.new_text, other.encoded

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)
