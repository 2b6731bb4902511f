"""The engine against rollouts made by another implementation. The limits are those in tests/golden/README.md."""

import json

import numpy as np
import pytest
import torch

from tests.harness import GOLDEN
from tests.in_process import CONFIG, Case, Rollout, error, latents_only, levels
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs.camera import Rig
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.trajectory import load_trajectory
from worldreel.engine.kernels import Kernels, cpu
from worldreel.engine.kernels.cpu import cpu_kernels
from worldreel.engine.models.dit import Dit, to_patches
from worldreel.engine.models.rays import ray_tokens
from worldreel.engine.ranks.forward import COMMIT
from worldreel.engine.shapes import DIT_SHAPES


@pytest.mark.parametrize(
    "name, library",
    [
        ("path", None),
        ("keys", None),
        ("chunk4", None),
        ("keys", "onednn"),
        pytest.param("path", "onednn", marks=pytest.mark.slow),
        pytest.param("chunk4", "onednn", marks=pytest.mark.slow),
        pytest.param("keys", "mkl", marks=pytest.mark.slow),
        pytest.param("keys", "torch", marks=pytest.mark.slow),
    ],
)
def test_rollout(name, library, monkeypatch):
    """With the kernels that each kind of processor gets, or with the plain ones."""
    if library in ("mkl", "onednn") and not torch.backends.mkl.is_available():
        pytest.skip("these libraries are chosen only on x86")
    monkeypatch.setattr(cpu, "ONEDNN_HEAD_DIM", 1)  # the tiny model's heads are small
    case, tuned = Case(name), library is not None
    golden, frames = case.tensors, case.settings["chunk_frames"]
    runtime = case.runtime(cpu_kernels(CONFIG, False, library) if tuned else Kernels(fold_text=False))
    for chunk, rollout in enumerate(case.play(runtime if tuned else latents_only(runtime))):
        assert np.abs(rollout.motions - golden["relative_poses"][chunk * frames :][:frames]).max() < 1e-5
        assert error(rollout.unpatch(rollout.stream.condition), golden["condition"][chunk]) < 1e-4
        assert error(rollout.latents, golden["latents"][chunk]) < 1e-4
        if chunk in case.settings["pluecker_chunks"]:
            rays = ray_tokens(torch.tensor(rollout.motions).float(), rollout.stream.directions)
            assert np.abs(rollout.unpatch(rays).numpy() - golden[f"pluecker_{chunk}"]).max() < 1e-5
        if tuned and chunk in case.settings["frame_chunks"]:
            assert levels(rollout.frames, golden[f"frames_{chunk}"]) <= 1
    assert chunk == len(golden["latents"]) - 1


def test_text():
    case = Case("keys")
    runtime = case.runtime()

    def tokenize(text):
        return list(read_prompt(runtime.spec, text).ids)

    for prompt, ids, rows in zip(
        case.settings["prompts"], case.tensors["token_ids"], case.tensors["text"], strict=True
    ):
        ours = tokenize(prompt)
        assert ours == ids[ids != 0].tolist()
        assert error(runtime.prompts.encode(ours), rows[: len(ours)]) < 1e-4
    assert tokenize("the &amp;lt;\u00a0\n lake") == tokenize("the < lake")
    long = tokenize("the lake " * 600)
    assert (len(long), long[-1]) == (512, 1)


@torch.no_grad()
def test_positions_keep_counting_past_frame_1023():
    case = Case("path")
    golden, runtime = {name: torch.from_numpy(value) for name, value in case.tensors.items()}, case.runtime()
    rollout = Rollout(runtime, trajectory=load_trajectory(GOLDEN / "path"))
    stream = rollout.stream
    stream.new_text = runtime.prompts.encode(read_prompt(runtime.spec, case.settings["prompts"][0]).ids)
    runtime.prompts.apply(stream)
    for chunk in range(343):
        c, last = chunk % 11, chunk == 342
        rollout.motions = golden["relative_poses"][3 * c : 3 * c + 3]
        camera, _ = runtime.camera.update(stream, [tuple(motion.flatten().tolist()) for motion in rollout.motions])
        stream.condition.copy_(to_patches(golden["condition"][c]))
        latent = to_patches(golden["noise"][c, 0] if last else golden["latents"][c]).flatten(0, 1)
        flow = runtime.forward(stream, latent, 0 if last else COMMIT, *stream.positions, camera)
        stream.go_to(chunk + 1)
    assert error(rollout.unpatch(flow), golden["far_flow"]) < 1e-4


@pytest.mark.parametrize("device", ["gpu", "cpu"])
def test_bf16(device):
    """The number types of `exact` on a GPU, and the kernels of `fast` on a CPU, which torch can emulate on any."""
    case, gpu = Case("path"), Kernels(dtype=torch.bfloat16, cache_dtype=torch.bfloat16, fold_text=False)
    kernels = gpu if device == "gpu" else cpu_kernels(EngineConfig(precision="fast"), bf16=True)
    runtime = latents_only(case.runtime(kernels))
    runtime.prompts.umt5.float()  # the limit is for the DiT alone
    errors = [error(rollout.latents, case.tensors["latents"][c]) for c, rollout in enumerate(case.play(runtime))]
    assert min(errors) > 1e-4 and max(errors) < 1.5e-2


def test_fast_on_a_cpu_gives_the_frames_of_exact_but_for_rounding():
    runtimes = (Case("keys").runtime(cpu_kernels(EngineConfig(precision=name), True)) for name in ("exact", "fast"))
    exact, fast = (Rollout(runtime, size="16x16").step().astype(float) for runtime in runtimes)
    assert 42 < 10 * np.log10(255**2 / np.square(fast - exact).mean()) < 70


@pytest.mark.parametrize("script", json.loads((GOLDEN / "actions.json").read_text()).values())
def test_keys(script):
    rig = Rig()
    for keys, pose, motion in zip(script["keys"], script["poses"], script["relative_poses"], strict=True):
        assert np.abs(rig.press(keys) - motion).max() < 1e-9
        assert np.abs(rig.pose - pose).max() < 1e-9
    assert rig.pitch == pytest.approx(script["final_pitch_degrees"], abs=1e-9)


@pytest.mark.parametrize("name", DIT_SHAPES)
def test_full_size_models_have_the_published_tensors(name):
    with torch.device("meta"):
        tensors = Dit(DIT_SHAPES[name]).state_dict()
    published = json.loads((GOLDEN / f"manifests/transformer_{name}.json").read_text())
    assert {name: list(tensor.shape) for name, tensor in tensors.items()} == published
