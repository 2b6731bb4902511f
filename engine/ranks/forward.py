"""The DiT across ranks (Ulysses): tokens are split for everything but self-attention, and heads for that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from worldreel.engine.device.compiled import compiled
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.models.dit import Block, Dit
from worldreel.engine.presets import Preset
from worldreel.engine.ranks.camera import Camera
from worldreel.engine.ranks.stream import StreamState

COMMIT = -1  # the step whose timestep is 0
QKV, Q, KV = range(3), range(1), range(1, 3)  # parts of the fused layer's output
Operand = tuple[Tensor, ...]  # the input of that layer, in its own number type


def enter_block(block: Block, x: Tensor, time: Tensor) -> Operand:
    return block.self_attn.qkv.operand(block.attention_input(x, time))


def finish_block(
    block: Block,
    x: Tensor,
    attended: Tensor,
    time: Tensor,
    next_time: Tensor,
    table: Tensor | None,
    rows: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Operand]:
    """All that follows self-attention, and in the same pass over x the next block's entry, which has no weights.

    `attended` is [ranks, tokens, heads / ranks, head_dim], as the exchange leaves it.
    """
    camera = None if table is None else table[:, rows]
    x = block.after_attention(x, attended.transpose(0, 1).flatten(1), time, camera, *rest)
    return x, enter_block(block, x, next_time)


class Forward:
    def __init__(self, dit: Dit, preset: Preset, group: Group, kernels: Kernels, tick: Callable[[], None]) -> None:
        self.dit, self.group, self.kernels, self.tick = dit, group, kernels, tick
        self.gains = [torch.stack([b.self_attn.norm_q.weight, b.self_attn.norm_k.weight]) for b in dit.blocks]
        # Only a few timesteps ever occur. The default preset's table is kept for good, since graphs read it.
        self._default, self._other_times = preset, functools.lru_cache(8)(self._embed_times)
        self._default_times = self._embed_times(preset)
        # Neither sees the ring, so its filling cannot cause a recompile.
        self.enter = compiled(enter_block, {1: 0}) if kernels.compile else enter_block
        self.finish = compiled(finish_block, {1: 0, 2: 1, 6: 0}) if kernels.compile else finish_block

    def _embed_times(self, preset: Preset) -> tuple[Tensor, list[Tensor]]:
        """For each step and then the commit: the head's embedding, and every block's modulation."""
        timesteps = [*(level.timestep for level in preset.schedule), 0]
        device = self.dit.head.modulation.device
        head, projection = self.dit.embed_time(torch.tensor(timesteps, dtype=torch.float64, device=device))
        return head, [block.modulation + projection for block in self.dit.blocks]

    def __call__(
        self, stream: StreamState, latent: Tensor, step: int, rope: Tensor, slots: Tensor, camera: Camera | None
    ) -> Tensor:
        """The flow for this rank's tokens, [frames * share, 64]. A commit has no result worth reading.

        Every pass writes its keys and values to the chunk's slots of the ring; the commit's are the ones that stay.
        """
        blocks, visible = self.dit.blocks, stream.preset.visible_frames(stream.chunk)
        default = stream.preset.schedule == self._default.schedule
        head_time, block_time = self._default_times if default else self._other_times(stream.preset)
        times = [time[step] for time in block_time]
        x = self.dit.embed_patches(torch.cat([latent, stream.condition.flatten(0, 1)], dim=1))
        operand = self.enter(blocks[0], x, times[0])
        for layer, block in enumerate(blocks):
            self.tick()
            ring, only_keys = stream.ring[layer], step == COMMIT and block is blocks[-1]
            # With overlap, k and v travel while q is computed, and q while they are stored.
            messages = [KV] if only_keys else [KV, Q] if self.kernels.overlap and self.group.size > 1 else [QKV]
            arrivals = [self._send(layer, operand, parts, rope, len(messages) > 1) for parts in messages]
            received = arrivals[0]()
            self.kernels.store_kv(received.unflatten(1, (len(slots), -1)), ring, slots)
            if only_keys:
                return x
            queries = arrivals[-1]().flatten(0, 1)[:, 0]
            attended = self.kernels.attention(queries, *ring[:, :visible].flatten(1, 2))
            attended = self.group.exchange(attended.contiguous().unflatten(0, (self.group.size, -1)))
            lookup = (None, None) if camera is None else (camera.table[layer], camera.rows)
            text = stream.text_kv[layer], stream.text_bias
            next_time = times[(layer + 1) % len(blocks)]
            x, operand = self.finish(
                block, x, attended, times[layer], next_time, *lookup, *text, self.kernels.feed_forward
            )
        return self.dit.head(x, head_time[step])

    def _send(self, layer: int, operand: Operand, parts: range, rope: Tensor, overlap: bool) -> Callable[[], Tensor]:
        """Compute these parts, and start to trade this rank's tokens of them for its heads."""
        shape, ranks = self.dit.shape, self.group.size
        outputs = slice(parts.start * shape.dim, parts.stop * shape.dim)
        projected = self.dit.blocks[layer].self_attn.qkv.multiply(operand, outputs)
        layout = ranks, len(projected), len(parts), shape.heads // ranks, shape.head_dim
        packed = projected.new_empty(layout, dtype=self.kernels.cache_dtype)
        self.kernels.pack_qkv(projected, self.gains[layer][parts.start : parts.stop], rope, shape.eps, packed)
        return self.group.start_exchange(packed, overlap)
