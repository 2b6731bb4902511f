import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from worldreel.cli import app
from worldreel.engine.errors import GenerationError, InputError
from worldreel.tools.bench.receipt import figures
from worldreel.tools.plot import STAGE_COLOURS

MODEL = str(Path(__file__).parents[1] / "quick")
SMALL = ["--model", MODEL, "--device", "cpu", "--size", "32x32", "--chunks", "3"]
WITHOUT_EXTRAS = (
    "import sys; sys.modules.update(fastapi=None, av=None, torch=None); from worldreel.cli import main; main()"
)


def worldreel(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def read(folder):
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    return json.loads((folder / "receipt.json").read_text()), rows


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Two ranks, from a front end that has neither FastAPI, PyAV nor torch."""
    folder = tmp_path_factory.mktemp("bench")
    options = ["--ranks", "2", "--trace", "--peak-tflops", "0.1", "--out", folder, "--data-dir", folder]
    subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS, "bench", *SMALL, *options], check=True)
    return folder


def test_every_figure_follows_from_the_rows(measured):
    receipt, rows = read(measured)
    got, steady = receipt["figures"], rows[10:13]
    assert got == figures(rows)
    assert got["chunks"] == {"warm_up": 10, "measured": 3, "traced": 2}
    assert all(row["steady"] and not row["work"]["encoded_frames"] for row in steady)

    dit = np.array([row["denoise_ms"] + row["cache_write_ms"] for row in steady])
    whole = dit + [row["conditioning_ms"] + row["decode_ms"] for row in steady]
    _, middle, longest = sorted(whole)
    wanted = {"mean": whole.mean(), "p50": middle, "p90": 0.2 * middle + 0.8 * longest}
    assert got["ms"]["chunk"] == pytest.approx(wanted | {"p99": 0.02 * middle + 0.98 * longest})
    wall_s = rows[12]["sent_s"] - rows[9]["sent_s"]
    assert got["fps"] == pytest.approx({"compute": 36_000 / whole.sum(), "delivered": 36 / wall_s})
    for count in ("nominal", "executed"):
        flops = sum(row[count]["dit"]["flops_per_chunk_all_ranks"] for row in steady)
        assert got["mfu"]["dit"][count] == pytest.approx(flops / (dit.sum() / 1000) / (2 * 0.1e12))
    assert got["start"]["load_s"] == receipt["run"]["load_s"] > 0
    assert got["peak_memory_bytes"] > 1e8


def test_by_default_no_camera_work_is_reused(measured):
    assert [row["work"]["camera_frames"] for row in read(measured)[1]] == [3] * 15


def test_a_cpu_trace_is_written_and_claims_no_gpu_time(measured):
    receipt, rows = read(measured)
    assert "worldreel.denoise" in (measured / "trace/rank1.json").read_text()
    assert rows[-1]["trace"] == [None, None] and receipt["figures"]["gpu_busy"] is None


def test_held_keys_and_comparing_receipts(measured, tmp_path):
    worldreel("bench", *SMALL, "--held-keys", "--format", "m4s", "--out", tmp_path, "--data-dir", tmp_path)
    before, held = (read(folder)[0]["figures"] for folder in (measured, tmp_path))
    assert held["work"]["camera_frames"] == 0
    assert held["mfu"]["dit"]["nominal"] is None  # no peak was given
    lines = worldreel("bench", "--compare", measured, tmp_path / "receipt.json").splitlines()
    assert "workload.held_keys differs: False, then True" in lines and "run.ranks differs: 2, then 1" in lines
    ratio = next(line for line in lines if "ms.chunk.p50" in line).split()[-2]
    assert float(ratio) == pytest.approx(held["ms"]["chunk"]["p50"] / before["ms"]["chunk"]["p50"], rel=0.01)


def test_the_ledger_draws_the_run(measured, tmp_path):
    worldreel("ledger", "--data-dir", measured, "--plot", tmp_path / "run.png")
    pixels = np.asarray(Image.open(tmp_path / "run.png").convert("RGB"))
    left = pixels[:, : pixels.shape[1] * 3 // 4]  # without the legend
    assert (left == list(bytes.fromhex(STAGE_COLOURS["decode"][1:]))).all(-1).sum() > 500
    with pytest.raises(InputError, match="plot: must end in"):
        worldreel("ledger", "--data-dir", measured, "--plot", tmp_path / "run.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--url", "http://127.0.0.1:1", "--ranks", "2"], "ranks: does not go with --url"),
        (["--url", "http://127.0.0.1:1", "--trace"], "trace: does not go with --url"),
        (["--api-key", "k"], "api_key: goes with --url"),
        (["--compare", "a", "b", "--chunks", "2"], "chunks: does not go with --compare"),
        (["--compare", __file__, __file__], "is not a receipt"),
        ([*SMALL, "--format", "gif"], "format: 'gif' is not one of"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORLDREEL_DATA_DIR", str(tmp_path))
    with pytest.raises(InputError, match=message):
        worldreel("bench", *arguments)


def test_a_receipt_is_never_overwritten_or_misread(measured, tmp_path):
    with pytest.raises(InputError, match="already holds a receipt"):
        worldreel("bench", *SMALL, "--out", measured)
    (tmp_path / "receipt.json").write_text(json.dumps(read(measured)[0] | {"version": 2}))
    with pytest.raises(InputError, match="version 2"):
        worldreel("bench", "--compare", measured, tmp_path)


@pytest.fixture
def server(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--model", MODEL, "--device", "cpu", "--port", str(port), "--data-dir", tmp_path, "--api-key", "key"]
    process, url = subprocess.Popen([sys.executable, "-m", "worldreel", "serve", *options]), f"http://127.0.0.1:{port}"
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(f"{url}/ready").is_success:
                    break
            time.sleep(0.1)
        yield url
    finally:
        process.kill()
        process.wait()


def test_a_running_server_is_measured_from_the_clients_side(server, tmp_path):
    command = ["bench", "--url", server, "--size", "32x32", "--chunks", "6", "--out", tmp_path / "out"]
    with pytest.raises(InputError, match="api_key: is missing or wrong"):
        worldreel(*command)
    with pytest.raises(GenerationError, match="the server said: size"):
        worldreel(*command, "--api-key", "key", "--size", "1600x1600")
    worldreel(*command, "--api-key", "key")
    receipt, rows = read(tmp_path / "out")
    got = receipt["figures"]
    assert got == figures(rows) and got["chunks"]["measured"] == 6 and got["work"]["camera_frames"] >= 1
    assert got["client"]["first_frame_ms"] > 1000 * rows[0]["decoded_s"]
    for row in rows[10:]:  # a key cannot show sooner than its chunk can be made
        assert len(row["client"]["keys_sent_s"]) == len(row["events"])
        for sent_s in row["client"]["keys_sent_s"]:
            assert 1000 * (row["client"]["received_s"] - sent_s) > row["denoise_ms"] + row["decode_ms"]
    assert got["client"]["key_to_frame_ms"]["p50"] > 0
