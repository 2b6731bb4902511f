"""benchmarks/gpu_table.py, on whatever device is here. The peer's rows need its wheel, and are left out."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import QUICK

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu_table.py"


@pytest.mark.slow
def test_rows_are_saved_and_one_that_is_late_is_named(tmp_path):
    def run(*arguments):
        shared = ["--cards", "1", "--model", QUICK, "--size", "32x32", "--out", tmp_path, "--data-dir", tmp_path]
        return subprocess.run([sys.executable, SCRIPT, *shared, *arguments], capture_output=True, text=True)

    assert run("exact").returncode == 0
    assert json.loads((tmp_path / "exact.json").read_text())["measured"].keys() >= {"receipt", "held"}
    late = run("decoder", "--row-minutes", "0.001")
    assert late.returncode == 1 and late.stdout == (tmp_path / "table.md").read_text()
    assert "| `exact` |" in late.stdout and "Did not finish, decoder: out of time" in late.stdout
    assert "other options" in run("--size", "64x32").stderr
