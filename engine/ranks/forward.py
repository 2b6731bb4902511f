"""The DiT across ranks (Ulysses): tokens are split for everything but self-attention, and heads for that."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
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
Action = Camera | Tensor | None  # every block's camera terms, or what the held keys add to the embedded tokens


@dataclass
class Tokens:
    """Some of a pass's tokens that have the same timestep."""

    x: Tensor
    step: int
    operand: Operand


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


def split_tokens(x: Tensor, counts: list[int], dim: int) -> list[Tensor]:
    """Several parts are copied, so that compiled functions and kernels find each laid out as a whole chunk is."""
    if len(counts) == 1:
        return [x]
    return [part.clone(memory_format=torch.contiguous_format) for part in x.split(counts, dim)]


def join_tokens(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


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
        self, stream: StreamState, latent: Tensor, step: int, rope: Tensor, slots: Tensor, action: Action
    ) -> Tensor:
        """The flow for this rank's tokens, [frames * share, patch values]. A commit has no result worth reading.

        Every pass writes its keys and values to the chunk's slots of the ring; the commit's are the ones that stay.
        """
        blocks, visible = self.dit.blocks, stream.preset.visible_keys(stream.chunk, stream.grid.tokens)
        default = stream.preset.schedule == self._default.schedule
        head_time, block_time = self._default_times if default else self._other_times(stream.preset)
        runs = [
            Tokens(x, its_step, self.enter(blocks[0], x, block_time[0][its_step]))
            for x, its_step in self._embed(stream, latent, step, action)
        ]
        counts = [len(run.x) for run in runs]
        for layer, block in enumerate(blocks):
            self.tick()
            only_keys = step == COMMIT and block is blocks[-1]
            # With overlap, k and v travel while q is computed, and q while they are stored.
            messages = [KV] if only_keys else [KV, Q] if self.kernels.overlap and self.group.size > 1 else [QKV]
            arrivals = [self._send(layer, runs, parts, rope, len(messages) > 1) for parts in messages]
            self._store(stream, layer, arrivals[0](), slots)
            if only_keys:
                return runs[0].x
            queries = arrivals[-1]().flatten(0, 1)[:, 0]
            attended = self.kernels.attention(queries, *stream.cache[layer, :, :visible])
            attended = self.group.exchange(attended.contiguous().unflatten(0, (self.group.size, -1)))
            lookup = (action.table[layer], action.rows) if isinstance(action, Camera) else (None, None)
            text = stream.text_kv[layer], stream.text_bias
            for run, heads in zip(runs, split_tokens(attended, counts, dim=1), strict=True):
                times = block_time[layer][run.step], block_time[(layer + 1) % len(blocks)][run.step]
                run.x, run.operand = self.finish(block, run.x, heads, *times, *lookup, *text, self.kernels.feed_forward)
        return join_tokens([self.dit.head(run.x, head_time[run.step]) for run in runs])[-len(latent) :]

    def _embed(self, stream: StreamState, latent: Tensor, step: int, action: Action) -> list[tuple[Tensor, int]]:
        """The pass's tokens, in runs that each have one step's timestep. Only chunk 0 can have two: what is given and
        so has no noise, which is the references and then the image's frame, comes before what is being denoised."""
        x = self.dit.embed_patches(torch.cat([latent, stream.condition.flatten(0, 1)], dim=1))
        if isinstance(action, Tensor):
            x += action
        given = stream.share if stream.starts_with_image else 0
        if references := stream.new_references:
            x, given = torch.cat([references.tokens, x]), references.share + given
        if step == COMMIT or given == len(x):
            return [(x, COMMIT)]
        if not given:
            return [(x, step)]
        return list(zip(split_tokens(x, [given, len(x) - given], dim=0), (COMMIT, step), strict=True))

    def _store(self, stream: StreamState, layer: int, received: Tensor, slots: Tensor) -> None:
        """Put the keys and values of `received`, [ranks, tokens, parts, heads, head_dim], into the cache."""
        if references := stream.new_references:
            theirs, received = split_tokens(received, [references.share, len(slots) * stream.share], dim=1)
            self.kernels.store_kv(theirs[:, None], references.ring[layer], references.slots)
        self.kernels.store_kv(received.unflatten(1, (len(slots), -1)), stream.ring[layer], slots)

    def _send(self, layer: int, runs: list[Tokens], parts: range, rope: Tensor, overlap: bool) -> Callable[[], Tensor]:
        """Compute these parts, and start to trade this rank's tokens of them for its heads."""
        shape, ranks = self.dit.shape, self.group.size
        outputs = slice(parts.start * shape.dim, parts.stop * shape.dim)
        projected = join_tokens([self.dit.blocks[layer].self_attn.qkv.multiply(run.operand, outputs) for run in runs])
        layout = ranks, len(projected), len(parts), shape.heads // ranks, shape.head_dim
        packed = projected.new_empty(layout, dtype=self.kernels.cache_dtype)
        self.kernels.pack_qkv(projected, self.gains[layer][parts.start : parts.stop], rope, shape.eps, packed)
        return self.group.start_exchange(packed, overlap)
