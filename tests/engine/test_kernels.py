"""Each fast kernel against its torch oracle: on the GPU if there is one, or else in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.in_process import Case, Rollout, error, latents_only
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels, cpu, cuda, fp8, reference
from worldreel.engine.models.dit import Block, Linear
from worldreel.engine.models.rope import rope_table, rotate
from worldreel.engine.shapes import DIT_SHAPES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
triton_ops = pytest.importorskip("worldreel.engine.kernels.triton_ops", reason="Triton exists only for Linux")


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


@pytest.mark.parametrize("pack", [reference.pack_qkv, triton_ops.pack_qkv], ids=["torch", "triton"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, fp8.FP8])
@pytest.mark.parametrize(
    "ranks, heads, head_dim, parts, normed",
    [(4, 40, 128, 2, 1), (4, 12, 128, 1, 1), (1, 4, 40, 3, 2), (2, 2, 32, 3, 2)],
)
def test_pack_qkv(pack, dtype, ranks, heads, head_dim, parts, normed):
    projected = randn(3, parts, heads * head_dim, dtype=torch.bfloat16) * randn(3, 1, 1, dtype=torch.bfloat16).exp()
    projected[0, 0], projected[1, -1, 5] = 0, 1000  # the second is beyond FP8
    gains, positions = randn(normed, heads * head_dim, seed=1), torch.tensor([0, 7, 1026], device=DEVICE)
    rope, expected = rope_table(head_dim, positions, positions // 2, positions % 5), projected.float()
    scaled = torch.nn.functional.rms_norm(expected[:, :normed], gains.shape[1:], eps=1e-3) * gains
    expected[:, :normed] = rotate(scaled.view(3, -1, head_dim), rope).view(scaled.shape)
    expected = expected.view(3, parts, ranks, -1, head_dim).movedim(2, 0)
    packed = torch.empty(expected.shape, dtype=dtype, device=DEVICE)
    pack(projected.flatten(1), gains, rope, 1e-3, packed)
    rounded, number = fp8.saturate(expected, dtype).float(), torch.finfo(dtype)
    # The interpreter's cast to FP8 loses the carry when it rounds up to a power of two.
    carries = (rounded.frexp().exponent > expected.frexp().exponent) & (dtype == fp8.FP8 and DEVICE == "cpu")
    ours = torch.where(carries, rounded, packed.float())
    torch.testing.assert_close(ours, rounded, rtol=number.eps, atol=max(number.smallest_normal, 1e-5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, fp8.FP8])
@pytest.mark.parametrize("ranks, tokens, parts", [(1, 6, 3), (4, 6, 3), (4, 1, 2), (2, 8, 2)])
def test_store_kv(dtype, ranks, tokens, parts):
    received = randn(ranks, 3, -(-tokens // ranks), parts, 3, 16, dtype=dtype)
    ours, expected = (randn(2, 7, tokens, 3, 16, dtype=dtype, seed=1) for _ in range(2))
    slots = torch.tensor([6, 2, 3], device=DEVICE)
    triton_ops.store_kv(received, ours, slots)
    reference.store_kv(received, expected, slots)
    assert torch.equal(ours.float(), expected.float())


def test_a_chunk_is_the_same_with_the_triton_kernels():
    ours = Kernels(pack_qkv=triton_ops.pack_qkv, store_kv=triton_ops.store_kv)
    runtimes = (latents_only(Case("keys").runtime(kernels, DEVICE)) for kernels in (ours, Kernels()))
    rollouts = [Rollout(runtime, size="32x16", steps=1, chunk_frames=2) for runtime in runtimes]
    for rollout in rollouts:
        rollout.step()
    assert error(rollouts[0].latents, rollouts[1].latents) < 1e-5


COMPILE_FOR_HOPPER = """
import triton
from triton.backends.compiler import GPUTarget
from worldreel.engine.kernels.triton_ops import pack_qkv_kernel, store_kv_kernel

def build(kernel, pointers, **constants):
    integers = len(kernel.arg_names) - len(pointers) - len(constants)
    types = [*pointers, *["i32"] * integers, *["constexpr"] * len(constants)]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

sizes = {"HEADS": 40, "OWN_HEADS": 10, "HEAD_DIM": 128, "ROWS": 64, "COLUMNS": 128}
build(pack_qkv_kernel, ["*bf16", "*fp32", "*fp32", "*fp8e4nv", "fp32"], LIMIT=448.0, **sizes)
build(store_kv_kernel, ["*i32", "*i32", "*i64"], WORDS=2560, BLOCK=4096)
"""


@pytest.mark.slow
def test_the_triton_kernels_compile_for_hopper(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE_FOR_HOPPER], env=variables, check=True)


def test_fp8_linear_keeps_rows_of_any_scale():
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 96, bias=True).requires_grad_(False).to(DEVICE, torch.bfloat16)
    layer.bias.zero_()
    x = randn(32, 256) * torch.logspace(-4, 4, 32, device=DEVICE)[:, None]
    exact, quantised = x @ layer.weight.float().T, fp8.Fp8Linear(layer)
    quantised.fill(layer.weight)
    errors = [error(ours, row) for ours, row in zip(quantised(x), exact, strict=True)]
    assert min(errors) > 0.01 and max(errors) < 0.06  # three bits of mantissa, in both operands


@torch.no_grad()
def test_some_outputs_of_a_layer_equal_those_of_the_whole():
    layer, x = Linear(64, 96, device=DEVICE, dtype=torch.bfloat16), randn(32, 64)
    quantised = fp8.Fp8Linear(layer)
    quantised.fill(layer.weight)
    for kind in (layer, quantised):
        assert error(kind.multiply(kind.operand(x), slice(32, 64)), kind(x)[:, 32:64]) < 1e-2


@pytest.mark.parametrize(
    "kernel, device, dtype, limit",
    [
        (cpu.plain_feed_forward, "cpu", torch.float32, 1e-6),
        # On a CPU this operator has GELU's erf form, which is within BF16's rounding of the other.
        (cuda.feed_forward, DEVICE, torch.bfloat16, 1e-2),
    ],
)
@pytest.mark.parametrize("tokens", [1, 700])
@torch.no_grad()
def test_feed_forward(kernel, device, dtype, limit, tokens):
    torch.manual_seed(0)
    ffn = Block(replace(DIT_SHAPES["14b"], heads=1, ffn_dim=200)).ffn.to(device, dtype)
    x = (randn(tokens, 128) * 4).to(device)
    assert error(kernel(ffn, x), reference.feed_forward(ffn, x)) < limit


@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.13", reason="no row scales on a CPU yet")
def test_fp8_matmul():
    parts = *fp8.quantise_rows(randn(32, 256)), *fp8.quantise_rows(randn(96, 256, seed=1))
    bias = randn(96, dtype=torch.bfloat16)
    assert error(fp8.scaled_matmul_cuda(*parts, bias), fp8.scaled_matmul_reference(*parts, bias)) < 1e-2


@pytest.mark.parametrize(
    "options, capability, field",
    [
        ({}, (7, 5), "device"),
        ({"attention": "flash3"}, (8, 9), "attention"),
        ({"fp8_attention": True, "attention": "cudnn"}, (9, 0), "fp8_attention"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused(options, capability, field):
    with pytest.raises(InputError, match=f"^{field}: "):
        cuda.allowed_attention(EngineConfig(**options), capability)


@pytest.mark.parametrize("capability, fp8_linear", [((8, 0), False), ((8, 6), False), ((8, 9), True), ((12, 0), True)])
def test_fast_is_what_the_card_can_do(capability, fp8_linear):
    kernels = cuda.cuda_kernels(EngineConfig(precision="fast"), capability, "cudnn")
    assert (kernels.fp8_linear, kernels.decoder_dtype) == (fp8_linear, torch.bfloat16)
    assert ("no FP8" in kernels.summary) != fp8_linear


def test_an_fp16_decoder_is_for_a_gpu_in_either_precision():
    for precision in ("exact", "fast"):
        config = EngineConfig(precision=precision, fp16_decoder=True)
        assert cuda.cuda_kernels(config, (12, 0), "cudnn").decoder_dtype == torch.float16
        with pytest.raises(InputError, match=r"^fp16_decoder: .* needs a GPU"):
            cpu.cpu_kernels(config, bf16=True)


def test_fast_is_refused_on_a_cpu_without_bf16():
    with pytest.raises(InputError, match=r"^precision: .* BF16 instructions"):
        cpu.cpu_kernels(EngineConfig(precision="fast"), bf16=False)
