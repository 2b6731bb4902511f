"""Warnings about a path that is not one continuous move, as when a tracker lost its way or pictures are missing."""

import numpy as np

LEAP = 8  # times as fast as the steps around it
GAP = 10  # times as long as the usual interval
MIN_GAP_S = 0.5
MAX_TURN_DEGREES = 45  # from one video frame to the next


def leap_warnings(poses: np.ndarray, times: np.ndarray | None) -> list[str]:
    """`times` are None where there is one pose for each video frame."""
    warnings = []
    steps = np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1)
    if len(steps) > 3:
        longest = steps.argmax()
        speeds = steps if times is None else steps / np.maximum(np.diff(times), 1e-9)
        neighbours = np.pad(speeds, 1)[[longest, longest + 2]]
        usual = np.median(speeds)
        if usual > 0 and speeds[longest] > LEAP * max(usual, *neighbours):
            warnings.append(
                f"the path jumps between poses {longest} and {longest + 1}, at over {LEAP} times its pace there; "
                "without scale, that step sets the speed of all the others"
            )
    # The trace of the rotation between two poses is 1 + 2 cos(angle).
    cosines = (np.sum(poses[:-1, :3, :3] * poses[1:, :3, :3], axis=(1, 2)) - 1) / 2
    if times is None and (sharp := cosines < np.cos(np.radians(MAX_TURN_DEGREES))).any():
        warnings.append(
            f"the camera turns by over {MAX_TURN_DEGREES} degrees in one frame, after pose {sharp.argmax()}; "
            "the poses may be separate views, and not those of a video"
        )
    return warnings


def gap_warnings(times: np.ndarray, unit: str = "seconds", shortest: float = MIN_GAP_S) -> list[str]:
    intervals = np.diff(times)
    if len(intervals) < 3 or intervals.max() <= max(GAP * np.median(intervals), shortest):
        return []
    start, end = times[intervals.argmax() :][:2]
    return [f"the path has a gap from {start:.6g} to {end:.6g} {unit}, which the camera crosses in a straight line"]
