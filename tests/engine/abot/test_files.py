"""Finding ABot-World's files, and telling them from those of its relatives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import GOLDEN, MODEL
from worldreel.engine.checkpoints import names, sizes
from worldreel.engine.checkpoints.files import open_checkpoint
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.recognise import recognise
from worldreel.engine.checkpoints.tiny_decoder import PUBLISHED_WIDTHS, read_tiny_file
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.models.vae import Vae
from worldreel.engine.ranks.load import check
from worldreel.engine.shapes import DIT_SHAPES, WAN22_VAE
from worldreel.tools.weights.opening import open_weights

DIT = "diffusion_pytorch_model.safetensors"


def find(model, **options):
    return find_model(EngineConfig(model=str(model), **{name: str(value) for name, value in options.items()}))


def manifest(name):
    return json.loads((GOLDEN / f"manifests/{name}.json").read_text())


def full_size(file, shapes):
    torch.save({name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}, file)
    return open_checkpoint(file)


def test_the_full_size_files_are_recognised_and_measured(tmp_path):
    dit = full_size(
        tmp_path / "dit.pth", {f"model.{name}": shape for name, shape in manifest("transformer_abot-5b").items()}
    )
    assert list(recognise(dit).values()) == ["ABot-World DiT, 5B"]
    assert sizes.dit_shape(sizes.measure_dit(names.dit_tensors(dit), {}, sizes.WAN_HEAD_DIM)) == DIT_SHAPES["abot-5b"]

    entries = manifest("vae_2.2_original")
    vae = names.vae_tensors(full_size(tmp_path / "vae.pth", {name: entry["shape"] for name, entry in entries.items()}))
    assert {tensor.name: ours for ours, tensor in vae.items()} == {n: e["diffusers"] for n, e in entries.items()}
    assert sizes.measure_vae(vae) == WAN22_VAE == sizes.vae_shape(sizes.vae_config(WAN22_VAE) | {"num_res_blocks": 2})
    with torch.device("meta"):
        check(vae, Vae(WAN22_VAE), "VAE")

    full_size(tmp_path / "taew2_2.pth", manifest("taew2_2"))
    assert read_tiny_file(tmp_path / "taew2_2.pth", "normalised", WAN22_VAE).widths == PUBLISHED_WIDTHS


def test_a_renamed_dit_is_known_by_its_adapter(abot_models, tmp_path):
    shutil.copy(abot_models[512] / DIT, tmp_path / "mine.safetensors")
    spec, whole = (
        find(tmp_path / "mine.safetensors", base_model=abot_models[512], decoder="tiny"),
        find(abot_models[512]),
    )
    assert (spec.dit, spec.preset, spec.fingerprint) == (whole.dit, whole.preset, whole.fingerprint)
    assert (spec.preset.sink, spec.preset.window, spec.preset.reference_tokens) == (0, 21, 1280)
    assert spec.tiny_decoder.path == abot_models[512] / "taew2_2.pth"


def test_the_weights_tool_opens_the_folder_as_a_whole_model(abot_models):
    branches = {name.split(".")[0] for name in open_weights(str(abot_models[512])).tensors}
    assert branches == {"transformer", "vae", "text_encoder"}


def test_parts_of_the_other_family_are_refused(abot_models, tmp_path):
    abot = abot_models[512]
    with pytest.raises(InputError, match=r"latents of the Wan 2\.2 VAE, but .* has the Wan 2\.1 VAE"):
        find(abot, base_model=MODEL)
    with pytest.raises(InputError, match=r"latents of the Wan 2\.1 VAE, but .* has the Wan 2\.2 VAE"):
        find(MODEL, base_model=abot)
    with pytest.raises(InputError, match=r"^decoder: taew2_2\.pth is not a TAEHV decoder for Wan 2\.1"):
        find(MODEL, decoder=abot / "taew2_2.pth")

    plain = shutil.copytree(abot, tmp_path / "Wan2.2-TI2V-5B")
    save_file({name: x for name, x in load_file(abot / DIT).items() if "adapter" not in name}, plain / DIT)
    with pytest.raises(InputError, match="one of Wan's own image-to-video"):
        find(plain)


def test_iris_and_a_size_between_tokens_are_refused():
    with pytest.raises(InputError, match=r"^model: ABot-World Iris is not supported: .*--model abot-5b"):
        find("acvlab/ABot-World-0-5-5B-Iris")
    with pytest.raises(InputError, match=r"^max_size: .*multiples of 32 .* such as 1280x704, not 1280x720"):
        find("random:abot-5b", max_size="1280x720")
