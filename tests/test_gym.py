"""Gymnasium's environments, alone and as a vector, on an engine and on a server."""

import pickle
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env

import worldreel
from tests import abot
from tests.harness import IMAGE, QUICK, Server

ID = "worldreel.gym:Worldreel-v0"
START = {"prompt": "a lake", "image": IMAGE, "size": "16x16", "render_mode": "rgb_array"}
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (4, 3, 4)).astype(np.float32)  # [step, member, amount]
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It parks an idle stream for a stranger only after ten minutes, so members must share its slot as a group."""
    with Server(tmp_path_factory.mktemp("gym") / "data", model=QUICK, max_streams=1, client_timeout=600) as server:
        yield server


@pytest.fixture(scope="module", params=["engine", "server", "abot"])
def options(request, tmp_path_factory):
    here = {"device": "cpu", "data_dir": tmp_path_factory.mktemp("engine")}
    if request.param == "engine":
        return START | here | {"model": QUICK}
    if request.param == "server":
        return START | {"base_url": request.getfixturevalue("server").url}
    here |= {"model": request.getfixturevalue("abot_models")[96], "decoder": "tiny"}
    return START | here | {"image": abot.IMAGE, "size": "32x32", "references": "none"}


@pytest.fixture(scope="module")
def env(options):
    with gymnasium.make(ID, **options) as env:
        yield env


def future(env, steps=2):
    return np.stack([env.step(action)[4]["frames"] for action in ACTIONS[:steps, 0]])


def test_gymnasiums_own_check_passes(env):
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)


def test_a_recording_of_one_picture_a_step_lasts_as_long_as_the_world(env):
    _, first = env.reset(seed=1)
    *_, info = env.step(ACTIONS[0, 0])
    assert len(info["frames"]) / 16 == pytest.approx(1 / env.metadata["render_fps"])
    assert {name: value.shape for name, value in first.items()} == {name: value.shape for name, value in info.items()}


def test_a_snapshot_keeps_its_future_or_takes_a_seed_and_can_be_pickled(env):
    env.reset(seed=1)
    view = env.step(ACTIONS[0, 1])[0]
    snapshot = env.unwrapped.snapshot()
    own, unpickled = future(env), pickle.loads(pickle.dumps(snapshot))
    futures = []
    for each, seed in [(snapshot, None), (unpickled, None), (snapshot, 5), (unpickled, 5), (snapshot, 6)]:
        assert np.array_equal(env.reset(seed=seed, options={"snapshot": each})[0], view)
        futures.append(future(env))
    assert [np.array_equal(each, own) for each in futures] == [True, True, False, False, False]
    assert [np.array_equal(each, futures[2]) for each in futures[3:]] == [True, False]

    env.reset(seed=5, options={"snapshot": snapshot})
    env.reset(options={"snapshot": env.unwrapped.snapshot()})  # before its new seed has made a chunk
    assert np.array_equal(future(env), futures[2])


def test_reset_takes_a_walk_and_shows_where_it_ends(env, tmp_path):
    env.reset(seed=1)
    view, *_, info = env.step(ACTIONS[0, 1])
    own = future(env)
    env.unwrapped.stream.save(walk := tmp_path / "own.walk")
    for seed in (None, 5):
        again, info_again = env.reset(seed=seed, options={"walk": walk, "at": 2})
        assert np.array_equal(again, view) and np.array_equal(info_again["latents"], info["latents"])
        assert np.array_equal(future(env), own) == (seed is None)
    assert np.array_equal(env.reset(options={"walk": walk})[1]["frames"], own[-1])
    assert env.reset(options={"walk": walk, "at": 0})[1]["poses"][0].tolist() == np.eye(4).tolist()


@pytest.mark.parametrize("given", [{"at": 1}, {"snapshot": "x"}, {"walk": "missing.walk"}, {"prompt": ""}], ids=repr)
def test_a_refused_reset_loses_nothing(env, given):
    env.reset(seed=1)
    own = future(env, 1)
    env.reset(seed=1)
    with pytest.raises(worldreel.InputError, match=next(iter(given))):
        env.reset(options=given)
    assert np.array_equal(future(env, 1), own)


def test_each_member_of_a_vector_equals_the_environment_alone(env, options):
    alone = []
    for member in range(3):
        views = [env.reset(seed=10 + member)[0], *(env.step(action)[0] for action in ACTIONS[:2, member])]
        alone.append([*views, env.reset()[0], env.step(ACTIONS[3, member])[0]])
    snapshot = env.unwrapped.snapshot()
    env.reset(seed=21, options={"snapshot": snapshot})
    from_snapshot = env.step(ACTIONS[0, 1])[0]

    processes = len(psutil.Process().children())
    envs = gymnasium.make_vec(ID, 3, vectorization_mode="vector_entry_point", max_episode_steps=2, **options)
    try:
        views, steps = [envs.reset(seed=10)[0]], [envs.step(actions) for actions in ACTIONS]
        assert np.array_equal(np.swapaxes(views + [step[0] for step in steps], 0, 1), alone)
        assert [step[3].all() for step in steps] == [False, True, False, False]
        assert len(psutil.Process().children()) - processes == ("base_url" not in options)

        envs.reset(seed=20, options={"snapshot": snapshot})
        futures = envs.step(np.stack([ACTIONS[0, 1]] * 3))[0]
        assert [np.array_equal(view, from_snapshot) for view in futures] == [False, True, False]
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        assert envs.step(ACTIONS[0])[3].tolist() == [False, True, True]
        assert envs.step(ACTIONS[1])[4]["frames"].shape[:2] == (3, 12)  # two of them reset, and one steps
    finally:
        envs.close()


def test_members_that_share_a_slot_outlive_their_server(tmp_path):
    flags = {"model": QUICK, "max_streams": 1, "client_timeout": 600}
    with (
        Server(tmp_path / "data", **flags) as first,
        closing(gymnasium.make_vec(ID, 3, base_url=first.url, **START)) as envs,
    ):
        envs.reset(seed=1)
        unbroken = envs.step(ACTIONS[0])[0]
        envs.reset(seed=1)
        first.close()
        with Server(first.folder, wait=False, port=urlsplit(first.url).port, **flags):
            assert np.array_equal(envs.step(ACTIONS[0])[0], unbroken)


def test_options_that_do_not_go_together_are_refused(server):
    for given in ({"base_url": server.url, "ranks": 2}, {"api_key": "key"}):
        with pytest.raises(worldreel.InputError) as refused:
            gymnasium.make(ID, **given)
        assert refused.value.field == list(given)[-1]


def test_the_example_compares_two_actions_from_one_state(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # for the default data folder
    lines = subprocess.check_output([sys.executable, EXAMPLES / "compare_actions.py"]).splitlines()
    other, same = (float(line.split()[-2]) for line in lines)
    assert other > 3 and same == 0
