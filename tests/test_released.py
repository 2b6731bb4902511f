"""What release 0.1.0 stored still opens whole."""

import io
import json
import shutil
from pathlib import Path

import av
import numpy as np

from tests.harness import Server
from tests.server.faults.helpers import download
from worldreel.tools.bench.compare import flatten
from worldreel.tools.bench.receipt import figures, read_receipt

RELEASED = Path(__file__).parent / "data/released"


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


def test_its_receipt_still_follows_from_its_rows():
    rows = [json.loads(line) for line in (RELEASED / "receipt/rows.jsonl").read_text().splitlines()]
    assert flatten(read_receipt(RELEASED / "receipt")["figures"]).items() <= flatten(figures(rows)).items()
