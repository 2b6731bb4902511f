"""Shards of release 0.1.0 open whole, and the VAE may be named in every way that a model may."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from worldreel.engine.errors import InputError
from worldreel.tools.latents.autoencoder import Autoencoder
from worldreel.tools.latents.decode import decode
from worldreel.tools.latents.encode import encode
from worldreel.tools.latents.verify import verify

TESTS = Path(__file__).parents[2]
RELEASED, GOLDEN = TESTS / "data/released/latents", TESTS / "golden"
WEIGHTS = GOLDEN / "checkpoint/vae/diffusion_pytorch_model.safetensors"
CPU = torch.device("cpu")


def test_released_shards_verify_decode_and_resume(tmp_path, options, tensors):
    out, vae = shutil.copytree(RELEASED / "shards", tmp_path / "out"), str(GOLDEN / "checkpoint")
    entries, problems = verify(out)
    assert (len(entries), problems) == (2, [])
    assert decode(out, vae_source=vae, device="cpu").size == (48, 32)
    before = tensors()
    (out / entries[1].file).unlink()
    same = options(source=RELEASED / "pictures", vae=vae, width=16, shard_size=2, flip=True, normalize=True)
    summary = encode(same)
    assert (summary["shards_found"], summary["shards_written"]) == (1, 1)
    torch.testing.assert_close(tensors(), before)


def test_wans_own_file_gives_the_latents_of_its_diffusers_folder(tmp_path):
    names, weights = json.loads((GOLDEN / "manifests/vae_original.json").read_text()), load_file(WEIGHTS)
    original = {name: weights[entry["diffusers"]] for name, entry in names.items() if entry["diffusers"] in weights}
    torch.save(original, tmp_path / "Wan2.1_VAE.pth")
    save_file(original, tmp_path / "wan_2.1_vae.safetensors")
    pixels = torch.randint(256, (1, 1, 16, 16, 3), dtype=torch.uint8)

    def results(source):
        vae = Autoencoder(str(source), CPU)
        return vae.encode(pixels), vae.statistics((16, 1, 2, 2))

    expected = results(WEIGHTS.parent)
    for source in (tmp_path, tmp_path / "Wan2.1_VAE.pth", tmp_path / "wan_2.1_vae.safetensors", WEIGHTS):
        torch.testing.assert_close(results(source), expected, rtol=0, atol=0)
    assert Autoencoder("demo", CPU).is_video


def test_a_file_that_cannot_be_the_vae_is_named_for_what_it_is(tmp_path, vaes):
    shutil.copy(GOLDEN / "checkpoint/text_encoder/model.safetensors", tmp_path / "text.safetensors")
    shutil.copy(Path(vaes["kl"]) / WEIGHTS.name, tmp_path / "image.safetensors")
    (tmp_path / "clone.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    for file, words in {"text.safetensors": "UMT5", "image.safetensors": "config.json", "clone.pth": "LFS"}.items():
        with pytest.raises(InputError, match=f"^vae: .*{words}"):
            Autoencoder(str(tmp_path / file), CPU)
