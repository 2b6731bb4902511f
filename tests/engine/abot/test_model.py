"""ABot-World on one rank in this process. The golden limits are those in tests/golden/README.md."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.abot import IMAGE, VIEWS, Case
from tests.in_process import CONFIG, Rollout, error, latents_only, levels, library_formulas
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.cpu import cpu_kernels
from worldreel.engine.ledger import flops, vae_layout
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.models.key_adapter import KeyAdapter, place_weights
from worldreel.engine.ranks.startup import load_runtime
from worldreel.engine.shapes import Size

TUNED = cpu_kernels(CONFIG, bf16=False)


@torch.no_grad()
def load(model, kernels=TUNED, **options):
    spec = find_model(EngineConfig(model=str(model), **options))
    return load_runtime(CONFIG, spec, torch.device("cpu"), Group(), kernels)


@pytest.mark.parametrize("decoder", [None, "tiny"])
def test_frames_and_latents_without_references(abot_models, decoder):
    case, name = Case("keys"), "tiny_frames" if decoder else "frames"
    rollout = Rollout(load(abot_models[512], decoder=decoder), **case.options)
    for chunk, golden in enumerate(case.tensors["latents"]):
        frames = rollout.step()
        assert error(rollout.latents, golden) < 1e-4
        if chunk == 0:
            assert error(rollout.latents[:, 0], case.tensors["image_latent"]) < 1e-4
        if chunk in (0, 9):
            assert levels(frames, case.tensors[f"{name}_{chunk}"]) <= 1


@pytest.mark.parametrize("name", ["blank", "references"])
def test_latents_with_references(abot_models, name):
    case = Case(name)
    rollout = Rollout(latents_only(load(abot_models[case.reference_size])), **case.options)
    for golden in case.tensors["latents"]:
        rollout.step()
        assert error(rollout.latents, golden) < 1e-4


def test_the_number_types_of_a_gpu(abot_models):
    case, kernels = Case("references"), Kernels(dtype=torch.bfloat16, cache_dtype=torch.bfloat16, fold_text=False)
    runtime = latents_only(load(abot_models[96], kernels))
    runtime.prompts.umt5.float()  # the limit is for the DiT alone
    rollout = Rollout(runtime, **case.options)
    for golden in case.tensors["latents"]:
        rollout.step()
        assert 1e-4 < error(rollout.latents, golden) < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("decoder", [None, "tiny"])
def test_decoders_in_bf16(abot_models, decoder):
    case = Case("keys")
    rollout = Rollout(load(abot_models[512], Kernels(decoder_dtype=torch.bfloat16), decoder=decoder), **case.options)
    difference = rollout.step().astype(float) - case.tensors["tiny_frames_0" if decoder else "frames_0"]
    assert 45 < 10 * np.log10(255**2 / np.square(difference).mean()) < 70


@pytest.mark.slow
def test_a_stream_goes_on_past_latent_frame_1023(abot_models):
    """Chunk n has the keys and the noise of chunk n mod 10."""
    case = Case("references")
    options = case.options | {"actions": case.options["actions"] * 35}
    rollout = Rollout(latents_only(load(abot_models[96])), **options)
    first_noise = rollout.stream.noise.words
    for chunk in range(344):
        if chunk % 10 == 0:
            rollout.stream.resume_noise(first_noise)
        rollout.step()
    assert error(rollout.latents, case.tensors["far_latents"]) < 1e-4


def test_the_key_table_gives_the_golden_tokens(abot_models):
    case, table = Case("keys"), load(abot_models[512]).dit.key_table
    for keys, golden in zip(case.settings["action_probes"], case.tensors["action_tokens"], strict=True):
        number = sum(1 << "wasdijkl".index(key) for key in keys)
        assert error((place_weights(6, 7) @ table[number]).view(6, 7, -1), golden) < 1e-4


@torch.no_grad()
def test_the_key_table_equals_the_adapter_at_every_size():
    """The adapter as it is defined, on a picture of the keys. In narrow frames both edges reach the same token."""
    torch.manual_seed(0)
    adapter = KeyAdapter(dim=6)
    table, block = adapter.tabulate(), adapter.residual_blocks[0]
    for rows, columns in itertools.product((1, 2, 3, 4, 6), repeat=2):
        number = int(torch.randint(256, ()))
        flags = (number >> torch.arange(8) & 1).float()
        picture = flags.repeat_interleave(4)[None, :, None, None].expand(-1, -1, 32 * rows, 32 * columns)
        x = adapter.conv(F.pixel_unshuffle(picture, 16))
        expected = (x + block.conv2(F.relu(block.conv1(x))))[0].flatten(1).T
        assert error(place_weights(rows, columns) @ table[number], expected) < 1e-5


@pytest.mark.parametrize(
    ("decoder", "references", "chunk_frames"), [pytest.param(None, VIEWS, 3, marks=pytest.mark.slow), ("tiny", None, 1)]
)
def test_executed_flops_are_what_torch_counts(abot_models, monkeypatch, decoder, references, chunk_frames):
    monkeypatch.setattr(vae_layout, "WINOGRAD_CHANNELS", 12)  # some of this model's layers
    runtime = load(abot_models[96], decoder=decoder, window=6, chunk_frames=chunk_frames)
    options = {"image": IMAGE, "size": "64x32", "references": references, "actions": "w*9"}
    warm = Rollout(runtime, **options)
    warm.step(), warm.step()  # transforms the weights, once
    rollout = Rollout(runtime, **options)
    for chunk in range(3):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=library_formulas()) as counter:
            rollout.step()
        counted = counter.get_total_flops() - sum(counter.get_flop_counts().get("Umt5", {}).values())
        ours = flops.executed(runtime.spec, Size(64, 32), 1, chunk, rollout.decoded.work, True, cpu=True)
        assert counted == sum(part.flops_per_chunk_all_ranks for part in ours.values())


@pytest.mark.parametrize(("size", "teraflops", "cache_gb"), [(Size(1280, 704), 213, 7.3), (Size(832, 480), 72, 3.5)])
def test_the_full_size_costs_what_its_shapes_imply(size, teraflops, cache_gb):
    config = EngineConfig(model="random:abot-5b", decoder="tiny")
    spec = find_model(config)
    assert round(flops.nominal(spec, size, 1, chunk=9)["dit"].flops_per_chunk_all_ranks / 1e12) == teraflops
    assert cache_gb < plan_memory(spec, config, size, cuda=True).stream / 1e9 < cache_gb + 0.5


def test_the_memory_plan_matches_what_a_stream_holds(abot_models):
    runtime = load(abot_models[512], Kernels(fold_text=False))
    Rollout(runtime, image=IMAGE).step()
    plan = plan_memory(runtime.spec, CONFIG, Size(96, 64), cuda=False)
    assert plan.stream == pytest.approx(sum(tensor.nbytes for tensor in runtime.slots[0].tensors()), rel=0.05)
    held = sum(parameter.nbytes for module in (runtime.dit, runtime.pictures.vae) for parameter in module.parameters())
    assert plan.weights == pytest.approx(held, rel=0.05)
