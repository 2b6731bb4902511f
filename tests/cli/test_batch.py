"""`generate --batch`, on ranks of its own and through servers."""

import io
import json
import random
import shutil
import signal
import subprocess
import time
from contextlib import closing
from importlib import metadata

import av
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

from tests.cameras import COLMAP
from tests.deploy.cluster import KEY, replicas, router  # noqa: F401
from tests.deploy.conftest import address, start, tool  # noqa: F401
from tests.harness import GOLDEN, QUICK, WORLDREEL, Server, wait_for
from worldreel.cli import app
from worldreel.engine.checkpoints.tiny_decoder import TinyFile, tiny_shapes
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.trajectory import load_trajectory
from worldreel.engine.shapes import VaeShape
from worldreel.tools.batch.lines import Line, read_lines
from worldreel.tools.batch.makers import LocalMaker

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
    {"num_frames": 1, "num_inference_steps": 2},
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


def test_a_record_says_how_its_clip_was_made(made):
    record = json.loads((made / "clips/orbit.json").read_text())
    assert (record["version"], record["actions"], record["options"]["speed"]) == (2, "d+j*0.75s", 0.5)
    assert (record["model"], record["precision"], record["decoder"]["name"]) == ("quick", "exact", "full")
    assert (record["preset"]["steps"], record["worldreel_version"]) == (4, metadata.version("worldreel"))
    assert len(record["fingerprint"]) == 16
    assert json.loads((made / "clips/00004.json").read_text())["preset"]["steps"] == 2


def test_a_batch_that_the_last_release_made_is_kept(tmp_path):
    shutil.copytree(GOLDEN.parent / "data/released/batch", tmp_path, dirs_exist_ok=True)
    before = files(tmp_path / "clips")
    assert "0 clips made, 2 kept" in run(tmp_path, "clips").stdout
    assert files(tmp_path / "clips") == before
    line = next(read_lines(io.BytesIO((tmp_path / "shots.jsonl").read_bytes()), tmp_path))
    for options in ({"steps": 2}, {"attention": "sage"}):
        with closing(LocalMaker(EngineConfig(model=str(QUICK), data_dir=tmp_path, **options))) as maker:
            assert not maker.setup.has_made(line, json.loads(before["keys.json"]))


def test_all_that_changes_the_frames_makes_a_clip_again_and_nothing_else_does(tmp_path):
    def digest(**options):
        config = EngineConfig.checked(**{"model": str(QUICK), "data_dir": tmp_path} | options)
        with closing(LocalMaker(config)) as maker:
            return maker.setup.digest(Line(1, b'{"size": "32x32"}', tmp_path))

    def decoder(name, value):
        shapes = tiny_shapes(TinyFile(None, "raw"), VaeShape())
        weights = {f"decoder.{name}": np.full(shape, value, np.float16) for name, shape in shapes.items()}
        save_file(weights, tmp_path / name)
        return str(tmp_path / name)

    moved, other_vae = (shutil.copytree(QUICK, tmp_path / name) for name in ("moved", "other"))
    (vae,) = other_vae.glob("vae/*.safetensors")
    weights = vae.read_bytes()
    vae.write_bytes(weights[:-2000] + bytes(byte ^ 0x80 for byte in weights[-2000:]))  # which flips some signs
    raw = digest(decoder=decoder("a.safetensors", 1), decoder_latents="raw")
    different = [
        digest(),
        digest(base_model=str(other_vae)),
        digest(steps=2),
        digest(precision="fast"),
        digest(precision="fast", fp8_attention=True),
        raw,
        digest(decoder=decoder("a.safetensors", 1), decoder_latents="normalised"),
        digest(decoder=decoder("a.safetensors", 2), decoder_latents="raw"),
    ]
    assert len(set(different)) == len(different)
    assert digest(model=str(moved), ranks=2, max_size="64x64") == digest()
    assert digest(decoder=decoder("renamed.safetensors", 1), decoder_latents="raw") == raw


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
        assert_waits_in_the_queue_and_leaves_it_at_ctrl_c(server, tmp_path)


def assert_waits_in_the_queue_and_leaves_it_at_ctrl_c(server, folder):
    """A clip that is listed has had its answer, so no request is held open for a proxy to cut off."""

    def listed():
        return [video["status"] for video in server.http.get("/v1/videos").json()["data"]]

    command = ["env", "--default-signal=INT", *WORLDREEL, *arguments(folder, "later", "--url", server.url)]
    with server.stream(size="16x16", fps=1) as only_slot:
        only_slot.chunk()
        with subprocess.Popen(command) as batch:
            try:
                wait_for(lambda: listed() == ["queued"])
            finally:
                batch.send_signal(signal.SIGINT)
        assert (batch.returncode, listed()) == (130, [])
    assert files(folder / "later") == {"manifest.jsonl": b""}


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


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"out": "a.png"}, {"out": "a_%04d.png"}, "out: line 1 writes a_0000.png too"),
        ({"out": "a_####.png"}, {"out": "A.PNG"}, "out: line 1 writes A_0000.PNG too"),
        ({"out": "a%d.png", "num_frames": 11}, {"out": "a1%d.png"}, "out: line 1 writes a10.png too"),
        ({"out": "caf\u00e9.mp4"}, {"out": "cafe\u0301.gif"}, "out: line 1 has the name cafe\u0301 too"),
        ({"input_reference": "a_0000.png"}, {"out": "a.png"}, "out: would overwrite a_0000.png, which line 1 reads"),
        ({"out": "a.png"}, {"input_reference": "a_0000.png"}, "reads a_0000.png, which line 1 would overwrite"),
    ],
)
def test_no_line_overwrites_a_file_of_another(tmp_path, first, second, cause):
    write_batch(tmp_path, [first, second])
    shutil.copy(GOLDEN / "image.png", tmp_path / "a_0000.png")
    assert str(run(tmp_path, ".").exception) == f"batch: nothing was made\n  line 2: {cause}"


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


@pytest.mark.long
def test_a_killed_batch_ends_as_an_unbroken_one(tmp_path):
    assert_kills_change_nothing(tmp_path)


@pytest.mark.slow
@pytest.mark.long
def test_so_does_one_through_two_replicas(router, replicas, tmp_path):  # noqa: F811
    assert_kills_change_nothing(tmp_path, "--url", router.url, "--api-key", KEY)
    assert all(replica.metric("chunks_total") >= 25 for replica in replicas.values())
