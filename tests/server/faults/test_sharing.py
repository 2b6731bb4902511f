"""Several users on two slots, and requests that end badly."""

import json
import shutil

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import IMAGE, QUICK, Server, wait_for
from tests.server.faults.helpers import (
    NEVER_ENDS,
    SIZE,
    chunks_made,
    cut,
    delete,
    download,
    ending,
    pixels,
    raw_socket,
    submit,
    sync_clip,
    wait_idle,
    wait_running,
)

CURSED = "castle"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One word's embedding is NaN, so that good and bad requests can follow each other through a slot."""
    folder = tmp_path_factory.mktemp("sharing")
    model = shutil.copytree(QUICK, folder / "model")
    words = [word for word, _ in json.loads((model / "tokenizer/tokenizer.json").read_text())["model"]["vocab"]]
    weights = load_file(model / "text_encoder/model.safetensors")
    for name in weights.keys() & {"shared.weight", "encoder.embed_tokens.weight"}:
        weights[name][words.index(f"▁{CURSED}")] = np.nan
    save_file(weights, model / "text_encoder/model.safetensors", {"format": "pt"})
    with Server(folder / "data", model=model, max_streams=2, max_queue=2) as server:
        server.pixels, server.clip = pixels(server), sync_clip(server)
        yield server


@pytest.fixture
def server(shared):
    """Whatever a test does, the slots come back and the seed gives what it gave on the fresh server."""
    yield shared
    wait_idle(shared)
    assert pixels(shared) == shared.pixels
    assert shared.metric("rank_restarts_total") == 0 and "Traceback" not in shared.log
    wait_for(lambda: not [*(shared.folder / "clips").glob(".*"), *(shared.folder / "clips").glob("sync_*")])


def test_beyond_the_slots_is_a_queue_and_beyond_that_429(server):
    running = [submit(server, NEVER_ENDS) for _ in range(2)]
    first = submit(server)
    with server.stream(size=SIZE, num_frames=21) as second:
        assert second.until("session.queued")["position"] == 2
        assert [server.job(first)[name] for name in ("status", "queue_position")] == ["queued", 1]
        assert (server.metric("requests_running"), server.metric("requests_waiting")) == (2, 2)
        refused = server.post_clip(size=SIZE)
        assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 0
        with server.stream(size=SIZE) as third:
            assert ending(third)["code"] == "queue_full"

        delete(server, first)
        wait_for(lambda: second.until("session.queued")["position"] == 1)
        with server.stream(size=SIZE) as impatient:
            assert impatient.until("session.queued")["position"] == 2
        wait_for(lambda: server.metric("requests_waiting") == 1)
        delete(server, running[0])
        assert second.all_frames().tobytes() == server.pixels  # between the other clip's chunks
    delete(server, running[1])


def test_going_back_in_a_walk_takes_over_the_slot_ahead_of_the_queue(server):
    options = {"size": SIZE, "lockstep": True}
    with server.stream(resumable=True, **options) as old, server.stream(**options) as neighbour:
        for keys in ("", "", "w"):
            old.send("session.step", actions=[keys] * 3)
            old.chunk()
        neighbour.until("video.start")
        waiting = [submit(server), submit(server)]  # which fill the queue
        back = {"walk": old.start["session_id"], "at": 1, "replaces": old.start["resume_token"]}
        with server.stream(image_reference=None, prompt=None, **back | options) as new:
            assert new.receive()["type"] == "video.start" and ending(old)["code"] == "resumed_elsewhere"
            new.send("session.step")
            assert server.pixels.endswith(new.chunk()["data"])
            assert [new.start[name] for name in ("first_chunk_index", "first_frame", "prompt")] == [1, 9, "a lake"]
            assert [server.job(job)["status"] for job in waiting] == ["queued"] * 2


def test_deleting_a_running_clip_stops_it_and_starts_the_next(server):
    doomed, other, waiting = submit(server, NEVER_ENDS), submit(server, NEVER_ENDS), submit(server)
    wait_running(server, doomed)
    assert server.job(doomed)["status"] == "in_progress"
    delete(server, doomed)
    made = chunks_made(server, doomed)
    assert download(server, waiting) == server.clip
    assert chunks_made(server, doomed) <= made + 1
    assert server.http.get(f"/v1/videos/{doomed}").status_code == 404
    delete(server, other)


def test_a_client_that_gives_up_on_a_sync_clip_frees_its_slot(server):
    fields = {"prompt": "a lake", "size": SIZE, "num_frames": NEVER_ENDS}
    request = server.http.build_request("POST", "/v1/videos/sync", data=fields, files={"input_reference": IMAGE})
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    with raw_socket(server) as connection:
        connection.sendall(f"POST /v1/videos/sync HTTP/1.1\r\n{headers}\r\n".encode() + request.read())
        wait_for(lambda: server.metric("requests_running") == 1)
    wait_idle(server)


def test_nan_fails_the_request_with_a_reason_and_does_not_stay_in_the_slot(server):
    job = server.finished_job(submit(server, prompt=CURSED))
    assert job["status"] == "failed" and "NaN" in job["error"]["message"]
    assert server.http.get(f"/v1/videos/{job['id']}/content").status_code == 404
    assert sync_clip(server) == server.clip
    with server.stream(size=SIZE, fps=120) as viewer:
        viewer.chunk()
        viewer.send("session.interaction", interaction={"event": {"prompt": CURSED}})
        error = ending(viewer)
    assert error["code"] == "generation_failed" and "NaN" in error["message"]


@pytest.mark.slow
def test_a_late_stream_goes_before_a_clip_and_the_clip_still_moves(server):
    # No CPU keeps up with this rate and size, so the stream's deadline has always passed.
    with server.stream(size="256x192", fps=120, format="jpeg") as viewer:
        viewer.chunk()
        clip = submit(server, 9)
        while server.job(clip)["status"] != "completed":
            viewer.chunk()
        viewer.send("session.stop")
        viewer.chunks()
    (row,) = server.http.get(f"/v1/sessions/{clip}/ledger").json()["data"]
    assert row["queue_ms"] >= 5000
    assert server.metric("missed_deadlines_total") > 0


@pytest.mark.long
def test_memory_returns_after_many_sessions_end_in_every_way(server):
    def end_in_every_way():
        with server.stream(size=SIZE, prompt=CURSED) as failed:
            ending(failed)
        with server.stream(size=SIZE) as dropped, server.stream(size=SIZE) as stopped:
            dropped.chunk(), stopped.chunk()
            for _ in range(2):  # each brings an image of 4.8 MB, and leaves from the queue
                with server.stream(size="832x480") as queued:
                    queued.until("session.queued")
                delete(server, submit(server, size="832x480"))
                wait_for(lambda: server.metric("requests_waiting") == 0)
            cut(dropped)
            stopped.send("session.stop")
        wait_idle(server)

    def resident():
        return np.array([process.memory_info().rss for process in processes])

    processes = [psutil.Process(pid) for pid in (server.process.pid, *server.rank_pids())]
    before, files = resident(), processes[0].num_fds()
    for _ in range(5):
        end_in_every_way()
    wait_for(lambda: (resident() - before < 20e6).all(), what="memory to return")
    wait_for(lambda: processes[0].num_fds() <= files, what="files to be closed")
