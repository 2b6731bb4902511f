"""The streaming VAE against diffusers, which takes a whole clip at once."""

from dataclasses import replace

import pytest
import torch

from tests.harness import MODEL
from tests.in_process import CONFIG, Case, error
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.inputs.walk import decode_depth
from worldreel.engine.kernels.vae import VaeKernels
from worldreel.engine.ledger import vae_layout
from worldreel.engine.models import vae_layers
from worldreel.engine.models.vae import Vae, to_bytes
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.ranks.load import load_vae
from worldreel.engine.shapes import VaeShape

CPU, PLAIN = torch.device("cpu"), VaeKernels()


@pytest.fixture(scope="module")
def oracle():
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan.from_pretrained(MODEL / "vae").float().requires_grad_(False)


@pytest.fixture(scope="module")
def vae():
    return load_vae(find_model(CONFIG), CPU, torch.float32)


@pytest.fixture(params=[(), ("late_bias", "encode_singly"), ("winograd", "skip_zero_history")], ids=str)
def kernels(request, monkeypatch):
    monkeypatch.setattr(vae_layout, "WINOGRAD_CHANNELS", 1)  # the tiny model's layers are narrow
    return VaeKernels(**dict.fromkeys(request.param, True))


def streamed(function, pieces, kernels=PLAIN, tails=None):
    """From the start of a stream, or else from what `tails` holds."""
    starts, tails = tails is None, tails or Buffers(CPU)
    states = (VaeState(tails, starts and index == 0, Group(), [], kernels) for index in range(len(pieces)))
    return torch.cat([function(piece.contiguous(), state) for piece, state in zip(pieces, states, strict=True)])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("height, width", [(2, 2), (3, 5)])
def test_streamed_decode_equals_whole_decode(oracle, vae, kernels, height, width):
    latents = noise(5, height, width, 16)
    whole = oracle.decode((latents * vae.std + vae.mean).movedim(-1, 0)[None]).sample[0].movedim(0, -1)
    assert len(whole) == 17
    torch.testing.assert_close(streamed(vae.decode, latents.split(1), kernels).clamp(-1, 1), whole, atol=1e-4, rtol=0)


def test_streamed_encode_equals_whole_encode(oracle, vae, kernels):
    pixels = noise(13, 32, 48, 3).tanh()
    whole = oracle.encode(pixels.movedim(-1, 0)[None]).latent_dist.mode()[0].movedim(0, -1)
    ours = streamed(vae.encode, pixels.split([1, 4, 4, 4]), kernels)
    torch.testing.assert_close(ours * vae.std + vae.mean, whole, atol=1e-4, rtol=0)


class WatchedBuffers(Buffers):
    def __init__(self):
        super().__init__(CPU)
        self.given = []

    def get(self, *arguments, **options):
        self.given.append(super().get(*arguments, **options))
        return self.given[-1]


def test_a_restore_rebuilds_the_history_to_the_bit_over_nan(vae, monkeypatch):
    monkeypatch.setattr(vae_layout, "WINOGRAD_CHANNELS", 1)
    spec, kernels = find_model(CONFIG), VaeKernels(winograd=True, half_history=True)
    depth = decode_depth(spec, replace(spec.preset, chunk_frames=1))
    latents, tails = noise(depth + 4, 1, 2, 16).split(1), WatchedBuffers()
    vae.decode(latents[0], VaeState(tails, True, Group(), [], kernels))
    unbroken = streamed(vae.decode, latents[1:], kernels, tails)
    for history in tails.given:
        history.fill_(torch.nan)
    restored = streamed(vae.decode, latents[-depth - 1 :], kernels, tails)
    assert restored[:4].isnan().all()
    assert torch.equal(restored[-4:], unbroken[-4:])


def test_half_history_changes_nothing_that_tf32_reads(vae, monkeypatch):
    """With each convolution's input rounded to TF32, as tensor cores do, both kinds of history are as near to fp32."""
    latents = noise(4, 2, 2, 16).split(1)
    exact, convolve = streamed(vae.decode, latents), vae_layers.convolve

    def tf32(x):
        return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    monkeypatch.setattr(vae_layers, "convolve", lambda x, *rest: convolve(tf32(x), *rest))
    full, half = (streamed(vae.decode, latents, VaeKernels(half_history=half)) for half in (False, True))
    assert error(half, exact) == pytest.approx(error(full, exact), rel=0.1)


def test_bf16_decode():
    """A corner of the golden latents: BF16 is very slow on a CPU without instructions for it."""
    vaes = (load_vae(find_model(CONFIG), CPU, dtype) for dtype in (torch.float32, torch.bfloat16))
    latents = torch.from_numpy(Case("path").tensors["latents"][:2]).movedim(1, -1).flatten(0, 1)[:4, :2, :3]
    exact, rounded = (to_bytes(streamed(one.decode, latents.split(1), VaeKernels(late_bias=True))) for one in vaes)
    assert 10 * torch.log10(255**2 / (rounded.float() - exact).square().mean()) > 42


def test_the_full_size_vae_has_diffusers_tensors():
    from diffusers import AutoencoderKLWan

    with torch.device("meta"):
        ours, theirs = Vae(VaeShape()).state_dict(), AutoencoderKLWan().state_dict()
    assert {name: tensor.shape for name, tensor in ours.items()} == {name: t.shape for name, t in theirs.items()}
