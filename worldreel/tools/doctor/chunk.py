"""A chunk of a two-block model with random weights, compiled, recorded and replayed on the real ranks.

It is the only check that runs convolutions, compiled functions, and exchanges inside a graph with work between them.
"""

import sys
from dataclasses import replace

import numpy as np
import torch

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.ranks.startup import load_runtime
from worldreel.engine.ranks.warmup import play
from worldreel.tools.doctor import Finding
from worldreel.tools.doctor.processes import check_on_ranks, run_as_rank

ADVICE = "Try --no-overlap, and then --eager. If either passes, serve with it."


def check_chunk(config: EngineConfig, spec: ModelSpec) -> Finding:
    text_encoder = replace(spec.umt5, vocab_size=4096, num_layers=1)
    small = replace(spec, files=None, tiny_decoder=None, dit=replace(spec.dit, layers=2), umt5=text_encoder)
    return check_on_ranks("a chunk", __name__, config, small, ADVICE)


@torch.no_grad()
def try_chunk(config: EngineConfig, spec: ModelSpec, device: torch.device, group: Group) -> str:
    kernels = choose_kernels(config, spec, device, group.gather)
    runtime = load_runtime(config, spec, device, group, kernels)

    # The first run gives every buffer its address, the second records, and the third replays.
    runtime.slots[0].growing = runtime.workspace.growing = True
    eager = play(runtime, 0, config.largest, [0])
    runtime.slots[0].growing = runtime.workspace.growing = False
    runtime.graphs.recorder = cuda_recorder() if kernels.graphs else None
    play(runtime, 0, config.largest, [0])
    replayed = play(runtime, 0, config.largest, [0])

    if not replayed.finite:
        sys.exit("the frames are not finite")
    difference = np.abs(replayed.frames.astype(int) - eager.frames).max(initial=0)
    if difference > 1:
        sys.exit(f"the frames are {difference} levels from those of the first run")
    return f"two blocks and the VAE give the same frames again, from {len(runtime.graphs)} CUDA graphs"


def main() -> None:
    run_as_rank(try_chunk)
