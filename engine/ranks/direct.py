"""A chunk on a `Runtime` in this very process, for the warm-up, the trainer and benchmarks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from worldreel.engine.link.messages import Decoded, Denoised, Done, Motion, Work
from worldreel.engine.ranks.runtime import Runtime


class Outcome(NamedTuple):
    """Only rank 0 has more than the times."""

    times: dict[str, float]
    work: Work | None
    frames: np.ndarray  # uint8 [T, H, W, 3]
    finite: bool
    state: bytes  # what a walk keeps of the chunk


def run_chunk(
    runtime: Runtime, slot: int, motions: list[Motion], prompt_ids: Sequence[int] | None = None, upscale: int = 1
) -> Outcome:
    """The stream's next chunk. With several ranks, only rank 0 hears the prompt, and the others get zeros."""
    stream = runtime.streams[slot]
    if prompt_ids is not None:
        stream.new_text = runtime.prompts.encode(prompt_ids)
    answers = [*runtime.denoise(slot, stream.chunk, motions), *runtime.decode(upscale=upscale)]
    runtime.commit()
    times, work, pixels, finite, state = {}, None, [], True, b""
    for reply, body in (answer() for answer in (*answers, runtime.finish())):
        match reply:
            case Denoised():
                work, state = reply.work, bytes(body)
            case Decoded():
                pixels.append(bytes(body))
                finite &= reply.finite
            case Done():
                times = reply.times
    size = stream.size.times(upscale)
    frames = np.frombuffer(bytearray().join(pixels), np.uint8).reshape(-1, size.height, size.width, 3)
    return Outcome(times, work, frames, finite, state)
