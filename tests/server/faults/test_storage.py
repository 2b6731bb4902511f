"""Disk space: what is given back, and what happens when there is none."""

import errno
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.harness import QUICK, Server, wait_for
from tests.server.faults.helpers import (
    NEVER_ENDS,
    SIZE,
    chunks_made,
    download,
    pixels,
    submit,
    wait_idle,
    wait_running,
)
from worldreel.engine.errors import InputError
from worldreel.server.clips.store import JobStore

LEDGER_ROWS = 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Where that is permitted, its data folder is a small file system that only it can see."""
    folder = tmp_path_factory.mktemp("storage") / "data"
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    small = psutil.LINUX and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    with Server(folder, model=QUICK, prefix=prefix * small, clip_storage_gb=1e-9, ledger_rows=LEDGER_ROWS) as server:
        server.small, server.disk = small, Path(f"/proc/{server.process.pid}/root{folder}") if small else folder
        yield server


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
    with (server.disk / "filler").open("wb", buffering=0) as filler:

        def fill():
            with pytest.raises(OSError) as full:
                while True:
                    filler.write(bytes(2**16))
            assert full.value.errno == errno.ENOSPC

        job = wait_for(lambda: fill() or ((job := server.job(running))["error"] and job), 180)
        assert job["status"] == "failed" and job["error"]["code"] == "storage_error"
        assert "No space left" in job["error"]["message"]
        fill()
        refused = server.post_clip(size="832x480")
        assert (refused.status_code, refused.json()["error"]["code"]) == (507, "storage_error")
        fill()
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


def test_a_damaged_job_store_is_named(tmp_path):
    JobStore(tmp_path).close()
    with (tmp_path / "jobs.sqlite").open("r+b") as file:
        file.seek(2 * 4096)
        file.write(bytes(4096))
    with pytest.raises(InputError, match=r"jobs\.sqlite is damaged"):
        JobStore(tmp_path).jobs()
