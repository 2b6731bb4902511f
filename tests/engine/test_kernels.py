"""Each fast kernel against its torch oracle: on the GPU if there is one, or else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

from tests.in_process import error
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import fp8, reference
from worldreel.engine.kernels.cuda import attention_kernels, cuda_kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
triton_ops = pytest.importorskip("worldreel.engine.kernels.triton_ops", reason="Triton exists only for Linux")


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, fp8.FP8])
@pytest.mark.parametrize("ranks, tokens, parts", [(1, 6, 3), (4, 6, 3), (4, 1, 2), (2, 8, 2)])
def test_store_kv(dtype, ranks, tokens, parts):
    received = randn(ranks, 3, -(-tokens // ranks), parts, 3, 16, dtype=dtype)
    ours, expected = (randn(2, 7, tokens, 3, 16, dtype=dtype, seed=1) for _ in range(2))
    slots = torch.tensor([6, 2, 3], device=DEVICE)
    triton_ops.store_kv(received, ours, slots)
    reference.store_kv(received, expected, slots)
    assert torch.equal(ours.float(), expected.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("channels, halo", [(8, 0), (96, 1), (384, 1)])
def test_norm_silu(dtype, channels, halo):
    x, gamma = randn(2, 3, 5, channels, dtype=dtype), randn(channels, 1, 1, 1, dtype=dtype, seed=1)
    x[0, 0, 0] = 0
    ours = torch.full((4, 3, 5 + 2 * halo, channels), 9.0, dtype=dtype, device=DEVICE)
    expected = ours.float().clone()
    triton_ops.norm_silu(x, gamma, ours[2:, :, halo : halo + 5])
    reference.norm_silu(x.float(), gamma.float(), expected[2:, :, halo : halo + 5])
    torch.testing.assert_close(ours, expected.to(dtype))


COMPILE_FOR_HOPPER = """
import triton
from triton.backends.compiler import GPUTarget
from worldreel.engine.kernels.triton_ops import norm_silu_kernel, store_kv_kernel

def build(kernel, pointers, **constants):
    integers = len(kernel.arg_names) - len(pointers) - len(constants)
    types = [*pointers, *["i32"] * integers, *["constexpr"] * len(constants)]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types)), constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

build(store_kv_kernel, ["*i32", "*i32", "*i64"], WORDS=2560, BLOCK=4096)
build(norm_silu_kernel, ["*fp32"] * 3, CHANNELS=96, BLOCK=128, PIXELS=32)
build(norm_silu_kernel, ["*bf16"] * 3, CHANNELS=384, BLOCK=512, PIXELS=8)
"""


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
    assert error(quantised(x, skip=32), quantised(x)[:, 32:]) < 1e-2


@pytest.mark.skipif(DEVICE == "cpu" and torch.__version__ < "2.13", reason="no row scales on a CPU yet")
def test_fp8_matmul():
    parts = *fp8.quantise_rows(randn(32, 256)), *fp8.quantise_rows(randn(96, 256, seed=1))
    bias = randn(96, dtype=torch.bfloat16)
    assert error(fp8.scaled_matmul_cuda(*parts, bias), fp8.scaled_matmul_reference(*parts, bias)) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, fp8.FP8])
@pytest.mark.parametrize("name", ["flash3", "flash2", "cudnn", "sdpa"])
def test_attention(name, dtype):
    available = attention_kernels(torch.cuda.get_device_capability())
    if name not in available or (dtype == fp8.FP8 and name != "flash3"):
        pytest.skip("not available here")
    q, (k, v) = randn(1170, 3, 10, 128, dtype=dtype)[:, 0], randn(2, 4680, 10, 128, dtype=dtype, seed=1)
    expected = reference.attention(q.float(), k.float(), v.float())
    assert error(available[name]()(q, k, v), expected) < (0.06 if dtype == fp8.FP8 else 0.01)


@pytest.mark.parametrize(
    "options, capability, field",
    [
        ({}, (7, 5), "device"),
        ({"precision": "fast"}, (8, 0), "precision"),
        ({"attention": "flash3"}, (8, 9), "attention"),
        ({"fp8_attention": True, "attention": "cudnn"}, (9, 0), "fp8_attention"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused(options, capability, field):
    with pytest.raises(InputError, match=f"^{field}: "):
        cuda_kernels(EngineConfig(**options), capability)
