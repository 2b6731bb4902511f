"""The DiT across ranks (Ulysses): tokens are split for everything but self-attention, and heads for that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.fp8 import quantise_block, saturate
from worldreel.engine.models.dit import Block, Dit
from worldreel.engine.presets import Preset
from worldreel.engine.ranks.stream import StreamState

COMMIT = -1  # the step whose timestep is 0


def first_half(
    block: Block, x: Tensor, time: Tensor, rope: Tensor, queries: bool, ranks: int, dtype: torch.dtype
) -> Tensor:
    """q, k and v packed for one exchange: [ranks, tokens, parts, heads / ranks, head_dim]."""
    parts = block.before_attention(x, time, rope, queries)
    return torch.stack([saturate(part, dtype).unflatten(1, (ranks, -1)).transpose(0, 1) for part in parts], dim=2)


def second_half(block: Block, x: Tensor, attended: Tensor, *rest: Any) -> Tensor:
    """`attended` is [ranks, tokens, heads / ranks, head_dim], as the exchange leaves it."""
    return block.after_attention(x, attended.transpose(0, 1).flatten(1), *rest)


def compile_half(function: Callable[..., Tensor], token_dims: dict[int, int]) -> Callable[..., Tensor]:
    """Compile once for all blocks and picture sizes. `token_dims` says which axis of which argument counts tokens."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*args: Any) -> Tensor:
        for index, dim in token_dims.items():
            if args[index] is not None:
                torch._dynamo.maybe_mark_dynamic(args[index], dim)
        return compiled(*args)

    return call


class Forward:
    def __init__(self, dit: Dit, preset: Preset, group: Group, kernels: Kernels, tick: Callable[[], None]) -> None:
        self.dit, self.group, self.kernels, self.tick = dit, group, kernels, tick
        for block in dit.blocks:
            block.self_attn.fuse()
            if kernels.fp8_linear:
                quantise_block(block)
        # Only a few timesteps ever occur. The default preset's table is kept for good, since graphs read it.
        self._default, self._other_times = preset, functools.lru_cache(8)(self._embed_times)
        self._default_times = self._embed_times(preset)
        # Neither half sees the ring, so its filling cannot cause a recompile.
        self.first_half = compile_half(first_half, {1: 0, 3: 1}) if kernels.compile else first_half
        self.second_half = compile_half(second_half, {1: 0, 2: 1, 4: 1}) if kernels.compile else second_half

    def _embed_times(self, preset: Preset) -> tuple[Tensor, list[Tensor]]:
        """For each step and then the commit: the head's embedding, and every block's modulation."""
        timesteps = [*(level.timestep for level in preset.schedule), 0]
        device = self.dit.head.modulation.device
        head, projection = self.dit.embed_time(torch.tensor(timesteps, dtype=torch.float64, device=device))
        return head, [block.modulation + projection for block in self.dit.blocks]

    def __call__(
        self, stream: StreamState, latent: Tensor, step: int, rope: Tensor, slots: Tensor, camera: Tensor | None
    ) -> Tensor:
        """The flow for this rank's tokens, [frames * share, 64]. A commit has no result worth reading.

        Every pass writes its keys and values to the chunk's slots of the ring; the commit's are the ones that stay.
        """
        ranks, visible = self.group.size, stream.preset.visible_frames(stream.chunk)
        default = stream.preset.schedule == self._default.schedule
        head_time, block_time = self._default_times if default else self._other_times(stream.preset)
        x = self.dit.embed_patches(torch.cat([latent, stream.condition.flatten(0, 1)], dim=1))
        for layer, block in enumerate(self.dit.blocks):
            self.tick()
            time, ring = block_time[layer][step], stream.ring[layer]
            only_keys = step == COMMIT and block is self.dit.blocks[-1]
            packed = self.first_half(block, x, time, rope, not only_keys, ranks, ring.dtype)
            received = self.group.exchange(packed).contiguous()
            self.kernels.store_kv(received.unflatten(1, (len(slots), -1)), ring, slots)
            if only_keys:
                return x
            keys, values = ring[:, :visible].flatten(1, 2)
            attended = self.kernels.attention(received.flatten(0, 1)[:, 0], keys, values)
            attended = self.group.exchange(attended.contiguous().unflatten(0, (ranks, -1)))
            scale_shift = None if camera is None else camera[layer]
            x = self.second_half(block, x, attended, time, scale_shift, stream.text_kv[layer], stream.text_bias)
        return self.dit.head(x, head_time[step])
