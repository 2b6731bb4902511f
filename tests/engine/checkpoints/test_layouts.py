"""The golden checkpoint, rewritten into each published layout, gives the golden frames."""

import functools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from tests.engine.checkpoints.models import (
    CHECKPOINT,
    GOLDEN,
    INDEX,
    ORIGINAL_CONFIG,
    UMT5,
    VAE,
    find,
    golden,
    manifest,
    text_to_video_dit,
    write_original,
    write_self_forcing,
    write_shards,
)
from worldreel.cli import app
from worldreel.engine import presets
from worldreel.engine.checkpoints import names, sizes
from worldreel.engine.checkpoints.files import open_checkpoint
from worldreel.engine.device.group import Group
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import scaled_intrinsics
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Open
from worldreel.engine.models.dit import Dit, from_patches
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.load import check, load_dit, load_umt5, load_vae
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.shapes import DIT_SHAPES, UMT5_XXL, Size, VaeShape


def load(spec):
    modules = (loader(spec, torch.device("cpu"), torch.float32) for loader in (load_dit, load_vae, load_umt5))
    return Runtime(spec, *modules, Group(), Kernels())


@torch.no_grad()
def roll_out(spec, case, chunks):
    """Each chunk's latents and frames, from a golden case's inputs."""
    settings, tensors = json.loads((GOLDEN / case / "case.json").read_text()), np.load(GOLDEN / case / "tensors.npz")
    intrinsics = scaled_intrinsics(np.load(GOLDEN / case / "intrinsics.npy")[0], Size(96, 64))
    image = torch.from_numpy(np.load(GOLDEN / "path/tensors.npz")["image"]) if spec.dit.takes_image else None
    runtime, frames = load(spec), spec.preset.chunk_frames
    runtime.open(
        Open(slot=0, size=Size(96, 64), seed=settings["seed"], intrinsics=intrinsics, preset=spec.preset), image
    )
    results = []
    for chunk, motions in enumerate(tensors["relative_poses"][: chunks * frames].reshape(chunks, frames, 16).tolist()):
        prompt = None if chunk else read_prompt(spec, settings["prompts"][0]).ids
        pixels = torch.from_numpy(run_chunk(runtime, 0, [*map(tuple, motions)], prompt).frames)
        clean = runtime.workspace.get("clean", (frames * 24, 64))
        results.append((from_patches(clean.view(frames, 24, 64), 4).clone(), pixels))
    return results, tensors


def error(got, expected):
    return float((got - torch.as_tensor(expected)).norm() / torch.as_tensor(expected).norm())


def assert_golden(spec, case="path"):
    results, tensors = roll_out(spec, case, chunks=2)
    for chunk, (latents, _) in enumerate(results):
        assert error(latents, tensors["latents"][chunk]) < 1e-4
    assert np.abs(results[0][1].numpy().astype(int) - tensors["frames_0"]).max() <= 1


@functools.cache
def weights_of(spec):
    return [loader(spec, torch.device("cpu"), torch.float32).state_dict() for loader in (load_dit, load_vae, load_umt5)]


def assert_is_golden(spec):
    """The same shapes, preset and weights, and so the same frames."""
    expected = find(CHECKPOINT)
    assert (spec.dit, spec.vae, spec.umt5, spec.preset) == (expected.dit, expected.vae, expected.umt5, expected.preset)
    for got, wanted in zip(weights_of(spec), weights_of(expected), strict=True):
        assert got.keys() == wanted.keys() and all(torch.equal(got[name], wanted[name]) for name in wanted)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_original(tmp_path_factory.mktemp("original"))


def test_the_original_layout(original):
    assert find(original).preset == find(CHECKPOINT).preset == presets.named("default")
    assert_golden(find(original))


def test_a_dit_with_no_config(tmp_path, original):
    folder = write_shards(tmp_path, "model", golden("transformer"))
    assert_is_golden(find(folder, base_model=original))
    assert find(folder, base_model=CHECKPOINT).dit == find(CHECKPOINT).dit


def test_v1_has_the_same_weights_and_its_own_schedule(tmp_path, original):
    root = write_shards(tmp_path / "renamed", "diffusion_pytorch_model", golden("transformer"), ORIGINAL_CONFIG)
    diffusers = shutil.copytree(CHECKPOINT, tmp_path / "models--robbyant--lingbot-world-fast-diffusers/snapshots/0a")
    for model, base in [(root, original), (diffusers, None)]:
        preset = find(model, base_model=base).preset
        assert preset.sigmas == pytest.approx([1, 0.9786625, 0.9471821, 0.8254050], abs=1e-7)
        assert (preset.timesteps, preset.renoise) == (tuple(1000 * s for s in preset.sigmas), preset.sigmas[1:])
        assert_is_golden(find(model, base_model=base, preset="default"))


def test_the_launch_preset_gives_its_golden_frames():
    assert_golden(find(CHECKPOINT, preset="launch-14b"), "chunk4")


@pytest.mark.parametrize("name", ["launch-14b", "launch-1.3b"])
def test_the_launch_presets_follow_from_the_authors_table(name):
    preset = presets.named(name)
    points = np.linspace(0.999, 0, 1001)[:-1]
    table = preset.shift * points / (1 + (preset.shift - 1) * points)
    assert list(preset.timesteps) == [int(1000 * sigma) for sigma in table[::250]]
    for sigma, timestep in zip(preset.sigmas + preset.renoise, preset.timesteps + preset.timesteps[1:], strict=True):
        assert np.abs(table - sigma).min() < 2e-7 and int(1000 * sigma) == timestep


def test_options_amend_a_preset():
    assert find(CHECKPOINT, preset="diffusers").preset.sink == 9
    preset = find(CHECKPOINT, preset="v1", shift=1, sink=3).preset
    assert (preset.sigmas, preset.sink, preset.window) == (pytest.approx([1, 0.821, 0.642, 0.321]), 3, 21)
    with pytest.raises(InputError, match=r"shift: .*fixed table"):
        find(CHECKPOINT, preset="launch-14b", shift=5)
    with pytest.raises(InputError, match="preset: 'fast' is not one of default"):
        find(CHECKPOINT, preset="fast")


@pytest.mark.slow
def test_text_to_video_agrees_with_diffusers_on_a_first_chunk(tmp_path, original):
    from diffusers import WanTransformer3DModel
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    spec = find(write_self_forcing(tmp_path / "self_forcing_dmd.pt"), base_model=original)
    assert (spec.dit.camera, spec.dit.takes_image, spec.preset.sink, spec.preset.window) == (False, False, 0, 21)
    [(latents, _)], tensors = roll_out(spec, "path", chunks=1)

    oracle = WanTransformer3DModel(num_attention_heads=4, attention_head_dim=32, text_dim=32, ffn_dim=256, num_layers=2)
    oracle.load_state_dict(convert_wan_transformer_to_diffusers(text_to_video_dit()))
    text, (x, *draws) = torch.from_numpy(tensors["text"][:1]), torch.from_numpy(tensors["noise"][0])
    with torch.no_grad():
        for sigma, following, noise in zip(
            [1, 15 / 16, 5 / 6, 5 / 8], [15 / 16, 5 / 6, 5 / 8, 0], [*draws, 0], strict=True
        ):
            x = x - sigma * oracle(x[None], torch.tensor([1000.0 * sigma]), text).sample[0]
            x = (1 - following) * x + following * noise
    assert error(latents, x) < 1e-4


@pytest.mark.slow
def test_text_to_video_needs_no_image_and_refuses_camera_input(tmp_path, original):
    model, out = write_self_forcing(tmp_path / "self_forcing_dmd.pt"), tmp_path / "out.npy"
    command = ["generate", "--model", model, "--base-model", original, "--prompt", "a lake", "--size", "32x32"]
    command = [*map(str, [*command, "--frames", 21, "--data-dir", tmp_path, "--out", out])]
    refusal = CliRunner().invoke(app, [*command, "--actions", "w*6"]).exception
    assert isinstance(refusal, InputError) and "camera" in str(refusal) and not out.exists()
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    assert np.load(out).shape == (21, 32, 32, 3) and np.load(out).std() > 0


def test_an_unknown_text_to_video_model_needs_a_preset(tmp_path, original):
    save_file(text_to_video_dit(), tmp_path / "mine.safetensors")
    with pytest.raises(InputError, match=r"preset: .*choose self-forcing"):
        find(tmp_path / "mine.safetensors", base_model=original)
    assert not find(tmp_path / "mine.safetensors", base_model=original, preset="self-forcing").dit.camera


@pytest.mark.parametrize(
    ("file", "repository", "name"),
    [
        ("autoregressive_checkpoint/model.pt", "tianweiy/CausVid", "CausVid"),
        ("models/longlive_base.pt", "owner/LongLive-1.3B", "LongLive"),
        ("krea-realtime-video-14b.safetensors", "krea/krea-realtime-video", "Krea Realtime"),
    ],
)
def test_other_algorithms_are_refused_by_name(hub, tmp_path, file, repository, name):
    for model in (write_self_forcing(tmp_path / "renamed" / file), tmp_path / "renamed", repository):
        with pytest.raises(InputError, match=f"model: {name} is not supported"):
            find(model)
    assert not hub.requests


def full_size(tmp_path, shapes):
    one = torch.zeros(())
    torch.save({name: one.expand(shape) for name, shape in shapes.items()}, tmp_path / "a.pth")
    return open_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize("size", ["14b", "1.3b"])
def test_full_size_dits_are_measured_and_fit(tmp_path, size):
    tensors = names.dit_tensors(full_size(tmp_path, manifest(f"transformer_{size}")))
    assert sizes.dit_shape(sizes.measure_dit(tensors, {}, sizes.WAN_HEAD_DIM)) == DIT_SHAPES[size]
    with torch.device("meta"):
        check(tensors, Dit(DIT_SHAPES[size]), "DiT")
    last = f"blocks.{DIT_SHAPES[size].layers - 1}."
    shortened = {name: tensor for name, tensor in tensors.items() if not name.startswith(last)}
    assert sizes.measure_dit(shortened, {}, sizes.WAN_HEAD_DIM)["num_layers"] == DIT_SHAPES[size].layers


@pytest.mark.parametrize(
    ("part", "rename", "measure", "expected"),
    [
        ("vae", names.vae_tensors, sizes.measure_vae, VaeShape()),
        ("text_encoder", names.umt5_tensors, sizes.measure_umt5, UMT5_XXL),
    ],
)
def test_full_size_original_parts_are_renamed_and_measured(tmp_path, part, rename, measure, expected):
    entries = manifest(f"{part}_original")
    tensors = rename(full_size(tmp_path, {name: entry["shape"] for name, entry in entries.items()}))
    assert {tensor.name: ours for ours, tensor in tensors.items()} == {n: e["diffusers"] for n, e in entries.items()}
    assert measure(tensors) == expected


@pytest.mark.parametrize(
    ("file", "name", "value", "message"),
    [
        ("dit.pt", "blocks.1.cam_scale_layer.bias", None, "is missing"),
        ("dit.pt", "patch_embedding.weight", None, "is missing"),
        ("dit.pt", "blocks.2.norm3.bias", torch.ones(128), "is extra"),
        ("dit.pt", "head.head.weight", torch.ones(128, 64), r"has shape \[128, 64\], not \[64, 128\]"),
        ("dit.pt", "blocks.0.ffn.0.weight", torch.ones(255, 128), "has shape"),
        ("dit.pt", "blocks.0.self_attn.q.weight", torch.ones(64, 128), "has shape"),
        ("dit.pt", "head.head.bias", torch.ones(64, dtype=torch.int8), "is int8"),
        (VAE, "decoder.upsamples.1.residual.2.weight", torch.ones(3), "has shape"),
        (UMT5, "blocks.0.attn.q.bias", torch.ones(32), "is extra"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, original, file, name, value, message):
    folder = shutil.copytree(original, tmp_path / "model")
    torch.save(golden("transformer"), folder / "dit.pt")
    tensors = torch.load(folder / file) | {name: value}
    torch.save({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / file)
    with pytest.raises(InputError, match=f"^model: .*tensor {name} {message}[^;]*$"):
        load(find(folder / "dit.pt"))


def test_incomplete_folders(tmp_path, original):
    with pytest.raises(InputError, match="model: cannot find the DiT"):
        find(tmp_path)
    with pytest.raises(InputError, match=r"base_model: .* has no VAE, text encoder or tokenizer"):
        find(original, base_model=tmp_path)
    folder = shutil.copytree(original, tmp_path / "model")
    (folder / "google/umt5-xxl/tokenizer.json").write_text("{")
    with pytest.raises(InputError, match=r"cannot read .*tokenizer\.json"):
        find(folder)
    (folder / VAE).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="Git LFS pointer"):
        find(folder)
    (folder / VAE).unlink()
    with pytest.raises(InputError, match=r"model: .* has no VAE \(vae/ or Wan2\.1_VAE\.pth\)"):
        find(folder)


def downloaded(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/snapshots/**/*") if path.is_file()}


def test_from_the_hub_only_the_needed_files_are_downloaded(hub, tmp_path, original, monkeypatch):
    name = "robbyant/lingbot-world-v2-1.3b-causal-fast"
    small = write_shards(hub.root / name, "model", golden("transformer"))
    shutil.copytree(original, hub.root / "robbyant/lingbot-world-v2-14b-causal-fast")

    assert find(name, weights=False).dit == find(CHECKPOINT).dit
    assert downloaded(tmp_path) == {"config.json", "model.safetensors.index.json"}
    assert hub.sent < 300_000
    spec = find(name)
    assert downloaded(tmp_path) == {path.name for path in small.iterdir()} | {
        "config.json",
        "tokenizer.json",
        VAE,
        UMT5,
    }
    assert "non-commercial" in spec.description
    assert_is_golden(spec)
    with pytest.raises(InputError, match="model: 'owner/typo' is not a folder, and could not be fetched"):
        find("owner/typo")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert find(name) == spec and not hub.requests


def test_self_forcing_from_the_hub(hub, tmp_path, original):
    for file in ("self_forcing_dmd.pt", "ode_init.pt"):
        write_self_forcing(hub.root / "gdhe17/Self-Forcing/checkpoints" / file)
    wan = shutil.copytree(original, hub.root / "Wan-AI/Wan2.1-T2V-1.3B", ignore=shutil.ignore_patterns("transformers"))
    write_shards(wan, "diffusion_pytorch_model", text_to_video_dit(), ORIGINAL_CONFIG | {"in_dim": 16})
    with pytest.raises(InputError, match=r"Wan 2\.1 itself is not causal"):
        find("Wan-AI/Wan2.1-T2V-1.3B")
    assert find("gdhe17/Self-Forcing").preset == presets.named("self-forcing")
    assert downloaded(tmp_path) - {INDEX} == {"self_forcing_dmd.pt", "config.json", "tokenizer.json", VAE, UMT5}


def test_finding_a_model_does_not_import_torch(original):
    code = "from worldreel.engine.checkpoints.find import *; import sys; find_model(EngineConfig(model=sys.argv[1]))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", original], check=True)
