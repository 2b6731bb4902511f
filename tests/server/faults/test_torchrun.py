"""Ranks that torchrun starts, as it would on two machines."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.harness import QUICK, WORLDREEL, Server, wait_for
from tests.server.faults.helpers import SIZE, download, is_gone, submit

SECRET = "the same on every machine"

pytestmark = pytest.mark.slow


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@contextmanager
def running(command, log_file, **variables):
    with log_file.open("w") as log:
        process = psutil.Popen(command, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def ranks_of(launcher):
    return {int(rank.environ()["RANK"]): rank for keeper in launcher.children() for rank in keeper.children()}


@pytest.mark.long
def test_two_launchers_serve_a_clip_survive_a_killed_rank_and_refuse_a_stranger(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLDREEL_RANK_SECRET", SECRET)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if psutil.LINUX else "lo0")
    channel_port, store_port = free_ports()
    rank = ["rank", f"--rank-address=127.0.0.1:{channel_port}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={store_port}"]
    with ExitStack() as stack:
        server = stack.enter_context(
            Server(tmp_path / "data", wait=False, model=QUICK, ranks=4, rank_address=f"127.0.0.1:{channel_port}")
        )
        log, wrong = tmp_path / "stranger.log", {"RANK": "0", "WORLDREEL_RANK_SECRET": "not the same secret"}
        with running([*WORLDREEL, *rank], log, **wrong) as stranger:
            wait_for(lambda: "same rank secret?" in log.read_text(), what="the refusal")
            assert not stranger.children()

        launchers = [
            stack.enter_context(
                running([*torchrun, f"--node-rank={node}", "-m", "worldreel", *rank], tmp_path / f"node{node}.log")
            )
            for node in range(2)
        ]
        server.wait_ready()
        expected = download(server, submit(server))
        assert server.rank_pids() == []
        first_group = ranks_of(launchers[0]) | ranks_of(launchers[1])
        assert sorted(first_group) == [0, 1, 2, 3]

        with server.stream(size=SIZE, fps=120) as viewer:
            viewer.chunk()
            first_group[3].send_signal(signal.SIGKILL)
            viewer.until("session.waiting")
            server.wait_for_log("rank 3 was killed by SIGKILL")
            viewer.chunk()
        server.wait_ready()
        assert download(server, submit(server)) == expected
        assert all(is_gone(process.pid) for process in first_group.values())
        assert server.metric("rank_restarts_total") == 1

        second_group = ranks_of(launchers[0]) | ranks_of(launchers[1])
        assert len(second_group) == 4
        server.process.kill()
        wait_for(lambda: all(is_gone(process.pid) for process in second_group.values()), what="the ranks' exit")
