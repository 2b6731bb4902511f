"""Run every kind of chunk before users come, so that nothing compiles, tunes or records while they wait."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch

from worldreel.engine.device.graphs import Launches
from worldreel.engine.inputs.camera import KeyRig, Rig, default_intrinsics
from worldreel.engine.inputs.prompt import END_OF_TEXT
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import Outcome, run_chunk
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.shapes import Size


def tuning_convolutions() -> AbstractContextManager:
    """Has cuDNN time its algorithms for each new shape. Only a warm-up does this, since it would stall a stream."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True)


def play(runtime: Runtime, slot: int, size: Size, chunks: Iterable[int]) -> Outcome:
    """Make these chunks of a blank stream, and return the last."""
    spec, preset = runtime.spec, runtime.spec.preset
    image = torch.zeros(3, size.height, size.width) if spec.dit.takes_image else None
    references = torch.zeros(spec.dit.reference_slots, *spec.reference_grid.size, 3, dtype=torch.uint8)
    forward = tuple((KeyRig() if spec.dit.keys else Rig()).press("w").flat)
    runtime.open(
        Open(slot=slot, size=size, seed=0, intrinsics=default_intrinsics(size), preset=preset), image, references
    )
    runtime.camera.places.clear()  # so that its layers run
    for chunk in chunks:
        runtime.streams[slot].go_to(chunk)
        outcome = run_chunk(runtime, slot, [forward] * preset.chunk_frames, None if chunk else [END_OF_TEXT])
    runtime.close(slot)
    return outcome


def play_upscaler(runtime: Runtime, size: Size) -> None:
    """Enlarge a stream's first frame, which comes alone, and a later latent frame's four, by each factor."""
    if runtime.upscaling:
        frames = runtime.frames_buffer(size)
        for factor, count in itertools.product(runtime.spec.upscale_factors[1:], (1, 4)):
            runtime.upscaling.enlarge(frames[:count], factor)


def warm_up(
    runtime: Runtime,
    largest: Size,
    slots: int,
    recorder: Callable[[Launches], Launches] | None,
    tuned: Sequence[Size] = (),
    recorded: Sequence[Size] = (),
    say: Callable[[str], None] = lambda _: None,
) -> None:
    """Besides `largest`, tune kernels and make room for the sizes `tuned`, and give those `recorded` graphs as well.

    To save time and memory, those get graphs only for a stream's first chunk and for a full window.
    """
    preset, first = runtime.spec.preset, runtime.slots[0]
    chunks = range(max(-(-preset.window // preset.chunk_frames), 2))  # each length of the window, and a later decode

    # Every buffer finds its final size, and so its address, before any graph holds it.
    first.growing = runtime.workspace.growing = True
    for size in dict.fromkeys([largest, *tuned, *recorded]):
        say(f"Warming up: compiling and tuning for {size}.")
        play(runtime, 0, size, chunks)
        play_upscaler(runtime, size)
        torch.cuda.empty_cache()
    first.growing = runtime.workspace.growing = False
    for slot in range(1, slots):
        runtime.slots[slot].allocate_like(first)

    runtime.graphs.recorder = recorder
    for slot in range(slots if recorder else 0):
        say(f"Warming up: recording the CUDA graphs of slot {slot + 1} of {slots}.")
        for size in dict.fromkeys([largest, *recorded]):
            play(runtime, slot, size, chunks if size == largest else (0, chunks[-1]))
            play_upscaler(runtime, size)
    runtime.graphs.recorder = None
