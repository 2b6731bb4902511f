"""Our steady chunk against the baseline's on one thread of a CPU: the DiT, the decoder, and both.

    python benchmarks/cpu_baseline.py [--only dit] [--whole]
    python benchmarks/cpu_baseline.py --model random:abot-5b

The baseline is fp32, and ours runs in each precision that the processor has.
The sides take turns and are timed in CPU time, so that other load matters little. All blocks of a DiT cost the
same, so it is timed with 1 and with 3 and the line is extended to the model's depth; --whole runs every block instead,
which takes 20 GB. The decoder is timed on one latent frame. The peer's wheel is fetched on first use.
The peer has no reference tokens for ABot-World, so ours are left out too.
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from decoder import steady_decoders
from peer import steady_chunk
from peer_abot import steady_abot_chunk
from peer_import import import_abot_peer, import_peer
from stopwatch import in_turns

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.heap import reuse_freed_memory
from worldreel.engine.inputs.camera import KeyRig, Rig, default_intrinsics
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.kernels import Kernels, reference
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.kernels.cpu import has_bf16
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.startup import load_runtime
from worldreel.tools.bench import workload

CPU = torch.device("cpu")
DEPTHS = 1, 3
GOALS = {"Whole chunk, exact": 1.3}
ZEN5_GOALS = {"DiT, exact": 1.9, "Decoder, exact": 2.3, "Whole chunk, exact": 2.0, "Whole chunk, fast": 3.5}
# So that a chunk's time is its DiT's.
SLIGHT_VAE = {"encoder_widths": (2, 2, 2, 2), "decoder_widths": (2, 2, 2, 2), "encoder_stem": 2, "res_blocks": 0}


def our_steady_chunk(config: EngineConfig, spec: ModelSpec, kernels: Kernels) -> Callable[[], None]:
    """Every latent frame has a new camera move. The window starts full, of noise, as the peer's does."""
    vae, umt5 = replace(spec.vae, **SLIGHT_VAE), replace(spec.umt5, d_ff=1, num_heads=1)
    spec = replace(spec, vae=vae, umt5=umt5, preset=replace(spec.preset, reference_tokens=0), files=None)
    runtime, size, preset = load_runtime(config, spec, CPU, Group(), kernels), config.largest, spec.preset
    opened = Open(slot=0, size=size, seed=0, intrinsics=default_intrinsics(size), preset=preset)
    runtime.open(opened, torch.zeros(3, size.height, size.width))
    stream, rig = runtime.streams[0], KeyRig() if spec.dit.keys else Rig()
    stream.ring.normal_()
    run_chunk(runtime, 0, [tuple(rig.stand().flat)] * preset.chunk_frames, read_prompt(spec, workload.PROMPT).ids)
    stream.go_to(preset.first_steady_chunk)

    def chunk() -> None:
        frames = range(stream.chunk * preset.chunk_frames, (stream.chunk + 1) * preset.chunk_frames)
        if not run_chunk(runtime, 0, [tuple(rig.press(workload.keys(i, held=False)).flat) for i in frames]).finite:
            raise SystemExit("our chunk is not finite, so its time would mislead")

    return chunk


def time_dits(
    config: EngineConfig, spec: ModelSpec, ours: dict[str, Kernels], rounds: int, whole: bool
) -> dict[str, float]:
    """Seconds for a chunk: the baseline's, and ours in each precision."""
    peer = (import_abot_peer if spec.dit.keys else import_peer)(reference.attention)
    peer_chunk = steady_abot_chunk if spec.dit.keys else partial(steady_chunk, device=CPU, group=Group())
    layers, chunks = spec.dit.layers, {}
    for depth in [layers] if whole else DEPTHS:
        shallow = replace(spec, dit=replace(spec.dit, layers=depth))
        chunks["baseline", depth] = peer_chunk(peer, shallow, config.largest)
        for precision, kernels in ours.items():
            chunks[precision, depth] = our_steady_chunk(config, shallow, kernels)
    in_turns(chunks, 1)  # the text's keys, and the image's encoding
    seconds, (few, more) = in_turns(chunks, rounds), DEPTHS
    return {
        side: seconds[side, layers]
        if whole
        else seconds[side, few] + (seconds[side, more] - seconds[side, few]) * (layers - few) / (more - few)
        for side in ("baseline", *ours)
    }


def time_decoders(config: EngineConfig, spec: ModelSpec, ours: dict[str, Kernels], rounds: int) -> dict[str, float]:
    """The same for the decoder, and for a tiny one."""
    bf16 = ours["fast"].vae if "fast" in ours else None
    frame = in_turns(steady_decoders(spec, config.largest, CPU, ours["exact"].vae, bf16), rounds)
    sides = {"diffusers": "baseline", "ours": "exact", "bf16": "fast", "tiny": "tiny"}
    return {sides[name]: spec.preset.chunk_frames * seconds for name, seconds in frame.items()}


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
    spec, parts = find_model(config), {}
    precisions = ("exact", "fast") if has_bf16() else ("exact",)
    ours = {name: choose_kernels(config.model_copy(update={"precision": name}), spec, CPU) for name in precisions}
    if args.only != "decoder":
        parts["DiT"] = time_dits(config, spec, ours, args.rounds, args.whole)
    if args.only != "dit":
        parts["Decoder"] = time_decoders(config, spec, ours, args.rounds)
    if not args.only:
        parts["Whole chunk"] = {side: dit + parts["Decoder"][side] for side, dit in parts["DiT"].items()}
    processor, missed = torch.cpu.get_capabilities(), []
    zen5 = all(map(processor.get, ("sse4a", "avx512_f", "avx_vnni")))  # AMD added AVX-VNNI with Zen 5
    goals = ZEN5_GOALS if zen5 and args.model == "random:1.3b" else GOALS
    print(f"{args.model}, {args.size}, one thread of {processor.get('cpu_name')}, load {os.getloadavg()[0]:.1f}\n")
    print("| Part | Baseline, s | Ours, s | Speed | Goal |\n|---|---|---|---|---|")
    for part, times in parts.items():
        theirs = times.pop("baseline")
        for side, seconds in times.items():
            name = f"{part}, {side}"
            print(f"| {name} | {theirs:.3g} | {seconds:.3g} | {theirs / seconds:.2f}x | {goals.get(name, '-')} |")
            if theirs / seconds < goals.get(name, 0):
                missed.append(name)
    sys.exit(f"\nBelow the goal: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
