"""Two ranks, and each way of losing one."""

import os
import resource
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.harness import QUICK, Server, wait_for
from tests.server.faults.helpers import (
    SIZE,
    download,
    is_gone,
    pixels,
    submit,
    sync_clip,
    wait_running,
    with_startup_code,
)

# Python runs a handler on the main thread, so the rank's work stops and its pulse goes on.
HANG_ON_SIGUSR1 = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))"
CLIP_FRAMES = 117
NEEDS_PRLIMIT = pytest.mark.skipif(not psutil.LINUX, reason="needs prlimit")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its first group loses a rank while loading."""
    folder = tmp_path_factory.mktemp("ranks")
    prefix = with_startup_code(folder, HANG_ON_SIGUSR1)
    with Server(folder / "data", wait=False, prefix=prefix, model=QUICK, ranks=2, hang_timeout=4) as server:
        wait_for(lambda: len(server.rank_pids()) == 2)
        server.first_pids, server.early_clip = server.rank_pids(), submit(server, CLIP_FRAMES)
        assert server.http.get("/ready").json() == {"ready": False, "reason": "loading"}
        os.kill(server.first_pids[1], signal.SIGKILL)
        server.wait_ready()
        server.clip, server.pixels = download(server, server.early_clip), pixels(server)
        yield server


def run_out_of_memory(server, pid):
    room = psutil.Process(pid).memory_info().vms + 32 * 2**20
    resource.prlimit(pid, resource.RLIMIT_AS, (room, room))
    with server.stream(size="832x480"):
        wait_for(lambda: not server.ready())


@pytest.mark.long
def test_a_rank_killed_while_loading_is_replaced(server):
    server.wait_for_log("rank 1 was killed by SIGKILL")
    assert all(map(is_gone, server.first_pids))
    assert server.job(server.early_clip)["attempts"] == 1
    assert sync_clip(server, CLIP_FRAMES) == server.clip


def test_a_rank_killed_while_idle_fails_readiness_and_the_group_is_replaced(server):
    pids, restarts = server.rank_pids(), server.metric("rank_restarts_total")
    os.kill(pids[0], signal.SIGKILL)
    wait_for(lambda: not server.ready())
    assert server.http.get("/ready").json()["reason"] == "restarting"
    assert server.http.get("/health").status_code == 200
    assert pixels(server) == server.pixels  # it waits for the new group
    assert server.ready() and all(map(is_gone, pids))
    assert server.metric("rank_restarts_total") == restarts + 1


def test_a_pause_of_the_whole_machine_is_no_fault(server):
    pids = server.rank_pids()
    clip = submit(server, CLIP_FRAMES)
    wait_running(server, clip)
    for pid in (server.process.pid, *pids):
        os.kill(pid, signal.SIGSTOP)
    time.sleep(4.5)  # longer than the hang timeout
    for pid in (server.process.pid, *pids):  # the front end wakes first, and has heard from nobody
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        time.sleep(0.2)
    assert download(server, clip) == server.clip
    assert server.rank_pids() == pids


@pytest.mark.parametrize(
    "fault, words",
    [
        (lambda _, pid: os.kill(pid, signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        pytest.param(
            lambda _, pid: os.kill(pid, signal.SIGSTOP), "rank 1 has not answered for 4 s", marks=pytest.mark.long
        ),
        (lambda _, pid: os.kill(pid, signal.SIGUSR1), "rank 1 made no progress for 4 s"),
        pytest.param(run_out_of_memory, "rank 1 raised", marks=[NEEDS_PRLIMIT, pytest.mark.long]),
    ],
    ids=["killed", "stopped", "hung", "out of memory"],
)
def test_after_a_fault_at_work_streams_and_clips_go_on(server, fault, words):
    pids, restarts = server.rank_pids(), server.metric("rank_restarts_total")
    with server.stream(size=SIZE, lockstep=True) as viewer:
        viewer.send("session.step")
        first = viewer.chunk()["data"]
        clip = submit(server, CLIP_FRAMES)
        wait_running(server, clip)
        fault(server, pids[1])
        assert viewer.until("session.waiting")["reason"] == "ranks"
        assert not server.ready()
        server.wait_for_log(words)
        viewer.send("session.step")
        assert first + viewer.chunk()["data"] == server.pixels
    assert download(server, clip) == server.clip
    assert server.job(clip)["attempts"] == 2
    assert pixels(server) == server.pixels
    assert all(map(is_gone, pids))
    assert server.metric("rank_restarts_total") == restarts + 1
