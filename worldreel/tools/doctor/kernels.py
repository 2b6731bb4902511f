"""Each kernel against its definition in float64, and on a GPU the speed of each attention kernel."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.attention import (
    LIMITS,
    AttentionKernel,
    Problem,
    attention_error,
    attention_kernels,
    attention_ms,
    error_limit,
)
from worldreel.engine.kernels.fp8 import FP8, Fp8Linear
from worldreel.engine.kernels.packed import pack_feed_forward
from worldreel.engine.kernels.vae import Terms
from worldreel.engine.models.dit import Linear
from worldreel.engine.models.rope import rotate
from worldreel.engine.shapes import Size
from worldreel.tools.doctor import Finding

QUERY_TILE = 128  # rows of q for one thread block, as the fused kernels usually have at head size 128
TRITON_ADVICE = "Triton needs a C compiler and Python's headers. If both are there, reinstall torch and its Triton."
# A GPU kernel may go wrong only over a long window: at this size, 28,080 keys by default.
GPU_SIZE, CPU_SIZE = Size(832, 480), Size(128, 80)


def noise(device: torch.device, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).to(dtype)


def distance(out: Tensor, oracle: Tensor) -> float:
    return float((out.double() - oracle).norm() / oracle.norm())


def judge(name: str, case: Callable[[], float], limit: float, advice: str) -> Finding:
    try:
        error = case()
    except Exception as failure:  # whatever a kernel raises is the finding
        return Finding(name, False, f"raised {type(failure).__name__}: {str(failure)[:300]}", advice)
    return Finding(name, error <= limit, f"error {error:.1e}, limit {limit:g}", advice)


def pack_case(kernels: Kernels, spec: ModelSpec, on: torch.device) -> float:
    """q, k and v of five tokens."""
    dit, angles = spec.dit, noise(on, torch.float32, 5, spec.dit.head_dim // 2)
    projected, gains = noise(on, kernels.dtype, 5, 3, dit.dim), noise(on, torch.float32, 2, dit.dim)
    rope, oracle = torch.stack([angles.cos(), angles.sin()]), projected.double()
    normed = oracle[:, :2] * (oracle[:, :2].square().mean(-1, keepdim=True) + dit.eps).rsqrt() * gains
    oracle[:, :2] = rotate(normed.view(5, -1, dit.head_dim), rope.double()).view(5, 2, -1)
    packed = noise(on, kernels.cache_dtype, 1, 5, 3, dit.heads, dit.head_dim)
    kernels.pack_qkv(projected.flatten(1), gains, rope, dit.eps, packed)
    return distance(packed.view(oracle.shape), oracle)


def store_case(kernels: Kernels, dim: int, on: torch.device) -> float:
    """Four ranks hold 6 tokens each of a frame's 22, so the last has padding."""
    received, ring = (
        noise(on, kernels.cache_dtype, 4, 3, 6, 3, 2, dim),
        noise(on, kernels.cache_dtype, 2, 7, 22, 2, dim),
    )
    slots, oracle = [5, 6, 2], ring.double()
    for frame, slot in enumerate(slots):
        oracle[:, slot] = received.double()[:, frame, :, 1:].flatten(0, 1)[:22].transpose(0, 1)
    kernels.store_kv(received, ring, torch.tensor(slots, device=on))
    return distance(ring, oracle)


def norm_case(kernels: Kernels, channels: int, on: torch.device) -> float:
    """Written between two halo columns, which must stay as they were."""
    x, out = (noise(on, kernels.decoder_dtype, 2, 5, width, channels) for width in (13, 15))
    gamma, oracle = noise(on, kernels.decoder_dtype, channels, 1, 1, 1), out.double()
    normed = x.double() / x.double().square().mean(-1, keepdim=True).sqrt() * gamma.double().flatten()
    oracle[:, :, 1:-1] = normed * normed.sigmoid()
    kernels.vae.fill_window(Terms(x), gamma, None, out[:, :, 1:-1], False)
    return distance(out, oracle)


@torch.no_grad()
def linear_case(kernels: Kernels, on: torch.device) -> float:
    """Two layers with a GELU between them, as in a block."""
    first, second = Linear(256, 512, device=on, dtype=kernels.dtype), Linear(512, 256, device=on, dtype=kernels.dtype)
    ffn, x = nn.Sequential(first, nn.GELU("tanh"), second), noise(on, kernels.dtype, 150, 256)
    oracle = copy.deepcopy(ffn).double()(x)
    if kernels.fp8_linear:
        for index, layer in ((0, first), (2, second)):
            ffn[index] = quantised = Fp8Linear(layer)
            quantised.fill(layer.weight)
    if kernels.pack_linear:
        pack_feed_forward(ffn, kernels.pack_linear)
    return distance(kernels.feed_forward(ffn, x), oracle)


def check_kernels(kernels: Kernels, spec: ModelSpec, device: torch.device) -> Iterator[Finding]:
    dim, reinstall = spec.dit.head_dim, "Reinstall torch, and on a GPU check that the driver is new enough for it."
    cuda = device.type == "cuda"
    problem = Problem.steady(spec, GPU_SIZE if cuda else CPU_SIZE, 1, kernels.cache_dtype, device)
    case = partial(attention_error, kernels.attention, problem)
    advice = "Choose another with --attention, or reinstall it for this torch and CUDA." if cuda else reinstall
    yield judge(
        f"attention ({kernels.attention_name})", case, error_limit(kernels.attention_name, kernels.cache_dtype), advice
    )
    advice = TRITON_ADVICE if cuda else reinstall
    yield judge("norm and RoPE", partial(pack_case, kernels, spec, device), LIMITS[kernels.cache_dtype], advice)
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


def attention_speed(kernel: AttentionKernel, problem: Problem) -> str:
    queries, keys, heads, dim, device = problem.queries, problem.keys, problem.heads, problem.head_dim, problem.device
    ms, multiprocessors = attention_ms(kernel, problem), torch.cuda.get_device_properties(device).multi_processor_count
    tiles, fill = tile_fill(queries, heads, multiprocessors)
    rate = 4 * queries * keys * heads * dim / ms / 1e9
    return f"{heads} heads: {ms:.3f} ms, {rate:.0f} TFLOP/s, {tiles} tiles fill {fill:.0%} of {multiprocessors} SMs"


def check_attention_choices(kernels: Kernels, spec: ModelSpec, size: Size, device: torch.device) -> Iterator[Finding]:
    """Every kernel that `--attention` accepts here, at a steady chunk's shapes, whole and as a share of four."""
    for name, load in attention_kernels(torch.cuda.get_device_capability(device)).items():
        dtype = kernels.cache_dtype if name == kernels.attention_name else kernels.dtype
        check, advice = f"--attention {name}", "Do not choose this kernel; if it is a package, reinstall or remove it."
        shares = [Problem.steady(spec, size, ranks, dtype, device) for ranks in (1, 4) if spec.dit.heads % ranks == 0]
        try:
            finding = judge(check, partial(attention_error, load(), shares[0]), error_limit(name, dtype), "")
            speeds = [attention_speed(load(), share) for share in shares if finding.ok]
        except (AttributeError, ImportError, RuntimeError) as error:
            yield Finding(check, False, str(error)[:300], advice)
        else:
            yield Finding(check, finding.ok, "; ".join([finding.detail, *speeds]), advice)
    torch.cuda.empty_cache()
