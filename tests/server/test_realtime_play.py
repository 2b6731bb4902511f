"""WS /v1/realtime/video, as a game or a program uses it: latent frames, continuous motion, lockstep and uploads."""

import io
import math
import time
from contextlib import contextmanager

import av
import numpy as np
import pytest

from tests.harness import IMAGE, wait_for
from tests.server.steering import camera, close_code, interact

SIZE = "32x32"


@contextmanager
def lockstep(server, **fields):
    with server.stream(size=SIZE, lockstep=True, **fields) as viewer:
        viewer.until("video.start")
        yield viewer


def step(viewer, **fields):
    viewer.send("session.step", **fields)
    return viewer.chunk()


def headings(chunk):
    """Degrees to the right, and up, at each latent frame."""
    forward = np.array(chunk["poses"])[:, :3, 2]
    return np.degrees([np.arctan2(forward[:, 0], forward[:, 2]), np.arcsin(-forward[:, 1])]).T


def test_latent_frames_come_one_by_one_and_add_up_to_the_same_video(plain):
    options = {"size": SIZE, "num_frames": 15, "actions": "w*4"}
    with plain.stream(delivery="latent_frame", **options) as viewer:
        pieces = viewer.chunks()
    facts = ("transport_chunk_index", "generation_chunk_index", "first_frame", "num_frames", "ends_chunk")
    expected = [(0, 0, 0, 1, False), (1, 0, 1, 4, False), (2, 0, 5, 4, True), (3, 1, 9, 4, False), (4, 1, 13, 2, True)]
    assert [tuple(piece[name] for name in facts) for piece in pieces] == expected
    assert [piece["ledger"]["frames"] for piece in pieces if "ledger" in piece] == [9, 6]
    assert [pose[2][3] for piece in pieces for pose in piece["poses"]] == pytest.approx(
        [0, 0.05, 0.1, 0.15, 0.15], 1e-4
    )
    assert viewer.pixels(pieces).tobytes() == plain.frames(**options).tobytes()
    rows = plain.http.get(f"/v1/sessions/{viewer.start['session_id']}/ledger").json()["data"]
    assert pieces[-1]["previous_mfu"] == rows[0]["mfu"]

    with plain.stream(delivery="latent_frame", format="m4s", **options) as viewer:
        data = b"".join(piece["data"] for piece in viewer.chunks()[:2])
    with av.open(io.BytesIO(data)) as video:
        assert len(list(video.decode(video=0))) == 5


def test_key_to_picture_time_is_split_into_parts_that_add_up_to_the_metric(plain):
    def displayed():
        return [plain.metric(f"key_to_frame_seconds_{name}", until="displayed") for name in ("count", "sum")]

    def stored():
        rows = plain.http.get(f"/v1/sessions/{viewer.start['session_id']}/ledger").json()["data"]
        return len(rows) == 2 and rows[1]["displayed_s"] and rows[1]["events"]

    count, total_s = displayed()
    with lockstep(plain, delivery="latent_frame") as viewer:
        interact(viewer, "in the queue", camera("keys", actions=["a"]))
        step(viewer), viewer.chunk(), viewer.chunk()
        pressed_at = time.monotonic()
        interact(viewer, "go", camera("keys", actions=["w"]))
        time.sleep(0.1)
        (event,) = step(viewer)["events"]
        assert (viewer.chunk()["events"], viewer.chunk()["ledger"]["events"]) == ([], [event])
        time.sleep(0.1)
        viewer.send("session.playback", position_seconds=(event["first_frame"] + 0.01) / 16)
        (event,) = wait_for(stored)
    parts_ms = [event[f"{part}_ms"] for part in ("wait", "denoise", "decode", "encode", "display")]
    assert min(parts_ms) > 0 and parts_ms[0] >= 100 and parts_ms[-1] >= 99
    assert displayed() == [count + 1, pytest.approx(total_s + sum(parts_ms) / 1000)]
    assert sum(parts_ms) < 1000 * (time.monotonic() - pressed_at)


def test_just_in_time_waits_for_the_playhead_and_keeps_the_margin_that_it_is_given(plain):
    with plain.stream(size=SIZE, fps=1, streaming_pacing={"mode": "just_in_time", "max_lead_ms": 60_000}) as viewer:
        viewer.chunk()  # which plays for 9 s
        with pytest.raises(TimeoutError):
            viewer.chunk(timeout=0.3)
        viewer.send("session.playback", position_seconds=4.5, margin_seconds=5)
        assert viewer.chunk()["pacing"]["wait_seconds"] < 4


def test_driving_at_whole_amounts_is_holding_keys(plain):
    with lockstep(plain) as viewer:
        chunks = [step(viewer)]
        interact(viewer, None, camera("drive", forward=1, yaw=-1))
        chunks.append(step(viewer))
        for amounts in ({"right": 0.5, "forward": 1}, {"right": 1}, {}):  # a tap, and the end of a hold
            interact(viewer, None, camera("drive", **amounts))
        chunks.append(step(viewer))
    expected = plain.frames(size=SIZE, num_frames=33, actions="-*3,wj*3,d")
    assert viewer.pixels(chunks).tobytes() == expected.tobytes()


def test_mouse_movement_adds_up_is_never_lost_and_keeps_the_horizon_level(plain):
    with lockstep(plain) as viewer:
        step(viewer)
        for _ in range(3):
            interact(viewer, None, camera("drive", look=[3, 2]))
        np.testing.assert_allclose(headings(step(viewer)), [[3, 2], [6, 4], [9, 6]], atol=1e-6)
        interact(viewer, None, camera("drive", forward=0.5, look=[100, 0]))
        chunks = [step(viewer), step(viewer)]
    assert np.concatenate([headings(chunk) for chunk in chunks])[:, 0] == pytest.approx([33, 57, 81, 105, 109, 109])
    poses = np.array(chunks[1]["poses"])
    assert np.abs(poses[:, 1, [0, 3]]).max() < 1e-9  # no roll, and no climb
    assert np.linalg.norm(poses[2, :3, 3] - poses[1, :3, 3]) == pytest.approx(0.025, 1e-4)


def test_lockstep_makes_one_chunk_for_each_step_from_its_keys_or_motions(plain):
    forward = np.eye(4)
    forward[2, 3] = 1
    with lockstep(plain) as viewer:
        with pytest.raises(TimeoutError):
            viewer.receive(timeout=0.3)
        for fields, param in [
            ({"actions": ["w"]}, "actions"),
            ({"actions": ["w", "q", "w"]}, "actions"),
            ({"motions": [(2 * forward).tolist()] * 3}, "motions"),
            ({"motions": [[[math.inf] * 4] * 4] * 3}, "motions"),
            ({"prompt": " "}, "prompt"),
            ({"keys": "w"}, "keys"),
        ]:
            viewer.send("session.step", **fields)
            error = viewer.receive()
            assert (error["code"], error["fatal"]) == ("invalid_request", False) and param in (error["param"] or param)
        viewer.send("session.step", actions=["s", ["l"], "j"])
        viewer.send("session.step", motions=[forward.tolist()] * 3)
        chunks = [viewer.chunk(), viewer.chunk(), step(viewer)]
        night = step(viewer, prompt="night")
    expected = plain.frames(size=SIZE, num_frames=45, actions="s,l,j,w*3").astype(int)
    assert (
        np.abs(viewer.pixels(chunks) - expected[:33]).max() <= 1 < np.abs(viewer.pixels([night]) - expected[33:]).max()
    )
    assert night["completed_event_ids"] == [] and night["ledger"]["deadline_slack_ms"] is None


def test_a_stream_has_its_own_preset(plain):
    preset = {"chunk_frames": 1, "sink": 2, "window": 8, "flow_shift": 3.0, "num_inference_steps": 2}
    with plain.stream(size=SIZE, num_frames=9, **preset) as viewer:
        assert [chunk["num_frames"] for chunk in viewer.chunks()] == [1, 4, 4]
    assert viewer.start["preset"] == preset


def test_an_image_may_follow_in_pieces(plain):
    image = IMAGE + bytes(40_000)
    options = {"size": SIZE, "num_frames": 9}
    with plain.stream(image_reference=None, image_bytes=len(image), **options) as viewer:
        for start in range(0, len(image), 2**14):
            viewer.socket.send(image[start : start + 2**14])
            assert viewer.receive()["received_bytes"] == min(len(image), start + 2**14)
        assert viewer.all_frames().tobytes() == plain.frames(**options).tobytes()


@pytest.mark.parametrize("piece", [b"short", bytes(20_001), "x" * 20_000, bytes(20_000)], ids=lambda piece: len(piece))
def test_a_bad_piece_of_an_image_is_refused(plain, piece):
    with plain.stream(image_reference=None, image_bytes=20_000) as viewer:
        viewer.socket.send(piece)
        while (error := viewer.receive())["type"] == "session.upload":
            pass
        assert (error["param"], close_code(viewer)) == ("image_bytes", 1008)


def test_the_later_vllm_omni_clients_are_paced_and_may_ask_for_any_transition(plain):
    with plain.stream(size=SIZE, streaming_buffer_seconds=0.75) as viewer:
        first = viewer.chunk()
        assert (first["output_chunk_index"], first["pacing"]["retained_bytes"]) == (0, first["byte_length"])
        for event, chunks in [({"prompt": "night"}, 3), (camera("velocity"), 3), (camera("target"), None)]:
            assert interact(viewer, None, event, transition_chunks=chunks)["type"] == "session.interaction.queued"
        viewer.send("session.playback", position_seconds=9 / 16)
        second = viewer.chunk()
    assert second["output_chunk_index"] == 1 and len(second["started_event_ids"]) == 3
