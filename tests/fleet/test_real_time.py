"""`--admit real-time`. The margins are so wide that no machine's speed changes the outcome."""

from contextlib import ExitStack

from tests.harness import QUICK, Server
from tests.server.faults.helpers import SIZE, sync_clip

LIGHT = {"size": SIZE, "fps": 1}  # a chunk plays for 12 s
HEAVY = {"size": "256x256", "fps": 60}


def test_a_stream_starts_only_where_measured_chunks_leave_time_for_it(tmp_path):
    with Server(tmp_path / "data", model=QUICK, admit="real-time") as server, ExitStack() as later:
        with server.stream(**LIGHT) as first, server.stream(**LIGHT, lockstep=True) as stepped:
            first.chunk(), stepped.until("video.start")
            with server.stream(**LIGHT) as second:
                assert second.receive()["type"] == "session.queued"  # no chunk with a full window has been timed
                sync_clip(server, 9 + 12 * 11)
                second.chunk()
                heavy = later.enter_context(server.stream(**HEAVY))
                assert heavy.receive()["type"] == "session.queued"
                assert server.metric("requests_running") == 3 < server.metric("slots")
        heavy.until("video.start")  # an idle replica takes any
