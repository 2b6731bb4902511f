"""Lengths, scale and speed, timed prompts, the fit and the lens, as a request resolves them. No rank runs here."""

import io
from dataclasses import replace

import numpy as np
import pytest

from tests import cameras
from tests.harness import QUICK
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.camera import Rig, rigid
from worldreel.engine.inputs.request import Request, make_request
from worldreel.engine.inputs.trajectory import from_document, make_trajectory
from worldreel.engine.inputs.walk import ChunkInputs, Walk
from worldreel.engine.shapes import Size

SPEC, DEMO = (find_model(EngineConfig(model=str(model))) for model in (QUICK, "demo"))
PORTRAIT = np.repeat(np.arange(0, 240, 2, dtype=np.uint8), 60 * 3).reshape(120, 60, 3)


def request(spec=SPEC, **fields):
    return make_request(spec, Size(832, 480), **{"prompt": "p", "image": PORTRAIT, "size": "96x64"} | fields)


def play(request):
    """The request's walk, with no latents."""
    walk = request.walk.cut() if request.walk else Walk(request.origin)
    steering = controls.Controls(request.prompt, request.script(), 3, walk.chunks, walk.pose)
    while walk.chunks < request.chunks:
        sample = steering.sample(0)
        walk.add(ChunkInputs(np.stack(sample.motions), np.stack(sample.poses), sample.prompt or walk.prompt), None)
    walk.end_at(request.frames)
    return walk


def motions(request):
    return np.concatenate([inputs.motions for inputs in play(request).inputs.values()])


def travel(**fields):
    return motions(request(**fields))[:, 2, 3].round(4).tolist()


def ahead(distances):
    return make_trajectory(rigid(np.tile(np.eye(3), (len(distances), 1, 1)), np.outer(distances, [0, 0, 1])))


def test_the_largest_step_is_1_unless_the_scale_is_fixed():
    for unit in (1e-7, 0.01, 100):
        assert travel(trajectory=ahead(unit * np.arange(9) ** 2)) == [0, 0.3333, 1]
    assert travel(trajectory=ahead(np.arange(9)), speed=0.5) == [0, 0.5, 0.5]
    assert travel(trajectory=ahead(0.01 * np.arange(9)), scale=20) == [0, 0.8, 0.8]
    assert travel(trajectory=ahead(0.01 * np.arange(9)), scale=20, speed=2) == [0, 1.6, 1.6]


@pytest.mark.parametrize("frames", [None, 81])
@pytest.mark.parametrize("poses", [21, 30, 33])
def test_with_a_fixed_scale_a_faster_tail_changes_no_earlier_motion(poses, frames):
    distances = np.arange(81) ** 2 / 100
    short, long = (request(trajectory=ahead(distances[:n]), scale=1, frames=frames) for n in (poses, 81))
    shared = (poses + 3) // 4
    np.testing.assert_array_equal(motions(short)[:shared], motions(long)[:shared])


@pytest.mark.parametrize(
    ("centre", "noise", "moves", "warning"),
    [(3, 1e-7, False, ""), (0, 1e-6, False, "turns on the spot"), (0, 1e-2, True, "may be noise")],
)
def test_noise_in_a_pans_positions(centre, noise, moves, warning):
    rig, shaking = Rig(), centre + noise * np.random.default_rng(0).normal(size=(81, 3))
    turns = [(rig.press("l:0.25"), rig.pose[:3, :3])[1] for _ in range(81)]
    pan = request(trajectory=make_trajectory(rigid(np.stack(turns), shaking)))
    assert motions(pan)[:, :3, 3].any() == moves
    assert len(pan.warnings) == bool(warning) and warning in "".join(pan.warnings)


def test_speed_is_for_the_travel_of_keys_live_ones_too():
    np.testing.assert_allclose(motions(request(actions="wl*6", speed=0.5)), motions(request(actions="w:0.5+l*6")))
    endless = request(speed=2, endless=True)
    steering = controls.Controls(endless.prompt, endless.script(), 3)
    steering.push(controls.Event("", 0, controls.hold("w")))
    assert steering.sample(0).motions[1][2, 3] == pytest.approx(2, abs=1e-4)
    assert "only turns" in request(actions="l*6", speed=0.5).warnings[0]


def test_lengths_in_seconds():
    assert [request(**given).frames for given in ({"seconds": 2}, {"seconds": 2, "fps": 24}, {"actions": "w*2s"})] == [
        32,
        48,
        33,
    ]
    both = request(seconds=4, frames=9)
    assert both.frames == 9 and "64 frames" in both.warnings[0]


@pytest.mark.parametrize(
    "prompts",
    [
        {2: "night: dark", 0.5: "dusk"},
        {"2s": "night: dark", "0.5": "dusk"},
        [".5s:dusk", "2 S: night: dark"],
        [(np.float32(0.5), "dusk"), {"seconds": 2, "prompt": "night: dark"}],
    ],
)
def test_a_timed_prompt_starts_with_the_first_chunk_that_is_not_early(prompts):
    timed = request(prompts=prompts, frames=45)
    assert [(entry["seconds"], entry["frame"]) for entry in timed.report()["prompts"]] == [(0.5, 9), (2, 33)]
    assert [inputs.prompt.text for inputs in play(timed).inputs.values()] == ["p", "dusk", "dusk", "night: dark"]


def test_a_prompt_at_0s_is_the_prompt():
    assert play(request(prompt=None, prompts={0: "dawn"})).inputs[0].prompt.text == "dawn"
    assert "takes the place" in request(prompts={0: "dawn"}).warnings[0]


def test_after_a_walk_everything_counts_from_its_end():
    start = {"walk": play(request(actions="l*6")), "image": None, "prompt": None}
    more = request(actions="w*1.5s", speed=0.5, prompts={0: "dusk", 0.75: "night"}, **start)
    assert (more.frames, [entry.frame for entry in more.course.prompts]) == (45, [21, 33])
    np.testing.assert_allclose(motions(more), motions(request(actions="l*6,w:0.5*6")), atol=1e-9)
    assert travel(trajectory=ahead(np.arange(13)), scale=0.1, **start)[5:] == [0, 0.4, 0.4, 0.4]
    assert request(seconds=1, **start).frames == 21 + 16
    with pytest.raises(InputError, match=r"^fov: cannot be given with a walk"):
        request(fov=60, **start)


@pytest.mark.parametrize("camera", [{"actions": "d+j:0.5*9"}, {"trajectory": make_trajectory(cameras.POSES)}])
def test_a_stored_request_is_the_one_that_was_accepted(camera):
    accepted = request(speed=0.5, prompts={0.5: "nuit étoilée"}, **camera)
    np.savez(file := io.BytesIO(), **accepted.to_arrays())
    arrays = dict(np.load(io.BytesIO(file.getvalue())))
    stored = Request.from_arrays(arrays, SPEC, Walk(accepted.origin), accepted.prompt, accepted.frames)
    np.testing.assert_array_equal(motions(stored), motions(accepted))
    assert (stored.timed_prompts, stored.course.prompts) == (accepted.timed_prompts, accepted.course.prompts)


def test_the_first_formats_stored_camera_is_still_read():
    for given in ({"actions": list("dwas")}, {"trajectory": make_trajectory(cameras.POSES)}):
        accepted = request(frames=33, **given)
        arrays = {"keys": np.array(given.get("actions", ()), str)}
        arrays |= {"poses": cameras.POSES, "intrinsics": cameras.LENS} if "trajectory" in given else {}
        stored = Request.from_arrays(arrays, SPEC, Walk(accepted.origin), accepted.prompt, 33)
        np.testing.assert_array_equal(motions(stored), motions(accepted))


def test_crop_and_pad_keep_a_portraits_proportions():
    stretched, cropped, padded = (127.5 * (request(fit=fit).origin.image[0] + 1) for fit in (None, "crop", "pad"))
    np.testing.assert_allclose([stretched[0], stretched[-1]], [[1] * 96, [237] * 96], atol=1)
    np.testing.assert_allclose([cropped[0], cropped[-1]], [[80] * 96, [158] * 96], atol=1)  # the middle 40 rows
    assert not padded[:, :32].any() and not padded[:, 64:].any()
    np.testing.assert_allclose(padded[:, 32:64], stretched[:, :32], atol=1e-3)


def test_the_lens():
    def lens(**fields):
        return np.round(request(**fields).origin.intrinsics, 2).tolist()

    square = make_trajectory(cameras.POSES, [100, 100, 90, 110], size=[200, 200])
    assert lens(trajectory=square) == [48, 32, 43.2, 35.2]
    assert lens(trajectory=square, fit="crop") == [48, 48, 43.2, 36.8]
    assert lens(trajectory=square, fit="pad") == [32, 32, 44.8, 35.2]
    assert lens(trajectory=square, fov=90) == lens(fov=90) == [48, 48, 48, 32]
    assert lens(trajectory=from_document(cameras.blender()), fit="crop") == [60, 60, 48, 32]
    assert lens(trajectory=make_trajectory(cameras.POSES)) == lens() == [500, 500, 48, 32]

    assert lens(spec=DEMO, trajectory=square) == [500, 500, 48, 32]
    assert lens(spec=replace(DEMO, lens=(70, 60, 40, 30))) == [70, 60, 40, 30]
    assert "in place of the path's" in request(DEMO, prompt="noon", trajectory=square).warnings[0]
    assert "may fall apart" in request(DEMO, prompt="noon", fov=60).warnings[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"speed": 0}, "speed: must be above 0"),
        ({"speed": float("nan")}, "speed: must be above 0"),
        ({"scale": 2}, "scale: is for the units of a trajectory"),
        ({"scale": 1000, "trajectory": ahead(range(9))}, "scale: makes the largest step 4000"),
        ({"seconds": -1}, "seconds: must be above 0"),
        ({"fov": 1.2}, "fov: .* from 5 to 170 degrees"),
        ({"fit": "cover"}, "fit: must be one of stretch, crop, pad"),
        ({"prompts": ["night"]}, "prompts: expected a time in seconds"),
        ({"prompts": ["1:30s:night"]}, "prompts: expected a time in seconds"),
        ({"prompts": {"soon": "night"}}, "prompts: 'soon' is not a time"),
        ({"prompts": {1: " "}}, "prompts: is empty"),
        ({"prompts": {4.5: "night"}}, "prompts: 4.5s is too late"),
        ({"prompts": {1: "dusk", 1.2: "night"}}, "prompts: 1s and 1.2s are too close"),
        ({"prompts": dict.fromkeys(range(300), "a")}, "prompts: 300 are more than the limit"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, message):
    with pytest.raises(InputError, match=f"^{message}"):
        request(**fields)
