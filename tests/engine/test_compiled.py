"""Compilation and graphs: after the warm-up nothing is traced or recorded, and the frames are the eager ones."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.harness import QUICK
from tests.in_process import CONFIG, Case, Rollout, error, latents_only, levels
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.inputs.controls import Event
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.choose import choose_kernels
from worldreel.engine.kernels.fp8 import FP8
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.warmup import warm_up
from worldreel.engine.shapes import Size

SIZE, SMALL = Size(96, 64), Size(32, 32)
BF16 = Kernels(dtype=torch.bfloat16, cache_dtype=torch.bfloat16, fold_text=False)


def held_tensors(runtime):
    return [tensor for buffers in (runtime.workspace, *runtime.slots.values()) for tensor in buffers.tensors()]


class Tape(TorchDispatchMode):
    """A CUDA graph's rules on a CPU: the same operators run again on the same memory, and no Python does."""

    def __init__(self, work, runtime):
        super().__init__()
        self.calls = []
        state = held_tensors(runtime)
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


def watch_keys(graphs):
    keys, run = [], graphs.run
    graphs.run = lambda key, work: (keys.append(key), run(key, work))
    return keys


def walk(runtime, size, slot=0):
    """Fills the window, rolls it, and switches its prompt."""
    rollout = Rollout(runtime, slot, size=size, actions=list("wasdjlww" * 3))
    for chunk in range(4):
        if chunk == 3:
            rollout.controls.push(Event("switch", 0, prompt=read_prompt(runtime.spec, "the night")))
        yield rollout.step(), rollout.latents.clone()
    runtime.close(slot)


def short_window(kernels):
    case = Case("keys")
    case.settings |= {"sink": 3, "window": 9}
    return case.runtime(kernels, model=QUICK)


@torch.no_grad()
def test_graphs_of_every_size_and_slot_give_the_eager_frames():
    eager, runtime = (short_window(Kernels(fold_text=False)) for _ in range(2))
    small, wide = Size(16, 16), Size(32, 16)  # the second needs larger buffers, as some photographs do
    warm_up(runtime, small, 2, lambda work: Tape(work, runtime), recorded=[wide])
    addresses = [tensor.data_ptr() for tensor in held_tensors(runtime)]
    Rollout(runtime, size="16x32").step()  # another size has no graphs, and must not disturb them
    runtime.close(0)
    for size, slot, eager_runs in ((small, 0, 0), (wide, 1, 2)):  # the second has none for a half-full window
        keys = watch_keys(runtime.graphs)
        for (frames, latents), expected in zip(walk(runtime, size, slot), walk(eager, size), strict=True):
            assert error(latents, expected[1]) < 1e-6 and levels(frames, expected[0]) == 0
            assert [tensor.data_ptr() for tensor in held_tensors(runtime)] == addresses
        assert keys and sum(not runtime.graphs.has(key) for key in keys) == eager_runs


def use_slot(runtime, slot, size):
    """Leaves another world's history in it."""
    stranger = Rollout(runtime, slot, size=size, prompt="the night", seed=9, actions=list("s" * 6))
    stranger.step(), stranger.step()
    runtime.close(slot)


def check_a_fork_and_a_restore(runtime, size, chunks):
    """Both go into a slot that another stream has used, after `chunks`, and must go on as their source does."""
    source, kept = Rollout(runtime, size=size, actions=list("wasdjl" * 8)), []
    for _ in range(chunks):
        source.step()
        kept.append((source.flat_motions, source.decoded.state))

    use_slot(runtime, 1, size)
    fork = Rollout(runtime, 1, size=size)
    fork.stream.copy_from(source.stream)
    frames, latents = source.step(), source.latents.clone()
    assert levels(run_chunk(runtime, 1, source.flat_motions).frames, frames) == 0
    assert torch.equal(source.latents, latents)  # the workspace holds the fork's
    runtime.close(1)

    use_slot(runtime, 1, size)
    restored = Rollout(runtime, 1, size=size)
    restored.stream.new_text = runtime.prompts.encode(read_prompt(runtime.spec, "a lake").ids)
    for chunk, (motions, state) in enumerate(kept):
        list(runtime.recall(1, chunk, motions, bytearray(state)))
        list(runtime.decode(show=False))
        runtime.commit()
        runtime.finish()()
    assert levels(run_chunk(runtime, 1, source.flat_motions).frames, frames) == 0
    assert torch.equal(source.latents, latents)
    runtime.close(0), runtime.close(1)


@torch.no_grad()
def test_under_graphs_a_fork_and_a_restore_keep_nothing_of_their_slot():
    runtime, size = short_window(Kernels(fold_text=False)), Size(16, 16)
    warm_up(runtime, size, 2, lambda work: Tape(work, runtime))
    check_a_fork_and_a_restore(runtime, size, 1)


@pytest.mark.slow
@torch.no_grad()
def test_replayed_graphs_give_the_golden_rollout():
    case = Case("chunk4")
    runtime = case.runtime(Kernels(fold_text=False))
    warm_up(runtime, SIZE, 1, lambda work: Tape(work, runtime))
    keys = watch_keys(runtime.graphs)
    for chunk, rollout in enumerate(case.play(runtime)):
        assert error(rollout.latents, case.tensors["latents"][chunk]) < 1e-4
        if chunk in case.settings["frame_chunks"]:
            assert levels(rollout.frames, case.tensors[f"frames_{chunk}"]) <= 1
    assert keys and all(map(runtime.graphs.has, keys))


@pytest.mark.parametrize(
    "kernels",
    [BF16, pytest.param(replace(BF16, fp8_linear=True, cache_dtype=FP8), marks=pytest.mark.slow)],
    ids=["exact", "fast"],
)
@torch.no_grad()
def test_nothing_is_traced_after_the_warm_up(kernels):
    eager, traced = list(walk(latents_only(short_window(kernels)), SMALL)), []
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, inputs, **_: traced.append(graph) or graph):
        runtime = latents_only(short_window(replace(kernels, compile=True)))
        warm_up(runtime, SMALL, 1, None)
        assert len(traced) == 3  # what precedes self-attention, what follows it, and the camera's layers
        for (_, latents), (_, expected) in zip(walk(runtime, SMALL), eager, strict=True):
            assert error(latents, expected) < 1e-6
        Rollout(runtime, slot=1, size="48x16").step()
        Rollout(runtime, slot=2, size=SMALL, chunk_frames=2, steps=2).step()
    assert len(traced) == 3


def gpu_kernels(folder):
    return choose_kernels(CONFIG.model_copy(update={"data_dir": folder}), find_model(CONFIG), torch.device("cuda:0"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["path", "keys"])
@torch.no_grad()
def test_on_a_gpu_graphs_equal_eager_and_both_pass_the_golden_check(name, tmp_path):
    case, results = Case(name), []
    for graphs in (False, True):
        runtime = case.runtime(gpu_kernels(tmp_path), "cuda:0")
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
def test_on_a_gpu_a_chunk_waits_only_for_its_events(tmp_path):
    runtime = Case("path").runtime(gpu_kernels(tmp_path), "cuda:0")
    warm_up(runtime, SIZE, 1, cuda_recorder())
    rollout = Rollout(runtime, actions=list("wasdjl" * 5))
    # The text encoder ends in a copy to the host, which is why a rank gives it a thread of its own.
    sample = rollout.controls.sample(0)
    rollout.stream.new_text = runtime.prompts.encode(sample.prompt.ids)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(rollout.step().any() for _ in range(11))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_gpu_a_fork_and_a_restore_keep_nothing_of_their_slot(tmp_path):
    runtime = Case("path").runtime(gpu_kernels(tmp_path), "cuda:0")
    warm_up(runtime, SIZE, 2, cuda_recorder())
    for chunks in (1, 11):  # while the image is still being encoded, and after
        check_a_fork_and_a_restore(runtime, SIZE, chunks)
