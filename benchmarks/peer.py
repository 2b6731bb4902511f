"""Time a steady chunk of the peer's DiT, with random weights: four denoising forwards and a commit, and no decoder.

    python benchmarks/peer.py --model random:14b --ranks 4 --attention cudnn --compile

This is vLLM-Omni's model code on PyTorch's kernels, not its server. The 14B takes about 65 GB on one card.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from peer_import import InPlaceCache, fetch, import_peer
from stopwatch import median_ms
from torch import Tensor, nn

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import reference
from worldreel.engine.kernels.attention import Candidates, attention_kernels
from worldreel.engine.ranks.joining import take_device
from worldreel.engine.shapes import TEXT_ROWS, Size


def share_tokens(dit: nn.Module, group: Group) -> None:
    """Follow the model's own plan for Ulysses, as the peer's server does with hooks."""
    dims = [entry["split_dim"] for entry in dit._sp_plan["sp_prepare"].values()]
    dit.sp_prepare.register_forward_hook(
        lambda _, __, outputs: [x.chunk(group.size, dim)[group.rank] for x, dim in zip(outputs, dims, strict=True)]
    )
    dit.sp_output_gather.register_forward_hook(lambda _, __, x: torch.cat(list(group.gather(x)), dim=1))


def steady_chunk(
    peer: tuple[type, type], spec: ModelSpec, size: Size, device: torch.device, group: Group, compiled: bool = False
) -> Callable[[], Tensor]:
    """A function that makes the next chunk's latents. The window starts full, of noise."""
    (transformer, sampler), shape, preset = peer, spec.dit, spec.preset
    dtype, frames = torch.bfloat16 if device.type == "cuda" else torch.float32, preset.chunk_frames
    tokens = spec.grid(size).tokens
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    with device:
        dit = transformer(
            num_attention_heads=shape.heads,
            attention_head_dim=shape.head_dim,
            ffn_dim=shape.ffn_dim,
            num_layers=shape.layers,
            text_dim=shape.text_dim,
            sink_size=preset.sink,
            num_frames_per_block=frames,
        )
        picture = frames, size.height // 8, size.width // 8
        condition, camera = torch.randn(1, 20, *picture), torch.randn(1, 384, *picture)
        text, rows = torch.randn(1, TEXT_ROWS, shape.text_dim), torch.arange(frames * tokens)
        window = 2, preset.window * tokens, shape.heads // group.size, shape.head_dim
        cache = dit.allocate_cache(batch_size=1, latent_height=2, latent_width=2, device=device, dtype=dtype)
        cache.self_attention = [InPlaceCache(*torch.randn(window), rows) for _ in dit.blocks]
    torch.set_default_dtype(torch.float32)
    if group.size > 1:
        share_tokens(dit, group)
    if compiled:
        for block in dit.blocks:
            block.compile(dynamic=False)
    loop = sampler(dit.eval().requires_grad_(False), device=device, enforce_eager=True)
    generator, frame = torch.Generator(device).manual_seed(0), preset.window

    def chunk() -> Tensor:
        nonlocal frame
        start = preset.ring_slot(frame) * tokens
        torch.arange(start, start + len(rows), out=rows)
        latents = loop.generate_block(
            condition=condition,
            camera=camera,
            prompt_embeds=text,
            cache=cache,
            ar=None,
            start_frame=frame,
            schedule=tuple((level.timestep, level.sigma) for level in preset.schedule),
            generator=generator,
            progress_bar=SimpleNamespace(update=lambda: None),
        )
        frame += frames
        return latents

    return chunk


def attention_choices() -> Candidates:
    if torch.cuda.is_available():
        return attention_kernels(torch.cuda.get_device_capability())
    return {"sdpa": lambda: reference.attention}


@torch.no_grad()
def time_rank(rank: int, config: EngineConfig, compiled: bool, store: str) -> None:
    device = take_device(config, rank, config.ranks)
    cuda, attend = device.type == "cuda", attention_choices()[config.attention]()
    if config.ranks > 1:
        dist.init_process_group("nccl" if cuda else "gloo", f"file://{store}", world_size=config.ranks, rank=rank)
    group = Group(rank, config.ranks)
    chunk = steady_chunk(import_peer(attend), find_model(config), config.largest, device, group, compiled)
    latents = [chunk() for _ in range(2)][-1]  # these compile, and fill the text's cache
    if not latents.isfinite().all():
        raise SystemExit("the peer's latents are not finite, so its time would mislead")
    result = {"median_ms": median_ms(chunk, device)}
    if rank == 0:
        print(json.dumps(result), flush=True)
    if config.ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random:14b", help="gives the shape; its weights are not used")
    parser.add_argument("--size", default="832x480", dest="max_size")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--attention", choices=("sdpa", "cudnn", "flash3"), default="sdpa")
    parser.add_argument("--compile", action="store_true", help="torch.compile each block")
    options = vars(parser.parse_args())
    compiled, config = options.pop("compile"), EngineConfig.checked(**options)
    if config.attention not in attention_choices():
        raise SystemExit(f"{config.attention} does not run on this machine")
    fetch()  # once, and not by every rank
    with tempfile.TemporaryDirectory() as folder:
        arguments = config, compiled, f"{folder}/store"
        if config.ranks == 1:
            time_rank(0, *arguments)
        else:
            torch.multiprocessing.spawn(time_rank, arguments, config.ranks)


if __name__ == "__main__":
    main()
