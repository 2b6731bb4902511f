"""The self-attention kernels of a GPU, and the trial that chooses among them."""

import hashlib
import importlib
import importlib.util
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.errors import InputError
from worldreel.engine.files import whole_file
from worldreel.engine.kernels import reference
from worldreel.engine.kernels.fp8 import FP8
from worldreel.engine.shapes import Size, fp8_splits

AttentionKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
Candidates = dict[str, Callable[[], AttentionKernel]]
Gather = Callable[[Tensor], Tensor]  # every rank's tensor, stacked

NAMES = ("flash3", "cudnn", "flash2", "sdpa", "sage")
LOSSY = ("sage",)  # they round their inputs to eight bits, so they run only when they are named
FLASH_MODULES = {"flash3": ("flash_attn_interface", "fa3_fwd_interface"), "flash2": ("flash_attn",)}
# Limits on |out - oracle| / |oracle|, a few roundings of each type.
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3, FP8: 8e-2}
CHECKED_QUERIES = 150
TIMED_CALLS = 20
TIMES_VERSION = 1


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return reference.attention(q, k, v)


def flash_attention(module: str) -> AttentionKernel:
    function = importlib.import_module(module).flash_attn_func

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = {"num_splits": fp8_splits(len(k))} if q.dtype == FP8 else {}
        out = function(q[None], k[None], v[None], **options)
        return (out[0] if isinstance(out, tuple) else out)[0]  # early releases also return the log-sum-exp

    return attention


def sage_attention() -> AttentionKernel:
    function = importlib.import_module("sageattention").sageattn

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Version 1 subtracts the keys' mean in place, which would change the ring.
        return function(q[None], k[None].clone(), v[None], tensor_layout="NHD")[0]

    return attention


def attention_kernels(capability: tuple[int, int]) -> Candidates:
    """What is installed for this kind of card. Each is imported only when it is asked for."""
    kernels: Candidates = {"cudnn": lambda: cudnn_attention, "sdpa": lambda: reference.attention}
    for name, modules in FLASH_MODULES.items():
        module = next(filter(importlib.util.find_spec, modules), None)
        if module and (name != "flash3" or capability[0] == 9):
            kernels[name] = partial(flash_attention, module)
    if importlib.util.find_spec("sageattention"):
        kernels["sage"] = sage_attention
    return kernels


class Problem(NamedTuple):
    """One rank's self-attention."""

    queries: int
    keys: int
    heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    in_graph: bool = False  # whether a chunk replays it from a CUDA graph

    @classmethod
    def steady(cls, spec: ModelSpec, size: Size, ranks: int, dtype: torch.dtype, device: torch.device) -> "Problem":
        grid = spec.grid(size)
        queries = spec.preset.chunk_frames * ranks * grid.tokens_per_rank(ranks)
        keys = spec.preset.reference_tokens + spec.preset.window * grid.tokens
        return cls(queries, keys, spec.dit.heads // ranks, spec.dit.head_dim, dtype, device)

    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        draw = partial(torch.randn, generator=torch.Generator(self.device).manual_seed(0), device=self.device)
        q = draw(self.queries, 3, self.heads, self.head_dim).to(self.dtype)[:, 0]  # strided, as in an exchange
        k, v = draw(2, self.keys, self.heads, self.head_dim)
        v[:, 1::2] += 2  # values of one sign add up over the window, which shows an accumulator that is too short
        return q, k.to(self.dtype), v.to(self.dtype)


def error_limit(name: str, dtype: torch.dtype) -> float:
    return LIMITS[FP8 if name in LOSSY else dtype]


def replayed(kernel: AttentionKernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The result from a CUDA graph that was recorded on other queries, so that a launch which it misses shows."""
    queries = torch.zeros_like(q)
    out = kernel(queries, k, v)
    replay = cuda_recorder()(lambda: out.copy_(kernel(queries, k, v)))
    queries.copy_(q)
    replay()
    return out


def attention_error(kernel: AttentionKernel, problem: Problem) -> float:
    """The worse of two heads against the definition in float64, over the whole window."""
    q, k, v = problem._replace(queries=CHECKED_QUERIES, heads=2).inputs()
    weights = (torch.einsum("qhd,khd->hqk", q.double(), k.double()) / math.sqrt(problem.head_dim)).softmax(-1)
    oracle = torch.einsum("hqk,khd->qhd", weights, v.double())
    length = partial(torch.linalg.vector_norm, dim=(0, 2))
    out = replayed(kernel, q, k, v) if problem.in_graph else kernel(q, k, v)
    return float((length(out.double() - oracle) / length(oracle)).max())


def attention_ms(kernel: AttentionKernel, problem: Problem) -> float:
    inputs = problem.inputs()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first round plans, and raises the card's clock
        start.record()
        for _ in range(TIMED_CALLS):
            kernel(*inputs)
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / TIMED_CALLS


@dataclass(frozen=True)
class Trial:
    ms: float = math.inf
    failure: str = ""


def try_out(
    load: Callable[[], AttentionKernel],
    problem: Problem,
    limit: float,
    time: Callable[[AttentionKernel, Problem], float],
) -> Trial:
    try:
        kernel = load()
        error = attention_error(kernel, problem)
        if not error <= limit:
            return Trial(failure=f"errs by {error:.1e} over {problem.keys} keys, and the limit is {limit:g}")
        return Trial(time(kernel, problem))
    except torch.OutOfMemoryError:
        return Trial(failure="ran out of memory")
    except Exception as failure:  # a package built for another torch or card can raise anything
        return Trial(failure=f"raised {type(failure).__name__}: {str(failure)[:200]}")


def times_file(folder: Path, card: str, candidates: Candidates, problem: Problem) -> Path:
    """Times hold for one card, torch, set of candidates and shape."""
    conditions = card, torch.__version__, sorted(candidates), problem._replace(device=torch.device("meta"))
    return folder / f"attention-v{TIMES_VERSION}-{hashlib.sha256(repr(conditions).encode()).hexdigest()[:16]}.json"


def fastest_attention(
    candidates: Candidates,
    problem: Problem,
    file: Path,
    gather: Gather,
    time: Callable[[AttentionKernel, Problem], float] = attention_ms,
) -> tuple[str, str]:
    """The name of the fastest kernel that is right on every rank, and a sentence that says why.

    Every start checks each candidate. Times are kept in `file`, so that noise cannot change the choice, and with it
    the rounding, from one start to the next.
    """
    known: dict[str, float] = json.loads(file.read_text()) if file.exists() else {}

    def trial(name: str) -> Trial:
        timer = (lambda *_: known[name]) if name in known else time
        return try_out(candidates[name], problem, error_limit(name, problem.dtype), timer)

    trials = {name: trial(name) for name in candidates}
    mine = torch.tensor([trials.get(name, Trial()).ms for name in NAMES], dtype=torch.float64, device=problem.device)
    slowest = dict(zip(NAMES, gather(mine).amax(0).tolist(), strict=True))
    times = {name: slowest[name] for name in sorted(trials, key=slowest.__getitem__) if slowest[name] < math.inf}
    findings = [f"{name} takes {ms:.3f} ms" for name, ms in times.items()]
    findings += [f"{name} {trials[name].failure or 'fails on another rank'}" for name in trials if name not in times]
    if not times:
        raise InputError("; ".join(findings), "attention")
    if not times.items() <= known.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(file) as partial_path:
            partial_path.write_text(json.dumps(times))
    best = next(iter(times))
    return best, f"Attention is {best}: {'; '.join(findings)}."
