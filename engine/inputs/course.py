"""What a request asks for from its start: its length, its camera's moves and its timed prompts. No model is needed."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.keys import MAX_SCRIPT_FRAMES, amounts, parse_actions
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.timing import TimedPrompt, frames_of, schedule
from worldreel.engine.inputs.trajectory.motions import path_motions
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import latent_frames, video_frames

DEFAULT_CLIP_FRAMES = 81


@dataclass(frozen=True)
class Course:
    """The camera moves and timed prompts that a request scripts. Live input may take over from it."""

    keys: Sequence[str] = ()  # one entry for each new latent frame that takes input
    motions: np.ndarray | None = None  # or else a path's, float64 [J, 4, 4]
    speed: float = 1.0  # of keys, scripted or live; a path's motions have it in them
    prompts: tuple[TimedPrompt, ...] = ()
    poses: np.ndarray | None = None  # a replay's, after each of its motions, which are then as a walk holds them

    def move(self) -> controls.Move | None:
        if self.motions is not None and self.poses is not None:
            return controls.replayed(self.motions, self.poses)
        if self.motions is not None:
            return controls.recorded(self.motions)
        return controls.key_script(self.keys) if self.keys else None

    def to_arrays(self) -> dict[str, Any]:
        rest = json.dumps({"keys": list(self.keys), "speed": self.speed, "prompts": self.prompts}).encode()
        arrays = {"course": np.frombuffer(rest, np.uint8), "motions": self.motions, "replayed_poses": self.poses}
        return {name: array for name, array in arrays.items() if array is not None}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any]) -> Self:
        rest = json.loads(arrays["course"].tobytes())
        prompts = tuple(TimedPrompt(*prompt) for prompt in rest["prompts"])
        return cls(rest["keys"], arrays.get("motions"), rest["speed"], prompts, arrays.get("replayed_poses"))


def make_course(
    given: RequestOptions, chunk_frames: int, walk: Walk | None, endless: bool, keys_only: bool = False
) -> tuple[Course, int | None, list[str]]:
    """With the video's frames, a walk's included, and any warnings.

    With no length, it has the camera's; without that too, it is `endless` or has a default. After a walk, lengths and
    times count from its end, and a clip's default is to add nothing. A model that takes `keys_only` takes them
    for the image's frame too.
    """
    _check(given)
    warnings = []
    frames, speed = given.frames, given.speed or 1.0
    if given.seconds is not None:
        timed = frames_of(given.seconds, given.fps)
        if frames not in (None, timed):
            warnings.append(f"seconds would be {timed} frames, but the {frames} frames that were asked for are made")
        frames = frames or timed

    kept = walk.chunks * chunk_frames if walk else 0  # in latent frames
    keys = [] if given.actions is None else parse_actions(given.actions, fps=given.fps, from_image=not kept)
    start = video_frames(kept)
    poses = None if given.trajectory is None else given.trajectory.per_frame(given.fps)
    warnings += given.trajectory.warnings if given.trajectory else []
    # A path's first pose is where the camera stands: at the image, or at the end of the walk.
    scripted = video_frames(kept + len(keys)) - start if poses is None else len(poses) - bool(kept)
    covered = latent_frames(start + scripted)
    if walk and kept and not endless and (frames or not scripted):
        start = walk.frames  # a clip may have ended inside its last chunk
    added = frames or scripted or (None if endless else 0 if kept else DEFAULT_CLIP_FRAMES)
    total = None if added is None else start + added
    if total and scripted and covered > latent_frames(total):
        warnings.append(f"the camera input covers {scripted} frames, and only the first {added} are made")

    motions = None
    if poses is not None and total and added:
        whole_chunks = math.ceil(latent_frames(total) / chunk_frames) * chunk_frames
        count = min(whole_chunks, max(covered, latent_frames(total))) - max(kept, 1)
        if count > MAX_SCRIPT_FRAMES:
            raise InputError(f"a path can last at most {4 * MAX_SCRIPT_FRAMES:,} frames", "frames")
        motions, doubts = path_motions(poses, count, given.scale, speed)
        warnings += doubts
        if scripted < added and given.scale is None:
            warnings.append(f"the {scripted} poses are spread over {added} frames")
        elif scripted < added:
            warnings.append(f"the path has a fixed scale, so the camera stops after its {scripted} frames")

    timed_prompts = schedule(given.prompts or [], given.fps, chunk_frames, start, total)
    course = Course(keys[0 if kept or keys_only else 1 :], motions, speed, timed_prompts)
    if speed != 1 and not endless and not _travels(course):
        warnings.append("speed changes how far the camera travels, and here it only turns or stands still")
    return course, total, warnings


def _check(given: RequestOptions) -> None:
    if given.actions is not None and given.trajectory is not None:
        raise InputError("give keys or a trajectory, not both", "camera")
    if given.scale is not None and given.trajectory is None:
        raise InputError("is for the units of a trajectory; for keys, give speed", "scale")


def _travels(course: Course) -> bool:
    if course.motions is not None:
        return bool(course.motions[:, :3, 3].any())
    return any(amounts(entry).keys() & set("wasd") for entry in set(course.keys))
