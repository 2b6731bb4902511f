import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from training import export, loop, recipe, streams, upscaler, vae, walks, world
from training.dit import StreamingDit
from worldreel.engine.checkpoints.find import DEMO, find_model
from worldreel.engine.config import EngineConfig

CPU = torch.device("cpu")


def test_the_real_vae_computes_what_its_flat_stand_in_does():
    torch.manual_seed(0)
    flat = vae.FlatVAE().requires_grad_(False)
    real = vae.inflate(flat, scale=1.0).requires_grad_(False)
    clip = world.render(world.random_scenes(9), walks.random_poses(9), world.PALETTES[:1])[..., 16:48, :32]

    latents = flat.encoder(clip[::4])
    encoded = real.encode(clip.transpose(0, 1)[None]).latent_dist.mode()[0].transpose(0, 1)
    torch.testing.assert_close(encoded, latents, atol=1e-4, rtol=0)

    index, phase = torch.tensor([0, 1, 1, 1, 1, 2, 2, 2, 2]), torch.tensor([-1, 0, 1, 2, 3, 0, 1, 2, 3])
    decoded = real.decode(latents.transpose(0, 1)[None]).sample[0].transpose(0, 1)
    expected = flat.decoder(latents[index - 1], latents[index], phase).clamp(-1, 1)
    torch.testing.assert_close(decoded, expected, atol=1e-4, rtol=0)


def test_a_model_that_is_read_and_written_again_is_unchanged(tmp_path):
    model, autoencoder = export.read_model(DEMO)
    export.export(model.finished(), autoencoder, tmp_path)
    for part in ("transformer", "vae"):
        written, shipped = (load_file(folder / part / export.WEIGHTS) for folder in (tmp_path, DEMO))
        torch.testing.assert_close(written, shipped, atol=0, rtol=0)


def test_a_model_uses_the_upscaler_that_was_trained_for_it_and_keeps_its_fingerprint(tmp_path):
    model = shutil.copytree(DEMO, tmp_path / "model", ignore=shutil.ignore_patterns("upscaler"))
    before = find_model(EngineConfig(model=str(model)))
    upscaler.main(model, tmp_path, length=0.001)
    after = find_model(EngineConfig(model=str(model)))
    assert (before.upscale_factors, after.upscale_factors) == ((1,), (1, 2, 4))
    assert after.fingerprint == before.fingerprint == find_model(EngineConfig()).fingerprint


def train_dit(run, steps):
    torch.manual_seed(0)
    autoencoder, model = vae.FlatVAE(), StreamingDit()
    stage = loop.Stage("dit", steps, rate=0.1, cooldown=0.0, batch=streams.BATCH)
    run.mkdir(exist_ok=True)
    recipe.train_dit(stage, model, autoencoder, run, CPU, compiled=False, window_every=3, own_share=1.0)
    return model.state_dict()


def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BATCH", 2)
    unbroken = train_dit(tmp_path / "a", 3)
    halfway = train_dit(tmp_path / "b", 2)
    resumed = train_dit(tmp_path / "b", 3)
    assert not torch.equal(halfway["dit.head.head.weight"], unbroken["dit.head.head.weight"])
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    receipt = json.loads((tmp_path / "b/dit-receipt.json").read_text())
    assert [run["first_step"] for run in receipt["runs"]] == [0, 2]


def test_the_receipt_keeps_compiling_warm_up_and_checkpoints_apart():
    timings = loop.Timings()
    timings.steps = [{"compute": 60.0}, *[{"compute": 2.0}] * 5, *[{"compute": 0.4, "data_wait": 0.1}] * 9]
    timings.steps.append({"compute": 0.4, "data_wait": 0.1, "checkpoint": 5.0})
    receipt = timings.receipt(batch=8)
    assert (receipt["compile_s"], receipt["warmup_steps"], receipt["measured_steps"]) == (60, 5, 10)
    assert receipt["compute_ms"]["p99"] == pytest.approx(400)
    assert receipt["samples_per_s"] == pytest.approx(8)
    assert receipt["samples_per_s_without_checkpoints"] == pytest.approx(16)
