"""One rank's share of everything that a stream remembers."""

from typing import NamedTuple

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
from worldreel.engine.shapes import LATENT_CHANNELS, tokens_per_rank


class ChunkInputs(NamedTuple):
    noise: Tensor  # [steps, frames * share, 64]
    rope: Tensor  # [2, frames * share, head_dim / 2]
    slots: Tensor  # [frames]: where in the ring the chunk goes


class Stream:
    """Its tensors are views of a slot's buffers. Nothing is cleared: each is written before it is read."""

    text_kv: Tensor  # [layers, 2, 1, heads, rows, head_dim]
    text_bias: Tensor | None = None

    def __init__(
        self, opened: Open, image: Tensor | None, buffers: Buffers, spec: ModelSpec, group: Group, kernels: Kernels
    ) -> None:
        self.slot, self.size, self.intrinsics = opened.slot, opened.size, opened.intrinsics
        self.buffers, self.spec, self.group = buffers, spec, group
        self.share = tokens_per_rank(self.size, group.size)
        self.chunk = 0
        self.generator = torch.Generator().manual_seed(opened.seed)
        dit, preset = spec.dit, spec.preset
        ring = dit.layers, 2, preset.window, self.size.tokens, dit.heads // group.size, dit.head_dim
        self.ring = buffers.get("ring", ring, kernels.cache_dtype)
        self.condition = buffers.get("condition", (preset.chunk_frames, self.share, 4 * (dit.in_channels - 16)))
        self.image = None if image is None else buffers.put("image", image.permute(1, 2, 0))
        directions = pixel_directions(self.size, self.intrinsics).flatten(1)
        self.directions = buffers.put("directions", self.own(directions).unflatten(1, (3, -1)))
        self.inputs = self.draw_inputs()

    def own(self, tokens: Tensor) -> Tensor:
        """This rank's stretch of [..., tokens, channels], padded with zeros."""
        mine = tokens[..., self.group.rank * self.share : (self.group.rank + 1) * self.share, :]
        return F.pad(mine, (0, 0, 0, self.share - mine.shape[-2]))

    def draw_inputs(self) -> ChunkInputs:
        """Every rank draws the whole noise on the CPU, so a seed means the same on any device and rank count."""
        preset = self.spec.preset
        shape = LATENT_CHANNELS, preset.chunk_frames, self.size.height // 8, self.size.width // 8
        noise = torch.stack([torch.randn(shape, generator=self.generator) for _ in range(preset.steps)])
        frames = range(self.chunk * preset.chunk_frames, (self.chunk + 1) * preset.chunk_frames)
        tokens, columns = torch.arange(self.share) + self.group.rank * self.share, self.size.width // 16
        rope = rope_table(self.spec.dit.head_dim, torch.tensor(frames)[:, None], tokens // columns, tokens % columns)
        slots = torch.tensor([preset.ring_slot(frame) for frame in frames])
        inputs = self.own(to_patches(noise)).flatten(1, 2), rope.flatten(1, 2), slots
        return ChunkInputs(*map(self.buffers.stage, inputs))

    def advance(self) -> None:
        self.chunk += 1
        self.inputs = self.draw_inputs()
