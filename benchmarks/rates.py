"""What one card sustains at a model's shapes: the rates that the cost model assumes. It prints one line of JSON.

python benchmarks/rates.py
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from timeit import timeit

import torch
import torch.nn.functional as F
from stopwatch import median_ms

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.kernels import fp8
from worldreel.engine.ledger.vae_layout import decoder_convs
from worldreel.engine.ranks.joining import take_device

SUSTAINED_MS = 300  # long enough for the card's power limit to bite


@torch.no_grad()
def measure(config: EngineConfig) -> dict[str, float]:
    spec, size, device = find_model(config), config.largest, take_device(config, 0, 1)
    cuda, noise, rates = device.type == "cuda", partial(torch.randn, device=device), {}
    torch.backends.cudnn.benchmark = True

    def add(name: str, amount: int, work: Callable[[], object]) -> None:
        calls = max(1, round(SUSTAINED_MS / median_ms(work, device, 3)))
        ms = median_ms(lambda: timeit(work, number=calls), device, 1)
        rates[name] = float(f"{amount * calls / ms / 1e9:.3g}")

    for ranks in (1, 4):
        rows, width, hidden = spec.preset.chunk_frames * spec.grid(size).tokens // ranks, spec.dit.dim, spec.dit.ffn_dim
        x, weight, bias = (noise(shape).bfloat16() for shape in ((rows, width), (hidden, width), hidden))
        add(f"BF16 matmul, {rows} rows, TFLOP/s", 2 * rows * width * hidden, partial(F.linear, x, weight, bias))
        if cuda and torch.cuda.get_device_capability() >= (8, 9):
            matmul = partial(fp8.scaled_matmul_cuda, *fp8.quantise_rows(x), *fp8.quantise_rows(weight), bias)
            add(f"FP8 matmul, {rows} rows, TFLOP/s", 2 * rows * width * hidden, matmul)
    for conv in dict.fromkeys(decoder_convs(spec.vae)):
        if conv.volume == 27 and conv.frames > 1 and conv.inputs == conv.outputs:
            window = 1, conv.inputs, 2 + conv.frames, conv.scale * size.height // 8, conv.scale * size.width // 8
            for name, dtype in (("TF32", torch.float32), ("BF16", torch.bfloat16)):
                shapes = window, (conv.outputs, conv.inputs, 3, 3, 3)
                x, weight = (noise(shape).to(dtype, memory_format=torch.channels_last_3d) for shape in shapes)
                convolve = partial(F.conv3d, x, weight, padding=(0, 1, 1))
                add(f"{name} convolution, {conv.inputs} channels, TFLOP/s", conv.flops * size.area // 64, convolve)
    add("Memory, TB/s", 2 * x.nbytes, x.neg_)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random:14b")
    parser.add_argument("--size", default="832x480", dest="max_size")
    print(json.dumps(measure(EngineConfig.checked(**vars(parser.parse_args())))))


if __name__ == "__main__":
    main()
