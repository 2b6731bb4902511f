"""One case, in a process of its own: start a rank as the server does, and then make chunks as users would."""

import os
from dataclasses import dataclass, replace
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
from worldreel.engine.checkpoints.tiny_decoder import tiny_shapes
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs import photo_sizes
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.inputs.prompt import END_OF_TEXT
from worldreel.engine.ledger.peaks import CARDS
from worldreel.engine.link.messages import Load, Open, Ready
from worldreel.engine.models.vae import Vae
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks import startup
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.forward import COMMIT, Forward
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.ranks.stream import StreamState
from worldreel.engine.shapes import TEXT_ROWS, UMT5_XXL, Size

LARGEST = EngineConfig().largest
UNUSUAL = Size(1040, 368)  # no warm-up has it, so it runs without graphs, beside their memory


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


def forward_key(forward: Forward, stream: StreamState, latent: torch.Tensor, step: int, *rest: object) -> tuple:
    """Forwards differ only in attention while the window fills, and only a full one at the largest size is counted."""
    counted = stream.size == LARGEST and stream.preset.visible_frames(stream.chunk) == stream.preset.window
    return stream.size, counted, step == COMMIT


def vae_key(vae: Vae, x: torch.Tensor, state: VaeState) -> tuple:
    return x.shape, state.first, tuple(state.columns)


def make_chunk(runtime: Runtime, gpu: Gpu, turn: float, prompt: list[int] | None = None) -> list[Entry]:
    """Each `turn` gives moves of its own, which differ from frame to frame."""
    gpu.tape = []
    motions = [tuple((Rig().press("w") + turn + frame).flat) for frame in range(runtime.spec.preset.chunk_frames)]
    run_chunk(runtime, 0, motions, prompt)
    return gpu.tape


def start_stream(runtime: Runtime, gpu: Gpu, size: Size, chunks: int) -> None:
    opened = Open(slot=0, size=size, seed=0, intrinsics=default_intrinsics(size), preset=runtime.spec.preset)
    runtime.open(opened, torch.zeros(3, size.height, size.width))
    for chunk in range(chunks):
        make_chunk(runtime, gpu, 0, None if chunk else [END_OF_TEXT] * TEXT_ROWS)


def perform(case: Case, layers: int | None, folder: Path) -> Performance:
    config = EngineConfig(**case.options, data_dir=folder)
    if config.decoder:
        config = config.model_copy(update={"decoder": str(folder / config.decoder)})
        torch.save({f"decoder.{name}": torch.zeros(shape) for name, shape in tiny_shapes().items()}, config.decoder)
    spec = find_model(config)
    spec = replace(spec, umt5=UMT5_XXL, dit=replace(spec.dit, layers=layers or spec.dit.layers))
    os.environ.update(RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(config.ranks))
    gpu = Gpu(CARDS[case.gpu])
    cuda.pretend_cuda(gpu, config.ranks)
    cuda.pretend_peers(gpu, config.ranks)
    compilers = Compilers(gpu)
    if not case.all_sizes:
        cuda.replace(photo_sizes, ASPECTS=[(4, 3)])
    cuda.replace(startup, least=lambda group, device, value: value)  # a fake tensor cannot carry a number
    cuda.replace(Forward, __call__=gpu.remember(Forward.__call__, forward_key))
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
        late = compilers.functions - compiled + len(compilers.kernels) - kernels
        if case.all_sizes:
            start_stream(runtime, gpu, UNUSUAL, 2)
    return Performance(config, spec, ready, gpu.peak, compiled, kernels, late, new_moves, held_keys)
