"""A live stream outlives its server, and is told while it waits."""

import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.harness import QUICK, Server, wait_for
from tests.server.faults.helpers import SIZE, ending, resumed

OPTIONS = {"size": SIZE, "num_frames": 117, "actions": "w*9,l*9,a*12", "delivery": "latent_frame", "lockstep": True}


def steps(viewer, count, **fields):
    for _ in range(count):
        viewer.send("session.step", **fields)
    return [viewer.chunk() for _ in range(3 * count)]


def begin(viewer, steered):
    """Past the first roll of the window, with a change of prompt, and then input that no chunk has taken yet."""
    pieces = steps(viewer, 4) + steps(viewer, 1, prompt="night", actions=["d"] * 3 if steered else None)
    pieces += steps(viewer, 2)
    target = {"multi_modal_data": {"camera": {"mode": "target", "data": {"translation": [0, 0, 1]}}}}
    viewer.send("session.interaction", interaction={"event": target if steered else {"prompt": "dawn"}})
    assert "stored" not in viewer.until("session.interaction.queued")
    return pieces


@pytest.mark.parametrize(
    ("stop", "steered"), [(signal.SIGKILL, False), pytest.param(signal.SIGTERM, True, marks=pytest.mark.long)]
)
def test_a_resumable_stream_outlives_its_server_with_the_same_frames(tmp_path, stop, steered):
    with Server(tmp_path / "data", model=QUICK, drain_timeout=0) as server:
        with server.stream(resumable=True, **OPTIONS) as viewer:
            pieces = begin(viewer, steered)
        with resumed(server, viewer, 6) as again:  # after any drop, a target starts with the next chunk
            expected = viewer.pixels(pieces + steps(again, 3))
            again.until("session.done")
        with server.stream(resumable=True, **OPTIONS) as first:
            pieces = begin(first, steered)[:-4]  # the last four were lost on their way
            server.process.send_signal(stop)
            if stop == signal.SIGTERM:
                assert {"code": "shutting_down", "resumable": True}.items() <= ending(first).items()
            server.process.wait()
    assert not any(first.start["resume_token"].encode() in file.read_bytes() for file in tmp_path.rglob("*.sqlite*"))

    with closing(sqlite3.connect(tmp_path / "data/sessions.sqlite")) as db, db:
        db.execute("UPDATE sessions SET expires_at = expires_at - 86400")  # the server was down for a day

    with Server(tmp_path / "data", wait=False, model=QUICK, fault_timeout=1, walk_storage_gb=1e-9) as server:
        with resumed(server, first, keep_token=True, received_frames=65) as second:
            pieces += [second.chunk() for _ in range(4)] + steps(second, 3)
        assert (second.start["session_id"], second.start["first_frame"]) == (first.start["session_id"], 65)
        assert second.pixels(pieces).tobytes() == expected.tobytes()
        assert server.metric("restores_total", kind="stream") == 1
        check_waiting(server, first.start["session_id"])


def check_waiting(server, walk):
    """A restore and a fault are told, and the wait for new ranks has an end."""
    (rank,) = server.rank_pids()
    os.kill(rank, signal.SIGSTOP)
    with server.stream(walk=walk, at=5, image_reference=None, size=None) as viewer:
        try:
            assert {"reason": "restoring", "progress": 0}.items() <= viewer.until("session.waiting").items()
        finally:
            os.kill(rank, signal.SIGKILL)
        (successor,) = wait_for(lambda: set(server.rank_pids()) - {rank})
        os.kill(successor, signal.SIGSTOP)
        try:
            wait_for(lambda: viewer.until("session.waiting")["reason"] == "ranks")
            assert ending(viewer)["code"] == "rank_failure"
        finally:
            os.kill(successor, signal.SIGKILL)
