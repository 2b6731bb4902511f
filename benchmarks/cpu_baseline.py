"""Is our DiT chunk no slower than the peer's on a CPU, at a size where compute dominates?

    python benchmarks/cpu_baseline.py PEER.py

PEER.py defines `steady_chunk(shape, size)`. Given a `DitShape` and a `Size`, it builds the peer's DiT in fp32 with a
full window (sink 6, window 18), and returns a function that makes its next chunk of 3 latent frames.

The two take turns on one thread and are timed in CPU time, so that other load matters little. Neither decodes. Ours has
new camera work in every frame and all 512 text rows, as on a GPU.
"""

import argparse
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Open, Step
from worldreel.engine.ranks.startup import load_runtime
from worldreel.engine.shapes import DitShape, Size
from worldreel.tools.bench import workload

SHAPE = DitShape(heads=6, head_dim=128, layers=8, ffn_dim=2048, text_dim=32)
SIZE = Size(192, 128)
ROUNDS = 9


def our_steady_chunk() -> Callable[[], None]:
    config = EngineConfig(model=str(Path(__file__).parents[1] / "tests/golden/checkpoint"))
    spec = replace(find_model(config), dit=SHAPE, files=None)
    runtime = load_runtime(config, spec, torch.device("cpu"), Group(), Kernels(fold_text=False))
    opened = Open(slot=0, size=SIZE, seed=0, intrinsics=default_intrinsics(SIZE))
    runtime.open(opened, torch.zeros(3, SIZE.height, SIZE.width))
    stream, rig = runtime.streams[0], Rig()

    def check_only(stream: object, tokens: Tensor, frames: Tensor, finite: Tensor) -> int:
        finite.copy_(tokens.isfinite().all())
        return 0

    runtime.pictures.decode = check_only  # type: ignore[method-assign]

    def chunk(prompt: str | None = None) -> None:
        motions = [tuple(rig.press(workload.keys(3 * stream.chunk + i, held=False)).flat) for i in range(3)]
        (decoded, _), _ = runtime.run_chunk(Step(slot=0, motions=motions, prompt=prompt))
        assert decoded.finite  # type: ignore[union-attr]

    chunk(workload.PROMPT)
    stream.ring.normal_()  # a full window without the wait, as the peer gets
    stream.chunk = spec.preset.first_steady_chunk
    stream.advance()
    return chunk


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", metavar="PEER.py")
    peer_file = parser.parse_args().peer
    torch.set_num_threads(1)
    chunks = {"ours": our_steady_chunk(), "peer": runpy.run_path(peer_file)["steady_chunk"](SHAPE, SIZE)}
    times: dict[str, list[float]] = {name: [] for name in chunks}
    for _ in range(1 + ROUNDS):
        for name, chunk in chunks.items():
            started = time.process_time()
            chunk()
            times[name].append(1000 * (time.process_time() - started))
    print(f"width {SHAPE.dim}, {SHAPE.layers} blocks, {SIZE}, fp32, one thread, load {os.getloadavg()[0]:.1f}")
    for name, (_, *warm) in times.items():
        print(f"{name}: median {statistics.median(warm):.0f} ms of CPU time, from {min(warm):.0f} to {max(warm):.0f}")
    ours, peer = (statistics.median(ms[1:]) for ms in times.values())
    print(f"{'PASS' if ours <= peer else 'FAIL'}: ours is {peer / ours:.2f}x the peer's speed")
    sys.exit(ours > peer)


if __name__ == "__main__":
    main()
