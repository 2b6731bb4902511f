"""A recorded path becomes one motion for each latent frame, with its travel in key steps."""

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import poses_at, relative
from worldreel.engine.shapes import video_frames

MAX_STEP = 100  # key steps in one latent frame; the model has seen none above 1.5
_TINY = 1e-4  # in the file's units, which are metres or of that order


def path_motions(poses: np.ndarray, count: int, scale: float | None, speed: float) -> tuple[np.ndarray, list[str]]:
    """The `count` motions that follow the first pose, with warnings. `poses` are one for each video frame.

    With no `scale`, poses that are too few are spread out, and the largest step becomes 1.
    With one, a motion depends on no later pose, so a longer path begins with the same motions.
    """
    reach = video_frames(count + 1) - 1
    if scale is None:
        reach = min(reach, len(poses) - 1)
    sampled = poses_at(poses, np.arange(count + 1) * reach / max(count, 1))
    motions = relative(sampled[:-1], sampled[1:])
    longest = np.linalg.norm(motions[:, :3, 3], axis=1).max(initial=0)
    warnings: list[str] = []
    if scale is None:
        scale, warnings = _own_scale(sampled[:, :3, 3], longest)
    if (step := longest * scale * speed) > MAX_STEP:
        raise InputError(f"makes the largest step {step:.4g} key steps, and the limit is {MAX_STEP}", "scale")
    motions[:, :3, 3] *= scale * speed
    return motions, warnings


def _own_scale(positions: np.ndarray, longest: float) -> tuple[float, list[str]]:
    """A turn on the spot leaves noise in the positions, which must not be blown up into full steps."""
    if longest <= max(4 * np.finfo(np.float32).eps * np.abs(positions).max(), 1e-30):
        return 0, []
    steps = np.diff(positions, axis=0)
    # Travel goes on much as it went, while noise takes back each step with the next.
    shakes = len(steps) > 1 and np.sum(steps[1:] * steps[:-1]) <= 0
    if shakes and longest < _TINY:
        return 0, [f"the positions only shake, by {longest:.1g} at most, so the camera turns on the spot (see scale)"]
    if longest < _TINY or (shakes and len(steps) > 3):
        return 1 / longest, [
            f"the path's steps of {longest:.1g} at most may be noise, and become full ones (see scale)"
        ]
    return 1 / longest, []
