"""Clients that pause, stall, vanish and come back."""

import io
import os
import select
import signal
import time
from contextlib import ExitStack

import av
import pytest

from tests.harness import IMAGE_URL, QUICK, Server, Viewer, wait_for
from tests.server.faults.helpers import (
    SIZE,
    chunks_made,
    cut,
    ending,
    pixels,
    raw_socket,
    read_to_end,
    resumed,
    submit,
    wait_idle,
)

TIMEOUT_S = 3
IN_STEP = {"max_lead_ms": 1, "idle_timeout_s": 600}  # a chunk starts only when the one before has been played
SCRIPT = {"camera_action_script": [[["w"], ["w", "l"], ["a"]]] * 8}  # past the first roll of the KV window
SCRIPT_FRAMES = 93


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients") / "data"
    with Server(folder, model=QUICK, client_timeout=TIMEOUT_S, resume_window=TIMEOUT_S, clip_ttl=2) as server:
        server.pixels = pixels(server)
        yield server


@pytest.fixture
def server(shared):
    """Whatever a test does, the slots come back and the seed gives what it gave on the fresh server."""
    yield shared
    wait_idle(shared)
    assert pixels(shared) == shared.pixels
    assert shared.metric("rank_restarts_total") == 0 and "Traceback" not in shared.log


def step(viewer):
    viewer.send("session.playback", position_seconds=9999)
    return viewer.chunk()


def test_a_playhead_paces_the_stream_and_one_that_stands_still_expires(server):
    with server.stream(size=SIZE, streaming_pacing={"max_lead_ms": 1500, "idle_timeout_s": 2}) as viewer:
        viewer.chunk(), viewer.chunk()  # they end at 0.56 and 1.31 s, and the next would at 2.06
        viewer.send("session.playback", position_seconds=0.6)
        assert viewer.chunk()["pacing"]["lead_seconds"] == pytest.approx(33 / 16 - 0.6)
        viewer.send("session.playback", position_seconds=0.1)  # backwards, so it is ignored
        assert viewer.receive().get("code") == "idle_timeout"
    assert chunks_made(server, viewer.start["session_id"]) == 3


def test_an_endless_stream_is_paced_by_the_clock(server):
    with server.stream(size=SIZE) as viewer:
        rows = [viewer.chunk()["ledger"] for _ in range(4)]
    # Flat out, the fourth chunk would be made 2 s before it is due. A slow machine only makes it later.
    assert max(row["deadline_slack_ms"] for row in rows[1:]) < 1500


def test_a_reader_that_stops_pauses_its_stream_and_then_loses_it(server):
    with server.connect(max_queue=1) as socket:
        viewer, image = Viewer(socket), {"image_url": IMAGE_URL}
        viewer.send("session.start", prompt="a", image_reference=image, size="96x64", num_frames=14_400, format="raw")
        session_id = viewer.until("video.start")["session_id"]
        assert pixels(server) == server.pixels  # others carry on
        wait_idle(server)
        assert chunks_made(server, session_id) < 12  # what the sockets hold, and two more


@pytest.mark.slow
def test_stalled_senders_are_all_let_go(server):
    upload = b"POST /v1/videos HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: 9999\r\n\r\n{"
    health = b"GET /health HTTP/1.1\r\nHost: x\r\n"
    with ExitStack() as stack:
        silent, half, second, uploader, trickler = (stack.enter_context(raw_socket(server)) for _ in range(5))
        half.sendall(health)
        second.sendall(health + b"\r\n")
        assert second.recv(12) == b"HTTP/1.1 200"
        second.sendall(b"G")
        uploader.sendall(upload)
        trickler.sendall(upload)
        while not select.select([trickler], [], [], 0.2)[0]:
            trickler.sendall(b" ")
        trickler.sendall(b" ")  # after its answer, when no request is in progress
        assert read_to_end(silent) == read_to_end(half) == b""
        assert b"rank_pids" in read_to_end(second)
        assert read_to_end(uploader).startswith(b"HTTP/1.1 408")
        assert read_to_end(trickler).startswith(b"HTTP/1.1 408")


@pytest.mark.slow
def test_a_finished_clip_expires_with_its_file(server):
    job_id = submit(server)
    wait_for(lambda: server.http.get(f"/v1/videos/{job_id}").status_code == 404)
    server.wait_for_log(f"{job_id} completed")
    wait_for(lambda: not any((server.folder / "clips").iterdir()))


def test_a_resumed_stream_equals_an_unbroken_one(server):
    options = {"size": SIZE, "num_frames": SCRIPT_FRAMES, "extra_params": SCRIPT}
    unbroken = server.frames(**options)
    with server.stream(resumable=True, **options) as first:
        chunks = [first.chunk(), first.chunk()]
        first.chunk()  # lost on its way
        cut(first)
    with resumed(server, first, 1) as second:
        chunks += [second.chunk() for _ in range(3)]
        cut(second)
    with resumed(server, second, 4) as third:
        chunks += third.chunks()
    assert third.start["resumed"] and third.start["first_chunk_index"] == 5
    assert [chunk["generation_chunk_index"] for chunk in chunks] == list(range(8))
    assert third.pixels(chunks).tobytes() == unbroken.tobytes()

    # The end may be lost too, but an ended stream cannot be kept for ever by asking again and again.
    viewer, outcomes = third, []
    for _ in range(4):
        with resumed(server, viewer, 6) as later:
            outcomes.append(later.receive().get("code"))
            if outcomes[-1] is None:
                assert later.chunks()[0]["data"] == chunks[7]["data"]
                viewer = later
    assert outcomes[0] is None and outcomes[-1] == "resume_failed"


def test_a_kept_token_survives_a_lost_answer_and_resumes_inside_a_chunk(server):
    with server.stream(size=SIZE, num_frames=21, resumable=True, delivery="latent_frame", lockstep=True) as first:
        first.send("session.step")
        pieces = [first.chunk(), first.chunk()]
        cut(first)
    with resumed(server, first, keep_token=True, received_frames=5) as unlucky:
        unlucky.until("video.start")
        cut(unlucky)
    with resumed(server, first, keep_token=True, received_frames=22) as mistaken:
        assert ending(mistaken)["param"] == "received_frames"
    with resumed(server, first, keep_token=True, received_frames=5) as third:
        third.send("session.step")
        pieces += third.chunks()
    assert (third.start["first_frame"], third.start["resume_token"]) == (5, first.start["resume_token"])
    assert third.pixels(pieces).tobytes() == server.pixels
    with server.stream(size=SIZE, num_frames=1, replaces=first.start["resume_token"]) as last:
        last.chunks()
    with resumed(server, first) as late:
        assert ending(late)["code"] == "resume_failed"


@pytest.mark.slow
def test_a_pause_of_the_machine_runs_out_no_timeout_and_no_allowance(server):
    pids, pause_s = [server.process.pid, *server.rank_pids()], 2 * TIMEOUT_S
    with (
        server.stream(size=SIZE, streaming_pacing={"max_lead_ms": 1, "idle_timeout_s": TIMEOUT_S}) as watcher,
        server.stream(size=SIZE) as steerer,
    ):
        watcher.chunk(), steerer.chunk()
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            for number in range(200 * pause_s):  # more than a burst, and more than may wait for a chunk
                steerer.hold("", str(number))
            time.sleep(pause_s)
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
        watcher.send("session.playback", position_seconds=9999)
        while str(number) not in steerer.chunk()["started_event_ids"]:
            pass
        watcher.chunk()


def test_a_resume_takes_over_from_a_connection_that_seems_alive(server):
    with server.stream(size=SIZE, num_frames=21, resumable=True, streaming_pacing=IN_STEP) as old:
        first = old.chunk()
        with resumed(server, old, 0) as new:
            assert ending(old)["code"] == "resumed_elsewhere"
            assert new.all_frames().tobytes() == server.pixels.removeprefix(first["data"])
        with resumed(server, old, 0) as stale:
            assert ending(stale)["code"] == "resume_failed"


def test_a_parked_stream_holds_its_slot_until_it_expires(server):
    with server.stream(size=SIZE, resumable=True) as viewer:
        viewer.chunk()
        dropped_at = time.monotonic()
        cut(viewer)
    wait_idle(server)
    assert time.monotonic() - dropped_at >= TIMEOUT_S
    with resumed(server, viewer, 0) as late:
        assert ending(late)["code"] == "resume_failed"


def test_a_drop_lets_go_of_held_keys(server):
    options = {"size": SIZE, "num_frames": 33, "resumable": True, "streaming_pacing": IN_STEP}

    def walk(viewer):
        viewer.chunk()
        viewer.hold("w", "forward")
        assert step(viewer)["active_event_ids"] == ["forward"]

    with server.stream(**options) as held:
        walk(held)
        walking = step(held)["data"]
    with server.stream(**options) as released:
        walk(released)
        released.hold("")
        standing = step(released)["data"]
    with server.stream(**options) as dropped:
        walk(dropped)
        cut(dropped)
    with resumed(server, dropped, 1) as viewer:
        chunk = viewer.chunk()
    assert chunk["completed_event_ids"] == ["forward"]
    assert chunk["data"] == standing != walking


def test_resumed_h264_plays_by_itself_and_keeps_its_timestamps(server):
    with server.stream(size=SIZE, num_frames=33, format="m4s", resumable=True) as first:
        first.chunk()
        cut(first)
    with resumed(server, first, 0) as second:
        data = b"".join(chunk["data"] for chunk in second.chunks())
    assert data[4:8] == b"ftyp"
    with av.open(io.BytesIO(data)) as video:
        frames = list(video.decode(video=0))
    assert frames[0].key_frame
    assert [round(16 * frame.time) for frame in frames] == list(range(9, 33))
