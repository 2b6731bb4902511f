import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from worldreel.commands.weights import app

GOLDEN = Path(__file__).parents[1] / "golden" / "checkpoint"


def weights(*args, python=()):
    command = [sys.executable, *python, "-m", "worldreel", "weights", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


def printed(*args):
    """The same in this process, which has torch already."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout
    finally:
        signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def saved(tmp_path):
    state = {"ema.w": torch.arange(6.0).view(2, 3).T, "[red]\x1b[2J": torch.ones(1)}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "a.ckpt")
    return tmp_path / "a.ckpt"


def test_inspect_prints_a_tree_and_the_model_without_torch():
    result = weights("inspect", GOLDEN / "transformer", python=["-X", "importtime"])
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert "Model: LingBot-World DiT, 2 blocks of width 128" in lines
    assert any(line.startswith("blocks. ") and line.endswith("70 tensors (float32)") for line in lines)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "zipfile" in imported and "torch" not in imported


def test_names_stay_text(saved):
    assert r"[red]\x1b[2J" in printed("inspect", saved)


def test_index(saved):
    (entry,) = json.loads(printed("inspect", saved, "--prefix", "state_dict.ema.", "--json"))["tensors"]
    assert entry.items() >= {"name": "state_dict.ema.w", "key": "w", "stride": [1, 3], "record": "a/data/0"}.items()


def test_extract(saved):
    out = saved.parent / "new" / "x.safetensors"
    said = printed("extract", saved, "--prefix", "state_dict.ema.", "--dtype", "bf16", "--out", out)
    assert "Wrote 1 tensor" in said and "CRC-32 checked" in said
    torch.testing.assert_close(load_file(out), {"w": torch.arange(6.0).view(2, 3).T.bfloat16()}, rtol=0, atol=0)


def test_an_error_is_one_line(saved):
    result = weights("extract", saved, "--prefix", "ema.", "--out", saved.with_name("x.safetensors"))
    assert result.returncode == 2
    assert result.stderr.startswith("error: prefix 'ema.' matches no tensor") and result.stderr.count("\n") == 1
    assert list(saved.parent.iterdir()) == [saved]
