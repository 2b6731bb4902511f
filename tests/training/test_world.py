import numpy as np
import pytest
import torch

from training import flow, walks
from training.playback import Trial
from worldreel.engine.inputs.camera import Rig


def test_the_renderer_moves_by_the_engines_camera_rules():
    script = ["w", "wl", "di", "sak", "jl", "", *["ij"] * 25, "wd", *["ks"] * 50, "a"]  # meets both pitch limits
    rig, pose = Rig(), torch.zeros(4)
    for keys in script:
        before, pose = pose, walks.advance(pose, walks.move_of(keys))
        rotation, translation = walks.motion(before, pose)
        expected = rig.press(keys)
        np.testing.assert_allclose(rotation, expected[:3, :3], atol=1e-4)
        np.testing.assert_allclose(translation, expected[:3, 3], atol=1e-4)


@pytest.mark.parametrize("key", ["", *flow.KEYS])
def test_the_flow_judge_names_the_key_in_the_renderers_own_clip(key):
    trial = Trial.draw(3, chunks=1)
    trial.keys[1:] = [key] * 2
    seen, speed = flow.judge(trial.truth(), float(trial.poses()[4, 3]))
    assert seen == key
    assert speed == pytest.approx(1.0 if key else 0.0, abs=0.25)
