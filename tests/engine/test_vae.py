"""The streaming VAE against diffusers, which takes a whole clip at once."""

import pytest
import torch
from diffusers import AutoencoderKLWan

from tests.harness import MODEL
from tests.in_process import CONFIG, Case
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.models.vae import Vae, to_bytes
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks.load import load_vae
from worldreel.engine.shapes import VaeShape

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def oracle():
    return AutoencoderKLWan.from_pretrained(MODEL / "vae").float().requires_grad_(False)


def streamed(function, pieces):
    tails = Buffers(CPU)
    states = (VaeState(tails, index == 0, Group(), [], Kernels()) for index in range(len(pieces)))
    return torch.cat([function(piece.contiguous(), state) for piece, state in zip(pieces, states, strict=True)])


@pytest.mark.parametrize("height, width", [(2, 2), (4, 10)])
def test_streamed_decode_equals_whole_decode(oracle, height, width):
    vae = load_vae(find_model(CONFIG), CPU, torch.float32)
    latents = torch.randn(7, height, width, 16, generator=torch.Generator().manual_seed(0))
    whole = oracle.decode((latents * vae.std + vae.mean).movedim(-1, 0)[None]).sample[0].movedim(0, -1)
    assert len(whole) == 25
    torch.testing.assert_close(streamed(vae.decode, latents.split(1)).clamp(-1, 1), whole, atol=1e-4, rtol=0)


def test_streamed_encode_equals_whole_encode(oracle):
    vae = load_vae(find_model(CONFIG), CPU, torch.float32)
    pixels = torch.rand(13, 32, 48, 3, generator=torch.Generator().manual_seed(0)) * 2 - 1
    whole = oracle.encode(pixels.movedim(-1, 0)[None]).latent_dist.mode()[0].movedim(0, -1)
    ours = streamed(vae.encode, pixels.split([1, 4, 4, 4]))
    torch.testing.assert_close(ours * vae.std + vae.mean, whole, atol=1e-4, rtol=0)


def test_bf16_decode():
    golden = Case("path").tensors
    latents = torch.from_numpy(golden["latents"][:2]).movedim(1, -1).flatten(0, 1)
    frames = to_bytes(streamed(load_vae(find_model(CONFIG), CPU, torch.bfloat16).decode, latents.split(1)))[9:]
    squared = (frames.float() - torch.from_numpy(golden["frames_1"])).square().mean()
    assert 10 * torch.log10(255**2 / squared) > 42


def test_the_full_size_vae_has_diffusers_tensors():
    with torch.device("meta"):
        ours, theirs = Vae(VaeShape()).state_dict(), AutoencoderKLWan().state_dict()
    assert {name: tensor.shape for name, tensor in ours.items()} == {name: t.shape for name, t in theirs.items()}
