"""The trial of attention kernels, with candidates that run on a CPU, and on a GPU the real ones."""

import sys

import pytest
import torch

from worldreel.engine.errors import InputError
from worldreel.engine.kernels import reference
from worldreel.engine.kernels.attention import (
    LIMITS,
    NAMES,
    Problem,
    attention_error,
    attention_kernels,
    fastest_attention,
    times_file,
)
from worldreel.engine.kernels.fp8 import FP8

PROBLEM = Problem(queries=12, keys=96, heads=2, head_dim=16, dtype=torch.float32, device=torch.device("cpu"))


def taking(ms, kernel=reference.attention):
    def candidate(q, k, v):
        return kernel(q, k, v)

    candidate.ms = ms
    return lambda: candidate


def choose(candidates, folder, gather=lambda x: x[None], card="H100"):
    file = times_file(folder, card, candidates, PROBLEM)
    return fastest_attention(candidates, PROBLEM, file, gather, lambda kernel, _: kernel.ms)


def test_the_fastest_kernel_that_is_right_wins(tmp_path):
    wrong = taking(1, lambda q, k, v: reference.attention(q, k[:-1], v[:-1]))
    name, reason = choose({"flash3": wrong, "flash2": taking(3), "cudnn": taking(2)}, tmp_path)
    assert name == "cudnn"
    assert reason.startswith("Attention is cudnn: cudnn takes 2.000 ms; flash2 takes 3.000 ms; flash3 errs by")
    with pytest.raises(InputError, match=r"^attention: flash3 errs by .* over 96 keys"):
        choose({"flash3": wrong}, tmp_path)


def test_the_choice_is_remembered_for_its_card_but_checked_again(tmp_path):
    assert choose({"cudnn": taking(2), "sdpa": taking(3)}, tmp_path)[0] == "cudnn"
    assert choose({"cudnn": taking(3), "sdpa": taking(2)}, tmp_path)[0] == "cudnn"
    assert choose({"cudnn": taking(3), "sdpa": taking(2)}, tmp_path, card="A100")[0] == "sdpa"
    assert choose({"cudnn": taking(2, lambda q, k, v: q * torch.nan), "sdpa": taking(3)}, tmp_path)[0] == "sdpa"


def test_ranks_agree_on_what_suits_the_slowest(tmp_path):
    def gather(mine):
        theirs = {"flash3": torch.inf, "cudnn": 9, "flash2": 1, "sdpa": 1}
        return torch.stack([mine, mine.new_tensor([theirs[name] for name in NAMES])])

    name, reason = choose({"flash3": taking(1), "cudnn": taking(2), "sdpa": taking(3)}, tmp_path, gather)
    assert name == "sdpa" and "flash3 fails on another rank" in reason


def test_a_package_that_only_has_flash_attentions_name_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)  # as flash-attn-4 installs itself
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    name, reason = choose({"flash2": attention_kernels((9, 0))["flash2"], "sdpa": taking(3)}, tmp_path)
    del sys.modules["flash_attn"]
    assert name == "sdpa" and "flash2 raised AttributeError" in reason


def test_a_short_accumulator_shows_only_over_a_long_window():
    def truncating(q, k, v):
        """Keeps 14 bits of the running sum, as Hopper's FP8 units do, and adds 32 keys at a time."""
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) / q.shape[-1] ** 0.5
        total = torch.zeros(q.shape)
        for weights, values in zip(scores.softmax(-1).split(32, dim=-1), v.float().split(32), strict=True):
            total += torch.einsum("hqk,khd->qhd", weights, values)
            total.view(torch.int32).bitwise_and_(-1 << 10)
        return total

    short, long = (attention_error(truncating, PROBLEM._replace(keys=keys, dtype=FP8)) for keys in (700, 28_080))
    assert short < 1e-3 and long > 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_each_kernel_is_right_over_a_full_window(name, dtype):
    available = attention_kernels(torch.cuda.get_device_capability())
    if name not in available or (dtype == FP8 and name != "flash3"):
        pytest.skip("not available here")
    problem = Problem(4680, 28_080, 10, 128, dtype, torch.device("cuda"))
    assert attention_error(available[name](), problem) < (0.06 if dtype == FP8 else LIMITS[dtype])
