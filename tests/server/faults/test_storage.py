"""Disk space: what is given back, and what happens when there is none."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import QUICK, WORLDREEL, Server, wait_for
from tests.server.faults.helpers import (
    NEVER_ENDS,
    SIZE,
    chunks_made,
    download,
    ending,
    pixels,
    resumed,
    submit,
    wait_idle,
    wait_running,
)

LEDGER_ROWS = 6


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Starts a server. Where that is permitted, its data folder is a small file system that no other program sees."""
    folder = tmp_path_factory.mktemp("storage") / "data"
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && echo $$ && cat'  # it lasts until its input is closed
    command = ["env", "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        pid = holder.stdout.readline().decode().strip()
        prefix = ["nsenter", "--user", "--mount", "--preserve-credentials", f"--target={pid}"] if pid else []

        def start(**options):
            server = Server(folder, model=QUICK, prefix=prefix, **options)
            server.small, server.disk = bool(pid), Path(f"/proc/{pid}/root{folder}") if pid else folder
            return server

        yield start


@pytest.fixture(scope="module")
def server(start):
    with start(clip_storage_gb=1e-9, ledger_rows=LEDGER_ROWS) as server:
        yield server


def fill(server):
    if not server.small:
        pytest.skip("mounting a file system is not permitted here")
    with (server.disk / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError) as full:
        while True:
            filler.write(bytes(2**16))
    assert full.value.errno == errno.ENOSPC


def test_the_oldest_clips_and_ledger_rows_make_room(server):
    older = submit(server)
    server.finished_job(older)
    newer = submit(server, 9 + 12 * LEDGER_ROWS)
    content = download(server, newer)
    wait_for(lambda: [file.stem for file in (server.disk / "clips").iterdir()] == [newer])
    assert server.http.get(f"/v1/videos/{older}").status_code == 404
    assert download(server, newer) == content  # the newest stays, though it is over the cap by itself
    assert (chunks_made(server, older), chunks_made(server, newer)) == (0, LEDGER_ROWS)


def test_a_full_disk_fails_clips_and_not_the_server(server):
    if not server.small:
        pytest.skip("mounting a file system is not permitted here")
    frames, content = pixels(server), download(server, submit(server))
    pids, running = server.rank_pids(), submit(server, NEVER_ENDS, size="96x64")
    wait_running(server, running)
    job = wait_for(lambda: fill(server) or ((job := server.job(running))["error"] and job), 180)
    assert job["status"] == "failed" and job["error"]["code"] == "storage_error"
    assert "No space left" in job["error"]["message"]
    fill(server)
    refused = server.post_clip(size="832x480")
    assert (refused.status_code, refused.json()["error"]["code"]) == (507, "storage_error")
    fill(server)
    assert pixels(server) == frames  # a stream needs no disk
    (server.disk / "filler").unlink()
    wait_idle(server)
    assert not list((server.disk / "clips").glob(".*"))
    job_id = submit(server, size=SIZE)
    assert download(server, job_id) == content and chunks_made(server, job_id) == 2
    assert server.ready() and server.rank_pids() == pids


def test_clips_are_made_after_their_folder_was_removed(server):
    shutil.rmtree(server.disk / "clips")
    assert download(server, submit(server))


@pytest.mark.long
def test_a_stream_is_stored_when_there_is_room_again_and_a_full_disk_stops_no_start(server, start):
    """It ends the module's server."""

    def step_with_prompt(prompt):
        viewer.send("session.interaction", interaction={"event": {"prompt": prompt}})
        stored = viewer.until("session.interaction.queued").get("stored", True)
        viewer.send("session.step")
        chunks.append(viewer.chunk()["data"])
        return stored

    chunks, content = [], download(server, job_id := submit(server))
    with server.stream(size=SIZE, lockstep=True, resumable=True) as viewer:
        assert step_with_prompt("dawn")
        wait_for(lambda: fill(server) or not step_with_prompt(f"hour {len(chunks)}"))
        (server.disk / "filler").unlink()
        wait_for(lambda: step_with_prompt("dusk"))
        server.process.terminate()
        assert ending(viewer)["resumable"]
    assert server.process.wait(60) == 0

    fill(server)
    with start() as successor:
        assert download(successor, job_id) == content
        (server.disk / "filler").unlink()
        with resumed(successor, viewer) as again:
            assert [again.chunk()["data"] for _ in chunks] == chunks


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "sessions.sqlite").write_bytes(bytes(range(256)) * 64)
    result = subprocess.run([*WORLDREEL, "serve", "--port=0", f"--data-dir={tmp_path}"], capture_output=True, text=True)
    assert result.returncode == 2 and "sessions.sqlite is damaged" in result.stderr
