"""What one user may take of a small server, what is counted, and how an operator steps in."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.harness import QUICK, Server, wait_for
from tests.server.faults.helpers import NEVER_ENDS, cut, resumed, wait_idle, with_startup_code
from tests.tokens import (
    SMALL,
    STEPPED,
    answer_to,
    last_error,
    problem,
    step_until_error,
    stop,
    totals_of,
    usage_of,
    with_token,
)
from tests.watching import going_on, step

STORAGE_BYTES = 300_000
# After SIGUSR1, a rank hangs in its next commit. That chunk's frames have left by then.
HANG_IN_A_COMMIT = """
import signal, sys, time
def hang(frame, event, argument):
    if frame.f_code.co_name == "commit":
        time.sleep(3600)
signal.signal(signal.SIGUSR1, lambda *_: sys.settrace(hang))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    options = {"api_key": "open-sesame", "max_streams": 2, "max_queue": 8, "walk_storage_gb": STORAGE_BYTES / 1e9}
    prefix = with_startup_code(folder, HANG_IN_A_COMMIT)
    with Server(folder / "data", prefix=prefix, model=QUICK, client_timeout=240, park_memory_gb=0, **options) as server:
        yield server


@pytest.fixture(autouse=True)
def at_rest(server):
    yield
    for session in server.http.get("/v1/sessions?live=true").json()["data"]:
        server.http.delete(f"/v1/sessions/{session['id']}")
    wait_idle(server)
    assert "Traceback" not in server.log


def test_seconds_count_across_clips_rewinds_resumes_and_forks(server):
    ann = with_token(server, max_seconds=81 / 16)
    assert problem(ann.post_clip(num_frames=93, **SMALL)) == (403, "limit_reached", "max_seconds")
    assert ann.post_clip("/v1/videos/sync", num_frames=21, fps=120, **SMALL).status_code == 200
    with ann.stream(**STEPPED) as first:
        assert len(step(first)) + len(step(first)) == 21
        cut(first)
    with resumed(ann, first, last=1) as again:
        assert len(step(again)) == 12
        with going_on(ann, again.start, at=1) as rewound:
            assert len(step(rewound)) == 12
            wait_for(lambda: usage_of(ann)[0]["frames"] == 66)
            with going_on(ann, rewound.start, replaces=None) as fork:
                frames, error = step_until_error(fork)
    assert (frames, error["code"], error["param"]) == (24, "limit_reached", "max_seconds")  # the last chunk is whole
    assert answer_to(ann, "session.start", walk=first.start["session_id"])["param"] == "max_seconds"
    assert problem(ann.post_clip(num_frames=1, **SMALL))[2] == "max_seconds"


def test_a_user_has_only_so_many_streams_whatever_the_token_and_a_rewind_is_no_new_one(server):
    ann = with_token(server, max_streams=1)
    second_tab = with_token(server, user=ann.token["user"], max_streams=1)
    with ann.stream(**STEPPED) as player:
        step(player)
        for caller in (ann, second_tab):
            refusal = answer_to(caller, "session.start", walk=player.start["session_id"], lockstep=True)
            assert (refusal["code"], refusal["param"]) == ("limit_reached", "max_streams")
        with going_on(ann, player.start) as rewound:
            step(rewound)
            stop(rewound)
    assert answer_to(second_tab, "session.start", walk=player.start["session_id"])["type"] == "video.start"


def test_users_who_ask_all_at_once_leave_room_for_a_newcomer(server):
    def flood(caller):
        with ThreadPoolExecutor(8) as threads:
            responses = list(threads.map(lambda _: caller.post_clip(num_frames=NEVER_ENDS, **SMALL), range(8)))
        assert {problem(response)[1] for response in responses if response.is_error} == {"queue_full"}
        return sum(response.is_success for response in responses)

    assert [flood(with_token(server)) for _ in range(4)] == [2, 2, 2, 2]  # a quarter of the queue each
    late = with_token(server)
    assert [late.post_clip(num_frames=NEVER_ENDS, **SMALL).status_code for _ in range(2)] == [200, 429]
    assert with_token(server).post_clip(num_frames=1, **SMALL).status_code == 200


def test_a_user_who_fills_the_walk_storage_loses_only_their_own_walks(server):
    ann, bob = with_token(server), with_token(server)
    hers = ann.post_clip("/v1/videos/sync", num_frames=9, **SMALL).headers["x-session-id"]
    walk = ann.http.get(f"/v1/sessions/{hers}/walk").content
    his = [bob.http.post("/v1/sessions", content=walk).json()["id"] for _ in range(STORAGE_BYTES // len(walk) + 2)]
    wait_for(lambda: bob.http.get(f"/v1/sessions/{his[0]}/walk").status_code == 404)
    assert ann.http.get(f"/v1/sessions/{hers}/walk").content == walk
    assert bob.http.get(f"/v1/sessions/{his[-1]}/walk").status_code == 200
    assert bob.http.delete(f"/v1/sessions/{his[-1]}").status_code == 200
    assert bob.http.get(f"/v1/sessions/{his[-1]}/walk").status_code == 404


def test_the_list_says_who_is_live_and_delete_ends_a_stream_or_a_clip(server):
    name = "<i>a\0b</i>"
    with server.stream(user=name, **STEPPED) as player:
        step(player)
        stream, clip = player.start["session_id"], server.post_clip(num_frames=NEVER_ENDS, **SMALL).json()["id"]
        live = server.http.get("/v1/sessions?live=true").json()["data"]
        assert [(found["id"], found["kind"], found["user"]) for found in live] == [
            (clip, "clip", None),
            (stream, "stream", "<i>a\ufffdb</i>"),
        ]
        wait_for(lambda: any(s["id"] == stream and s["live"] for s in server.http.get("/v1/sessions").json()["data"]))
        assert [found["id"] for found in server.http.get("/v1/sessions", params={"user": name}).json()["data"]] == [
            stream
        ]
        for _ in range(2):
            ended = server.http.delete(f"/v1/sessions/{stream}").json()
            assert (ended["live"], ended["state"], ended["frames"], ended["chunks"]) == (False, "ended", 9, 1)
        assert last_error(player)["code"] == "session_ended"
    assert answer_to(server, "session.resume", resume_token=player.start["resume_token"])["code"] == "resume_failed"
    assert server.http.get(f"/v1/sessions/{stream}/walk").status_code == 200
    assert not server.http.delete(f"/v1/sessions/{clip}").json()["live"]
    assert server.finished_job(clip)["error"]["code"] == "session_ended"
    wait_idle(server)


def test_usage_is_the_sum_of_the_ledgers_rows_across_a_rank_fault_a_restore_and_a_stop(server):
    ann, began = with_token(server), time.time()
    with ann.stream(**STEPPED) as player:
        step(player)
        wait_for(lambda: usage_of(ann))
        (rank,) = server.rank_pids()
        os.kill(rank, signal.SIGUSR1)
        step(player)
        os.kill(rank, signal.SIGKILL)
        step(player)
        with going_on(ann, player.start, at=2) as rewound:
            step(rewound)
            stop(rewound)
    clip = ann.post_clip(num_frames=NEVER_ENDS, **SMALL).json()["id"]
    wait_for(lambda: ann.job(clip)["progress"] or ann.http.get(f"/v1/sessions/{clip}").json()["chunks"])
    ann.http.delete(f"/v1/videos/{clip}")  # in the middle of a chunk, which is finished all the same

    def rows():
        names = player.start["session_id"], rewound.start["session_id"], clip
        return [row for name in names for row in ann.http.get(f"/v1/sessions/{name}/ledger").json()["data"]]

    wait_idle(server)
    wait_for(lambda: usage_of(ann) == [pytest.approx({"user": ann.token["user"]} | totals_of(rows()))], 30)
    assert sum(not row["ranks"] for row in rows()) == 1 and sum(bool(row["restore"]) for row in rows()) == 2

    user = {"user": ann.token["user"]}
    assert usage_of(server, **user, start_time=began, end_time=time.time()) == usage_of(ann)
    assert usage_of(server, **user, end_time=began - 60) == usage_of(server, **user, start_time=time.time() + 60) == []
    assert problem(server.http.get("/v1/usage?since=0"))[2] == "since"
    assert problem(server.http.get("/v1/usage?start_time=9&end_time=1"))[2] == "end_time"


def test_rewinds_do_not_restart_the_stream_timeout_and_totals_outlive_the_ledger(tmp_path):
    options = {"max_streams": 1, "stream_timeout": 5, "ledger_rows": 1}
    with Server(tmp_path / "data", model=QUICK, **options) as server, ExitStack() as sockets:
        first = player = sockets.enter_context(server.stream(user="ann", **STEPPED))
        step(player)
        for _ in range(40):  # each stream by itself is far shorter than the limit
            player = sockets.enter_context(going_on(server, player.start))
            with suppress(TimeoutError):
                while (message := player.receive(0.5 if player.start else 90))["type"] != "error":
                    pass
                break
        assert message.get("code") == "stream_timeout"
        with going_on(server, first.start) as player:  # this one has had to queue, so it has a turn of its own
            step(player)
        wait_for(lambda: server.http.get(f"/v1/sessions/{first.start['session_id']}/ledger").status_code == 404)
        assert usage_of(server, user="ann")[0]["frames"] == 9
