"""Project a chunk on several cards from one card: time rank 0's share of the work, and add its exchanges.

    python benchmarks/rank_share.py [--precision fast --fp8-attention]

The exchanges are not run. Their time is their bytes over NVLink's rate plus a latency each. `projected_ms`
hides none of it behind compute, and `overlapped_ms` is the most that overlap could hide.
"""

import argparse
import json
import os
import statistics
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import DEFAULT_DATA_DIR, EngineConfig
from worldreel.engine.device.graphs import Launches, cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.startup import load_runtime, take_device
from worldreel.engine.ranks.warmup import tuning_convolutions, warm_up
from worldreel.tools.bench import workload

NVLINK_BYTES_PER_S = 450e9  # the data sheet's 900 GB/s counts both directions; NCCL reaches less
LATENCY_S = 10e-6  # an assumption, for one NCCL call inside a graph


class StandIn(Group):
    """Rank 0 of a group whose other ranks send back what it sent. It counts what would have crossed the link."""

    def __init__(self, size: int) -> None:
        super().__init__(0, size)
        self.traffic: Counter[str] = Counter()

    def start_exchange(self, x: Tensor, overlap: bool = True, rows: list[int] | None = None) -> Callable[[], Tensor]:
        sent = x.contiguous()
        crossing = x.nbytes if rows else x.nbytes * (self.size - 1) // self.size
        self.traffic.update(exchanges=1, bytes=crossing)
        self.traffic.update(overlapped_exchanges=int(overlap), overlapped_bytes=overlap * crossing)
        return lambda: sent

    def record(self, recorder, work: Launches) -> Launches:  # type: ignore[no-untyped-def]
        """A replay runs no Python, so it adds the traffic that was seen while recording."""
        before = self.traffic.copy()
        replay = recorder(work)
        traffic = self.traffic - before
        return lambda: (replay(), self.traffic.update(traffic))


@torch.no_grad()
def project(config: EngineConfig, chunks: int) -> dict:
    for variable, folder in {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}.items():
        os.environ.setdefault(variable, str(config.home / "cache" / folder))
    spec, size, group = find_model(config), config.largest, StandIn(config.ranks)
    device = take_device(config, 0, 1)
    kernels = choose_kernels(config, spec, device)
    runtime = load_runtime(config, spec, device, group, kernels)
    if device.type == "cuda":
        recorder = cuda_recorder()
        with tuning_convolutions():
            warm_up(runtime, size, 1, (lambda work: group.record(recorder, work)) if kernels.graphs else None)

    image = torch.from_numpy(workload.picture(size)).permute(2, 0, 1) / 127.5 - 1
    runtime.open(Open(slot=0, size=size, seed=0, intrinsics=default_intrinsics(size), preset=spec.preset), image)
    rig, frames, times = Rig(), spec.preset.chunk_frames, []
    for chunk in range(spec.preset.first_steady_chunk + chunks):
        motions = [tuple(rig.press(workload.keys(chunk * frames + i, held=False)).flat) for i in range(frames)]
        group.traffic.clear()
        done = run_chunk(runtime, 0, motions, None if chunk else read_prompt(spec, workload.PROMPT).ids)
        if not done.finite:
            raise SystemExit(f"chunk {chunk} is not finite, so its time would mislead")
        times.append(done.times)

    steady, traffic = times[-chunks:], group.traffic
    share_ms = statistics.median(sum(chunk.values()) for chunk in steady)
    link_ms, overlapped_ms = (
        1000 * (traffic[f"{kind}bytes"] / NVLINK_BYTES_PER_S + traffic[f"{kind}exchanges"] * LATENCY_S)
        for kind in ("", "overlapped_")
    )
    return {
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "steady_chunks_ms": steady,
        "share_ms": share_ms,
        **traffic,
        "link_ms": link_ms,
        "overlapped_ms": overlapped_ms,
        "projected_ms": share_ms + link_ms,
        "projected_fps": 4000 * frames / (share_ms + link_ms),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random:14b")
    parser.add_argument("--size", default="832x480", dest="max_size")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--fp8-attention", action="store_true")
    parser.add_argument("--no-overlap", action="store_false", dest="overlap")
    parser.add_argument("--attention", default="auto")
    parser.add_argument("--data-dir", type=Path, default=DEFAULT_DATA_DIR)
    parser.add_argument("--chunks", type=int, default=5)
    options = vars(parser.parse_args())
    chunks = options.pop("chunks")
    print(json.dumps(project(EngineConfig.checked(**options), chunks)))


if __name__ == "__main__":
    main()
