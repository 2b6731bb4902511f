"""A steady chunk of vLLM-Omni's ABot-World DiT with random weights, for cpu_baseline.py. It has no reference tokens."""

from collections.abc import Callable

import torch
from peer_import import InPlaceCache
from torch import Tensor

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.shapes import KEY_FLAGS, TEXT_ROWS, Size


def steady_abot_chunk(transformer: type, spec: ModelSpec, size: Size) -> Callable[[], Tensor]:
    """A function that makes the next chunk's latents. The window starts full, of noise.

    The peer's sampling loop is a method of its whole pipeline, which needs vLLM, so the five forwards are called here.
    """
    shape, preset, grid, frames = spec.dit, spec.preset, spec.grid(size), spec.preset.chunk_frames
    dit = transformer(
        num_attention_heads=shape.heads,
        attention_head_dim=shape.head_dim,
        ffn_dim=shape.ffn_dim,
        num_layers=shape.layers,
        text_dim=shape.text_dim,
    )
    dit.eval().requires_grad_(False)
    text, rows = torch.randn(1, TEXT_ROWS, shape.text_dim), torch.arange(frames * grid.tokens)
    keys = torch.zeros(1, 4 * KEY_FLAGS, frames, size.height, size.width)  # a picture of them, four channels to a key
    keys[:, :4] = 1
    cache = dit.allocate_cache(batch_size=1, latent_height=2, latent_width=2, device="cpu", dtype=torch.float32)
    window = 2, preset.window * grid.tokens, shape.heads, shape.head_dim
    cache.self_attention = [InPlaceCache(*torch.randn(window), rows) for _ in dit.blocks]
    frame = preset.window

    def forward(x: Tensor, timestep: float) -> Tensor:
        time = torch.full((1, frames), timestep)
        return dit(x, time, text, cache=cache, start_frame=frame, update_cache=timestep == 0, action_condition=keys)

    def chunk() -> Tensor:
        nonlocal frame
        start = preset.ring_slot(frame) * grid.tokens
        torch.arange(start, start + len(rows), out=rows)
        x = torch.randn(1, *grid.latent_shape(frames))
        for level in preset.schedule:
            x = x - level.sigma * forward(x, level.timestep)
            if level.renoise is not None:
                x = torch.lerp(x, torch.randn_like(x), level.renoise)
        forward(x, 0.0)
        frame += frames
        if not x.isfinite().all():
            raise SystemExit("the peer's latents are not finite, so its time would mislead")
        return x

    return chunk
