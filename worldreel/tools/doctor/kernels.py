"""Each kernel against its definition in float64, and on a GPU the speed of each attention kernel."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.cuda import AttentionKernel, attention_kernels
from worldreel.engine.kernels.fp8 import FP8, Fp8Linear
from worldreel.engine.shapes import Size, tokens_per_rank
from worldreel.tools.doctor import Finding

# Limits on |out - oracle| / |oracle|, a few roundings of each type.
LIMITS = {torch.float32: 1e-5, torch.bfloat16: 1e-2, FP8: 8e-2}
QUERY_TILE = 128  # rows of q for one thread block, as the fused kernels usually have at head size 128
TRITON_ADVICE = "Triton needs a C compiler and Python's headers. If both are there, reinstall torch and its Triton."
Case = Callable[[], tuple[Tensor, Tensor]]


def noise(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def judge(name: str, case: Case, limit: float, advice: str) -> Finding:
    try:
        out, oracle = case()
        error = float((out.double() - oracle).norm() / oracle.norm())
    except Exception as failure:  # whatever a kernel raises is the finding
        return Finding(name, False, f"raised {type(failure).__name__}: {str(failure)[:300]}", advice)
    return Finding(name, error <= limit, f"error {error:.1e}, limit {limit:g}", advice)


def attention_case(kernel: AttentionKernel, dtype: torch.dtype, dim: int, on: torch.device) -> tuple[Tensor, Tensor]:
    q = noise(on, dtype, 150, 3, 2, dim)[:, 0]  # strided, as it is in the packed exchange
    k, v = noise(on, dtype, 2, 700, 2, dim)
    weights = (torch.einsum("qhd,khd->hqk", q.double(), k.double()) / math.sqrt(dim)).softmax(-1)
    return kernel(q, k, v), torch.einsum("hqk,khd->qhd", weights, v.double())


def store_case(kernels: Kernels, dim: int, on: torch.device) -> tuple[Tensor, Tensor]:
    """Four ranks hold 6 tokens each of a frame's 22, so the last has padding."""
    received, ring = (
        noise(on, kernels.cache_dtype, 4, 3, 6, 3, 2, dim),
        noise(on, kernels.cache_dtype, 2, 7, 22, 2, dim),
    )
    slots, oracle = [5, 6, 2], ring.double()
    for frame, slot in enumerate(slots):
        oracle[:, slot] = received.double()[:, frame, :, 1:].flatten(0, 1)[:22].transpose(0, 1)
    kernels.store_kv(received, ring, torch.tensor(slots, device=on))
    return ring, oracle


def norm_case(kernels: Kernels, channels: int, on: torch.device) -> tuple[Tensor, Tensor]:
    """Written between two halo columns, which must stay as they were."""
    x, out = (noise(on, kernels.decoder_dtype, 2, 5, width, channels) for width in (13, 15))
    gamma, oracle = noise(on, kernels.decoder_dtype, channels, 1, 1, 1), out.double()
    normed = x.double() / x.double().square().mean(-1, keepdim=True).sqrt() * gamma.double().flatten()
    oracle[:, :, 1:-1] = normed * normed.sigmoid()
    kernels.norm_silu(x, gamma, out[:, :, 1:-1])
    return out, oracle


@torch.no_grad()
def linear_case(kernels: Kernels, on: torch.device) -> tuple[Tensor, Tensor]:
    layer, x = nn.Linear(512, 256, device=on, dtype=kernels.dtype), noise(on, kernels.dtype, 150, 512)
    oracle = x.double() @ layer.weight.double().T + layer.bias.double()
    if not kernels.fp8_linear:
        return layer(x), oracle
    quantised = Fp8Linear(layer)
    quantised.fill(layer.weight)
    return quantised(x), oracle


def check_kernels(kernels: Kernels, spec: ModelSpec, device: torch.device) -> Iterator[Finding]:
    dim, reinstall = spec.dit.head_dim, "Reinstall torch, and on a GPU check that the driver is new enough for it."
    cuda = device.type == "cuda"
    case = partial(attention_case, kernels.attention, kernels.cache_dtype, dim, device)
    advice = "Choose another with --attention, or reinstall it for this torch and CUDA." if cuda else reinstall
    yield judge(f"attention ({kernels.attention_name})", case, LIMITS[kernels.cache_dtype], advice)
    advice = TRITON_ADVICE if cuda else reinstall
    yield judge("KV write", partial(store_case, kernels, dim, device), 0, advice)
    case = partial(norm_case, kernels, spec.vae.decoder_widths[-1], device)
    yield judge("norm and SiLU", case, LIMITS[kernels.decoder_dtype], advice)
    limit, advice = (
        (LIMITS[FP8], "Use --precision exact.") if kernels.fp8_linear else (LIMITS[kernels.dtype], reinstall)
    )
    yield judge("linear", partial(linear_case, kernels, device), limit, advice)


def tile_fill(queries: int, heads: int, multiprocessors: int) -> tuple[int, float]:
    """Tiles, and the share of the SMs' turns that have one: the last wave is seldom full."""
    tiles = math.ceil(queries / QUERY_TILE) * heads
    return tiles, tiles / (math.ceil(tiles / multiprocessors) * multiprocessors)


def attention_speed(kernel: AttentionKernel, dtype: torch.dtype, spec: ModelSpec, size: Size, ranks: int) -> str:
    from triton.testing import do_bench

    on, heads, dim = torch.device("cuda"), spec.dit.heads // ranks, spec.dit.head_dim
    queries, keys = spec.preset.chunk_frames * ranks * tokens_per_rank(size, ranks), spec.preset.window * size.tokens
    q, (k, v) = noise(on, dtype, queries, 3, heads, dim)[:, 0], noise(on, dtype, 2, keys, heads, dim)
    ms = do_bench(lambda: kernel(q, k, v), warmup=100, rep=300, return_mode="median")
    multiprocessors = torch.cuda.get_device_properties(on).multi_processor_count
    tiles, fill = tile_fill(queries, heads, multiprocessors)
    rate = 4 * queries * keys * heads * dim / ms / 1e9
    return f"{heads} heads: {ms:.3f} ms, {rate:.0f} TFLOP/s, {tiles} tiles fill {fill:.0%} of {multiprocessors} SMs"


def check_attention_choices(kernels: Kernels, spec: ModelSpec, size: Size, device: torch.device) -> Iterator[Finding]:
    """Every kernel that `--attention` accepts here, at a steady chunk's shapes, whole and as a share of four."""
    for name, load in attention_kernels(torch.cuda.get_device_capability(device)).items():
        dtype = kernels.cache_dtype if name == kernels.attention_name else kernels.dtype
        check, advice = f"--attention {name}", "Do not choose this kernel; if it is a package, reinstall or remove it."
        try:
            finding = judge(check, partial(attention_case, load(), dtype, spec.dit.head_dim, device), LIMITS[dtype], "")
            shares = [ranks for ranks in (1, 4) if finding.ok and spec.dit.heads % ranks == 0]
            speeds = [attention_speed(load(), dtype, spec, size, ranks) for ranks in shares]
        except (ImportError, RuntimeError) as error:
            yield Finding(check, False, str(error)[:300], advice)
        else:
            yield Finding(check, finding.ok, "; ".join([finding.detail, *speeds]), advice)
    torch.cuda.empty_cache()
