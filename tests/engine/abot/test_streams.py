"""ABot-World through real ranks, walks, the server and the tools."""

import numpy as np
import pytest

import worldreel
from tests.abot import IMAGE, VIEW_FILES, VIEWS, Case
from tests.harness import Server
from tests.in_process import error, levels

START = {"prompt": "a lake", "image": IMAGE, "size": "64x32", "seed": 3}
# A restore commits chunk 0, for the references, and the last 13, and decodes the last 14. So one at CUT skips some.
CUT, END = 18, 20
KEYS = ["w", "wl", "i", "", "dk", "ws"]


@pytest.mark.parametrize(
    ("ranks", "decoder", "names"),
    [(2, None, ["keys", "references"]), (4, "tiny", ["keys", "blank"])],
)
def test_the_golden_cases_on_several_ranks(abot_models, tmp_path, ranks, decoder, names):
    cases = [Case(name) for name in names]
    model = abot_models[cases[-1].reference_size]
    with worldreel.Engine(model, device="cpu", ranks=ranks, decoder=decoder, data_dir=tmp_path) as engine:
        for case in cases:
            with engine.stream(**case.options) as stream:
                chunks = list(stream)
                stream.save(tmp_path / "case.walk")
            latents = np.load(tmp_path / "case.walk")["latents"]
            assert max(map(error, latents, case.tensors["latents"])) < 1e-4 and len(latents) == 10
            for chunk in (0, 9) if "frames_0" in case.tensors else ():
                golden = case.tensors[f"tiny_frames_{chunk}" if decoder else f"frames_{chunk}"]
                assert levels(chunks[chunk].frames, golden) <= 1


def play(stream, chunks):
    made = []
    for chunk in chunks:
        if chunk in (4, 16):
            stream.set_prompt("the old castle" if chunk == 4 else "a desert at night")
        made.append(stream.step([KEYS[(chunk + frame) % len(KEYS)] for frame in (0, 0, chunk)]))
    return made


def frames_of(chunks):
    return np.concatenate([chunk.frames for chunk in chunks])


def test_a_restore_a_fork_and_a_rewind_equal_the_unbroken_stream(abot_models, tmp_path):
    with worldreel.Engine(abot_models[96], device="cpu", data_dir=tmp_path, max_streams=2) as engine:
        with engine.stream(**START, references=VIEWS) as stream:
            unbroken = play(stream, range(CUT))
            stream.save(tmp_path / "cut.walk")
            with stream.fork() as fork:
                forked = play(fork, range(CUT, END))
            unbroken += play(stream, range(CUT, END))
            stream.save(tmp_path / "whole.walk")
        assert np.array_equal(frames_of(forked), frames_of(unbroken[CUT:]))

        for walk, at, first in (("cut", None, CUT), ("whole", CUT - 1, CUT - 1), ("whole", 1, 1)):
            with engine.stream(**START | {"seed": 9}) as one, engine.stream(**START, references="none") as other:
                next(one), next(other)  # so that both slots hold other worlds
            with engine.stream(walk=tmp_path / f"{walk}.walk", at=at) as stream:
                chunks = play(stream, range(first, first + 2))
            assert np.array_equal(frames_of(chunks), frames_of(unbroken[first : first + 2]))
            assert chunks[0].ledger["restore"]["committed"] == min(first, 1 + 13)


def test_a_server_says_what_the_model_takes_and_serves_it(abot_models, tmp_path):
    case = Case("references")
    with Server(tmp_path / "data", model=abot_models[96], max_size="160x96", decoder="tiny") as server:
        (model,) = server.http.get("/v1/models").json()["data"]
        assert (model["input"], model["takes_references"], model["size_multiple"]) == ("keys", True, 32)
        client = worldreel.Client(server.url)
        with client.stream(**case.options | {"references": VIEW_FILES}) as stream:
            chunks = [next(stream), stream.step(case.options["actions"][3:6])]
            stream.save(tmp_path / "served.walk")
            with pytest.raises(worldreel.InputError, match="this model has no camera"):
                stream.step("w:0.5")
        assert chunks[1].ledger["kv_length"] == 5 * 9 + 6 * 15
        assert error(np.load(tmp_path / "served.walk")["latents"][:2], case.tensors["latents"][:2]) < 1e-4
        assert client.clip(**START, references="none", actions="w*4").num_frames == 13
        with pytest.raises(worldreel.InputError, match="multiples of 32"):
            client.clip(**START | {"size": "80x48"})


def test_gymnasium_takes_its_action_for_two_sticks(abot_models, tmp_path):
    import gymnasium

    options = {"model": abot_models[96], "device": "cpu", "decoder": "tiny", "data_dir": tmp_path}
    with gymnasium.make("worldreel.gym:Worldreel-v0", prompt="a lake", image=IMAGE, size="64x32", **options) as env:
        env.reset(seed=1)
        env.step(np.array([0.8, 0.3, -0.5, 0], np.float32))
        env.unwrapped.stream.save(tmp_path / "gym.walk")
    assert np.load(tmp_path / "gym.walk")["motions"][1].tolist() == [[1, 0, 0, 0, 0, 1, 0, 0]] * 3


def test_the_latents_tool_takes_the_authors_file_of_the_vae(abot_models):
    import torch

    from worldreel.engine.inputs.framing import Framing
    from worldreel.engine.shapes import Size
    from worldreel.tools.latents.autoencoder import Autoencoder

    vae = Autoencoder(str(abot_models[512]), torch.device("cpu"))
    picture = Framing("crop", None, None, lanczos=True).picture(IMAGE, Size(160, 96))
    pixels = torch.from_numpy((picture + 1) * 127.5).round().byte().permute(1, 2, 0)
    mean, std = vae.statistics(shape := vae.latent_shape(1, 160, 96))
    assert shape == (48, 1, 6, 10)
    assert error(((vae.encode(pixels[None, None]) - mean) / std)[0, :, 0], Case("keys").tensors["image_latent"]) < 1e-4
