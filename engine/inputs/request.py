"""A request that has been checked against the model, so that no rank can fail on it."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import camera, controls
from worldreel.engine.inputs.image import fit_image, read_image
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.shapes import Size, latent_frames, parse_size, video_frames

MAX_PROMPT_CHARACTERS = 16_000
MAX_SEED = 2**63 - 1
DEFAULT_FPS, MAX_FPS = 16, 120
DEFAULT_CLIP_FRAMES = 81


@dataclass(frozen=True)
class Request:
    prompt: str
    size: Size
    seed: int
    frames: int | None  # None: endless
    image: np.ndarray | None  # float32 [3, H, W]
    keys: Sequence[str] = ()  # one entry for each latent frame
    trajectory: Trajectory | None = None
    warnings: tuple[str, ...] = ()

    @property
    def intrinsics(self) -> camera.Intrinsics:
        if self.trajectory is None:
            return camera.default_intrinsics(self.size)
        return camera.scaled_intrinsics(self.trajectory.intrinsics, self.size)

    def chunks(self, chunk_frames: int) -> int | None:
        return None if self.frames is None else math.ceil(latent_frames(self.frames) / chunk_frames)

    def script(self, chunk_frames: int) -> controls.Move | None:
        if self.trajectory is None or self.frames is None:
            return controls.key_script(self.keys[1:]) if self.keys else None
        poses = self.trajectory.poses
        whole_chunks = math.ceil(latent_frames(self.frames) / chunk_frames) * chunk_frames
        samples = min(whole_chunks, latent_frames(max(len(poses), self.frames)))
        return controls.recorded(camera.path_motions(camera.resample(poses[: video_frames(samples)], samples))[1:])


def check_prompt(prompt: str, field: str = "prompt") -> str:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"has {len(prompt)} characters, and the limit is {MAX_PROMPT_CHARACTERS}", field)
    if not prompt.strip():
        raise InputError("is empty", field)
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("is not valid Unicode text", field)
    return prompt


def default_size(spec: ModelSpec, largest: Size, image: np.ndarray | None) -> Size:
    """The model's own size, or else the image's shape at up to 832x480's area."""
    if spec.native_size is not None and spec.native_size.area <= largest.area:
        return spec.native_size
    height, width = (largest.height, largest.width) if image is None else image.shape[:2]
    area = min(largest.area, 832 * 480)

    def side(this: int, other: int) -> int:  # in integers: a float root would turn 480 into 464
        return 16 * min(max(1, math.isqrt(area * this // other) // 16), area // 256)

    return Size(side(width, height), side(height, width))


def make_request(
    spec: ModelSpec,
    largest: Size,
    *,
    prompt: str | None,
    image: np.ndarray | None,
    size: str | tuple[int, int] | None = None,
    frames: int | None = None,
    seed: int | None = None,
    keys: Sequence[str] = (),
    trajectory: Trajectory | None = None,
    endless: bool = False,
    image_field: str = "image",
) -> Request:
    """Without `frames`, the length is the camera's; without that too, it is `endless` or a default."""
    prompt = spec.default_prompt if prompt is None else prompt
    if prompt is None:
        raise InputError("is required", "prompt")
    check_prompt(prompt)
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise InputError(f"must be between 0 and {MAX_SEED}", "seed")
    if frames is not None and frames < 1:
        raise InputError("must be at least 1", "frames")
    if keys and trajectory is not None:
        raise InputError("give keys or a trajectory, not both", "camera")
    if (keys or trajectory is not None) and not spec.dit.camera:
        raise InputError(f"{spec.name} has no camera control", "camera")
    if image is not None and not spec.dit.takes_image:
        raise InputError(f"{spec.name} makes video from text alone", image_field)
    if image is None and spec.dit.takes_image:
        if not spec.start_images:
            raise InputError(f"is required: {spec.name} starts from an image", image_field)
        image = read_image(spec.start_images[0].read_bytes())
    chosen = default_size(spec, largest, image) if size is None else parse_size(size)
    if chosen.area > largest.area:
        raise InputError(f"{chosen} has a larger area than the limit, {largest}", "size")

    scripted = len(trajectory.poses) if trajectory is not None else video_frames(len(keys))
    frames = frames or scripted or (None if endless else DEFAULT_CLIP_FRAMES)
    warnings = []
    if spec.native_size not in (None, chosen):
        warnings.append(f"{spec.name} was trained for {spec.native_size}, not {chosen}")
    if frames and latent_frames(scripted) > latent_frames(frames):
        warnings.append(f"the camera input covers {scripted} frames, and only the first {frames} are made")
    if frames and trajectory is not None and scripted < frames:
        warnings.append(f"the {scripted} poses are spread over {frames} frames")
    return Request(
        prompt=prompt,
        size=chosen,
        seed=secrets.randbits(32) if seed is None else seed,
        frames=frames,
        image=None if image is None else fit_image(image, *chosen),
        keys=keys,
        trajectory=trajectory,
        warnings=tuple(warnings),
    )
