"""WS /v1/realtime/video."""

import io
import json
import math
import time
from contextlib import contextmanager
from itertools import accumulate, pairwise

import av
import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed

from tests.harness import GOLDEN, IMAGE_URL, Viewer
from tests.server.steering import camera, close_code, interact


@contextmanager
def stepped(server, **fields):
    """A stream that makes each chunk after the first only when `step` asks, so that events land on known chunks."""
    with server.stream(streaming_pacing={"max_lead_ms": 1, "idle_timeout_s": 600}, **fields) as viewer:
        yield viewer, viewer.chunk()


def step(viewer):
    viewer.send("session.playback", position_seconds=1e6)
    return viewer.chunk()


def receipts(chunk):
    return [chunk[f"{state}_event_ids"] for state in ("started", "active", "completed")]


def assert_same(frames, expected):
    assert frames.shape == expected.shape and np.abs(frames.astype(int) - expected).max() <= 1


def luma_error(frames, raw):
    """The tiny model's colours are noise that 4:2:0 cannot hold, so lossy formats are judged on brightness."""
    return np.abs((frames.astype(float) - raw) @ [0.25, 0.65, 0.1]).mean()


@pytest.fixture(scope="module")
def still(plain):
    return plain.frames(num_frames=33)


def test_a_stock_client_gets_numbered_chunks_of_one_playable_mp4(plain, still):
    start = {"format": None, "size": None, "video_params": {"width": 96, "height": 64}, "colour": "red"}
    with plain.stream(**start, sampling_params={"num_frames": 33, "flow_shift": 5.0}) as viewer:
        chunks = viewer.chunks()
        assert close_code(viewer) == 1000
    started = viewer.start
    assert [started[name] for name in ("format", "fps", "width", "height", "num_frames")] == ["m4s", 16, 96, 64, 33]
    assert started["codec"].startswith("avc1.42") and "ledger" in started["extensions"]
    assert started["warnings"] == ["unknown field colour"]
    assert started["config"]["prompt"] == "a lake" and "base64" not in json.dumps(started)
    assert (viewer.done["chunks"], viewer.done["stopped"]) == (3, False)
    for index, chunk in enumerate(chunks):
        assert (chunk["kind"], chunk["transport_chunk_index"], chunk["generation_chunk_index"]) == (
            "media",
            index,
            index,
        )
        assert chunk["request_id"] == started["request_id"]
        with av.open(io.BytesIO(b"".join(chunk["data"] for chunk in chunks[: index + 1]))) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        assert len(frames) == chunk["ledger"]["first_frame"] + chunk["num_frames"] == 9 + 12 * index  # none held back
    assert luma_error(frames, still) < luma_error(frames[1:], still[:-1]) / 2


def test_jpeg_frames_are_split_by_their_lengths(plain, still):
    with plain.stream(format="jpeg", num_frames=15) as viewer:
        chunks = viewer.chunks()
    assert [len(chunk["payload_lengths"]) for chunk in chunks] == [chunk["num_frames"] for chunk in chunks] == [9, 6]
    frames = np.stack(
        [
            Image.open(io.BytesIO(chunk["data"][start:end]), formats=["JPEG"])
            for chunk in chunks
            for start, end in pairwise(accumulate(chunk["payload_lengths"], initial=0))
        ]
    )
    assert luma_error(frames, still[:15]) < luma_error(frames, still[1:16]) / 2


def test_the_golden_keys_and_prompt_switch(locked):
    case = json.loads((GOLDEN / "keys" / "case.json").read_text())
    script = [[list(keys) for keys in case["keys"][first : first + 3]] for first in range(0, 27, 3)]
    start = {"prompt": case["prompts"][0], "seed": case["seed"], "extra_params": {"camera_action_script": script}}
    with stepped(locked, **start) as (viewer, chunk):
        for index in range(1, case["chunks"]):
            if index == case["prompt_of_chunk"].index(1):
                interact(viewer, "night", {"prompt": case["prompts"][1]})
            chunk = step(viewer)
            assert receipts(chunk) == ([["night"], [], ["night"]] if index == 4 else [[], [], []])
        assert viewer.chunks() == []  # the script set the length
    assert_same(viewer.pixels([chunk]), np.load(GOLDEN / "keys" / "tensors.npz")["frames_8"])


def test_live_keys_override_a_script_and_get_receipts(plain):
    with stepped(plain, actions="s*9") as (viewer, first):
        reply = interact(viewer, "go", camera("keys", actions=["W", "l"]))
        assert (reply["type"], reply["event_id"]) == ("session.interaction.queued", "go")
        second = step(viewer)
        assert receipts(second) == [["go"], ["go"], []]
        viewer.send("session.ping")
        (event,), clock_s = second["ledger"]["events"], viewer.until("session.pong")["clock_s"]
        assert (event["event_id"], event["first_frame"]) == ("go", 9)
        assert first["ledger"]["decoded_s"] < event["received_s"] < second["ledger"]["decoded_s"] < clock_s

        interact(viewer, "tap", camera("keys", actions=["a"]))
        release = interact(viewer, None, camera("keys", actions=[]))["event_id"]
        third = step(viewer)
        assert receipts(third) == [["tap", release], [release], ["go", "tap"]]
        assert_same(viewer.pixels([first, second, third]), plain.frames(num_frames=33, actions="s*3,wl*3,a"))


def test_an_event_that_is_replaced_before_it_moves_anything_is_coalesced(plain):
    with stepped(plain) as (viewer, _):
        interact(viewer, "lost", camera("keys", actions=[]))
        interact(viewer, "kept", camera("keys", actions=["w"]))
        assert step(viewer)["coalesced_event_ids"] == ["lost"]


def scripted_like(chunks, keys, frames):
    """The script that holds `keys` from the latent frame at which the chunks' one event started."""
    (event,) = [event for chunk in chunks for event in chunk["ledger"]["events"]]
    return f"-*{(event['first_frame'] + 3) // 4},{keys}*{frames}"


@pytest.mark.parametrize(
    ("keys", "data"),
    [
        ("w", {"translation": [0, 0, 0.05]}),
        ("l", {"rotation": [0, math.sin(math.radians(3)), 0, math.cos(math.radians(3))]}),
        ("i", {"rotation": [math.sin(math.radians(2)), 0, 0, math.cos(math.radians(2))]}),
    ],
)
def test_a_velocity_is_a_held_key(plain, still, keys, data):
    with stepped(plain) as (viewer, first):
        interact(viewer, "v", camera("velocity", **data))
        chunks = [first, step(viewer), step(viewer)]
    assert receipts(chunks[2]) == [[], ["v"], []]
    assert_same(viewer.pixels(chunks), plain.frames(num_frames=33, actions=scripted_like(chunks, keys, 6)))
    assert np.abs(viewer.pixels(chunks).astype(int) - still).max() > 1


@pytest.mark.parametrize(("transition_chunks", "frames"), [(0, 1), (1, 3)])
def test_a_target_is_reached_in_equal_steps(plain, transition_chunks, frames):
    with stepped(plain) as (viewer, first):
        interact(viewer, "t", camera("target", translation=[0.05 * frames, 0, 0]), transition_chunks=transition_chunks)
        chunks = [first, step(viewer), step(viewer)]
    assert [name for chunk in chunks for name in chunk["completed_event_ids"]] == ["t"]
    assert_same(viewer.pixels(chunks), plain.frames(num_frames=33, actions=scripted_like(chunks, "d", frames)))


def test_bad_control_messages_are_named_and_change_nothing(plain, still):
    with stepped(plain) as (viewer, first):
        interact(viewer, "once", {"prompt": "a lake"})
        assert interact(viewer, "once", {"prompt": "a desert"})["code"] == "event_id_conflict"
        for event, param in [
            ({}, "event"),
            ({"prompt": ""}, "event.prompt"),
            ({"prompt": "x", "negative_prompt": "y"}, "event.negative_prompt"),
            ({"prompt": "a desert", **camera("keys", actions=["q"])}, "camera.data.actions"),
            (camera("velocity", actions=["w"]), "camera.data.actions"),
            (camera("target", rotation=[0, 0, 0, 0]), "camera.data.rotation"),
            (camera("target", translate=[0, 0, 1]), "event.multi_modal_data.camera.data.translate"),
            (camera("fly"), "interaction.event.multi_modal_data.camera.mode"),
        ]:
            error = interact(viewer, "bad", event)
            expected = {"code": "interaction_failed", "param": param, "event_id": "bad", "fatal": False}
            assert expected.items() <= error.items()
        for message, code in [
            ("{", "invalid_request"),
            (b"{}", "invalid_request"),
            ('{"type": "session.start"}', "invalid_request"),
            (" " * (2**17 + 1), "too_large"),
        ]:
            viewer.socket.send(message)
            assert {"code": code, "fatal": False}.items() <= viewer.receive().items()
        assert_same(viewer.pixels([first, step(viewer)]), still[:21])


def test_an_endless_stream_ends_when_it_is_stopped(plain):
    with plain.stream(fps=120) as viewer:
        chunks = [viewer.chunk(), viewer.chunk()]
        viewer.send("session.stop")
        chunks += viewer.chunks()
        assert close_code(viewer) == 1000
    assert viewer.start["num_frames"] is None
    assert (viewer.done["stopped"], viewer.done["chunks"]) == (True, len(chunks))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"format": "gif"}, "format"),
        ({"image_reference": None}, "image_reference"),
        ({"image_reference": {"image_url": IMAGE_URL[:300]}}, "image_reference"),
        ({"image_reference": {"image_url": "data:image/png,abc"}}, "image_reference"),
        ({"sampling_params": {"num_inference_steps": 8}}, "num_inference_steps"),
        ({"video_params": {"size": "64x64"}}, "video_params.size"),
        ({"streaming_pacing": {"mode": "clock"}}, "streaming_pacing.mode"),
        ({"type": "session.ping"}, "type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_start_names_the_field_and_ends_the_connection(plain, fields, param):
    with plain.stream(**fields) as viewer:
        expected = {"type": "error", "code": "invalid_request", "param": param, "fatal": True}
        assert expected.items() <= viewer.receive().items()
        assert close_code(viewer) == 1008


def test_a_recorded_path_cannot_be_stretched_without_limit(locked):
    with locked.stream(num_frames=10**9, extra_params={"action_path": "path"}) as viewer:
        assert viewer.receive()["param"] == "num_frames"


def test_only_so_many_events_may_wait_for_a_chunk(plain):
    with stepped(plain) as (viewer, _):
        for number in range(1024):
            assert interact(viewer, None, camera("keys", actions=[]))["type"] == "session.interaction.queued"
            if number % 256 == 0:
                time.sleep(0.1)  # stay within the message rate
        assert "1024" in interact(viewer, None, {"prompt": "a"})["message"]
        assert len(step(viewer)["started_event_ids"]) == 1024


def test_a_flood_of_messages_ends_the_stream(plain):
    with stepped(plain) as (viewer, _):
        with pytest.raises(ConnectionClosed):
            for _ in range(1_000_000):
                viewer.send("session.playback", position_seconds=0)
        assert viewer.receive()["code"] == "rate_limited"


@pytest.mark.slow
def test_both_sockets_give_up_on_a_client_that_starts_nothing(plain):
    with plain.connect() as native, plain.connect("/v1/realtime_video/generate") as adapter:
        adapter.send(b"\x01")
        problem = adapter.recv(90)
        assert Viewer(native).receive()["code"] == "start_timeout"
        assert adapter.recv(90) == problem  # the reason that its user should see last
        assert close_code(Viewer(native)) == close_code(Viewer(adapter)) == 1008
