"""What a model that takes only keys makes of scripts, live input and walk files."""

import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from tests.abot import VIEWS
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.action import action_move, read_action
from worldreel.engine.inputs.controls import Controls, Event
from worldreel.engine.inputs.request import make_request
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.inputs.walk import ChunkInputs, Walk
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.engine.shapes import Size
from worldreel.server.live.drive import Drive

SPEC = find_model(EngineConfig(model="random:abot-5b"))


def request(largest=Size(832, 480), **options):  # noqa: B008 (it is a tuple)
    return make_request(SPEC, largest, endless=True, **{"size": "64x32"} | options)


def controls_of(**options):
    asked = request(**options)
    return Controls(asked.prompt, asked.script(), chunk_frames=3)


def next_keys(steered):
    return ["".join(np.array(list("wasdijkl"))[flags == 1]) for flags in steered.sample(0).motions]


def test_a_script_is_taken_as_written_from_frame_0():
    steered = controls_of(actions="wl,ws,-,jl")
    assert next_keys(steered) + next_keys(steered) == ["wl", "ws", "", "jl", "", ""]


@pytest.mark.parametrize("move", [controls.hold("wd"), action_move(read_action([1, 1, 0, 0], 3), chunk=0)])
def test_live_keys_reach_frame_0_too(move):
    steered = controls_of()
    steered.push(Event("", 0, move))
    assert next_keys(steered) == ["wd"] * 3


def test_sticks_and_the_mouse_hold_a_key_from_half_of_its_amount():
    steered, drive = controls_of(), Drive(chunk_frames=3)

    def after(amounts=(0, 0, 0, 0), look=(0, 0)):
        drive.steer(amounts, look)
        steered.push(Event("", 0, drive.move))
        return next_keys(steered)

    assert after(amounts=(-0.5, 2, 0.49, -0.7)) == ["wak"] * 3
    assert after(look=(2, 0)) == ["", "", ""]
    assert after(look=(1, -6)) == ["kl", "k", ""]  # the turns to the right have added up to half of a key's 6 degrees
    assert after(look=(-170, 0)) + after() == ["j", "j", "j", "", "", ""]


@pytest.mark.parametrize(
    ("field", "value", "what"),
    [
        ("actions", "w,l:0.5", "amounts"),
        ("trajectory", Trajectory(np.tile(np.eye(4), (9, 1, 1))), "a camera path"),
        ("speed", 2, "a speed"),
        ("fov", 60, "a lens"),
    ],
)
def test_a_request_for_a_camera_is_refused_with_the_reason(field, value, what):
    with pytest.raises(InputError, match=f"^{field}: this model has no camera: .* not {what}"):
        request(**{field: value})


@pytest.mark.parametrize(
    "move",
    [
        controls.target(np.eye(4), 3),
        controls.velocity(np.eye(4)),
        action_move(read_action([0.5, 0, 0, 0], 3), chunk=1),
        action_move(np.tile(np.eye(4), (3, 1, 1)), chunk=1),
    ],
)
def test_live_poses_and_amounts_are_refused_and_change_nothing(move):
    steered = controls_of(actions="w*3")
    with pytest.raises(InputError, match="this model has no camera"):
        steered.push(Event("", 0, move))
    assert next_keys(steered) == ["w"] * 3


def test_sizes():
    assert request(size=None).size == (832, 480)
    assert request(Size(1280, 704), size=None).size == (1280, 704)
    assert request(Size(320, 320), size=None, image=np.zeros((300, 400, 3), np.uint8)).size == (352, 256)
    with pytest.raises(InputError, match=r"^size: .*multiples of 32 .* such as 64x32, not 80x48"):
        request(size="80x48")


def saved(origin, flags):
    walk, file = Walk(origin), io.BytesIO()
    walk.add(ChunkInputs(flags, np.tile(np.eye(4), (3, 1, 1)), origin.prompt), bytes(origin.state_bytes))
    write_walk(file, walk)
    return file


def test_a_walk_file_keeps_flags_and_references_and_fits_no_other_model():
    origin, flags = request(references=VIEWS).origin, np.eye(3, 8)
    file = saved(origin, flags)
    walk = read_walk(file)
    assert b'"version":2' in zipfile.ZipFile(file).read("walk.json")
    assert np.array_equal(walk.inputs[0].motions, flags) and np.array_equal(walk.origin.references, origin.references)
    assert (walk.origin.preset, walk.origin.latent_shape) == (SPEC.preset, (48, 3, 2, 4))
    walk.check_fits(SPEC, origin.size)

    with pytest.raises(InputError, match="a key's flag is 0 or 1"):
        read_walk(saved(origin, flags * 300))
    changes = {"references": origin.references[:, :32]}, {"preset": replace(origin.preset, reference_tokens=7)}
    for change in changes:
        with pytest.raises(InputError, match="does not fit"):
            read_walk(saved(replace(origin, **change), flags)).check_fits(SPEC, origin.size)
