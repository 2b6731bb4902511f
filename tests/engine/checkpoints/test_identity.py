"""A model is the same model however it is pointed at or stored, and what is not a model is called what it is."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.checkpoints.models import (
    CHECKPOINT,
    INDEX,
    ORIGINAL_CONFIG,
    find,
    golden,
    write_shards,
)
from worldreel.engine import presets
from worldreel.engine.checkpoints.files import open_checkpoint, sources
from worldreel.engine.errors import InputError
from worldreel.engine.ranks.load import load_dit
from worldreel.tools.weights.extract import extract

DIT = golden("transformer")
SHARD = "diffusion_pytorch_model-00002-of-00002.safetensors"
LAYER = "blocks.0.ffn.0"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def write_dit(folder):
    return write_shards(folder, "diffusion_pytorch_model", DIT, ORIGINAL_CONFIG)


def find_file(tmp_path, tensors, metadata=None):
    save_file(tensors, tmp_path / "a.safetensors", metadata)
    return find(tmp_path / "a.safetensors", base_model=CHECKPOINT)


def as_json(**values):
    return torch.tensor(list(json.dumps(values).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("repository", "preset"), [("lingbot-world-fast-diffusers", "v1"), ("lingbot-world-v2-14b-causal-fast", "default")]
)
def test_a_model_keeps_its_identity_however_it_is_pointed_at(tmp_path, monkeypatch, caplog, repository, preset):
    root = shutil.copytree(CHECKPOINT, tmp_path / f"models--robbyant--{repository}/snapshots/0a")
    (root / "worldreel.json").write_text('{"version": 1, "prompt": "its own"}')
    (tmp_path / "link").symlink_to(root)
    monkeypatch.chdir(root / "transformer")
    inside = ["", "model_index.json", "transformer/", "transformer/config.json", f"transformer/{INDEX}"]
    for model in (*(root / name for name in inside), tmp_path / "link", ".", "..", SHARD):
        spec = find(model)
        assert (spec.preset, spec.default_prompt) == (presets.named(preset), "its own")
        assert "LingBot-World" in spec.description and spec.fingerprint == find(CHECKPOINT).fingerprint
    assert not caplog.records


@pytest.mark.parametrize(
    ("model", "dit"),
    [
        ("lingbot-world-base-cam", "low_noise_model"),
        ("renamed", "low_noise_model"),
        ("renamed/high_noise_model", "."),
        ("renamed/transformer_causal", "."),
        ("LingBot_World_Base_Act_fp8", "."),
        ("lingbot-world-v2-14b-causal-pretrain/transformers", "."),
        ("models--robbyant--lingbot-world-v2-14b-bid/snapshots/0a", "transformers"),
    ],
)
def test_undistilled_models_are_refused_by_name(tmp_path, model, dit):
    folder = write_dit(tmp_path / model / dit)
    for name in (tmp_path / model, folder, folder / INDEX, "robbyant/lingbot-world-base-cam@main"):
        with pytest.raises(InputError, match=r"model: An undistilled .* not supported: .*guided steps"):
            find(name, base_model=CHECKPOINT, preset="default")


def test_the_public_name_is_never_a_path(tmp_path):
    cached = shutil.copytree(CHECKPOINT, tmp_path / "models--owner--model/snapshots/0a")
    named = {CHECKPOINT: "checkpoint", CHECKPOINT / "transformer" / SHARD: "checkpoint", cached: "owner/model"}
    for source, name in (named | {"demo": "demo", "random:14b": "random:14b"}).items():
        spec = find(source)
        assert spec.name == name and spec.answers_to(name) and spec.answers_to(str(source))
        assert not spec.answers_to("another")
    assert find_file(tmp_path, DIT).name == "a.safetensors"


def test_a_fast_model_inside_the_base_models_folder_is_itself(tmp_path):
    folder = write_dit(tmp_path / "lingbot-world-base-cam/lingbot_world_fast")
    assert find(folder, base_model=CHECKPOINT).preset == presets.named("v1")


@pytest.mark.parametrize(("folder", "guess"), [("renamed", "v1"), ("renamed/transformers", "default")])
def test_a_guessed_preset_says_so(tmp_path, caplog, folder, guess):
    find(write_dit(tmp_path / folder), base_model=CHECKPOINT, preset=guess)
    assert not caplog.records
    assert find(tmp_path / folder, base_model=CHECKPOINT).preset == presets.named(guess)
    assert f"the preset {guess!r} is a guess" in caplog.text


def test_the_fingerprint_survives_storage_but_not_training(tmp_path):
    expected = find(CHECKPOINT).fingerprint
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
        assert find_file(tmp_path, {name: tensor.to(dtype) for name, tensor in DIT.items()}).fingerprint == expected
    strided = {f"model.{name}": tensor.transpose(0, -1).contiguous().transpose(0, -1) for name, tensor in DIT.items()}
    torch.save({"generator": strided}, tmp_path / "a.pt")
    assert find(tmp_path / "a.pt", base_model=CHECKPOINT).fingerprint == expected

    weight = DIT[f"{LAYER}.weight"]
    nudge = 0.01 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    others = [find_file(tmp_path, DIT | {f"{LAYER}.weight": weight + nudge}), find("demo"), find("random:14b")]
    assert len({expected, *(spec.fingerprint for spec in others)}) == 4


@pytest.mark.parametrize(
    ("dtype", "scale_name", "by_row", "marks", "metadata"),
    [
        (torch.float8_e4m3fn, "scale_weight", False, {"scaled_fp8": torch.zeros(2)}, None),
        (torch.float8_e5m2, "weight_scale", False, {f"{LAYER}.comfy_quant": as_json(format="float8_e5m2")}, None),
        (torch.float8_e4m3fn, "weight_scale", False, {}, {"layers": {LAYER: {"format": "float8_e4m3fn"}}}),
        (torch.float8_e4m3fn, "weight_scale", True, {f"{LAYER}.input_scale": torch.ones(())}, None),
        (torch.int8, "weight_scale", True, {}, None),
    ],
    ids=["older ComfyUI", "marker", "header", "LightX2V", "INT8"],
)
def test_scaled_weights_load_as_what_they_stand_for(tmp_path, monkeypatch, dtype, scale_name, by_row, marks, metadata):
    stored, meant = dict(DIT), dict(DIT)
    for layer in (LAYER, "blocks.1.self_attn.k"):
        weight = DIT[f"{layer}.weight"]
        scale = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / 127
        stored |= {f"{layer}.weight": (small := (weight / scale).to(dtype)), f"{layer}.{scale_name}": scale}
        meant[f"{layer}.weight"] = small.float() * scale
    expected = load_dit(find_file(tmp_path, meant), torch.device("cpu"), torch.float32).state_dict()

    monkeypatch.setattr(sources, "BLOCK", 5000)  # so that blocks end inside rows
    stored = {f"model.diffusion_model.{name}": tensor for name, tensor in (stored | marks).items()}
    spec = find_file(tmp_path, stored, metadata and {"_quantization_metadata": json.dumps(metadata)})
    torch.testing.assert_close(
        load_dit(spec, torch.device("cpu"), torch.float32).state_dict(), expected, rtol=0, atol=0
    )
    if dtype != torch.int8:
        assert spec.fingerprint == find(CHECKPOINT).fingerprint
        selection = open_checkpoint(tmp_path / "a.safetensors").select("model.diffusion_model")
        extract(selection, tmp_path / "b.safetensors", "fp32")
        torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), meant, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("suffix", "tensor", "words"),
    [
        ("comfy_quant", as_json(format="nvfp4"), "format 'nvfp4'"),
        ("comfy_quant", as_json(format="float8_e4m3fn", convrot=True), "convrot"),
        ("comfy_quant", as_json(), "malformed"),
        ("pre_quant_scale", torch.ones(128), "pre_quant_scale"),
        ("weight.absmax", torch.ones(9), "absmax"),
        ("weight_scale", torch.ones(2, 128), r"scales \[2, 128\]"),
        ("weight_scale", torch.ones(256, dtype=torch.uint8), "uint8 scales"),
    ],
)
def test_other_quantisation_is_refused_as_such(tmp_path, suffix, tensor, words):
    with pytest.raises(InputError, match=f"is quantised .*{words}"):
        find_file(tmp_path, DIT | {f"{LAYER}.{suffix}": tensor})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: golden("vae"), "holds a Wan 2.1 VAE"),
        (lambda: golden("text_encoder"), "holds a UMT5 encoder"),
        (lambda: {"diffusion_model.blocks.0.self_attn.q.lora_A.weight": torch.ones(4, 128)}, "holds a LoRA; merge"),
        (lambda: {"lora_unet_blocks_0_self_attn_q.lora_down.weight": torch.ones(4, 128)}, "holds a LoRA"),
        (lambda: {name.replace("self_attn.", "attn1.to_"): DIT[name] for name in DIT}, r"Wan DiT \(diffusers names"),
        (lambda: {name: DIT[name] for name in DIT if "cam" not in name}, "no camera layers, and is not causal"),
    ],
)
def test_another_kind_of_model_is_named(tmp_path, make, words):
    with pytest.raises(InputError, match=f"^model: .*{words}"):
        find_file(tmp_path, make())


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("tokenizer/tokenizer.json", POINTER, "Git LFS pointer"),
        (f"transformer/{INDEX}", POINTER, "Git LFS pointer"),
        ("vae/config.json", "\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (f"transformer/{SHARD}", "GGUF\3\0\0\0", "a GGUF file"),
        (f"transformer/{SHARD}", "\0" * 99, "unfinished download"),
        ("text_encoder/model.safetensors", CHECKPOINT / "vae/diffusion_pytorch_model.safetensors", "not a UMT5"),
        ("text_encoder/model.safetensors", CHECKPOINT / "gone", "is a link to .*cp -rL"),
        ("worldreel.json", '{"lens": [1, 2]}', "worldreel.json .*lens"),
        ("worldreel.json", '{"lens": [1, 2, 3, 4]}', "needs a size"),
    ],
)
def test_a_file_that_is_not_what_it_should_be_is_named(tmp_path, file, content, words):
    path = shutil.copytree(CHECKPOINT, tmp_path / "model") / file
    path.unlink(missing_ok=True)
    path.write_text(content) if isinstance(content, str) else path.symlink_to(content)
    with pytest.raises(InputError, match=f"^model: .*{words}"):
        find(tmp_path / "model")


def test_variants_beside_the_weights_and_missing_shards(tmp_path):
    folder = shutil.copytree(CHECKPOINT, tmp_path / "model")
    shutil.copy(folder / "text_encoder/model.safetensors", folder / "text_encoder/model.fp16.safetensors")
    (folder / "transformer" / INDEX).unlink()
    assert find(folder).fingerprint == find(CHECKPOINT).fingerprint
    (folder / "transformer" / SHARD).unlink()
    with pytest.raises(InputError, match="only 1 of the DiT's 2 shards"):
        find(folder)


def test_a_parts_folder_may_hold_a_pickle(tmp_path):
    (tmp_path / "transformer").mkdir()
    torch.save(DIT, tmp_path / "transformer/last.ckpt")
    for model in (tmp_path, tmp_path / "transformer"):
        assert find(model, base_model=CHECKPOINT).fingerprint == find(CHECKPOINT).fingerprint


def test_the_demos_card():
    demo, plain = find("demo"), find(CHECKPOINT)
    assert (demo.play_chunk_frames, demo.lens, demo.repaints) == (1, (500, 500, 48, 32), True)
    assert (plain.play_chunk_frames, plain.lens, plain.repaints) == (None, None, False)
    size, given = demo.native_size, (48, 32, 24, 16)
    assert demo.shown_lens(size, given) == [64 / 96, 1, 0.5, 25 / 64] and "at night" in demo.events
    assert plain.shown_lens(size, given) == [0.5, 0.5, 0.25, 0.25] and plain.events == ()
