"""Compilation and graphs: after the warm-up nothing is traced or recorded, and the frames are the eager ones."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.in_process import Case, Rollout, error, levels
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.cuda import cuda_kernels
from worldreel.engine.kernels.fp8 import FP8
from worldreel.engine.ranks.warmup import warm_up
from worldreel.engine.shapes import Size

SIZE = Size(96, 64)
BF16 = Kernels(dtype=torch.bfloat16, cache_dtype=torch.bfloat16, fold_text=False)


class Tape(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: the same operators run again on the same memory, and no Python does."""

    def __init__(self, work, runtime):
        super().__init__()
        self.calls = []
        state = [
            tensor for buffers in (runtime.workspace, *runtime.slots.values()) for tensor in buffers._home.values()
        ]
        before = [tensor.clone() for tensor in state]
        with self:
            work()
        for tensor, saved in zip(state, before, strict=True):  # a real capture runs nothing
            tensor.copy_(saved)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value on the host"
        assert operator is not torch.ops.aten.lift_fresh.default, "a graph cannot copy a value from the host"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    def __call__(self):
        for operator, args, kwargs, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                kept.copy_(new)


@pytest.mark.parametrize("name", ["keys", "chunk4"])
@torch.no_grad()
def test_replayed_graphs_give_the_golden_rollout(name):
    case = Case(name)
    runtime = case.runtime(Kernels(fold_text=False))
    warm_up(runtime, SIZE, 1, lambda work: Tape(work, runtime))
    Rollout(runtime, size="64x96").step()  # another size uses no graph, and must not disturb them
    runtime.close(0)
    keys, run = [], runtime.graphs.run
    runtime.graphs.run = lambda key, work: (keys.append(key), run(key, work))
    for chunk, rollout in enumerate(case.play(runtime)):
        assert error(rollout.latents, case.tensors["latents"][chunk]) < 1e-4
        if chunk in case.settings["frame_chunks"]:
            assert levels(rollout.frames, case.tensors[f"frames_{chunk}"]) <= 1
    assert keys and all(map(runtime.graphs.has, keys))


@pytest.mark.parametrize("kernels", [BF16, replace(BF16, fp8_linear=True, cache_dtype=FP8)], ids=["exact", "fast"])
@torch.no_grad()
def test_nothing_is_traced_after_the_warm_up(kernels):
    case, traced = Case("keys"), []
    eager = [rollout.latents.clone() for rollout in case.play(case.runtime(kernels))]
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs: traced.append(graph) or graph):
        runtime = case.runtime(replace(kernels, compile=True))
        warm_up(runtime, SIZE, 1, None)
        assert len(traced) == 3  # the two halves of a block, and the commit's last, which makes no queries
        for rollout, expected in zip(case.play(runtime), eager, strict=True):  # fills, rolls, switches its prompt
            assert error(rollout.latents, expected) < 1e-6
        Rollout(runtime, slot=1, size="80x48").step()
    assert len(traced) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["path", "keys"])
@torch.no_grad()
def test_on_a_gpu_graphs_equal_eager_and_both_pass_the_golden_check(name):
    case, results = Case(name), []
    for graphs in (False, True):
        runtime = case.runtime(cuda_kernels(EngineConfig(), torch.cuda.get_device_capability()), "cuda:0")
        warm_up(runtime, SIZE, 1, cuda_recorder() if graphs else None)
        results.append([])
        with torch.compiler.set_stance("fail_on_recompile"):
            for chunk, rollout in enumerate(case.play(runtime)):
                results[-1].append((rollout.latents.clone(), rollout.frames))
                assert error(rollout.latents, case.tensors["latents"][chunk]) < 1.5e-2
    for (eager, eager_frames), (replayed, frames) in zip(*results, strict=True):
        assert error(replayed, eager) < 1e-5 and levels(frames, eager_frames) <= 1


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_gpu_a_chunk_waits_only_for_its_events():
    runtime = Case("path").runtime(cuda_kernels(EngineConfig(), torch.cuda.get_device_capability()), "cuda:0")
    warm_up(runtime, SIZE, 1, cuda_recorder())
    rollout = Rollout(runtime, keys=list("wasdjl" * 5))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(rollout.step().any() for _ in range(11))
    finally:
        torch.cuda.set_sync_debug_mode("default")
