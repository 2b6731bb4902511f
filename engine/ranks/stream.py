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
from worldreel.engine.device.host_copy import HostCopy, host_bytes
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.models.dit import to_patches
from worldreel.engine.models.key_adapter import place_weights
from worldreel.engine.models.rays import pixel_directions
from worldreel.engine.models.rope import rope_table
from worldreel.engine.ranks.noise import Noise
from worldreel.engine.ranks.references import References


class Positions(NamedTuple):
    rope: Tensor  # [2, tokens, head_dim / 2], for this rank's tokens as `Forward` lines them up
    slots: Tensor  # [frames]: where in the ring the chunk goes


class Draws(NamedTuple):
    noise: Tensor  # [steps, frames * share, patch values]
    words: np.ndarray  # the generator's, after them


class Standing(NamedTuple):
    """All that a stream has gained since it was opened, besides the contents of its buffers."""

    chunk: int
    draws: Draws
    encoded: int
    text_shape: torch.Size
    text_dtype: torch.dtype
    text_bias: Tensor | None
    new_text: Tensor | None


class Parked(NamedTuple):
    buffers: HostCopy
    standing: Standing


class StreamState:
    """Its tensors are views of a slot's buffers. Nothing is cleared: each is written before it matters."""

    text_kv: Tensor  # [layers, 2, 1, heads, rows, head_dim], or as `CrossAttention.fold_output` widens it
    text_bias: Tensor | None = None
    new_text: Tensor | None = None  # the encoder's rows for a prompt that is not yet in `text_kv`

    def __init__(
        self,
        opened: Open,
        image: Tensor | None,
        references: Tensor | None,
        buffers: Buffers,
        spec: ModelSpec,
        group: Group,
        kernels: Kernels,
    ) -> None:
        self.slot, self.size, self.intrinsics, self.preset = opened.slot, opened.size, opened.intrinsics, opened.preset
        self.buffers, self.spec, self.group = buffers, spec, group
        self.grid = spec.grid(self.size)
        self.share = self.grid.tokens_per_rank(group.size)
        self.chunk = 0
        self.encoded = 0  # latent frames of the image condition
        self.noise = Noise(opened.seed)
        dit, preset = spec.dit, self.preset
        self.latent_shape = self.grid.latent_shape(preset.chunk_frames)

        # The KV cache holds the references, if there are any, and then the ring.
        kept, heads = preset.reference_tokens, dit.heads // group.size
        cache = dit.layers, 2, kept + preset.window * self.grid.tokens, heads, dit.head_dim
        self.cache = buffers.get("cache", cache, kernels.cache_dtype)
        self.ring = self.cache[:, :, kept:].unflatten(2, (preset.window, self.grid.tokens))
        self.references = References(spec, references, self.cache[:, :, :kept], buffers, group) if kept else None

        self.condition = buffers.get("condition", (preset.chunk_frames, self.share, 4 * dit.condition_channels))
        self.image = None if image is None else buffers.put("image", image.permute(1, 2, 0))
        if dit.image_is_frame:
            self.first_frame = buffers.get("first frame", (self.share, dit.patch_values))
        if dit.camera:
            directions = pixel_directions(self.size, self.intrinsics).flatten(1)
            self.directions = buffers.put("directions", self.own(directions).unflatten(1, (3, -1)))
        if dit.keys:
            places = place_weights(self.grid.token_rows, self.grid.token_columns)
            self.key_places = buffers.put("key places", self.own(places))

    @property
    def starts_with_image(self) -> bool:
        """Whether the next chunk's first frame is given, and not generated."""
        return self.chunk == 0 and self.spec.dit.image_is_frame

    @property
    def new_references(self) -> References | None:
        """The references, if they go through the DiT with the next chunk."""
        return self.references if self.chunk == 0 else None

    @property
    def window_start(self) -> int:
        """How many latent frames have been evicted before the next chunk."""
        return max(0, (self.chunk + 1) * self.preset.chunk_frames - self.preset.window)

    def own(self, tokens: Tensor) -> Tensor:
        """This rank's stretch of [..., tokens, channels], padded with zeros."""
        share = -(-tokens.shape[-2] // self.group.size)
        mine = tokens[..., self.group.rank * share : (self.group.rank + 1) * share, :]
        return F.pad(mine, (0, 0, 0, share - mine.shape[-2]))

    def go_to(self, chunk: int) -> None:
        if chunk != self.chunk:
            self.chunk = chunk
            self._forget("positions", "draws")

    def reseed(self, seed: int) -> None:
        self.noise = Noise(seed, self.chunk)
        self._forget("draws")

    def resume_noise(self, words: np.ndarray) -> None:
        self.noise.words = words
        self._forget("draws")

    @cached_property
    def positions(self) -> Positions:
        count = self.preset.chunk_frames
        frames = range(self.chunk * count, (self.chunk + 1) * count)
        tokens, columns = torch.arange(self.share) + self.group.rank * self.share, self.grid.token_columns
        rope = rope_table(self.spec.dit.head_dim, torch.tensor(frames)[:, None], tokens // columns, tokens % columns)
        rope = rope.flatten(1, 2)
        if references := self.new_references:
            rope = torch.cat([references.first_rope(), rope], dim=1)
        slots = torch.tensor([self.preset.ring_slot(frame) for frame in frames])
        return Positions(self.buffers.stage(rope), self.buffers.stage(slots))

    @cached_property
    def draws(self) -> Draws:
        """Every rank draws the whole chunk's noise, and keeps its stretch."""
        noise = self.own(to_patches(self.noise.draw(self.preset.steps, self.latent_shape))).flatten(1, 2)
        return Draws(self.buffers.stage(noise), self.noise.words)

    def copy_from(self, other: "StreamState") -> None:
        """Stand where another stream of the same walk does."""
        self.buffers.copy_from(other.buffers)
        self._take_up(other._standing())

    def park(self) -> Parked:
        """A copy in host memory. The stream itself stays as it is."""
        return Parked(HostCopy(self.buffers), self._standing())

    def unpark(self, parked: Parked) -> None:
        """Stand where a stream of the same walk did, in whichever slot."""
        parked.buffers.copy_to(self.buffers)
        self._take_up(parked.standing)

    @property
    def parked_bytes(self) -> int:
        noise = self.preset.steps * self.preset.chunk_frames * self.share * self.spec.dit.patch_values
        return host_bytes(self.buffers) + 4 * noise

    def _standing(self) -> Standing:
        text = self.text_kv
        return Standing(self.chunk, self.draws, self.encoded, text.shape, text.dtype, self.text_bias, self.new_text)

    def _take_up(self, standing: Standing) -> None:
        self.go_to(standing.chunk)
        self.draws, self.noise.words = standing.draws, standing.draws.words
        self.text_kv = self.buffers.get("text", standing.text_shape, standing.text_dtype)
        self.text_bias, self.new_text, self.encoded = standing.text_bias, standing.new_text, standing.encoded

    def _forget(self, *names: str) -> None:
        for name in names:
            vars(self).pop(name, None)
