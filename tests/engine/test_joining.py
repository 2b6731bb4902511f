import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.link.process import local_variables
from worldreel.engine.ranks.joining import limit_threads, take_device

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a CUDA that does not start")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a program of that name, which gives one answer, alone on the path."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(answer, status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("answer", "status", "build", "reason"),
    [
        ("NVIDIA H100 80GB HBM3, 550.90.07", 0, "13.0", "driver 550.90.07.*needs driver 580 or later"),
        ("NVIDIA L40S, 580.65", 0, "13.0", "cannot start CUDA 13.0"),
        ("NVIDIA L40S, 580.65", 0, None, "a build without CUDA"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "13.0", "restart"),
    ],
)
def test_a_card_that_cuda_cannot_use_is_not_passed_over(nvidia_smi, monkeypatch, answer, status, build, reason):
    nvidia_smi(answer, status)
    monkeypatch.setattr(torch.version, "cuda", build)
    with pytest.raises(InputError, match=reason):
        take_device(EngineConfig(), 0, 1)
    assert take_device(EngineConfig(device="cpu"), 0, 1).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert take_device(EngineConfig(), 0, 1).type == "cpu"


def test_nvidias_tools_without_a_card_leave_the_cpu(nvidia_smi):
    nvidia_smi("No devices were found", 6)
    assert take_device(EngineConfig(), 0, 1).type == "cpu"


def test_a_rank_that_cannot_connect_says_so_and_ends(tmp_path):
    """The other rank reports for the meeting, and then never connects."""
    script = f"""
import torch
from worldreel.engine.config import EngineConfig
from worldreel.engine.link.messages import Load
from worldreel.engine.ranks import joining
joining.CONNECT_S, store = 0.2, {str(tmp_path / "store")!r}
other = torch.distributed.FileStore(store, 2)
other.set("rank 1 is here", "")
joining.join_group(Load(config=EngineConfig(ranks=2), spec=None, store=store, group_id=""), torch.device("cpu"))
"""
    variables = os.environ | local_variables(0, 2)
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "rank 0 could not connect to the others" in done.stderr


@pytest.mark.parametrize("chosen, most, threads", [(None, 2, 2), (None, 8, 3), (None, 0, 1), ("3", 1, 3)])
def test_threads_are_only_ever_lowered_and_never_against_the_operator(monkeypatch, request, chosen, most, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.delenv("OMP_NUM_THREADS")
    if chosen:
        monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    torch.set_num_threads(3)
    limit_threads(most)
    assert torch.get_num_threads() == threads
