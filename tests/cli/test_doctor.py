from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from worldreel.cli import app
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels, reference
from worldreel.engine.kernels.fp8 import FP8
from worldreel.engine.kernels.vae import VaeKernels
from worldreel.tools.doctor.collectives import wrong_collectives
from worldreel.tools.doctor.kernels import check_kernels, tile_fill

MODEL = str(Path(__file__).parents[1] / "golden/checkpoint")
CPU = torch.device("cpu")


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", "--model", MODEL, *arguments], catch_exceptions=False)
    return result.exit_code, result.output


def failures(kernels):
    findings = check_kernels(kernels, find_model(EngineConfig(model=MODEL)), CPU)
    return [finding.check for finding in findings if not finding.ok]


def test_a_sound_machine_passes_on_real_ranks():
    code, output = doctor("--device", "cpu", "--ranks", "2")
    assert code == 0 and "FAIL" not in output
    assert "collectives: 2 ranks on gloo agree" in output


@pytest.mark.parametrize(
    ("arguments", "failure", "advice"),
    [
        (["--device", "cuda:99"], "FAIL devices", "nvidia-smi"),
        (["--device", "cpu", "--max-size", "160000x160000"], "FAIL memory", "smaller --max-size"),
        (["--device", "cpu", "--fp8-attention"], "FAIL kernels: fp8_attention", "drop that option"),
    ],
)
def test_a_failure_comes_with_advice(arguments, failure, advice):
    code, output = doctor(*arguments)
    assert code == 1 and failure in output and advice in output


def test_a_rank_that_cannot_start_is_named(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libnccl is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code, output = doctor("--device", "cpu", "--ranks", "2")
    assert code == 1 and "FAIL collectives: rank" in output and "libnccl is missing" in output


def test_a_group_that_delivers_wrong_values_is_caught():
    class Deaf(Group):
        def exchange(self, x):
            return x

    assert wrong_collectives(Deaf(1, 2), CPU) == ["exchange", "gather"]


@pytest.mark.parametrize(
    ("broken", "check"),
    [
        ({"attention": lambda q, k, v: reference.attention(q, k[:-1], v[:-1])}, "attention (sdpa)"),
        ({"attention": lambda q, k, v: q * float("nan")}, "attention (sdpa)"),
        ({"store_kv": lambda received, ring, slots: reference.store_kv(received, ring, slots.flip(0))}, "KV write"),
        ({"vae": VaeKernels(fill_window=lambda *_: 1 / 0)}, "norm and SiLU"),
        ({"pack_qkv": lambda qkv, gains, *rest: reference.pack_qkv(qkv, gains.flip(0), *rest)}, "norm and RoPE"),
        ({"feed_forward": lambda ffn, x: ffn[2](ffn[0](x).relu())}, "linear"),
    ],
)
def test_a_wrong_kernel_is_caught(broken, check):
    assert failures(replace(Kernels(), **broken)) == [check]


@pytest.mark.parametrize("cache", [torch.bfloat16, FP8])
def test_the_limits_leave_room_for_a_gpus_number_types(cache):
    half = torch.bfloat16
    assert not failures(Kernels(dtype=half, cache_dtype=cache, decoder_dtype=half, fp8_linear=cache == FP8))


def test_tiles_of_a_quarter_of_the_heads():
    assert tile_fill(4680, 10, 132) == (370, 370 / 396)
