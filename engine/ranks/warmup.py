"""Run every kind of chunk before users come, so that nothing compiles, tunes or records while they wait."""

from collections.abc import Callable, Iterable, Sequence

import torch

from worldreel.engine.device.graphs import Launches
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.inputs.prompt import END_OF_TEXT
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.shapes import Size


def play(runtime: Runtime, slot: int, size: Size, chunks: Iterable[int]) -> None:
    preset = runtime.spec.preset
    image = torch.zeros(3, size.height, size.width) if runtime.spec.dit.takes_image else None
    runtime.open(Open(slot=slot, size=size, seed=0, intrinsics=default_intrinsics(size), preset=preset), image)
    runtime.camera.places.clear()  # so that its layers run
    for chunk in chunks:
        runtime.streams[slot].go_to(chunk)
        run_chunk(runtime, slot, [tuple(Rig().press("w").flat)] * preset.chunk_frames, None if chunk else [END_OF_TEXT])
    runtime.close(slot)


def warm_up(
    runtime: Runtime,
    largest: Size,
    slots: int,
    recorder: Callable[[Launches], Launches] | None,
    tuned: Sequence[Size] = (),
    recorded: Sequence[Size] = (),
) -> None:
    """Besides `largest`, tune kernels and make room for the sizes `tuned`, and give those `recorded` graphs as well.

    To save time and memory, those get graphs only for a stream's first chunk and for a full window.
    """
    preset, first = runtime.spec.preset, runtime.slots[0]
    chunks = range(max(-(-preset.window // preset.chunk_frames), 2))  # each length of the window, and a later decode

    # Every buffer finds its final size, and so its address, before any graph holds it.
    first.growing = runtime.workspace.growing = True
    for size in dict.fromkeys([largest, *tuned, *recorded]):
        play(runtime, 0, size, chunks)
        torch.cuda.empty_cache()
    first.growing = runtime.workspace.growing = False
    for slot in range(1, slots):
        runtime.slots[slot].allocate_like(first)

    runtime.graphs.recorder = recorder
    for slot in range(slots if recorder else 0):
        for size in dict.fromkeys([largest, *recorded]):
            play(runtime, slot, size, chunks if size == largest else (0, chunks[-1]))
    runtime.graphs.recorder = None
