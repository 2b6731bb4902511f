"""Programs that share a server's only slot, and that outlive its rank and the server itself."""

import os
import signal
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.harness import IMAGE, QUICK, Server, wait_for
from tests.server.faults.helpers import SIZE, cut, download, resumed, submit, wait_idle
from worldreel import Client

START = {"prompt": "a lake", "image": IMAGE, "size": SIZE, "seed": 1}
OPTIONS = {"model": QUICK, "max_streams": 1, "client_timeout": 3, "resume_window": 600}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("one") / "data", **OPTIONS) as server:
        yield server


def test_a_fork_and_its_source_take_turns(server):
    with Client(server.url) as client, client.stream(**START) as source:
        source.step("w")
        with source.fork() as fork:
            for keys in ("l", "a"):
                forked, own = fork.step(keys), source.step(keys)
                assert np.array_equal(forked.frames, own.frames)
    wait_idle(server)
    assert server.metric("restores_total", kind="stream") == 0  # each waited in host memory


def test_a_lockstep_stream_that_is_idle_or_gone_makes_way_and_goes_on_later(server):
    with server.stream(size=SIZE, num_frames=33, lockstep=True, resumable=True) as first:
        first.send("session.step")
        chunks = [first.chunk()]
        download(server, submit(server, 1))
        first.send("session.step")
        chunks.append(first.chunk())
        cut(first)
    unbroken = server.frames(size=SIZE, num_frames=33)
    with resumed(server, first, 1) as second:
        assert second.until("video.start")["next_step_chunk_index"] == 2
        second.send("session.step")
        chunks += second.chunks()
    assert np.array_equal(second.pixels(chunks), unbroken)


def test_a_stream_and_the_clip_behind_it_outlive_their_rank(server):
    with server.stream(size=SIZE, num_frames=21, lockstep=True) as viewer:
        viewer.send("session.step")
        chunks = [viewer.chunk()]
        os.kill(server.rank_pids()[0], signal.SIGKILL)
        clip = submit(server, 1)
        assert viewer.until("session.waiting")["reason"] == "ranks"
        viewer.send("session.step")
        chunks += viewer.chunks()
    assert download(server, clip) and server.metric("rank_restarts_total") == 1
    assert np.array_equal(viewer.pixels(chunks), server.frames(size=SIZE))


def test_after_a_kill_a_clients_world_goes_on_and_a_finished_stream_ends(server):
    def begin(stream):
        stream.hold("wl")
        chunks = [next(stream), next(stream)]
        stream.set_prompt("night")  # which no chunk has taken yet
        return chunks

    with Client(server.url) as client:
        with client.stream(**START) as stream:
            unbroken = [*begin(stream), next(stream), stream.step("s")]
        with server.stream(size=SIZE, num_frames=21, resumable=True) as finished:
            finished.chunks()
        with client.stream(**START) as stream:
            chunks = begin(stream)
            server.close()
            with Server(server.folder, wait=False, port=urlsplit(server.url).port, **OPTIONS) as successor:
                chunks += [next(stream), stream.step("s")]
                stream.close()
                with resumed(successor, finished, received_frames=21) as again:
                    assert again.chunks() == []
                    wait_for(lambda: successor.metric("requests_running") == 0)
    assert [chunk.index for chunk in chunks] == [0, 1, 2, 3]
    assert all(np.array_equal(ours.frames, theirs.frames) for ours, theirs in zip(chunks, unbroken, strict=True))
