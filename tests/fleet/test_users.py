"""A user's token, limits and totals, on two replicas with two slots each."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

import worldreel
from tests.fleet.replicas import Fleet
from tests.harness import IMAGE, wait_for
from tests.server.faults.helpers import NEVER_ENDS, resumed, wait_idle
from tests.tokens import SMALL, STEPPED, holding, last_error, step_until_error, totals_of, usage_of, with_token
from tests.watching import going_on, step, watcher
from worldreel.engine.ledger.store import Ledger


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, services):
    options = {"max_streams": 2, "max_queue": 4, "client_timeout": 240, "stream_timeout": 3600}
    with Fleet(tmp_path_factory.mktemp("users"), *services, 2, **options) as fleet:
        wait_for(lambda: len(fleet.query("SELECT id FROM replicas")) == 2)
        yield fleet
        assert "Traceback" not in fleet.logs


def at_both(fleet, **fields):
    """One token's holder, at the replica that made the token and at the other."""
    near = with_token(fleet.replicas[0], **fields)
    return near, holding(fleet.replicas[1], near.token["token"])


def test_requests_that_reach_both_replicas_at_once_share_one_limit(fleet):
    near, far = at_both(fleet, max_streams=1)

    def start(caller):
        player = sockets.enter_context(caller.stream(**STEPPED))
        while (message := player.receive())["type"] not in ("video.start", "error"):
            pass
        return message.get("param")

    with ExitStack() as sockets, ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(start, [near, far] * 3), key=str) == [None] + ["max_streams"] * 5
        posts = threads.map(lambda caller: caller.post_clip(num_frames=NEVER_ENDS, **SMALL), [near, far] * 3)
        assert sorted(response.status_code for response in posts) == [200] + [429] * 5
        fleet.replicas[1].http.delete(f"/v1/tokens/{near.token['id']}")
    wait_for(lambda: not fleet.front.http.get("/v1/sessions?live=true").json()["data"])


def test_seconds_and_the_stream_timeout_go_on_counting_after_a_rewind_to_the_other_replica(fleet):
    near, far = at_both(fleet, max_streams=1, max_seconds=45 / 16)
    with near.stream(**STEPPED) as player:
        assert len(step(player)) + len(step(player)) == 21
        earlier_s = wait_for(lambda: (held_s := fleet.row(player.start["session_id"]).slot_seconds) > 2 and held_s)
        with going_on(far, player.start, at=1) as rewound:
            name = rewound.until("video.start")["session_id"]
            assert fleet.row(name).slot_seconds >= earlier_s
            frames, error = step_until_error(rewound)
    assert (frames, error["param"]) == (24, "max_seconds")


@pytest.mark.parametrize("what", ["token", "session"])
def test_the_other_replica_keeps_strangers_out_and_ends_a_relayed_stream(fleet, what):
    (near, far), (_, stranger) = at_both(fleet), at_both(fleet)
    with near.stream(**STEPPED) as player:
        step(player)
        name = player.start["session_id"]
        with resumed(stranger, player) as refused:
            assert last_error(refused)["code"] == "resume_failed"
        assert stranger.http.get(f"/v1/sessions/{name}/ledger").status_code == 404
        assert [(found["id"], found["live"]) for found in far.http.get("/v1/sessions").json()["data"]] == [(name, True)]
        with (
            resumed(far, player, last=0) as relayed,
            watcher(with_token(far, scope="watch", session=name), name) as viewer,
        ):
            step(relayed)
            viewer.chunk()
            if what == "token":
                fleet.replicas[0].http.delete(f"/v1/tokens/{near.token['id']}")
                assert last_error(relayed)["code"] == "token_revoked"
                assert last_error(viewer)["code"] == "token_revoked"
            else:
                far.http.delete(f"/v1/sessions/{name}")
                assert last_error(relayed)["code"] == "session_ended"
    wait_idle(fleet.replicas[0])


def test_usage_is_the_sum_of_the_ledgers_rows_across_a_move(fleet):
    ann = with_token(fleet.front)
    with worldreel.Client(ann.url, ann.token["token"]) as client, client.stream("a lake", IMAGE, **SMALL) as stream:
        frames = sum(len(next(stream).frames) for _ in range(8))
        (session,) = ann.http.get("/v1/sessions").json()["data"]
        (successor,) = set(fleet.replicas) - {owner := fleet.owner(session["id"])}
        owner.process.terminate()
        assert owner.process.wait(120) == 0
        frames += sum(len(next(stream).frames) for _ in range(4))
    wait_idle(successor)

    with closing(Ledger(owner.folder)) as ledger:
        before = ledger.session_rows(session["id"])
    after = successor.http.get(f"/v1/sessions/{session['id']}/ledger").json()["data"]
    rows = before + [row for row in after if row["chunk"] > before[-1]["chunk"]]
    assert len(before) < len(rows) < len(before) + len(after)  # the successor decoded some again
    assert usage_of(successor, user=ann.token["user"]) == [pytest.approx({"user": ann.token["user"]} | totals_of(rows))]
    assert totals_of(rows)["frames"] == frames
