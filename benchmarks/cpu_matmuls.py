"""The rate of each installed matmul library on one thread, for a DiT block's layers, and which of them we use.

    python benchmarks/cpu_matmuls.py [--tokens 288] [--precision fast]

The libraries take turns and are timed in CPU time. It fails if our choice is more than 10% behind the best.
"""

import argparse
import os
import sys
from functools import partial

os.environ["OMP_NUM_THREADS"] = "1"  # before NumPy's BLAS starts its threads

import torch
import torch.nn.functional as F
from stopwatch import in_turns
from torch import Tensor

from worldreel.engine.heap import reuse_freed_memory
from worldreel.engine.kernels.cpu import fastest_library
from worldreel.engine.kernels.packed import Layer, onednn_linear, pack_for_mkl, pack_for_onednn
from worldreel.engine.shapes import DIT_SHAPES

GOAL = 0.9  # of the best rate


def candidates(weight: Tensor, bias: Tensor) -> dict[str, Layer]:
    """Those that we choose among have the names that `fastest_library` gives."""
    layers: dict[str, Layer] = {"torch": partial(F.linear, weight=weight, bias=bias)}
    fp32, x86 = weight.dtype == torch.float32, torch.backends.mkl.is_available()
    if fp32:
        layers["numpy"] = lambda x: torch.from_numpy(x.numpy() @ weight.numpy().T).add_(bias)
    if x86 and fp32:
        layers["mkl"] = pack_for_mkl(weight, bias)
    if x86:
        layers["onednn"] = pack_for_onednn(weight, bias)
        layers["onednn, plain weights"] = partial(onednn_linear, weight=weight, bias=bias)
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=288, help="a chunk's at 192x128")
    parser.add_argument("--precision", choices=("exact", "fast"), default="exact")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    reuse_freed_memory()
    dtype, dit = torch.bfloat16 if args.precision == "fast" else torch.float32, DIT_SHAPES["1.3b"]
    flops, seconds = 0, {}
    for outputs, inputs, count in ((dit.dim, dit.dim, 6), (dit.ffn_dim, dit.dim, 1), (dit.dim, dit.ffn_dim, 1)):
        x, weight, bias = (
            torch.randn(shape).to(dtype) for shape in ((args.tokens, inputs), (outputs, inputs), outputs)
        )
        works = {name: partial(layer, x) for name, layer in candidates(weight, bias).items()}
        in_turns(works, 1)
        flops += count * 2 * args.tokens * inputs * outputs
        for name, each in in_turns(works, args.rounds).items():
            seconds[name] = seconds.get(name, 0) + count * each
    ours = fastest_library(torch.cpu.get_capabilities(), dtype)
    print("| Library | GFLOP/s |\n|---|---|")
    for name, total in seconds.items():
        print(f"| {name}{' (ours)' * (name == ours)} | {flops / total / 1e9:.0f} |")
    sys.exit(0 if min(seconds.values()) / seconds[ours] >= GOAL else "\nAnother library is faster on this processor")


if __name__ == "__main__":
    main()
