"""One case, in a process of its own: start a rank as the server does, and then make chunks as users would."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from rehearsal import cuda
from rehearsal.cases import Case
from rehearsal.compilers import Compilers
from rehearsal.gpu import Gpu
from rehearsal.tape import Entry
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.upscaler import UpscalerFile
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs import photo_sizes
from worldreel.engine.inputs.camera import KeyRig, Rig, default_intrinsics
from worldreel.engine.inputs.prompt import END_OF_TEXT
from worldreel.engine.kernels import choose
from worldreel.engine.kernels.attention import NAMES, Candidates
from worldreel.engine.ledger.peaks import CARDS
from worldreel.engine.link.messages import Load, Motion, Open, Ready
from worldreel.engine.models.vae import Vae
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks import startup
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.forward import COMMIT, Forward
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.ranks.stream import StreamState
from worldreel.engine.shapes import TEXT_ROWS, UMT5_XXL, Size

UNUSUAL = Size(1040, 368)  # no warm-up has it, so it runs without graphs, beside their memory
UPSCALER = UpscalerFile(path=None, fingerprint="", width=64, depth=16, scale=4)


@dataclass
class Performance:
    config: EngineConfig
    spec: ModelSpec
    ready: Ready
    peak: int
    compiled: int
    kernels: int
    late: int  # of both, those that were built after the warm-up, while users would wait
    new_moves: list[Entry]  # a steady chunk whose camera moves are all new
    held_keys: list[Entry]  # and one that repeats them


def forward_key(
    largest: Size, forward: Forward, stream: StreamState, latent: torch.Tensor, step: int, *rest: object
) -> tuple:
    """Forwards differ only in attention while the window fills, and only a full one at the largest size is counted."""
    counted = stream.size == largest and stream.preset.visible_frames(stream.chunk) == stream.preset.window
    return stream.size, counted, step == COMMIT, stream.starts_with_image


def first_attention(candidates: Candidates, *rest: object) -> tuple[str, str]:
    """Without values there is no error to check and no time to compare, so the trial is left out."""
    return next(name for name in NAMES if name in candidates), ""


def vae_key(vae: Vae, x: torch.Tensor, state: VaeState) -> tuple:
    return x.shape, state.first, tuple(state.columns)


def chunk_motions(spec: ModelSpec, turn: float) -> list[Motion]:
    """Each `turn` gives a camera moves of its own, which differ from frame to frame. All keys cost the same."""
    frames = range(spec.preset.chunk_frames)
    return [tuple((KeyRig().press("w") if spec.dit.keys else Rig().press("w") + turn + frame).flat) for frame in frames]


def make_chunk(runtime: Runtime, gpu: Gpu, turn: float, prompt: list[int] | None = None) -> list[Entry]:
    gpu.tape = []
    run_chunk(runtime, 0, chunk_motions(runtime.spec, turn), prompt, max(runtime.spec.upscale_factors))
    return gpu.tape


def open_stream(runtime: Runtime, slot: int, size: Size) -> None:
    opened = Open(slot=slot, size=size, seed=0, intrinsics=default_intrinsics(size), preset=runtime.spec.preset)
    runtime.open(opened, torch.zeros(3, size.height, size.width))


def start_stream(runtime: Runtime, gpu: Gpu, size: Size, chunks: int) -> None:
    open_stream(runtime, 0, size)
    for chunk in range(chunks):
        make_chunk(runtime, gpu, 0, None if chunk else [END_OF_TEXT] * TEXT_ROWS)


def fork_and_restore(runtime: Runtime, size: Size) -> None:
    """Copy slot 0's stream into the last slot, directly and through the host, and take up a walk's chunk there."""
    slot, source = len(runtime.slots) - 1, runtime.streams[0]
    motions = chunk_motions(runtime.spec, 0)
    if slot:
        open_stream(runtime, slot, size)
        runtime.streams[slot].copy_from(source)
    parked = source.park()
    open_stream(runtime, slot, size)
    runtime.streams[slot].unpark(parked)
    state = run_chunk(runtime, slot, motions).state
    list(runtime.recall(slot, runtime.streams[slot].chunk, motions, bytearray(state)))
    list(runtime.decode(show=False))
    runtime.commit()
    runtime.finish()


def perform(case: Case, layers: int | None, folder: Path) -> Performance:
    config = EngineConfig(**case.options, data_dir=folder)
    spec = find_model(config)
    spec = replace(spec, umt5=UMT5_XXL, dit=replace(spec.dit, layers=layers or spec.dit.layers))
    spec = replace(spec, upscaler=UPSCALER if case.upscaled else None)
    os.environ.update(RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(config.ranks))
    gpu = Gpu(CARDS[case.gpu])
    cuda.pretend_cuda(gpu, config.ranks)
    cuda.pretend_peers(gpu, config.ranks)
    compilers = Compilers(gpu)
    if not case.all_sizes:
        cuda.replace(photo_sizes, ASPECTS=[(4, 3)])
    cuda.replace(choose, fastest_attention=first_attention)
    cuda.replace(startup, least=lambda group, device, value: value)  # a fake tensor cannot carry a number
    cuda.replace(Forward, __call__=gpu.remember(Forward.__call__, partial(forward_key, config.largest)))
    cuda.replace(Vae, encode=gpu.remember(Vae.encode, vae_key), decode=gpu.remember(Vae.decode, vae_key))

    with gpu, torch.no_grad(), np.errstate(invalid="ignore"):
        load = Load(config=config, spec=spec, store=folder / "store", group_id="rehearsal")
        runtime, ready = startup.start_runtime(load, lambda: None)
        compiled, kernels = compilers.functions, len(compilers.kernels)
        for size in photo_sizes.sizes_to_warm(spec, config.largest):
            start_stream(runtime, gpu, size, 2)
            runtime.close(0)
        start_stream(runtime, gpu, config.largest, spec.preset.first_steady_chunk)
        new_moves, held_keys = make_chunk(runtime, gpu, 0.5), make_chunk(runtime, gpu, 0.5)
        gpu.tape = []
        fork_and_restore(runtime, config.largest)
        late = compilers.functions - compiled + len(compilers.kernels) - kernels
        if case.all_sizes:
            start_stream(runtime, gpu, UNUSUAL, 2)
    return Performance(config, spec, ready, gpu.peak, compiled, kernels, late, new_moves, held_keys)
