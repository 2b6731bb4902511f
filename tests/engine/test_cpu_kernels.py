"""The kernels that each kind of processor gets. All of them run on any x86 processor, so all are tested here."""

import copy
import weakref

import pytest
import torch

from tests.harness import QUICK
from tests.in_process import CONFIG, Case, Rollout, error
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import cpu, packed, reference, vae, winograd
from worldreel.engine.kernels.vae import Terms, VaeKernels
from worldreel.engine.models.dit import Block
from worldreel.engine.models.vae_layers import Residual, VaeState
from worldreel.engine.shapes import DitShape

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="these libraries are chosen only on x86")


@pytest.mark.parametrize(
    "name, instructions, fp32, bf16",
    [
        ("Intel Xeon", "avx512_f avx_vnni avx512_bf16 amx_bf16", "mkl", "onednn"),
        ("Intel Core i7-8700", "", "mkl", "torch"),
        ("AMD EPYC 7763", "sse4a", "torch", "torch"),
        ("AMD EPYC 9654", "sse4a avx512_f avx512_bf16", "onednn", "onednn"),
        ("AMD Ryzen 9 9950X", "sse4a avx512_f avx_vnni avx512_bf16", "onednn", "onednn"),
        ("", "", "torch", "torch"),
    ],
)
def test_the_library_follows_from_the_processor(name, instructions, fp32, bf16):
    processor = {"cpu_name": name, **dict.fromkeys(instructions.split(), True)}
    assert [cpu.fastest_library(processor, dtype) for dtype in (torch.float32, torch.bfloat16)] == [fp32, bf16]


def test_an_attention_kernel_that_is_asked_for_is_kept():
    auto, asked = (cpu.cpu_kernels(EngineConfig(attention=name), False, "onednn") for name in ("auto", "sdpa"))
    assert (auto.attention, asked.attention) == (cpu.onednn_attention, reference.attention)


@pytest.mark.parametrize(
    "pack, dtype, limit",
    [
        (packed.pack_for_mkl, torch.float32, 1e-6),
        (packed.pack_for_onednn, torch.float32, 1e-6),
        (packed.pack_for_onednn, torch.bfloat16, 1e-2),
    ],
)
@torch.no_grad()
def test_a_packed_block_keeps_its_values_and_frees_its_plain_weights(pack, dtype, limit):
    if dtype == torch.bfloat16 and not cpu.has_bf16():
        pytest.skip("no BF16 instructions")
    torch.manual_seed(0)
    block = Block(DitShape(heads=3, head_dim=40, layers=1, ffn_dim=200))
    block.self_attn.fuse()
    block.self_attn.qkv.to_empty(device="cpu").reset_parameters()
    oracle = copy.deepcopy(block.to(dtype)).double()
    plain = [weakref.ref(layer.weight.untyped_storage()) for layer in (block.self_attn.qkv, block.ffn[0])]
    packed.pack_block(block, pack)
    assert [storage() for storage in plain] == [None, None]
    for tokens in (1, 7, 1700):  # none of them is the count that the weights were packed for
        x = (torch.randn(tokens, 120) * 4).to(dtype)
        assert error(cpu.packed_feed_forward(block.ffn, x), oracle.ffn(x)) < limit
        for outputs in (slice(0, 360), slice(0, 120), slice(120, 360)):
            ours = block.self_attn.qkv.multiply((x,), outputs)
            assert error(ours, oracle.self_attn.qkv(x)[:, outputs]) < limit


@pytest.mark.parametrize("queries", [1, 600])
def test_onednn_attention(queries):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(queries, 3, 2, 128)[:, 0], torch.randn(2, 250, 2, 128)
    assert error(cpu.onednn_attention(q, k, v), reference.attention(q.double(), k.double(), v.double())) < 1e-6


@pytest.mark.skipif(not cpu.has_bf16(), reason="no BF16 instructions")
def test_onednn_attention_in_bf16_keeps_its_scores_in_fp32():
    torch.manual_seed(0)
    q, k, v = (torch.randn(3, 300, 2, 128) * 3).bfloat16()  # scores this large, if rounded, would be 2e-2 off
    assert error(cpu.onednn_attention(q, k, v), reference.attention(q.double(), k.double(), v.double())) < 3e-3


class Cylinder(Group):
    """A rank that is its own neighbour on both sides."""

    def neighbours(self, left_edge, right_edge):
        return right_edge.clone(), left_edge.clone()


@pytest.mark.parametrize("library", [winograd.through_blas, winograd.through_onednn])
@torch.no_grad()
def test_a_residual_block_by_winograd_has_the_halos_and_history_of_the_direct_one(library):
    torch.manual_seed(0)
    block = Residual(96, 96)

    def run(kernels, height, width):
        torch.manual_seed(1)
        tails = Buffers(torch.device("cpu"))
        states = (VaeState(tails, first, Cylinder(size=2), [], kernels) for first in (True, False))
        value, skip = torch.randn(2, 2, 4, height, width, 96)
        return torch.cat([block(Terms(value[i], None, skip[i]), state).total() for i, state in enumerate(states)])

    for size in ((10, 90), (4, 1)):  # three strips with part tiles, and then another number of tiles in a block
        tuned = VaeKernels(winograd=True, winograd_library=library)
        assert error(run(tuned, *size), run(VaeKernels(), *size)) < 2e-6


def test_a_bf16_window_is_the_fp32_one_rounded():
    def run(fill_window, dtype):
        torch.manual_seed(0)
        value, skip, history = (torch.randint(-9, 9, (frames, 11, 200, 32)).to(dtype) for frames in (4, 4, 2))
        window, gamma = torch.zeros(6, 11, 202, 32, dtype=dtype), torch.randn(32).bfloat16().to(dtype)
        fill_window(Terms(value, None, skip), gamma, history, window[:, :, 1:-1], True)
        return [part.bfloat16() for part in (window, history, value)]

    torch.testing.assert_close(run(cpu.fill_bf16_window, torch.bfloat16), run(vae.fill_window, torch.float32))


@torch.no_grad()
def test_folding_the_output_layer_into_the_text_keeps_cross_attention():
    torch.manual_seed(0)
    layer = Block(DitShape(heads=3, head_dim=40, layers=1, ffn_dim=8)).cross_attn
    x, text_kv, bias = torch.randn(9, 120), layer.keys_values(torch.randn(1, 5, 120)), torch.randn(1, 5)
    assert error(layer(x, layer.fold_output(text_kv), bias), layer(x, text_kv, bias)) < 1e-6


@pytest.mark.parametrize("chunk, last", [(1, True), (9, False)])
@torch.no_grad()
def test_the_encoders_history_goes_with_the_last_chunk_or_once_the_image_has_faded(chunk, last):
    runtime = Case("path").runtime(cpu.cpu_kernels(CONFIG, False), model=QUICK)
    rollout, layer = Rollout(runtime, size="16x16"), runtime.pictures.vae.encoder.conv_in
    first = rollout.step()
    assert layer in rollout.stream.buffers.contents()
    list(runtime.denoise(0, chunk, rollout.flat_motions, last=last))
    assert layer not in rollout.stream.buffers.contents()
    runtime.close(0)
    assert (Rollout(runtime, size="16x16").step() == first).all()
