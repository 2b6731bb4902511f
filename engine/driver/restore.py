"""Which turns bring an empty slot to where a walk stands."""

from collections.abc import Iterator
from typing import NamedTuple

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.inputs.walk import Walk, commit_depth, decode_depth


class Turn(NamedTuple):
    """What the ranks do for one chunk. Without `denoise`, its latents come from the walk."""

    chunk: int
    denoise: bool = True
    decode: bool = True
    commit: bool = True


def restore_turns(spec: ModelSpec, walk: Walk, shown_from: int, goes_on: bool) -> Iterator[Turn]:
    """The chunks from `shown_from` on are decoded for their reader. Unless it `goes_on`, the ring is not needed."""
    preset, end = walk.origin.preset, walk.chunks
    first_decoded = max(0, shown_from - decode_depth(spec, preset))
    while True:
        latest = range(max(0, end - commit_depth(spec, preset)), end)
        committed = {*range(min(preset.sink_chunks, end)), *latest} if goes_on else set()
        needed = sorted({*committed, *range(first_decoded, end)})
        lost = [chunk for chunk in needed if chunk not in walk.states]
        if not lost:
            break
        end, goes_on = lost[0], True  # denoising a chunk again needs the ring as it was then
    yield from (Turn(chunk, False, chunk >= first_decoded, chunk in committed) for chunk in needed)
    yield from (Turn(chunk, chunk not in walk.states, chunk >= first_decoded) for chunk in range(end, walk.chunks))
