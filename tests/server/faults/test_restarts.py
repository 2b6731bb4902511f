"""The front end ends, politely or not, and another takes over its data folder."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from tests.harness import QUICK, WORLDREEL, Server, wait_for
from tests.server.faults.helpers import (
    NEVER_ENDS,
    SIZE,
    delete,
    download,
    ending,
    is_gone,
    submit,
    wait_running,
    with_startup_code,
)

AS_PROCESS_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
KEYS = {"extra_params": json.dumps({"camera_action_script": [[["w"], ["w"], ["a"]], [["l"], [], []]]})}


def set_attempts(folder, attempts):
    with closing(sqlite3.connect(folder / "sessions.sqlite")) as db, db:
        for job_id, count in attempts.items():
            change = "details = json_set(details, '$.attempts', ?)"
            db.execute(f"UPDATE sessions SET {change} WHERE id = ?", (count, job_id))


def test_kill_9_leaves_no_rank_and_loses_no_clip(tmp_path):
    folder = tmp_path / "data"
    with Server(folder, model=QUICK, max_streams=1) as server:
        finished, deleted = submit(server, **KEYS), submit(server)
        expected = download(server, finished)
        delete(server, deleted)
        running, waiting = submit(server, NEVER_ENDS), submit(server, **KEYS)
        suspect, worn_out = submit(server, NEVER_ENDS), submit(server)
        wait_running(server, running)
        (rank,) = server.rank_pids()
        os.kill(rank, signal.SIGSTOP)  # so that it cannot leave of its own accord
        server.process.kill()
        wait_for(lambda: is_gone(rank), what="the rank's exit")
    leftovers = list((folder / "clips").glob(".*"))
    assert leftovers
    set_attempts(folder, {running: 2, suspect: 2, worn_out: 5})

    with Server(folder, model=QUICK, wait=False, max_streams=3, drain_timeout=600) as server:
        assert download(server, finished) == expected
        assert server.http.get(f"/v1/videos/{deleted}").status_code == 404
        assert not any(file.exists() for file in leftovers)
        server.wait_ready()
        assert download(server, waiting) == expected
        assert "gave up after 5 attempts" in server.finished_job(worn_out)["error"]["message"]

        # Clips that have met two faults run one at a time, so that the guilty one fails alone.
        first, last = sorted([running, suspect], key=lambda job_id: server.job(job_id)["status"])
        assert [server.job(first)["status"], server.job(last)["status"]] == ["in_progress", "queued"]
        delete(server, first)
        wait_for(lambda: server.job(last)["attempts"] == 3)
        delete(server, last)

        second = subprocess.run(
            [*WORLDREEL, "serve", f"--model={QUICK}", f"--data-dir={folder}", "--port=0"],
            capture_output=True,
            text=True,
        )
        assert second.returncode == 2 and "another server is using" in second.stderr

        # A drain lets running work finish, and is over as soon as it has.
        with server.stream(size=SIZE, num_frames=33, streaming_pacing={"max_lead_ms": 1}) as viewer:
            viewer.chunk()
            (rank,) = server.rank_pids()
            server.process.terminate()
            wait_for(lambda: not server.ready())
            for _ in range(2):
                viewer.send("session.playback", position_seconds=99)
                viewer.chunk()
            assert viewer.until("session.done")["stopped"] is False
        assert server.process.wait(60) == 0 and is_gone(rank)


def test_sigterm_drains_until_the_deadline_even_as_process_1(tmp_path):
    permitted = psutil.LINUX and subprocess.run([*AS_PROCESS_1, "true"], capture_output=True).returncode == 0
    folder = tmp_path / "data"
    with Server(folder, model=QUICK, prefix=AS_PROCESS_1 * permitted, max_streams=3, drain_timeout=4) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        front_end = family[0] if permitted else server.process
        finished = submit(server)
        expected, running = download(server, finished), submit(server, NEVER_ENDS)
        wait_running(server, running)
        paused = {"num_frames": 81, "streaming_pacing": {"max_lead_ms": 1, "idle_timeout_s": 600}}
        with server.stream(size=SIZE) as endless, server.stream(size=SIZE, **paused) as finite:
            endless.chunk(), finite.chunk()
            with server.stream(size=SIZE, num_frames=9) as queued:
                queued.until("session.queued")
                waiting = submit(server)
                front_end.terminate()
                assert ending(endless)["code"] == ending(queued)["code"] == "shutting_down"
            assert server.http.get("/ready").json()["reason"] == "draining"
            refused = server.post_clip(size=SIZE)
            assert refused.status_code == 503 and refused.headers["retry-after"]
            assert server.job(waiting)["status"] == "queued"
            assert ending(finite)["code"] == "shutting_down"  # at the deadline
        assert server.process.wait(60) == 0
        assert all(is_gone(process.pid) for process in family)
        assert "Traceback" not in server.log

    with Server(folder, model=QUICK, wait=False) as server:
        assert download(server, finished) == expected
        assert [server.job(running)[name] for name in ("status", "attempts")] == ["queued", 0]
        assert server.job(waiting)["status"] == "queued"
        server.process.send_signal(signal.SIGTERM)  # while the model loads
        assert server.process.wait(60) == 0
    if not permitted:
        pytest.skip("the drain held, but a PID namespace is not permitted here")


def test_a_server_whose_ranks_never_start_gives_up_and_says_why(tmp_path):
    prefix = with_startup_code(tmp_path, "import os\nif 'RANK' in os.environ: os._exit(7)")
    with Server(tmp_path / "data", wait=False, prefix=prefix) as server:
        assert server.process.wait(120) == 1
        assert server.log.endswith("error: rank 0 exited with status 7\n") and "Traceback" not in server.log
