"""Time a steady chunk in our decoder and in diffusers', with the same weights, and in a tiny decoder with random ones.

    python benchmarks/decoder.py [--size 192x128]

On a GPU all three run in TF32. It prints one line of JSON.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from stopwatch import median_ms
from torch import Tensor

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.sizes import vae_config
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.tiny_decoder import TinyFile
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.kernels.vae import VaeKernels
from worldreel.engine.ledger.flops import nominal
from worldreel.engine.ledger.peaks import device_peaks, mfu
from worldreel.engine.models.tiny_decoder import TinyDecoder
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks.joining import take_device
from worldreel.engine.ranks.load import load_vae, random_weights
from worldreel.engine.shapes import Size


def steady_decoders(
    spec: ModelSpec, size: Size, device: torch.device, kernels: VaeKernels, bf16: VaeKernels | None = None
) -> dict[str, Callable[[], Tensor]]:
    """Each decodes one more latent frame of a stream that is under way. `bf16` adds our decoder in that type."""
    vae, shape = load_vae(spec, device, torch.float32), spec.vae
    theirs = AutoencoderKLWan.from_config(vae_config(shape), num_res_blocks=shape.res_blocks)
    theirs.decoder.load_state_dict(vae.decoder.state_dict())
    theirs.post_quant_conv.load_state_dict(vae.post_quant_conv.state_dict())
    theirs.to(device).eval().clear_cache()
    tiny = TinyDecoder(TinyFile(None, "normalised"), shape)
    tiny.fill(random_weights(tiny, device))
    grid = spec.grid(size)
    latent, tails = torch.randn(1, grid.rows, grid.columns, shape.latents.channels, device=device), Buffers(device)

    def ours(
        decode: Callable[[Tensor, VaeState], Tensor], first: bool = False, kernels: VaeKernels = kernels
    ) -> Tensor:
        return decode(latent, VaeState(tails, first, Group(), [grid.columns], kernels))

    def diffusers(first: bool = False) -> Tensor:
        """The body of its own loop, with its history kept from one call to the next."""
        x = theirs.post_quant_conv((latent * vae.std + vae.mean).movedim(-1, 0)[None].contiguous())
        x = theirs.decoder(x, feat_cache=theirs._feat_map, feat_idx=[0], first_chunk=first)
        return unpatchify(x, shape.fold)[0].movedim(0, -1)

    decoders = {"ours": partial(ours, vae.decode), "diffusers": diffusers, "tiny": partial(ours, tiny)}
    if bf16:
        decoders["bf16"] = partial(ours, load_vae(spec, device, torch.bfloat16).decode, kernels=bf16)
    for decode in decoders.values():
        decode(first=True)
    got, wanted, *_ = (decode() for decode in decoders.values())
    if not (error := float((got - wanted).norm() / wanted.norm())) < 1e-2:
        raise SystemExit(f"the decoders differ by {error:.2g}, so their times do not compare")
    return decoders


@torch.no_grad()
def time_decoders(config: EngineConfig, repeats: int) -> dict:
    spec, size, device = find_model(config), config.largest, take_device(config, 0, 1)
    kernels = choose_kernels(config, spec, device)
    torch.backends.cudnn.benchmark = True
    times = {}
    for name, decode in steady_decoders(spec, size, device, kernels.vae).items():
        work = cuda_recorder()(decode) if kernels.graphs and name != "diffusers" else decode
        times[f"{name}_ms"] = spec.preset.chunk_frames * median_ms(work, device, repeats)
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    flops = nominal(spec, size, 1, chunk=1)["vae"].flops_per_chunk_all_ranks
    return {
        "device": card,
        **times,
        "nominal_mfu": mfu(flops, times["ours_ms"], 1, device_peaks(card, None).get("tf32")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="random:14b")
    parser.add_argument("--size", default="832x480", dest="max_size")
    parser.add_argument("--repeats", type=int, default=5)
    options = vars(parser.parse_args())
    repeats = options.pop("repeats")
    print(json.dumps(time_decoders(EngineConfig.checked(attention="sdpa", **options), repeats)))


if __name__ == "__main__":
    main()
