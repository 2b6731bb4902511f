"""The trial of attention kernels, with candidates that run on a CPU, and on a GPU the real ones."""

import sys

import pytest
import torch

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import reference
from worldreel.engine.kernels.attention import (
    LIMITS,
    NAMES,
    Problem,
    attention_error,
    attention_kernels,
    error_limit,
    fastest_attention,
    times_file,
)
from worldreel.engine.kernels.cuda import allowed_attention
from worldreel.engine.kernels.fp8 import FP8
from worldreel.engine.shapes import fp8_splits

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
        theirs = {"flash3": torch.inf, "cudnn": 9, "flash2": 1, "sdpa": 1, "sage": torch.inf}
        return torch.stack([mine, mine.new_tensor([theirs[name] for name in NAMES])])

    name, reason = choose({"flash3": taking(1), "cudnn": taking(2), "sdpa": taking(3)}, tmp_path, gather)
    assert name == "sdpa" and "flash3 fails on another rank" in reason


def test_sage_attention_runs_only_when_named_and_leaves_the_keys_alone(tmp_path, monkeypatch):
    (tmp_path / "sageattention.py").write_text("def sageattn(q, k, v, tensor_layout):\n    k -= 1\n    return q")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "sageattention", raising=False)
    assert "sage" not in allowed_attention(EngineConfig(), (12, 0))
    (load,) = allowed_attention(EngineConfig(attention="sage"), (12, 0)).values()
    q, k, v = PROBLEM.inputs()
    load()(q, k, v)
    assert torch.equal(k, PROBLEM.inputs()[1])
    with pytest.raises(InputError, match=r"^attention: sage errs by .* the limit is 0.08"):
        choose({"sage": load}, tmp_path)
    del sys.modules["sageattention"]


def test_a_package_that_only_has_flash_attentions_name_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)  # as flash-attn-4 installs itself
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    name, reason = choose({"flash2": attention_kernels((9, 0))["flash2"], "sdpa": taking(3)}, tmp_path)
    del sys.modules["flash_attn"]
    assert name == "sdpa" and "flash2 raised AttributeError" in reason


def hopper_dot(weights, values):
    """[queries, keys] by [keys, dim] as Hopper's FP8 unit adds, which Microsoft's MMA-Sim describes.

    It takes 32 products at a time, and cuts each towards zero 13 bits below the largest exponent, the sum's included.
    """
    total = torch.zeros(len(weights), 1, values.shape[1])
    for products in (weights[:, :, None] * values).split(32, dim=1):
        terms = torch.cat([total, products], dim=1)
        unit = torch.exp2(terms.abs().amax(1, keepdim=True).clamp_min(1e-30).log2().floor() - 13)
        total = ((terms / unit).trunc() * unit).sum(1, keepdim=True)
    return total[:, 0]


def hopper_fp8_attention(splits):
    def attention(q, k, v):
        out = torch.zeros(q.shape)
        for head in range(q.shape[1]):
            scores = q[:, head].float() @ k[:, head].float().T / q.shape[-1] ** 0.5
            for part, values in zip(scores.chunk(splits, 1), v[:, head].float().chunk(splits), strict=True):
                top = part.amax(1, keepdim=True)
                weights = (256 * (part - top).exp()).to(FP8).float()
                out[:, head] += hopper_dot(weights, values) / 256 * (top - scores.logsumexp(1, keepdim=True)).exp()
        return out

    return attention


def test_fp8_attention_passes_under_hoppers_adder_only_because_it_is_split():
    problem = PROBLEM._replace(keys=28_080, head_dim=4, dtype=FP8)
    whole, split = (attention_error(hopper_fp8_attention(n), problem) for n in (1, fp8_splits(problem.keys)))
    assert split < LIMITS[FP8] < whole


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu_each_kernel_is_right_over_a_full_window(name, dtype):
    available = attention_kernels(torch.cuda.get_device_capability())
    if name not in available or (dtype == FP8 and name != "flash3"):
        pytest.skip("not available here")
    problem = Problem(4680, 28_080, 10, 128, dtype, torch.device("cuda"), in_graph=True)
    assert attention_error(available[name](), problem) < (0.06 if dtype == FP8 else error_limit(name, dtype))
