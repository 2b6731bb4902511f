"""`--decoder`: its file, and its frames against FastVideo's implementation on the same seeded weights."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import worldreel
from tests import tiny_decoder
from tests.harness import IMAGE, MODEL, QUICK
from tests.tiny_decoder import EXPECTED, LATENTS, decode, load, seeded_weights
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.errors import InputError
from worldreel.engine.ledger import flops
from worldreel.engine.link.messages import Work
from worldreel.engine.shapes import Size


@pytest.fixture(scope="module")
def weights():
    return seeded_weights()


@pytest.fixture(scope="module")
def file(weights, tmp_path_factory):
    save_file(weights, path := tmp_path_factory.mktemp("tiny") / "taew2_1.safetensors")
    return path


def spec_of(decoder, model=MODEL, **options):
    return find_model(EngineConfig(model=str(model), decoder=decoder and str(decoder), **options))


def assert_expected(pixels):
    np.testing.assert_allclose(pixels, np.load(EXPECTED), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_streamed_on_one_two_and_four_ranks(file, tmp_path):
    assert_expected(decode(load(file), LATENTS, Group()))
    subprocess.run([sys.executable, tiny_decoder.__file__, file, tmp_path, "2", "4"], check=True)
    outputs = list(tmp_path.glob("*.npy"))
    assert len(outputs) == 6
    for output in outputs:
        assert_expected(np.load(output))


def test_the_light_decoder_takes_raw_latents(weights, tmp_path):
    torch.save(weights, tmp_path / "lighttaew2_1.pth")
    vae = load(tmp_path / "lighttaew2_1.pth")
    assert_expected(decode(vae, (LATENTS - vae.mean) / vae.std, Group()))


def test_its_flops_are_what_torch_counts(file, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the counter does not know oneDNN's operator
    vae, spec = load(file), spec_of(file)
    with FlopCounterMode(display=False) as counter:
        decode(vae, LATENTS, Group())
    work = Work(camera_frames=0, encoded_frames=0, text_rows=0, new_prompt=False)
    executed = flops.executed(spec, Size(48, 16), 1, 0, work, True, cpu=True)["vae"]
    assert executed.flops_per_chunk_all_ranks == counter.get_total_flops()
    assert flops.nominal(spec, Size(832, 480), 4, 9)["vae"].flops_per_chunk_all_ranks == pytest.approx(1.63e12, 0.01)


@pytest.mark.slow
def test_an_engine_uses_it_and_its_walk_is_made_again_with_the_full_decoder(file, quick_engine, tmp_path):
    fields = {"prompt": "a lake", "image": IMAGE, "size": "32x32", "seed": 1}
    with (
        worldreel.Engine(QUICK, device="cpu", decoder=str(file), data_dir=tmp_path) as engine,
        engine.stream(**fields) as stream,
    ):
        soft = next(stream)
        stream.save(tmp_path / "soft.walk")
    full, again = quick_engine.generate(**fields, frames=9), quick_engine.generate(walk=tmp_path / "soft.walk")
    assert soft.ledger["decoder"].endswith("+tiny")
    assert soft.frames.shape == full.shape and not np.array_equal(soft.frames, full)
    assert np.array_equal(again, full)


def test_scaling_is_never_guessed(file, tmp_path):
    (renamed := tmp_path / "taew2_1-tuned.safetensors").symlink_to(file)
    with pytest.raises(InputError, match=r"^decoder_latents: .*does not say how its latents are scaled"):
        spec_of(renamed)
    assert spec_of(renamed, decoder_latents="raw").tiny_decoder.latents == "raw"
    with pytest.raises(InputError, match=r"^decoder_latents: has no use without --decoder"):
        spec_of(None, decoder_latents="raw")


@pytest.mark.parametrize(
    "name, value, why",
    [
        ("decoder.22.bias", None, "is missing"),
        ("decoder.1.weight", torch.zeros(256, 48, 3, 3), "has shape"),  # as Wan 2.2's has
        ("decoder.13.conv.weight", torch.zeros(128, 128, 1, 1), "has shape"),
        ("decoder.1.bias", torch.zeros(256, dtype=torch.int8), "is int8"),
        ("decoder.23.weight", torch.zeros(1), "is extra"),
    ],
)
def test_a_wrong_file_is_refused(weights, tmp_path, name, value, why):
    save_file({key: x for key, x in (weights | {name: value}).items() if x is not None}, tmp_path / "taew2_1.st")
    with pytest.raises(InputError, match=f"^decoder: .*not a TAEHV decoder.*{name} {why}"):
        spec_of(tmp_path / "taew2_1.st")


def test_a_missing_file_and_a_model_with_other_latents_are_refused(file):
    with pytest.raises(InputError, match=r"^decoder: .*neither a file nor"):
        spec_of("taew2_1.pth")
    with pytest.raises(InputError, match=r"^decoder: .*latents of its own"):
        spec_of(file, model="demo")


def test_from_the_hub(file, hub):
    (folder := hub.root / "owner/decoders/tiny").mkdir(parents=True)
    (folder / file.name).write_bytes(file.read_bytes())
    tiny = spec_of(f"owner/decoders/tiny/{file.name}").tiny_decoder
    assert (tiny.path.read_bytes(), tiny.latents) == (file.read_bytes(), "normalised")
    with pytest.raises(InputError, match=r"^decoder: .*has no file other\.pth"):
        spec_of("owner/decoders/other.pth")


def test_tiny_is_the_published_decoder_for_a_model_that_has_none(file, hub):
    (folder := hub.root / "lightx2v/Autoencoders").mkdir(parents=True)
    (folder / file.name).write_bytes(file.read_bytes())
    assert spec_of("tiny").tiny_decoder.fingerprint == spec_of(file).tiny_decoder.fingerprint
