import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.in_process import CONFIG
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import camera, controls
from worldreel.engine.inputs.controls import Controls, Event
from worldreel.engine.inputs.request import make_request
from worldreel.engine.inputs.trajectory import make_trajectory


def heading(sample):
    """Each frame's movement as a key."""
    names = {(0, 0): "-", (0, 1): "w", (0, -1): "s", (1, 0): "d", (-1, 0): "a"}
    return "".join(names[round(motion[0, 3]), round(motion[2, 3])] for motion in sample.motions)


def after_first_chunk(*held):
    stream = Controls("p", None, 3)
    stream.sample(0)
    for index, keys in enumerate(held):
        stream.push(Event(str(index), 0.9, controls.hold(keys)))
    return stream


def request(**fields):
    fields = {"prompt": "p", "image": np.zeros((480, 832, 3), np.uint8)} | fields
    return make_request(find_model(CONFIG), CONFIG.largest, **fields)


def test_entry_0_moves_nothing_and_the_camera_is_still_after_a_script():
    stream = Controls("p", request(actions=list("dwas"), size="16x16").script(), 3)
    assert [heading(stream.sample(0)) for _ in range(3)] == ["-wa", "s--", "---"]


@pytest.mark.parametrize(
    "held, chunks",
    [(["w"], "www www"), (["w", ""], "w-- ---"), (["", "a"], "aaa aaa"), (["a", "", "s", "d"], "asd ddd")],
)
def test_keys_act_at_once_and_taps_are_kept(held, chunks):
    stream = after_first_chunk(*held)
    first = stream.sample(1)
    assert f"{heading(first)} {heading(stream.sample(2))}" == chunks
    ids = [str(index) for index in range(len(held))]
    assert ([event.id for event, _ in first.started], first.completed, first.active) == (ids, ids[:-1], ids[-1:])


@pytest.mark.parametrize(
    "held, frames",
    [
        (["w", "", "a", "", "s", ""], "was------"),
        (["w", "", "w", "", "a", "", "s", "", "d"], "wwasddddd"),
        (["w", "wl", "w", "wi", "wij", "w", "", "a"], "wwaaaaaaa"),  # only l and ij would have gone unseen
    ],
)
def test_taps_that_do_not_fit_wait_for_the_next_chunk(held, frames):
    stream = after_first_chunk(*held)
    assert "".join(heading(stream.sample(now)) for now in (1, 2, 3)) == frames and not stream.waiting


def test_a_tap_is_kept_with_one_frame_in_a_chunk_and_a_flood_holds_input_up_no_further():
    stream = Controls("p", None, 1)
    stream.sample(0)
    for keys in ["w", ""] * 100 + ["a"]:
        stream.push(Event("", 0, controls.hold(keys)))
    assert "".join(heading(stream.sample(1)) for _ in range(18)) == "w" * 16 + "aa"


def test_a_velocity_starts_as_far_into_its_chunk_as_it_arrived():
    stream = after_first_chunk()
    stream.push(Event("v", 0.5, controls.velocity(camera.rigid(np.eye(3), np.array([0, 0, 0.05])))))
    assert [heading(stream.sample(now)) for now in (1, 2)] == ["-ww", "www"]


def test_a_target_is_reached_in_equal_steps():
    stream, goal = after_first_chunk(), camera.rigid(camera.from_quaternion(np.array([0, 1, 0, 1.0])), np.ones(3))
    stream.push(Event("t", 0, controls.target(goal, 6)))
    first, second = stream.sample(1), stream.sample(2)
    assert (first.active, second.completed) == (["t"], ["t"])
    pose = np.eye(4)
    for motion in first.motions + second.motions:
        assert np.trace(motion[:3, :3]) == pytest.approx(1 + 2 * np.cos(np.radians(15)))
        pose = pose @ camera.rigid(motion[:3, :3], camera.STEP * motion[:3, 3])
    assert np.allclose(pose, goal)


def test_release_lets_go_of_keys_but_keeps_a_prompt():
    stream = after_first_chunk("w")
    stream.push(Event("p", 0, prompt="night"))
    stream.release(1)
    sample = stream.sample(1)
    assert (heading(sample), sample.prompt, stream.sample(2).prompt) == ("---", "night", None)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 4), st.lists(st.lists(st.sampled_from(["w", "", "prompt", "target"]), max_size=6), max_size=4))
def test_every_event_starts_once_and_in_order(frames, batches):
    stream, pushed, started = Controls("p", None, frames), [], []
    for now, batch in enumerate([*batches, *[[]] * 25], start=1):
        for kind in batch:
            move = controls.target(np.eye(4), 2) if kind == "target" else controls.hold(kind)
            pushed.append(Event(str(len(pushed)), now - 0.4, *((None, "x") if kind == "prompt" else (move,))))
            stream.push(pushed[-1])
        sample = stream.sample(now)
        assert len(sample.motions) == frames
        started += [event for event, _ in sample.started]
    assert sorted(event.id for event in started) == sorted(event.id for event in pushed)
    assert [event.id for event in started if event.move] == [event.id for event in pushed if event.move]


def test_few_poses_are_spread_over_the_clip():
    poses = [camera.rigid(np.eye(3), np.array([0, 0, z])) for z in (0, 1)]
    spread = request(size="16x16", frames=21, trajectory=make_trajectory(poses, [500, 500, 416, 240]))
    stream = Controls("p", spread.script(), 3)
    assert [heading(stream.sample(0)) for _ in range(2)] == ["-ww", "www"]
    assert spread.warnings == ("the 2 poses are spread over 21 frames",)


@pytest.mark.parametrize(
    "shape, size", [((480, 832), (832, 480)), ((1080, 1920), (832, 464)), ((1, 9000), (24960, 16))]
)
def test_the_default_size_has_the_images_shape(shape, size):
    assert request(image=np.zeros((*shape, 3), np.uint8)).size == size


@pytest.mark.parametrize(
    "field, value",
    [("size", "100x64"), ("size", "848x480"), ("seed", -1), ("frames", 0), ("prompt", " "), ("image", None)],
)
def test_a_bad_request_names_its_field(field, value):
    with pytest.raises(InputError, match=f"^{field}: "):
        request(**{field: value})
