"""Two replicas with one slot each. A test that ends a replica starts another in its place."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

import worldreel
from tests.browsers import CHROMIUM, chromium
from tests.fleet.replicas import KEY, Fleet, frozen
from tests.harness import IMAGE, QUICK, WORLDREEL, Viewer, wait_for
from tests.player.driver import Player, decoded, need
from tests.proxy import Proxy
from tests.server.faults.helpers import (
    NEVER_ENDS,
    SIZE,
    chunks_made,
    cut,
    delete,
    download,
    ending,
    resumed,
    submit,
    sync_clip,
    wait_idle,
    wait_running,
)
from tests.services import PASSWORD, SECRET_KEY
from tests.watching import decode, difference, going_on, step, until_count, until_picture, watcher

STREAM = {"size": SIZE, "actions": "w*9,l*9,a*12", "lockstep": True, "resumable": True}


@pytest.fixture(scope="module")
def store_line(services):
    with Proxy(services[1].url) as line:
        yield line


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, services, store_line):
    options = {"max_streams": 1, "max_queue": 1, "client_timeout": 240}
    with Fleet(tmp_path_factory.mktemp("fleet"), *services, 2, store_line.url, **options) as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def at_rest(fleet):
    for place, replica in enumerate(fleet.replicas):
        if replica.process.poll() is not None:
            fleet.start(place)
    wait_for(lambda: len(fleet.query("SELECT id FROM replicas")) == 2, what="the lost replica's lease to lapse")
    for replica in fleet.replicas:
        wait_idle(replica)
    yield
    assert not any(text in fleet.logs for text in ("Traceback", PASSWORD, SECRET_KEY, KEY))


def steps(viewer, count):
    for _ in range(count):
        viewer.send("session.step")
    return [viewer.chunk()["data"] for _ in range(count)]


def change_prompt(viewer):
    viewer.send("session.interaction", interaction={"event": {"prompt": "night"}})
    return viewer.until("session.interaction.queued")


def stop(viewer):
    viewer.send("session.stop")
    viewer.until("session.done")


@contextmanager
def stream(replica):
    with replica.stream(**STREAM) as viewer:
        yield viewer
        stop(viewer)


@pytest.fixture(scope="module")
def unbroken(fleet):
    """Eight chunks, with a new prompt after the third."""
    with stream(fleet.replicas[0]) as viewer:
        first = steps(viewer, 3)
        change_prompt(viewer)
        return first + steps(viewer, 5)


def test_any_replica_answers_for_a_clip(fleet):
    a, b = fleet.replicas
    job_id = submit(a)
    content = download(b, job_id)
    assert download(a, job_id) == content == sync_clip(b)
    for replica in (a, b):
        assert job_id in [job["id"] for job in replica.http.get("/v1/videos").json()["data"]]
        rows = replica.http.get(f"/v1/sessions/{job_id}/ledger").json()["data"]
        assert [row["chunk"] for row in rows] == [0, 1]
        assert replica.http.get(f"/v1/sessions/{job_id}/walk").status_code == 200
    signed = b.http.get(a.job(job_id)["content_url"], headers={"Authorization": "", "Range": "bytes=4-99"})
    assert (signed.status_code, signed.content) == (206, content[4:100])
    assert fleet.row(job_id).frames == 21 and fleet.objects(f"sessions/{job_id}")

    delete(b, job_id)
    assert a.http.get(f"/v1/videos/{job_id}").status_code == 404
    assert f"clips/{job_id}.mp4" not in fleet.objects("clips")
    wait_for(lambda: not fleet.objects(f"sessions/{job_id}"), what="the last of its objects to go")


def test_a_running_clip_is_deleted_at_the_other_replica(fleet):
    job_id = submit(fleet.replicas[0], NEVER_ENDS)
    wait_running(fleet.replicas[0], job_id)
    (other,) = set(fleet.replicas) - {owner := fleet.owner(job_id)}
    delete(other, job_id)
    wait_idle(owner)
    wait_for(lambda: not fleet.objects(f"sessions/{job_id}"), what="the last of its objects to go")
    assert owner.http.get(f"/v1/videos/{job_id}").status_code == 404


def test_a_ticket_opens_one_socket_at_any_replica(fleet):
    a, b = fleet.replicas
    path = "/v1/realtime/video?ticket=" + a.http.post("/v1/realtime/tickets").json()["ticket"]
    with b.connect(path, additional_headers={}), pytest.raises(InvalidStatus, match="401"):
        a.connect(path, additional_headers={})


def test_there_is_one_queue(fleet, unbroken):
    a, b = fleet.replicas
    with ExitStack() as viewers:
        first = viewers.enter_context(a.stream(**STREAM))
        first.until("video.start")
        second = viewers.enter_context(stream(a))  # which is full
        assert fleet.owner(second.until("video.start")["session_id"]) is b
        assert steps(second, 3) == unbroken[:3]

        third = viewers.enter_context(stream(b))
        assert third.until("session.queued")["position"] == 1
        clip = submit(a)
        assert b.job(clip)["queue_position"] == 2
        assert [replica.post_clip(size=SIZE).status_code for replica in (a, b)] == [429, 429]
        wait_for(lambda: a.metric("demand") + b.metric("demand") == 4)

        stop(first)
        assert fleet.owner(third.until("video.start")["session_id"]) is a
        assert steps(third, 3) == unbroken[:3] and a.job(clip)["status"] == "queued"
    assert download(b, clip)


def test_a_resume_at_the_other_replica_reaches_the_owner(fleet, unbroken):
    a, b = fleet.replicas
    with a.stream(**STREAM) as before:
        chunks = steps(before, 3)
        change_prompt(before)
        cut(before)
    with resumed(b, before, 1) as after:
        assert [*chunks[:2], after.chunk()["data"], *steps(after, 5)] == unbroken
        assert fleet.row(before.start["session_id"]).epoch == 0
        stop(after)


def test_a_resume_that_was_held_up_does_not_take_the_stream_from_a_later_one(fleet, unbroken):
    a, b = fleet.replicas
    with a.stream(**STREAM) as before, ExitStack() as viewers:
        chunks, held_up = steps(before, 1), Viewer(viewers.enter_context(b.connect()))
        with frozen(b):
            held_up.send("session.resume", resume_token=before.start["resume_token"], keep_token=True)
            # A client waits before it tries again. A relayed connection's age is known only to within one handshake.
            time.sleep(2)
            after = viewers.enter_context(resumed(a, before, 0, keep_token=True))
            after.until("video.start")
        assert ending(held_up)["code"] == "resumed_elsewhere"
        assert chunks + steps(after, 2) == unbroken[:3]
        stop(after)


@pytest.mark.parametrize("service", ["database", "store"])
def test_streams_play_on_through_an_outage_and_are_stored_after_it(fleet, store_line, unbroken, service):
    a, b = fleet.replicas
    with stream(a) as viewer:
        chunks = steps(viewer, 3)
        fleet.postgresql.stop() if service == "database" else store_line.cut()
        try:
            assert change_prompt(viewer).get("stored", True) == (service == "store")
            assert chunks + steps(viewer, 5) == unbroken
            refused = b.post_clip(size=SIZE)
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "storage_unavailable")
            assert refused.headers["retry-after"] and service in refused.text
            with b.stream(**STREAM) as newcomer:
                assert ending(newcomer)["code"] == "storage_unavailable"
            assert a.ready() and b.ready()
        finally:
            store_line.down = False
            if service == "database":
                fleet.postgresql.start()
        walk = f"/v1/sessions/{viewer.start['session_id']}/walk"
        wait_for(lambda: len(b.http.get(walk).content) == len(a.http.get(walk).content), what="the whole walk")
        wait_for(lambda: "stored" not in change_prompt(viewer), what="input to be stored again")
        assert download(b, submit(b))


def test_a_replica_that_cannot_join_says_why_and_shows_no_password(fleet, tmp_path):
    url = fleet.postgresql.url(fleet.name)
    for database, reason in [
        (url.replace(PASSWORD, "a-wrong-one"), "password authentication failed"),
        (url.replace(PASSWORD, "a-wrong-one@"), "percent-encoded"),
        (url, "the database's other replicas use"),  # it has no --store
    ]:
        flags = [f"--model={QUICK}", f"--data-dir={tmp_path}", "--port=0", f"--database={database}"]
        result = subprocess.run([*WORLDREEL, "serve", *flags], capture_output=True, text=True)
        assert result.returncode == 2 and reason in result.stderr, result.stderr
        assert "a-wrong-one" not in result.stderr and PASSWORD not in result.stderr


def test_a_frozen_replica_loses_its_stream_and_then_writes_nothing(fleet, unbroken):
    a, b = fleet.replicas
    with a.stream(**STREAM) as before:
        chunks, name = steps(before, 3), before.start["session_id"]
        change_prompt(before)
        with frozen(a):
            before.send("session.step", actions=["s"] * 3)  # which would make another world
            with resumed(b, before, 2) as after:
                assert chunks + steps(after, 5) == unbroken
                stop(after)
            wait_for(lambda: any(key.endswith("-8") for key in fleet.objects(f"sessions/{name}")))
            wait_idle(b)
            record = stored(fleet, name)
        while (message := before.receive())["type"] != "error":
            assert message["type"] != "video.chunk_metadata"
    wait_idle(a)
    assert message["code"] == "session_ended" and stored(fleet, name) == record


def test_a_replica_that_has_just_lost_a_stream_acknowledges_no_prompt(fleet, unbroken):
    a, b = fleet.replicas
    with a.stream(**STREAM) as before:
        chunks = steps(before, 3)
        # This is a successor's first write, which the owner has no way to notice before its own next one.
        fleet.query("UPDATE sessions SET epoch = epoch + 1, owner = NULL WHERE id = %s", before.start["session_id"])
        before.send("session.interaction", interaction={"event": {"prompt": "night"}})
        while (message := before.receive())["type"] != "error":
            assert message["type"] != "session.interaction.queued"
    with resumed(b, before, 2) as after:
        after.until("video.start")
        change_prompt(after)
        assert chunks + steps(after, 5) == unbroken
        stop(after)


def stored(fleet, name):
    inputs = fleet.query("SELECT * FROM inputs WHERE session_id = %s ORDER BY chunk", name)
    return fleet.row(name), inputs, fleet.objects(f"sessions/{name}")


def test_a_draining_replica_hands_its_stream_over_and_the_client_follows(fleet):
    def play(halfway):
        with (
            worldreel.Client(fleet.front.url, KEY) as client,
            client.stream("a lake", IMAGE, size=SIZE, seed=1) as stream,
        ):
            stream.hold("wl")
            frames = [next(stream).frames for _ in range(8)]
            stream.set_prompt("night")
            halfway()
            return np.concatenate(frames + [next(stream).frames for _ in range(4)])

    def drain():
        (name,) = fleet.query("SELECT id FROM sessions WHERE state = 'running'")[0]
        (successor,) = set(fleet.replicas) - {owner := fleet.owner(name)}
        restores = successor.metric("restores_total")
        owner.process.terminate()
        assert owner.process.wait(120) == 0  # long before its --drain-timeout
        assert fleet.owner(name) is successor and successor.metric("restores_total") == restores + 1

    assert np.array_equal(play(drain), play(lambda: None))


def test_the_players_page_follows_a_move_with_its_keys_held(fleet):
    need(CHROMIUM, "Chromium")
    with chromium() as browser:
        player = Player(page := browser.new_page())
        page.goto(fleet.front.url)
        player.unlock(KEY)
        player.until(player.button("Start").is_enabled)
        player.pick("lake.png", IMAGE)
        player.prompt.fill("a lake")
        page.get_by_label("Size").fill(SIZE)
        player.until(page.locator("#preview").is_visible)
        player.start()
        page.keyboard.down("w")
        (first,) = player.got("video.start")
        owner = fleet.owner(first["session_id"])
        moved = player.next_start(owner.process.terminate)
        assert moved["resumed"] and moved["session_id"] == first["session_id"]
        player.play_on()
        assert fleet.owner(first["session_id"]) not in (owner, None) and player.error.is_hidden()
        held_again = player.said("session.interaction")[-1]["interaction"]["event_id"]
        player.until(lambda: held_again in player.chunks()[-1]["active_event_ids"])
        assert player.motions() == [{"forward": 1}] * 2
        numbers = [part["first_frame"] for part in player.got("video.chunk_metadata")]
        player.press("Stop")  # the page takes none of the frames that are still on their way
        assert numbers[1:] == list(range(1, numbers[-1] + 1, 4))
        assert len(decoded(player.save())[1]) >= numbers[-1]
    owner.process.wait(120)


def test_watching_goes_on_through_a_rewind_to_another_replica_and_a_move_back(fleet):
    near, far = fleet.replicas
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(1))
        player = stack.enter_context(far.stream(size=SIZE, lockstep=True, resumable=True))
        last, name = step(player)[-1], player.start["session_id"]
        relayed, direct = stack.enter_context(watcher(near, name)), stack.enter_context(watcher(far, name))
        mp4 = threads.submit(near.http.get, f"/v1/sessions/{name}/live.mp4")
        stack.callback(lambda: mp4.done() or near.close())  # or a failure would wait for ever for that response
        for viewer in (relayed, direct, player):
            until_count(viewer, 3)
        wait_for(lambda: fleet.row(name).watchers == 3)

        for replica in (near, far):
            player = stack.enter_context(going_on(replica, player.start))
            until_count(player, 3)
            last = step(player)[-1]
            assert fleet.owner(player.start["session_id"]) is replica
            for viewer in (relayed, direct):
                until_picture(viewer, last)

        far.process.terminate()
        assert ending(player)["resumable"] and ending(direct)["code"] == "shutting_down"
        with resumed(near, player, received_frames=33) as player:
            until_count(player, 2)
            last = step(player)[-1]
            until_picture(relayed, last)
            stop(player)
        times, frames = decode(mp4.result(90).content)
        assert far.process.wait(120) == 0
    assert times == [index / 16 for index in range(len(times))]
    assert difference(frames[-1], last) < difference(frames[0], last)


def test_a_clip_that_was_being_taken_as_a_drain_began_goes_to_the_other_replica(fleet, store_line):
    store_line.delay_s = 1  # so that its owner is still reading it
    try:
        job_id = submit(fleet.replicas[0])
        (other,) = set(fleet.replicas) - {owner := wait_for(lambda: fleet.owner(job_id))}
        owner.process.terminate()
        owner.wait_for_log("draining")
    finally:
        store_line.delay_s = 0
    assert owner.process.wait(60) == 0  # long before its --drain-timeout
    assert download(other, job_id)


def test_a_killed_replicas_clip_goes_on_from_its_last_chunk(fleet):
    frames, chunks = 9 + 12 * 39, 40
    expected, job_id = sync_clip(fleet.replicas[0], frames), submit(fleet.replicas[0], frames)
    wait_for(lambda: any("/latents-0-" in key for key in fleet.objects(f"sessions/{job_id}")))
    (survivor,) = set(fleet.replicas) - {owner := fleet.owner(job_id)}
    owner.close()
    assert download(survivor, job_id) == expected and chunks_made(survivor, job_id) == chunks
    rows = survivor.http.get(f"/v1/sessions/{job_id}/ledger").json()["data"]
    assert rows[0]["recalled"] and not rows[-1]["recalled"]
