"""Time our streaming decoder and diffusers' on one steady chunk, with the same weights, in TF32 on a GPU.

python benchmarks/decoder.py
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.ledger.flops import nominal
from worldreel.engine.ledger.peaks import device_peaks, mfu
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks.load import load_vae
from worldreel.engine.ranks.startup import choose_kernels, take_device


def median_ms(work: Callable[[], object], cuda: bool, repeats: int = 5) -> float:
    wait, times = torch.cuda.synchronize if cuda else lambda: None, []
    for _ in range(repeats):
        wait()
        started = time.perf_counter()
        work()
        wait()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


@torch.no_grad()
def time_decoders(config: EngineConfig) -> dict:
    spec, size, device = find_model(config), config.largest, take_device(config, 0, 1)
    cuda, kernels, shape = device.type == "cuda", choose_kernels(config, device), spec.vae
    torch.backends.cudnn.benchmark = True
    ours, tails = load_vae(spec, device, torch.float32), Buffers(device)
    theirs = AutoencoderKLWan(
        base_dim=shape.encoder_stem,
        decoder_base_dim=shape.decoder_widths[-1],
        dim_mult=[width // shape.encoder_stem for width in shape.encoder_widths],
        num_res_blocks=shape.res_blocks,
    )
    theirs.load_state_dict(ours.state_dict())
    theirs.to(device).eval().clear_cache()
    latents = torch.randn(spec.preset.chunk_frames, 1, size.height // 8, size.width // 8, 16, device=device)

    def decode_ours(first: bool = False) -> Tensor:
        for index, latent in enumerate(latents):
            pixels = ours.decode(latent, VaeState(tails, first and not index, Group(), [], kernels.vae))
        return pixels

    def decode_theirs(first: bool = False) -> Tensor:
        """diffusers' own loop, with its history kept from one chunk to the next."""
        for index, latent in enumerate(latents):
            x = theirs.post_quant_conv((latent * ours.std + ours.mean).movedim(-1, 0)[None].contiguous())
            pixels = theirs.decoder(x, feat_cache=theirs._feat_map, feat_idx=[0], first_chunk=first and not index)
        return pixels[0].movedim(0, -1)

    decode_ours(first=True)
    decode_theirs(first=True)
    got, wanted = decode_ours(), decode_theirs()
    error = float((got - wanted).norm() / wanted.norm())
    if not error < 1e-2:
        raise SystemExit(f"the decoders differ by {error:.2g}, so their times do not compare")
    theirs_ms = median_ms(decode_theirs, cuda)
    ours_ms = median_ms(cuda_recorder()(decode_ours) if kernels.graphs else decode_ours, cuda)
    name = torch.cuda.get_device_name() if cuda else "CPU"
    flops = nominal(spec, size, 1, chunk=1)["vae"].flops_per_chunk_all_ranks
    use = mfu(flops, ours_ms, 1, device_peaks(name, None).get("tf32"))
    return {"device": name, "ours_ms": ours_ms, "diffusers_ms": theirs_ms, "mfu": use, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random:14b")
    parser.add_argument("--size", default="832x480", dest="max_size")
    print(json.dumps(time_decoders(EngineConfig.checked(**vars(parser.parse_args())))))


if __name__ == "__main__":
    main()
