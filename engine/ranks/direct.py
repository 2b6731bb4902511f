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


def run_chunk(runtime: Runtime, slot: int, motions: list[Motion], prompt_ids: Sequence[int] | None = None) -> Outcome:
    """The stream's next chunk. With several ranks, only rank 0 hears the prompt, and the others get zeros."""
    stream = runtime.streams[slot]
    if prompt_ids is not None:
        stream.new_text = runtime.prompts.encode(prompt_ids)
    answers = [*runtime.denoise(slot, stream.chunk, motions), *runtime.decode()]
    runtime.commit()
    times, work, pixels, finite = {}, None, [], True
    for reply, body in (answer() for answer in (*answers, runtime.finish())):
        match reply:
            case Denoised():
                work = reply.work
            case Decoded():
                pixels.append(bytes(body))
                finite &= reply.finite
            case Done():
                times = reply.times
    frames = np.frombuffer(bytearray().join(pixels), np.uint8).reshape(-1, stream.size.height, stream.size.width, 3)
    return Outcome(times, work, frames, finite)
