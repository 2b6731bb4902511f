"""Run every kind of chunk once in every slot, so that nothing compiles, tunes or records while users wait."""

from collections.abc import Callable

import torch

from worldreel.engine.device.graphs import Work
from worldreel.engine.inputs.camera import Rig, default_intrinsics
from worldreel.engine.inputs.prompt import END_OF_TEXT
from worldreel.engine.link.messages import Open
from worldreel.engine.ranks.direct import run_chunk
from worldreel.engine.ranks.runtime import Runtime
from worldreel.engine.shapes import Size

MOVES = [turn + step for turn in ("", "j", "l", "i") for step in ("w", "a", "s", "d", "wa", "wd", "sa", "sd")]


def warm_up(runtime: Runtime, size: Size, slots: int, recorder: Callable[[Work], Work] | None) -> None:
    preset, frames = runtime.spec.preset, runtime.spec.preset.chunk_frames
    image = torch.zeros(3, size.height, size.width) if runtime.spec.dit.takes_image else None
    # Enough chunks for each length of the window, a later decode, and each count of distinct camera motions.
    chunks = max(-(-preset.window // frames), 2, frames)
    runtime.graphs.recorder = recorder
    for slot in range(slots):
        runtime.open(Open(slot=slot, size=size, seed=0, intrinsics=default_intrinsics(size), preset=preset), image)
        for chunk in range(chunks):
            motions = [tuple(Rig().press(MOVES[frame % (chunk + 1)]).flat) for frame in range(frames)]
            run_chunk(runtime, slot, motions, None if chunk else [END_OF_TEXT])
        runtime.close(slot)
    runtime.graphs.recorder = None
