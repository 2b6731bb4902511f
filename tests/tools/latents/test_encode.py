"""What the shards hold, against diffusers."""

import hashlib
import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from worldreel.engine.errors import GenerationError, InputError
from worldreel.tools.latents import store
from worldreel.tools.latents.decode import decode
from worldreel.tools.latents.encode import encode
from worldreel.tools.latents.verify import verify

CLASSES = {"wan": "AutoencoderKLWan", "flux2": "AutoencoderKLFlux2", "kl": "AutoencoderKL"}


def reference(vaes, name, pixels):
    model = getattr(diffusers, CLASSES[name]).from_pretrained(vaes[name]).float().requires_grad_(False)
    x = torch.from_numpy(pixels.copy()).movedim(-1, 1).contiguous().float() / 127.5 - 1
    return model, model.encode(x[:, :, None] if name == "wan" and x.ndim == 4 else x).latent_dist


@pytest.mark.parametrize("name", CLASSES)
def test_latents_equal_diffusers(name, vaes, pictures, options, tensors):
    encode(options(vae=vaes[name], flip=True, shard_size=10))
    got = tensors()
    assert torch.equal(got["latents"], reference(vaes, name, pictures)[1].mode().bfloat16())
    assert torch.equal(got["latents_flip"], reference(vaes, name, pictures[:, :, ::-1])[1].mode().bfloat16())
    assert not torch.equal(got["latents_flip"], got["latents"].flip(-1))
    assert got["labels"].tolist() == [0] * 6 + [1] * 4


def test_video_latents_equal_diffusers(tmp_path, vaes, options, tensors, write_video):
    clips = np.random.default_rng(0).integers(0, 256, (2, 10, 16, 32, 3), dtype=np.uint8)
    for index, clip in enumerate(clips):
        write_video(tmp_path / "in" / f"{index}.mov", clip)
    encode(options(vae=vaes["wan"], flip=True))
    got = tensors()
    assert got["latents"].shape == (2, 16, 3, 2, 4)
    assert torch.equal(got["latents"], reference(vaes, "wan", clips[:, :9])[1].mode().bfloat16())
    assert torch.equal(got["latents_flip"], reference(vaes, "wan", clips[:, :9, :, ::-1])[1].mode().bfloat16())
    assert decode(tmp_path / "out").size == (2 * 32, 6 * 16)
    with pytest.raises(InputError, match=r"1 \+ 4k frames"):
        encode(options(vae=vaes["wan"], frames=8))
    with pytest.raises(InputError, match="encodes images"):
        encode(options())


@pytest.mark.parametrize("name", CLASSES)
def test_normalised_as_each_pipeline_does_and_decoded_back(name, tmp_path, vaes, pictures, options, tensors):
    summary = encode(options(vae=vaes[name], normalize=True, shard_size=10))
    model, posterior = reference(vaes, name, pictures)
    z, config = posterior.mode(), model.config
    if name == "wan":
        mean, std = (torch.tensor(v).view(-1, 1, 1, 1) for v in (config.latents_mean, config.latents_std))
        want = (z - mean) / std
    elif name == "flux2":
        want = torch.pixel_shuffle(model.bn(torch.pixel_unshuffle(z, 2)), 2)
    else:
        want = (z - 0.1) * 0.4
    assert summary["normalized"]
    torch.testing.assert_close(tensors()["latents"].float(), want, rtol=2**-8, atol=1e-6)

    ends = model.decode(z[[0, 9]]).sample.reshape(2, 3, 16, 32).clamp(-1, 1)
    want_picture = ((torch.cat(list(ends), dim=2) + 1) * 127.5).permute(1, 2, 0).numpy()
    assert np.abs(np.asarray(decode(tmp_path / "out", 2, device="cpu")) - want_picture).mean() < 1


def test_sampling_draws_from_the_posterior_by_seed_and_sample_alone(tmp_path, vaes, pictures, options, tensors):
    encode(options(sample=True, flip=True, batch_size=1))
    encode(options(sample=True, flip=True, batch_size=1, seed=0, shard_size=3, workers=3, out=tmp_path / "same"))
    encode(options(sample=True, flip=True, batch_size=1, seed=1, out=tmp_path / "other"))
    got = tensors()
    assert torch.equal(got["latents"], tensors(tmp_path / "same")["latents"])
    assert not torch.equal(got["latents"], tensors(tmp_path / "other")["latents"])
    plain, flipped = reference(vaes, "flux2", pictures)[1], reference(vaes, "flux2", pictures[:, :, ::-1])[1]
    noise = torch.cat([(got["latents"] - plain.mean) / plain.std, (got["latents_flip"] - flipped.mean) / flipped.std])
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.05
    assert (torch.corrcoef(noise.flatten(1)) - torch.eye(20)).abs().max() < 0.25


@pytest.mark.parametrize(
    "change",
    [
        {"precision": "fast"},
        pytest.param(
            {"device": "cuda"},
            marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")],
        ),
    ],
)
def test_other_arithmetic_stays_close(change, tmp_path, pictures, options, tensors):
    usual = dict(flip=True, sample=True, normalize=True, batch_size=2)
    encode(options(**usual))
    summary = encode(options(**usual, **change, out=tmp_path / "other"))
    assert 0 < summary["encoder_busy"] <= 1.001
    for key in ("latents", "latents_flip"):
        exact, other = tensors()[key].float(), tensors(tmp_path / "other")[key].float()
        assert 0 < (exact - other).norm() / exact.norm() < 0.02


def test_manifest_and_summary_describe_the_files(tmp_path, pictures, options, tensors):
    out = tmp_path / "out"
    encode(options(flip=True, batch_size=3))
    lines = [json.loads(line) for line in (out / "manifest.jsonl").read_text().splitlines()]
    assert [line["file"] for line in lines] == [f"latents_rank00_shard00000{n}.safetensors" for n in range(3)]
    data = (out / lines[1]["file"]).read_bytes()
    promised = {
        "bytes": len(data),
        "keys": ["labels", "latents", "latents_flip"],
        "num_samples": 4,
        "latent_shape": [4, 4, 8, 16],
        "latents_flip_shape": [4, 4, 8, 16],
        "has_latents_flip": True,
        "labels_min": 0,
        "labels_max": 1,
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    assert {key: lines[1][key] for key in promised} == promised
    assert (out / lines[1]["file"]).stat().st_mode == (out / "manifest.jsonl").stat().st_mode
    summary, latents = json.loads((out / "summary.json").read_text()), tensors()["latents"].double()
    assert (summary["num_samples"], summary["shards_found"], summary["shards_written"]) == (10, 0, 3)
    assert summary["latent_mean"] == pytest.approx(latents.mean().item())
    assert summary["latent_std"] == pytest.approx(latents.std(correction=0).item())
    assert 0 < summary["encode_seconds"] < summary["seconds"] and not summary["normalized"]


def test_unreadable_files_are_named_and_counted(tmp_path, pictures, options, tensors):
    for name in ("cat/0.bmp", "dog/8.bmp", "dog/9.bmp"):  # the last two are a whole shard
        (tmp_path / "in" / name).write_bytes(b"BM broken")
    said = []
    summary = encode(options(flip=True), said.append)
    assert [skip["file"] for skip in summary["skipped"]] == ["cat/0.bmp", "dog/8.bmp", "dog/9.bmp"]
    assert (summary["num_skipped"], summary["num_samples"]) == (3, 7)
    assert any("cat/0.bmp" in line for line in said)
    assert tensors()["labels"].tolist() == [0] * 5 + [1] * 2
    assert verify(tmp_path / "out")[1] == []
    assert decode(tmp_path / "out").size == (7 * 32, 2 * 16)


def test_a_run_that_could_read_nothing_fails_and_binds_nobody(tmp_path, options):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.png").write_bytes(b"no")
    with pytest.raises(InputError, match="none of the 1 files"):
        encode(options())
    (tmp_path / "in" / "a.png").write_bytes(b"P6 1 1 255 abc")
    assert encode(options(flip=True))["num_samples"] == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"width": 33}, "multiples of 2"),
        ({"width": 34, "normalize": True}, "multiples of 4"),
        ({"width": 100_000}, "from 1 to 8192"),
        ({"shard_size": 0}, "shard-size: must be at least 1"),
        ({"seed": 1}, "only matters with --sample"),
        ({"frames": 5}, "is for videos"),
        ({"kind": "videos"}, "found no videos"),
        ({"device": "tpu"}, "auto, cpu or cuda"),
        ({"vae": "./nowhere"}, "neither a folder nor a hub id"),
        ({"vae": str(Path(__file__).parents[2] / "golden/checkpoint/transformer")}, "supported are"),
    ],
)
def test_refusals_write_nothing(change, words, tmp_path, pictures, options):
    with pytest.raises(InputError, match=words):
        encode(options(**change))
    assert not (tmp_path / "out").exists()


def test_a_shard_too_big_for_memory_is_refused(tmp_path, vaes, pictures, options):
    (tmp_path / "in" / "a.mp4").touch()
    with pytest.raises(InputError, match=r"shard-size: a shard would be"):
        encode(options(vae=vaes["wan"], kind="videos", frames=4_000_001, width=8192, height=8192))


def test_broken_weights_are_refused(tmp_path, vaes, pictures, options):
    path = shutil.copytree(vaes["flux2"], tmp_path / "vae") / "diffusion_pytorch_model.safetensors"
    weights = load_file(Path(vaes["flux2"]) / path.name)
    save_file(weights | {"quant_conv.bias": weights["quant_conv.bias"] * torch.nan}, path)
    with pytest.raises(GenerationError, match="NaN"):
        encode(options(vae=str(path.parent)))
    assert not list((tmp_path / "out").glob(store.SHARDS))
    del weights["quant_conv.bias"]
    save_file(weights, path)
    with pytest.raises(InputError, match=r"lacks 1 tensor.*quant_conv.bias"):
        encode(options(vae=str(path.parent)))
