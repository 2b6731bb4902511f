"""A stream's reference tokens, which show the model a character, or are blank.

They go through the DiT beside chunk 0. The keys and values of that chunk's commit then stay in front of the ring for
the whole stream, and their positions in time follow the window, so that they never grow more distant.
"""

import torch
from torch import Tensor

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels.fp8 import saturate
from worldreel.engine.models.rope import rope_table, rotate
from worldreel.engine.shapes import time_channels

MIN_SLOT_SPACING = 256  # in latent frames


class References:
    """One rank's share. For the exchange between ranks, all the slots together count as one more frame."""

    def __init__(self, spec: ModelSpec, images: Tensor | None, cache: Tensor, buffers: Buffers, group: Group) -> None:
        """`images` are uint8 [slots, side, side, 3], or None for blank slots. `cache` is the references' part of the
        KV cache, [layers, 2, tokens, heads, head_dim]."""
        self.dit, self.grid, self.images, self.group = spec.dit, spec.reference_grid, images, group
        layers, _, count, heads, head_dim = cache.shape
        self.share = -(-count // group.size)
        self.tokens = buffers.get("reference tokens", (self.share, spec.dit.dim)).zero_()
        self.ring = cache[:, :, None]  # a window of one frame, which is what `Kernels.store_kv` writes to
        self.slots = buffers.put("reference slot", torch.zeros(1, dtype=torch.int64))
        self._keys = cache[:, 0, :, :, : time_channels(head_dim)]  # the channels that a move in time turns
        self._first_keys = buffers.get("reference keys", (layers, count, heads, self._keys.shape[-1]), cache.dtype)

    def first_rope(self) -> Tensor:
        """The rotations of this rank's tokens in chunk 0. The slots stand before frame 0, far apart."""
        index = torch.arange(self.share) + self.group.rank * self.share
        slot, token, columns = index // self.grid.tokens, index % self.grid.tokens, self.grid.token_columns
        frames = (slot - self.dit.reference_slots) * max(MIN_SLOT_SPACING, self.grid.tokens)
        return rope_table(self.dit.head_dim, frames, token // columns, token % columns)

    def keep_first_keys(self) -> None:
        """Call after chunk 0's commit. Every move starts from these, so that rounding cannot build up."""
        self._first_keys.copy_(self._keys)

    def turn_for(self, window_start: int) -> Tensor:
        """What `move` needs for a window that starts at this latent frame."""
        table = rope_table(self.dit.head_dim, torch.tensor([window_start]), torch.tensor(0), torch.tensor(0))
        return table[..., : self._keys.shape[-1] // 2]

    def move(self, turn: Tensor) -> None:
        for keys, first in zip(self._keys, self._first_keys, strict=True):
            keys.copy_(saturate(rotate(first.float(), turn), keys.dtype))
