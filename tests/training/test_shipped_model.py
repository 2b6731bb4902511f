"""The weights in the package, played through the engine. `python -m training.evaluate` is the long version."""

import pytest

from training import evaluate, flow, sharpness, world
from training.playback import Player, Trial
from worldreel.engine.checkpoints.find import DEMO


@pytest.fixture(scope="module")
def player():
    return Player("demo")


def test_the_model_fits_in_12_mb():
    assert 0 < sum(file.stat().st_size for file in DEMO.rglob("*") if file.is_file()) <= 12_000_000


@pytest.mark.parametrize("key", flow.KEYS)
def test_the_picture_moves_the_way_the_key_says(player, key):
    trial = Trial.draw(evaluate.FIRST_SEED, chunks=1, hold=key)
    assert flow.judge(player.play(trial), float(trial.poses()[4, 3]))[0] == key


def test_a_walk_is_closer_to_the_truth_than_a_frozen_picture(player):
    assert evaluate.opening(player, trials=2)["gain"] >= 3


def test_the_start_image_sets_the_look_until_a_prompt_names_one(player):
    trial, looks = Trial.draw(evaluate.FIRST_SEED + 3, chunks=2, hold="w"), list(world.LOOKS)
    frames = player.play(trial, {1: "Über the hills, at NIGHT! <b>"})
    assert looks[evaluate.look_shown(frames, trial, slice(8, 9))] == "snow"
    assert looks[evaluate.look_shown(frames, trial, slice(20, 21))] == "night"


def test_the_upscaler_is_nearer_to_the_truth_than_bicubic_and_steadier():
    trial = Trial.draw(evaluate.FIRST_SEED, chunks=1, moving=True)
    small, truth = sharpness.decoded(trial), trial.truth(scale=4)
    ours, plain = sharpness.upscaled(small), sharpness.bicubic(small)
    assert evaluate.psnr(ours, truth) >= evaluate.psnr(plain, truth) + 1.5
    assert sharpness.flicker(ours, truth) <= sharpness.flicker(plain, truth)
