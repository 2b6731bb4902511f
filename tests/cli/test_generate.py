"""`worldreel generate` and `worldreel ledger`, on real ranks."""

import json
import os
import signal
import subprocess
import sys

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from tests.harness import GOLDEN, MODEL, QUICK, WORLDREEL, wait_for
from tests.in_process import Case, levels
from worldreel.cli import app
from worldreel.engine.errors import InputError


def worldreel(*args, command=WORLDREEL, **options):
    done = subprocess.run([*command, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_golden_path_from_image_prompt_poses_and_seed(tmp_path):
    """On two ranks. The engine's golden test has one, and the server's has four."""
    case, out, ranks = Case("path"), tmp_path / "x.npy", 2
    worldreel(
        *("generate", "--model", MODEL, "--ranks", ranks, "--device", "cpu", "--data-dir", tmp_path, "--out", out),
        *("--image", GOLDEN / "image.png", "--prompt", case.settings["prompts"][0], "--trajectory", GOLDEN / "path"),
        *("--size", "96x64", "--frames", 129, "--seed", 21),
    )
    frames = np.load(out)
    assert (frames.shape, frames.dtype) == ((129, 64, 96, 3), np.uint8)
    for chunk, ours in ((0, frames[:9]), (1, frames[9:21]), (10, frames[-12:])):
        assert levels(ours, case.tensors[f"frames_{chunk}"]) <= 1

    report = json.loads(worldreel("ledger", "--json", "--data-dir", tmp_path))
    assert (report["steady_kv"], len(report["dit"]["per_rank"])) == (18 * 24, ranks)
    assert report["dit"]["wall_ms"] > 0 and report["dit"]["mfu_bf16_dense"] is None
    assert "KV length 432" in worldreel("ledger", "--data-dir", tmp_path)


def test_the_demo_needs_no_input_and_no_web_framework(tmp_path):
    (tmp_path / "engine.py").write_text("raise SystemExit('a file of the user was imported')")
    without = "import sys; sys.modules['fastapi'] = sys.modules['starlette'] = None; import worldreel.__main__"
    flags = "--device", "cpu", "--data-dir", tmp_path, "--actions", "w*3, l*2", "--fps", 24
    assert "17 frames" in worldreel("generate", *flags, command=[sys.executable, "-P", "-c", without], cwd=tmp_path)
    with av.open(str(tmp_path / "out.mp4")) as video:
        assert (video.streams.video[0].average_rate, len(list(video.decode(video=0)))) == (24, 17)


@pytest.mark.slow
def test_ctrl_c_keeps_the_frames_made_and_their_walk_goes_on(tmp_path):
    engine = ["generate", "--model", QUICK, "--device", "cpu", "--data-dir", tmp_path]
    shot = ["--image", GOLDEN / "image.png", "--prompt", "a lake", "--size", "32x32", "--actions", "wl*9000"]
    interruptible = ["env", "--default-signal=INT"]  # a test run in the background would pass on that it ignores this
    command = [*interruptible, *WORLDREEL, *engine, *shot, "--out", "cut.npy", "--save-walk", "cut.walk"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            wait_for(lambda: any(file.stat().st_size > 10 * 32 * 32 * 3 for file in tmp_path.glob(".*.npy.part")))
        finally:
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        said = process.stderr.read()
    kept = np.load(tmp_path / "cut.npy")
    assert process.returncode == 130 and f"The first {len(kept)} of 35997 frames are kept" in said
    assert len(kept) >= 21 and not list(tmp_path.glob(".*"))

    more = ["--walk", tmp_path / "cut.walk", "--at=2", "--actions=w*1.5s", "--speed=0.5", "--prompt-at=0.5s:night"]
    result = CliRunner().invoke(app, list(map(str, [*engine, *more, "--out", tmp_path / "more.npy"])))
    longer = np.load(tmp_path / "more.npy")
    assert len(longer) == 45 and "'night' from frame 33" in result.stdout
    np.testing.assert_array_equal(longer[:21], kept[:21])


def test_the_prediction_is_the_reference_ledger_and_needs_no_torch():
    without = "import sys; sys.modules.update(torch=None, av=None, fastapi=None); import worldreel.__main__"
    flags = ["--predict", "--model", "random:14b", "--ranks", "4", "--size", "832x480", "--json"]
    report = json.loads(worldreel("ledger", *flags, command=[sys.executable, "-c", without]))
    reference = json.loads((GOLDEN / "reference-ledger.json").read_text())
    assert report["steady_kv"] == reference["steady_kv"]
    for part in ("dit", "vae"):
        for key in ("flops_per_chunk_all_ranks", "by_family", "calls_by_family", "per_rank"):
            assert report[part][key] == reference[part][key]


@pytest.mark.parametrize(
    "flags, field",
    [
        ("--ranks 3", "ranks"),
        ("--sink 17", "window"),
        ("--size 833x480", "size"),
        ("--actions w,x", "actions"),
        ("--out x.avi", "out"),
        ("--fps 24", "fps"),
        ("--prompt-at night", "prompts"),
        ("--walk missing.walk", "walk"),
        ("--trajectory missing", "trajectory"),
        ("--batch shots.jsonl --seed 1", "seed"),
        ("--url http://127.0.0.1:1", "data_dir"),
        ("--image missing.png", "image"),
        ("--model ./missing", "model"),
        ("--precision half", "precision"),
        ("--precision fast --fp8-attention --device cpu", "fp8_attention"),
        ("--device cuda:99", "device"),
    ],
)
def test_a_refusal_names_its_cause_and_keeps_an_existing_file(flags, field, tmp_path):
    out = tmp_path / "x.npy"
    out.write_text("precious")
    result = CliRunner().invoke(app, ["generate", "--data-dir", f"{tmp_path}/data", "--out", str(out), *flags.split()])
    assert isinstance(result.exception, InputError) and result.exception.field == field
    assert out.read_text() == "precious" and not list(tmp_path.glob(".*"))
