"""`worldreel.Engine` on several ranks against one rank in this process."""

import os
import signal
from functools import cache

import numpy as np
import psutil
import pytest

import worldreel
from tests.harness import IMAGE, MODEL, QUICK
from tests.in_process import Case, Rollout, levels
from tests.upscaler import spandrel_frames, write_upscaler

ACTIONS = "w*4,jl,ia,d*15"
WINDOW = {"sink": 3, "window": 6}  # the third chunk rolls it
# 15 tokens and 10 columns; one token, and fewer columns than ranks; 3 tokens, and one column on some ranks.
AWKWARD_SIZES = {"80x48": 3, "16x16": 2, "48x16": 2}  # and the chunks to make


@cache
def one_rank(size, chunks):
    case = Case("path")
    case.settings |= WINDOW
    rollout = Rollout(case.runtime(model=QUICK), size=size, actions=ACTIONS)
    return np.concatenate([rollout.step() for _ in range(chunks)])


@pytest.mark.filterwarnings("ignore:the camera input covers")
@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"ranks": 2}, {"48x16": 3}),
        pytest.param({"ranks": 4}, AWKWARD_SIZES, marks=pytest.mark.long),
        pytest.param({"ranks": 2, "split_vae": False}, AWKWARD_SIZES, marks=pytest.mark.slow),
    ],
    ids=["2 ranks", "4 ranks", "2 ranks, each with the whole VAE"],
)
def test_sizes_that_do_not_divide(options, sizes, tmp_path):
    upscaler = write_upscaler(tmp_path)
    with worldreel.Engine(QUICK, device="cpu", data_dir=tmp_path, upscaler=upscaler, **WINDOW, **options) as engine:
        for size, chunks in sizes.items():
            frames = engine.generate("a lake", IMAGE, size=size, seed=1, actions=ACTIONS, frames=12 * chunks - 3)
            assert levels(frames, one_rank(size, chunks)) <= 1
        enlarged = engine.generate("a lake", IMAGE, size=size, seed=1, actions=ACTIONS, frames=len(frames), upscale=4)
        assert levels(enlarged, spandrel_frames(upscaler, frames, 4)) <= 1


@pytest.mark.gpu
def test_four_ranks_on_one_card_give_one_ranks_frames(tmp_path):
    clips = []
    for ranks in (1, 4):
        with worldreel.Engine(MODEL, device="cuda:0", ranks=ranks, max_size="80x48", data_dir=tmp_path) as engine:
            clips.append(engine.generate("a lake", IMAGE, size="80x48", seed=1, actions=ACTIONS).astype(float))
    assert 10 * np.log10(255**2 / max(np.mean((clips[0] - clips[1]) ** 2), 1e-9)) > 42  # BF16 rounding differs


def test_an_engine_is_steered_and_outlives_an_abandoned_stream_and_a_dead_rank(tmp_path):
    fields = {"prompt": "a lake", "image": IMAGE, "size": "32x32", "seed": 1}
    others = set(psutil.Process().children())
    with worldreel.Engine(QUICK, device="cpu", data_dir=tmp_path) as engine:
        scripted = engine.generate(**fields, actions="-*3,wl*6")
        with engine.stream(**fields) as stream:
            chunks = [next(stream)]
            stream.hold("wl")
            chunks.append(next(stream))
            stream.set_prompt("the old castle at night")
            switched = next(stream)
        assert np.array_equal(np.concatenate([chunk.frames for chunk in chunks]), scripted[:21])
        assert levels(switched.frames, scripted[21:]) > 10

        (rank,) = set(psutil.Process().children()) - others
        os.kill(rank.pid, signal.SIGKILL)
        with pytest.raises(worldreel.GenerationError, match="rank 0 was killed"):
            engine.generate(**fields)
        assert np.array_equal(engine.generate(**fields, actions="-*3,wl*6", frames=30), scripted[:30])
    assert set(psutil.Process().children()) <= others
