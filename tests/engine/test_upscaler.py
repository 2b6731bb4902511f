"""`--upscaler` on one rank in this process. tests/engine/test_ranks.py has several, and tests/server the routes."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import QUICK
from tests.in_process import Rollout, levels
from tests.upscaler import seeded_weights, spandrel_frames, write_upscaler
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.upscaler import UpscalerFile
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels
from worldreel.engine.ledger import flops
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.ledger.peaks import CARDS
from worldreel.engine.ledger.projection import project_chunk
from worldreel.engine.ranks.startup import load_runtime
from worldreel.engine.ranks.warmup import play_upscaler
from worldreel.engine.shapes import Size

SIZE = Size(48, 32)


def tensors(scale=4, seed=0):
    return {name: torch.from_numpy(weight) for name, weight in seeded_weights(scale, seed).items()}


LAYOUTS = {
    "params.pth": lambda file: torch.save({"params": tensors()}, file),
    "both.pth": lambda file: torch.save({"params": tensors(seed=1), "params_ema": tensors()}, file),
    "twice.pth": lambda file: torch.save({"params_ema": tensors(scale=2)}, file),
    "half.safetensors": lambda file: save_file({name: value.half() for name, value in tensors().items()}, file),
}


def spec_with(file):
    return find_model(EngineConfig(model=str(QUICK), upscaler=file))


@torch.no_grad()
def runtime_with(file):
    return load_runtime(EngineConfig(model=str(QUICK)), spec_with(file), torch.device("cpu"), Group(), Kernels())


@pytest.mark.parametrize("name", LAYOUTS)
def test_frames_are_spandrels_and_the_world_is_the_same(name, tmp_path):
    LAYOUTS[name](file := tmp_path / name)
    runtime = runtime_with(file)
    plain = Rollout(runtime, size=str(SIZE))
    frames = plain.step()
    assert runtime.spec.upscale_factors == ((1, 2) if name == "twice.pth" else (1, 2, 4))
    for factor in runtime.spec.upscale_factors[1:]:
        enlarged = Rollout(runtime, size=str(SIZE), upscale=factor)
        expected = spandrel_frames(file, frames, factor)
        assert levels(enlarged.step(), expected) <= 1 and np.mean(enlarged.frames != expected) < 0.001
        assert enlarged.decoded.state == plain.decoded.state


def test_a_factor_that_cannot_be_made_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"^upscale: needs an upscaler.*--upscaler"):
        Rollout(runtime_with(None), upscale=2)
    runtime = runtime_with(write_upscaler(tmp_path, scale=2))
    with pytest.raises(InputError, match=r"^upscale: this upscaler enlarges by 2, so it cannot give 4"):
        Rollout(runtime, upscale=4)
    for factor in (0, 3, 8):
        with pytest.raises(InputError, match=r"^upscale: must be 1, 2 or 4"):
            Rollout(runtime, upscale=factor)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"conv_first.weight": torch.zeros(8, 3, 3, 3)}, "is not of Real-ESRGAN's compact architecture"),
        (tensors(scale=3), "does not enlarge RGB pictures by 2 or by 4"),
        (tensors() | {"body.0.weight": torch.zeros(8, 1, 3, 3)}, r"body.0.weight is float32 \[8, 1, 3, 3\]"),
        (tensors() | {"body.1.weight": torch.zeros(8, dtype=torch.int32)}, "not floating point"),
        (tensors() | {"tail.weight": torch.zeros(1)}, "tail.weight is extra"),
    ],
)
def test_another_network_is_refused_before_a_rank_starts(weights, message, tmp_path):
    torch.save({"params": weights}, file := tmp_path / "other.pth")
    with pytest.raises(InputError, match=f"^upscaler: other.pth.*{message}"):
        spec_with(file)


def test_a_file_that_is_missing_cut_short_or_holds_code_is_refused(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"params": tensors() | {"body.0.weight": MakesFolder()}}, tmp_path / "code.pth")
    (tmp_path / "cut.safetensors").write_bytes(write_upscaler(tmp_path).read_bytes()[:-100])
    for name in ("missing.pth", "cut.safetensors", "code.pth", "."):
        with pytest.raises(InputError, match=r"^upscaler: "):
            spec_with(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_the_ledger_counts_what_runs(tmp_path):
    runtime = runtime_with(write_upscaler(tmp_path))
    frames = runtime.frames_buffer(SIZE)
    with FlopCounterMode(display=False) as counter:
        for count in (1, 4, 4):
            runtime.upscaling.enlarge(frames[:count], 4)
    for ranks in (1, 2, 3, 4, 8):
        counted = flops.upscaling(runtime.spec.upscaler, SIZE, ranks, chunk=0, chunk_frames=3)
        assert counted.flops_per_chunk_all_ranks == counter.get_total_flops()


@torch.no_grad()
def test_a_warm_up_leaves_nothing_to_record_or_allocate(tmp_path):
    runtime = runtime_with(write_upscaler(tmp_path))
    runtime.workspace.growing = True
    play_upscaler(runtime, SIZE)
    runtime.workspace.growing, runtime.graphs.recorder = False, lambda work: work
    play_upscaler(runtime, SIZE)
    runtime.graphs.recorder = None
    small = Rollout(runtime, size=str(SIZE)).step()
    for factor in (2, 4):  # a replay writes only to the addresses that it was recorded with
        replayed = Rollout(runtime, size=str(SIZE), upscale=factor).step()
        assert levels(replayed, spandrel_frames(runtime.spec.upscaler.path, small, factor)) <= 1


def test_the_planner_counts_its_memory_and_time():
    config = EngineConfig(model="random:14b", ranks=4)
    plain = find_model(config)
    spec = replace(plain, upscaler=UpscalerFile(None, "", width=64, depth=16, scale=4))
    before, after = (plan_memory(each, config, config.largest, cuda=True) for each in (plain, spec))
    assert after.weights > before.weights and after.workspace >= before.workspace + 4 * 3328 * 1920 * 3
    before, after = (project_chunk(each, config, config.largest, CARDS["h100"]) for each in (plain, spec))
    assert after.pop("upscaler") > 0 and after == before
