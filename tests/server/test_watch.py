"""Watchers of a live stream. The player is in lockstep, so it is paused whenever a test does not step."""

import io
import re
import shlex
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from tests.harness import QUICK, Server, Viewer, wait_for
from tests.watching import (
    decode,
    difference,
    going_on,
    jpegs,
    pictures,
    raw_get,
    step,
    until_count,
    until_picture,
    watcher,
)
from worldreel.server.video import m4s
from worldreel.server.video.live import make_encoder
from worldreel.server.watch.feed import Feed, Track, unpack
from worldreel.server.watch.watcher import Watcher

DOCS = Path(__file__).parents[2] / "docs/watching.md"


@contextmanager
def paused(server, **fields):
    """A player that has had one chunk, its session's id, and its last frame."""
    with server.stream(**{"lockstep": True, "resumable": True, "size": "32x32"} | fields) as player:
        last = step(player)[-1]
        yield player, player.start["session_id"], last
        player.send("session.stop")
        player.chunks()


def brightness(picture):
    """The test model draws noise, of which lossy formats keep little colour."""
    return np.asarray(Image.fromarray(np.asarray(picture)).convert("L"), float)


def closest(picture, frames):
    return np.argmin([difference(brightness(picture), brightness(frame)) for frame in frames])


def test_a_newcomer_gets_a_paused_picture_and_then_every_frame(plain):
    with paused(plain) as (player, session_id, last), watcher(plain, session_id) as viewer:
        seen = pictures(viewer)
        for number, picture in islice(seen, 3):
            assert number == 8 and np.array_equal(picture, last)
        assert {"width": 32, "height": 32, "fps": 16, "format": "raw"}.items() <= viewer.start.items()
        played = dict(enumerate(step(player), 9))
        while played:
            number, picture = next(seen)
            assert number < min(played) or np.array_equal(picture, played.pop(number))
            assert all(number < later for later in played)


def test_the_player_and_the_watchers_are_told_how_many_watch(plain):
    with paused(plain) as (player, session_id, _), watcher(plain, session_id, "jpeg") as viewer:
        until_count(viewer, 1)
        with raw_get(plain, f"/v1/sessions/{session_id}/live.mp4"), watcher(plain, session_id, "m4s"):
            until_count(viewer, 3)
            until_count(player, 3)
            assert plain.metric("watchers") == 3
        until_count(viewer, 1)
        viewer.send("session.stop")
        viewer.chunks()
        until_count(player, 0)
        assert len(step(player)) == 12


def test_both_addresses_share_one_encoding_and_end_with_the_stream(plain):
    with ThreadPoolExecutor(4) as threads:
        with paused(plain) as (player, session_id, last):

            def get(name):
                return threads.submit(plain.http.get, f"/v1/sessions/{session_id}/{name}")

            early = get("live.mp4"), get("live.mjpeg")
            until_count(player, 2)
            frames = [last, *step(player)]
            late = get("live.mp4")
            until_count(player, 3)
            frames += list(step(player))
        mp4, mjpeg, later_mp4 = (request.result() for request in (*early, late))
    assert mp4.headers["content-type"] == "video/mp4" and mp4.headers["cache-control"] == "no-store"
    assert mjpeg.headers["content-type"] == "multipart/x-mixed-replace; boundary=frame"
    (times, decoded), (later_times, later_decoded) = decode(mp4.content), decode(later_mp4.content)
    for all_times in (times, later_times):
        assert all_times == [index / 16 for index in range(len(all_times))]
    assert np.array_equal(later_decoded, decoded[-len(later_decoded) :])  # two lossy encodings would differ
    images = [Image.open(io.BytesIO(data)) for data in jpegs(mjpeg.content)]
    for shown in (decoded, images):
        order = [closest(picture, frames) for picture in shown]
        assert order == sorted(order) and set(order) == set(range(len(frames)))


def test_watching_follows_a_resume_a_rewind_and_a_continue_but_no_fork(plain):
    with ExitStack() as stack:
        player = stack.enter_context(plain.stream(lockstep=True, resumable=True, size="32x32"))
        step(player)
        start, viewer = player.start, stack.enter_context(watcher(plain, player.start["session_id"]))
        viewer.chunk()
        player.socket.close()
        player = Viewer(stack.enter_context(plain.connect()))
        player.send("session.resume", resume_token=start["resume_token"], keep_token=True, received_frames=9)
        until_picture(viewer, step(player)[-1])

        rewound = stack.enter_context(going_on(plain, start, at=1))
        until_count(rewound, 1)
        last = step(rewound, "a")[-1]
        until_picture(viewer, last)
        for replaces in (None, "the token of no stream"):
            with going_on(plain, rewound.start, replaces=replaces, resumable=False) as fork:
                step(fork, "d")
                with watcher(plain, start["session_id"]) as newcomer:
                    assert np.array_equal(next(pictures(newcomer))[1], last)

        rewound.send("session.stop")
        viewer.chunks()
        assert plain.http.get(f"/v1/sessions/{start['session_id']}/live.mp4").json()["error"]["code"] == "session_ended"
        with going_on(plain, rewound.start, fps=8, resumable=False) as continued:
            last = step(continued)[-1]
            with watcher(plain, start["session_id"]) as newcomer:
                until_picture(newcomer, last)
                assert newcomer.start["fps"] == 8


def test_another_frame_rate_starts_a_new_video_and_ends_an_mp4(plain):
    with plain.stream(lockstep=True, resumable=True, size="32x32") as player:
        step(player)
        session_id = player.start["session_id"]
        with (
            watcher(plain, session_id, "m4s") as viewer,
            plain.http.stream("GET", f"/v1/sessions/{session_id}/live.mp4") as response,
        ):
            pieces = response.iter_bytes()
            first, _ = next(pieces), viewer.chunk()
            with going_on(plain, player.start, fps=8, resumable=False):
                assert viewer.until("video.start")["fps"] == 8
                assert decode(b"".join(viewer.chunk()["data"] for _ in range(2)))[0][:2] == [0, 1 / 8]
                assert {later - time for time, later in pairwise(decode(first + b"".join(pieces))[0])} == {1 / 16}


def test_what_cannot_be_watched_and_what_a_watcher_cannot_do(plain, locked):
    clip = plain.post_clip(size="32x32", num_frames=1).json()["id"]
    for name in ("live.mp4", "live.mjpeg"):
        for session_id in ("none", "a%00b", clip):
            response = plain.http.get(f"/v1/sessions/{session_id}/{name}")
            assert (response.status_code, response.json()["error"]["param"]) == (404, "session_id")
        assert httpx.get(f"{locked.url}/v1/sessions/none/{name}", trust_env=False).status_code == 401
    plain.http.delete(f"/v1/videos/{clip}")
    with paused(plain) as (player, session_id, _):
        bad = {"session_id": {"session_id": "none"}, "format": {"format": "gif"}, "colour": {"colour": "red"}}
        for param, fields in bad.items():
            with plain.connect() as connection:
                Viewer(connection).send("session.watch", **{"session_id": session_id} | fields)
                error = Viewer(connection).receive()
                assert (error["type"], error["param"], error["fatal"]) == ("error", param, True)
        with watcher(plain, session_id) as viewer:
            for kind in ("session.step", "session.interaction", "session.playback", "session.watchers"):
                viewer.send(kind, count=1000)
                assert "cannot steer" in viewer.until("error")["message"]
            viewer.send("session.ping")
            viewer.until("session.pong")
            assert player.until("session.watchers")["count"] == 1


def test_a_watcher_that_falls_behind_skips_to_a_key_frame_and_sees_no_gap():
    frames = np.arange(0, 250, 2, dtype=np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    encoder, feed = m4s.M4sEncoder(32, 32, 16, key_frame_s=1), Feed()
    encoded = unpack(encoder.encode(frames), list(range(len(frames))), Track("m4s", encoder.codec, 32, 32, 16))
    slow, portions = Watcher("m4s", feed, is_replica=False), []
    for first, end in pairwise([0, 4, 20, 100, 125]):
        feed.add(encoded[first:end])
        portions.append(slow.take())
    numbers = [picture.number for portion in portions for picture in portion.pictures]
    assert numbers == [*range(20), *range(96, 125)] and slow.take() is None
    times, decoded = decode(b"".join(portion.data() for portion in portions))
    assert times == [index / 16 for index in range(len(numbers))] and difference(decoded, frames[numbers]) < 1.5

    images = unpack(
        make_encoder("jpeg", 32, 32, 16).encode(frames[:20]), list(range(20)), Track("jpeg", "", 32, 32, 16)
    )
    (feed := Feed()).add(images)
    assert feed.read(3) == images[-1:] and feed.read(4) == images[4:]


@pytest.mark.slow
def test_ffmpeg_reads_both_addresses_and_the_manuals_line_reaches_an_rtmp_listener(plain, tmp_path):
    quiet = ["ffmpeg", "-nostdin", "-v", "error"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        rtmp = f"rtmp://127.0.0.1:{(port := free.getsockname()[1])}/live/world"
    with ExitStack() as processes:

        def start(*command):
            processes.callback((process := processes.enter_context(subprocess.Popen(command))).kill)
            return process

        listener = start(*quiet, "-listen", "1", "-i", rtmp, "-c", "copy", tmp_path / "received.flv")
        with paused(plain) as (player, session_id, last):
            frames = [*step(player), last]
            address = f"{plain.url}/v1/sessions/{session_id}"
            for name in ("live.mp4", "live.mjpeg"):
                command = [
                    *quiet,
                    "-i",
                    f"{address}/{name}",
                    "-frames:v",
                    "3",
                    "-f",
                    "rawvideo",
                    "-pix_fmt",
                    "rgb24",
                    "-",
                ]
                raw = subprocess.run(command, capture_output=True, check=True, timeout=90).stdout
                read = np.frombuffer(raw, np.uint8).reshape(3, 32, 32, 3)
                assert [closest(picture, frames) for picture in read] == [11] * 3

            line = re.search(r"^ffmpeg .*?KEY$", DOCS.read_text(), re.DOTALL | re.MULTILINE)[0].replace("\\\n", "")
            line = line.replace("http://127.0.0.1:8000/v1/sessions/ID", address).replace("rtmp://HOST/APP/KEY", rtmp)
            wait_for(lambda: any(link.laddr.port == port for link in psutil.Process(listener.pid).net_connections()))
            wait_for(lambda: plain.metric("watchers") == 0)
            sender = start(*quiet, *shlex.split(line)[1:])
            wait_for(lambda: plain.metric("watchers") == 1)
            frames = step(player)
        assert sender.wait(90) == 0
        listener.wait(90)
    _, received = decode((tmp_path / "received.flv").read_bytes())
    assert closest(received[-1], frames) == len(frames) - 1


@pytest.mark.slow
def test_a_stalled_watcher_is_dropped_the_limit_is_named_and_a_shutdown_is_told(tmp_path):
    with (
        Server(tmp_path / "data", model=QUICK, max_watchers=2, client_timeout=5) as server,
        server.stream(lockstep=True, fps=60) as player,
    ):
        step(player)
        path = f"/v1/sessions/{player.start['session_id']}/live.mjpeg"
        with watcher(server, player.start["session_id"], "m4s") as viewer:
            with raw_get(server, path, receive_bytes=4096):
                until_count(viewer, 2)
                refused = server.http.get(path)
                assert refused.status_code == 429 and "--max-watchers" in refused.json()["error"]["message"]
                until_count(viewer, 1)
            with server.http.stream("GET", path) as response, pytest.raises(httpx.RemoteProtocolError):
                server.process.terminate()
                response.read()
            assert viewer.until("error")["code"] == "shutting_down"
        assert server.process.wait(90) == 0 and "ERROR" not in server.log
