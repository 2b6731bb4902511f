"""Our steady chunk against the baseline's on one thread of a CPU, in fp32: the DiT, the decoder, and both.

    python benchmarks/cpu_baseline.py [--only dit] [--whole]

The two sides take turns and are timed in CPU time, so that other load matters little. All blocks of a DiT cost the
same, so it is timed with 1 and with 3 and the line is extended to the model's depth; --whole runs every block instead,
which takes 16 GB. The decoder is timed on one latent frame. The peer's wheel is fetched on first use.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from decoder import steady_decoders
from peer import steady_chunk
from peer_import import import_peer

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.heap import reuse_freed_memory
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.kernels import Kernels, reference
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.startup import load_runtime
from worldreel.engine.shapes import VaeShape
from worldreel.tools.bench import workload

CPU = torch.device("cpu")
DEPTHS = 1, 3
GOALS = {"DiT": 1.15, "Decoder": 1.7, "Whole chunk": 1.3}
SLIGHT_VAE = VaeShape((2,) * 4, (2,) * 4, encoder_stem=2, res_blocks=0)  # so that a chunk's time is its DiT's


def our_steady_chunk(config: EngineConfig, spec: ModelSpec, kernels: Kernels) -> Callable[[], None]:
    """Every latent frame has a new camera move. The window starts full, of noise, as the peer's does."""
    spec = replace(spec, vae=SLIGHT_VAE, umt5=replace(spec.umt5, d_ff=1, num_heads=1), files=None)
    runtime, size, preset = load_runtime(config, spec, CPU, Group(), kernels), config.largest, spec.preset
    opened = Open(slot=0, size=size, seed=0, intrinsics=default_intrinsics(size), preset=preset)
    runtime.open(opened, torch.zeros(3, size.height, size.width))
    stream, rig = runtime.streams[0], Rig()
    stream.ring.normal_()
    run_chunk(runtime, 0, [tuple(Rig().press("").flat)] * preset.chunk_frames, read_prompt(spec, workload.PROMPT).ids)
    stream.go_to(preset.first_steady_chunk)

    def chunk() -> None:
        frames = range(stream.chunk * preset.chunk_frames, (stream.chunk + 1) * preset.chunk_frames)
        if not run_chunk(runtime, 0, [tuple(rig.press(workload.keys(i, held=False)).flat) for i in frames]).finite:
            raise SystemExit("our chunk is not finite, so its time would mislead")

    return chunk


def in_turns(works: dict, rounds: int) -> dict:
    """The mean seconds of CPU time of each. Medians would come from different moments of a machine that drifts."""
    times: dict = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            started = time.process_time()
            work()
            times[name].append(time.process_time() - started)
    return {name: statistics.fmean(seconds) for name, seconds in times.items()}


def time_dits(config: EngineConfig, spec: ModelSpec, kernels: Kernels, rounds: int, whole: bool) -> list[float]:
    peer, layers, chunks = import_peer(reference.attention), spec.dit.layers, {}
    for depth in [layers] if whole else DEPTHS:
        shallow = replace(spec, dit=replace(spec.dit, layers=depth))
        chunks["peer", depth] = steady_chunk(peer, shallow, config.largest, CPU, Group())
        chunks["ours", depth] = our_steady_chunk(config, shallow, kernels)
    in_turns(chunks, 1)  # the text's keys, and the image's encoding
    seconds, (few, more) = in_turns(chunks, rounds), DEPTHS
    return [
        seconds[side, layers]
        if whole
        else seconds[side, few] + (seconds[side, more] - seconds[side, few]) * (layers - few) / (more - few)
        for side in ("peer", "ours")
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random:1.3b")
    parser.add_argument("--size", default="192x128")
    parser.add_argument("--only", choices=("dit", "decoder"))
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    reuse_freed_memory()  # as a rank does; here the baseline gains from it too
    config = EngineConfig.checked(model=args.model, max_size=args.size, device="cpu")
    spec, rows = find_model(config), {}
    kernels = choose_kernels(config, spec, CPU)
    if args.only != "decoder":
        rows["DiT"] = time_dits(config, spec, kernels, args.rounds, args.whole)
    if args.only != "dit":
        frame = in_turns(steady_decoders(spec, config.largest, CPU, kernels.vae), args.rounds)
        theirs, ours, tiny = (spec.preset.chunk_frames * frame[name] for name in ("diffusers", "ours", "tiny"))
        rows["Decoder"], rows["Tiny decoder"] = [theirs, ours], [theirs, tiny]
    if not args.only:
        rows["Whole chunk"] = [dit + decoder for dit, decoder in zip(rows["DiT"], rows["Decoder"], strict=True)]
    print(f"{args.model}, {args.size}, fp32, one thread, load {os.getloadavg()[0]:.1f}\n")
    print("| Part | Baseline, s | Ours, s | Speed | Goal |\n|---|---|---|---|---|")
    for name, (theirs, ours) in rows.items():
        goal = f"{GOALS[name]}x" if name in GOALS else "-"
        print(f"| {name} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.2f}x | {goal} |")
    missed = [name for name, (theirs, ours) in rows.items() if theirs / ours < GOALS.get(name, 0)]
    sys.exit(f"\nBelow the goal: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
