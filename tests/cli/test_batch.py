"""`generate --batch`, on ranks of its own and through servers."""

import json
import random
import shutil
import subprocess
import time

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from tests.cameras import COLMAP
from tests.deploy.conftest import address, start, tool  # noqa: F401
from tests.deploy.test_router import KEY, replicas, router  # noqa: F401
from tests.harness import GOLDEN, QUICK, WORLDREEL, Server, wait_for
from worldreel.cli import app
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.trajectory import load_trajectory

SHOT = {"prompt": "a lake", "input_reference": "inputs/image.png", "size": "32x32"}
LINES = [
    {"out": "orbit.mp4", "actions": "d+j*0.75s", "speed": 0.5, "seed": 5, "prompts": {"0.5s": "night"}},
    {
        "poses": "inputs/colmap-text/images.txt",
        "intrinsics": "inputs/colmap-text/cameras.txt",
        "num_frames": 9,
        "fit": "pad",
    },
    {"out": "still.gif", "seconds": 0.25, "fov": 60},
    {"num_frames": 1},
]


def write_batch(folder, lines):
    shutil.copytree(COLMAP, folder / "inputs", dirs_exist_ok=True)
    shutil.copy(GOLDEN / "image.png", folder / "inputs")
    text = "\r\n".join(line if isinstance(line, str) else json.dumps(SHOT | line) for line in lines)
    (folder / "shots.jsonl").write_text(text + "\r\n\r\n", encoding="utf-8-sig")


def arguments(folder, out, *flags):
    local = () if "--url" in flags else ("--model", QUICK, "--device", "cpu", "--data-dir", folder / "data")
    return list(map(str, ["generate", "--batch", folder / "shots.jsonl", "--out", folder / out, *local, *flags]))


def run(folder, out, *flags):
    return CliRunner().invoke(app, arguments(folder, out, *flags))


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    write_batch(folder, LINES)
    assert "4 clips made" in run(folder, "clips").stdout
    return folder


def test_each_video_has_its_record_and_a_line_in_the_manifest(made):
    listed = manifest(made / "clips")
    assert [entry["video"] for entry in listed] == ["orbit.mp4", "00002.mp4", "still.gif", "00004.mp4"]
    assert files(made / "clips").keys() == {"manifest.jsonl", *(e[key] for e in listed for key in ("video", "record"))}
    record = json.loads((made / "clips/orbit.json").read_text())
    assert (record["seed"], record["prompts"]) == (5, [{"prompt": "night", "seconds": 0.5, "frame": 9}])
    with av.open(str(made / "clips/orbit.mp4")) as video:
        assert video.streams.video[0].frames == record["num_frames"] == 13
    path = load_trajectory(made / "clips/orbit.json")
    assert len(path.poses) == 13 and np.linalg.norm(path.poses[4, :3, 3]) == pytest.approx(0.025, abs=1e-6)
    assert json.loads((made / "clips/00002.json").read_text())["camera"].startswith("COLMAP (text)")
    assert json.loads((made / "clips/still.json").read_text())["intrinsics"][0] == pytest.approx(16 * 3**0.5)


def test_a_finished_batch_loads_no_model(made):
    before, ledger = files(made / "clips"), files(made / "data")
    (made / "clips/.0123.mp4.part").write_text("what a kill leaves")
    (made / "clips/manifest.jsonl").write_text('{"line": 1, "vid')
    assert "0 clips made, 4 kept" in run(made, "clips").stdout
    assert (files(made / "clips"), files(made / "data")) == (before, ledger)


def test_a_server_gives_the_same_clips_and_a_failed_one_stops_no_other(made, tmp_path):
    write_batch(tmp_path, [*LINES[:2], {"num_frames": 99}, *LINES[3:]])
    with Server(tmp_path / "server", model=QUICK, max_streams=1, max_queue=1, max_frames=50) as server:
        result = run(tmp_path, "clips", "--url", server.url)  # more clips than it has room for
        assert (
            isinstance(result.exception, GenerationError)
            and "3 clips made, 0 kept from before, 1 failed" in result.stdout
        )
        assert "over the limit of 50" in manifest(tmp_path / "clips")[2]["error"]
        write_batch(tmp_path, LINES)
        (tmp_path / "clips/00004.mp4").unlink()
        assert "2 clips made, 2 kept" in run(tmp_path, "clips", "--url", server.url).stdout
        local, remote = files(made / "clips"), files(tmp_path / "clips")
        for name in ("orbit.mp4", "00002.mp4", "00004.mp4", "manifest.jsonl"):
            assert remote[name] == local[name]
        for name in ("orbit.json", "00002.json", "still.json"):
            assert json.loads(remote[name]) | {"digest": 0} == json.loads(local[name]) | {"digest": 0}

        cameras = tmp_path / "inputs/colmap-text/cameras.txt"
        cameras.write_text(cameras.read_text().replace("1920 1080 1200", "1920 1080 900"))
        assert "1 clips made, 3 kept" in run(tmp_path, "clips", "--url", server.url).stdout


def test_every_line_is_checked_before_anything_is_made(tmp_path):
    mistakes = {
        "not valid JSON": '{"prompt": ',
        "must be one JSON object": "[]",
        "sede: is not a field": {"sede": 1},
        "actions: entry 1": {"actions": "q"},
        "input_reference: cannot read missing.png": {"input_reference": "missing.png"},
        "input_reference: must be the path of a file": {"input_reference": "http://127.0.0.1:1/a.png"},
        "trajectory: there is no file": {"trajectory": "missing"},
        "size: 1600x1600 has a larger area": {"size": "1600x1600"},
        "out: must be a file's name": {"out": "../a.mp4"},
        "out: must be a file that ends in": {"out": "a.avi"},
        "out: line 1 has the name 00001 too": {"out": "00001.gif"},
        "out: its record would overwrite": {"out": "mine.mp4"},
    }
    write_batch(tmp_path, [{}, *mistakes.values()])
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/mine.json").write_text("{}")
    error = run(tmp_path, "clips").exception
    assert isinstance(error, InputError) and files(tmp_path / "clips") == {"mine.json": b"{}"}
    for number, (cause, said) in enumerate(zip(mistakes, str(error).splitlines()[1:], strict=True), start=2):
        assert said.startswith(f"  line {number}: {cause}")


def assert_kills_change_nothing(folder, *flags):
    write_batch(folder, [{"actions": f"w+l:0.{n + 10}*{1 + n % 3}"} for n in range(50)])
    assert "50 clips made" in run(folder, "unbroken", *flags).stdout
    rng = random.Random(0)
    for records in (1, 17, 34):
        with subprocess.Popen([*WORLDREEL, *arguments(folder, "broken", *flags)]) as process:
            try:
                wait_for(lambda: len(list(folder.glob("broken/*.json"))) >= records, 180)  # noqa: B023
                time.sleep(rng.uniform(0, 0.03))
            finally:
                process.kill()
    assert run(folder, "broken", *flags).exit_code == 0
    assert files(folder / "broken") == files(folder / "unbroken")


@pytest.mark.slow
def test_a_killed_batch_ends_as_an_unbroken_one(tmp_path):
    assert_kills_change_nothing(tmp_path)


@pytest.mark.slow
def test_so_does_one_through_two_replicas(router, replicas, tmp_path):  # noqa: F811
    assert_kills_change_nothing(tmp_path, "--url", router.url, "--api-key", KEY)
    assert all(replica.metric("chunks_total") >= 25 for replica in replicas.values())
