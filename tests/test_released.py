"""What earlier releases stored still opens whole."""

import io
import json
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest

from tests.harness import WORLDREEL, Server, Viewer
from tests.server.faults.helpers import download, with_startup_code
from worldreel.tools.bench.compare import flatten
from worldreel.tools.bench.receipt import figures, read_receipt

RELEASED = Path(__file__).parent / "data/released"
# A server dies as it is about to open or remove one of these. Each start gets a little further than the one before.
DEATHS = [
    ("open", "walks/video_*.walk"),
    ("os.remove", "walks/video_*.walk"),
    ("os.remove", "jobs.sqlite"),
    ("os.remove", "walks/*.journal"),
    ("os.remove", "walks/session_*.walk"),
]
DIE = """
import fnmatch, os, sys
def hook(event, arguments):
    if event == {!r} and fnmatch.fnmatch(str(arguments[0]), "*/data/" + {!r}):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
"""


def pixels(mp4):
    with av.open(io.BytesIO(mp4)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]).astype(int)


def test_its_clips_download_and_its_queued_jobs_are_made_the_same(tmp_path):
    shutil.copytree(RELEASED / "data", folder := tmp_path / "data")
    stored = [file.read_bytes() for file in sorted((folder / "clips").iterdir())]
    with Server(folder, model="demo") as server:
        jobs = server.http.get("/v1/videos?order=asc").json()["data"]
        assert [(job["prompt"], job["num_frames"], job["seed"]) for job in jobs] == [("a lake", 21, 1)] * 4
        clips = [download(server, job["id"]) for job in jobs]
    assert clips[:2] == stored
    by_keys, by_path = map(pixels, stored)
    apart = np.abs(by_keys - by_path).mean()
    for old, new in zip((by_keys, by_path), clips[2:], strict=True):  # H.264 magnifies a difference in rounding
        assert np.abs(pixels(new) - old).mean() < min(2, apart / 3)


@pytest.mark.slow
def test_a_killed_servers_folder_opens_whole_though_its_migration_is_killed_too(tmp_path):
    with tarfile.open(RELEASED / "killed-server.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder, ids = tmp_path / "data", json.loads((tmp_path / "ids.json").read_text())
    stored = [file.read_bytes() for file in sorted((folder / "clips").iterdir())]
    walks = {file.stem: np.load(io.BytesIO(file.read_bytes())) for file in (folder / "walks").glob("*.walk")}
    for death in DEATHS:
        prefix = with_startup_code(tmp_path, DIE.format(*death))
        command = [*prefix, *WORLDREEL, "serve", "--port=0", f"--data-dir={folder}", "--walk-ttl=1e10"]
        assert subprocess.run(command, capture_output=True, timeout=120).returncode == -signal.SIGKILL

    with Server(folder, model="demo", walk_ttl=1e10) as server:
        assert not (folder / "walks").exists() and not (folder / "jobs.sqlite").exists()
        clips = [download(server, job["id"]) for job in server.http.get("/v1/videos?order=asc").json()["data"]]
        assert clips[:2] == stored
        for old, new in zip(stored, clips[2:], strict=True):
            assert np.abs(pixels(new) - pixels(old)).mean() < 2
        assert len(walks) == 4
        for name, old in walks.items():
            new = np.load(io.BytesIO(server.http.get(f"/v1/sessions/{name}/walk").content))
            assert all(np.array_equal(old[part], new[part]) for part in old if part != "walk.json")
        assert len(server.http.get(f"/v1/sessions/{ids['ended']}/ledger").json()["data"]) == 5

        with server.connect() as socket:
            viewer = Viewer(socket)
            viewer.send("session.resume", resume_token=ids["resume_token"], received_frames=21)
            chunks = [viewer.chunk()]
            for _ in range(2):
                viewer.send("session.step")
                chunks.append(viewer.chunk())
        assert np.abs(viewer.pixels(chunks).astype(int) - np.load(tmp_path / "stream.npy")[21:]).max() <= 1


def test_its_receipt_still_follows_from_its_rows():
    rows = [json.loads(line) for line in (RELEASED / "receipt/rows.jsonl").read_text().splitlines()]
    assert flatten(read_receipt(RELEASED / "receipt")["figures"]).items() <= flatten(figures(rows)).items()
