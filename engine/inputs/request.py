"""A request that has been checked against the model, so that no rank can fail on it."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import camera, controls
from worldreel.engine.inputs.image import fit_image, read_image
from worldreel.engine.inputs.prompt import Prompt, read_prompt
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.inputs.walk import Origin, Walk, restore_depth
from worldreel.engine.presets import Preset, check_fits
from worldreel.engine.shapes import Size, latent_frames, parse_size, video_frames

MAX_SEED = 2**63 - 1
DEFAULT_FPS, MAX_FPS = 16, 120
DEFAULT_CLIP_FRAMES = 81


@dataclass(frozen=True)
class Request:
    origin: Origin
    prompt: Prompt  # of its first new chunk
    frames: int | None  # counted from frame 0, a walk's included. None: endless
    keys: Sequence[str] = ()  # one entry for each new latent frame
    trajectory: Trajectory | None = None
    walk: Walk | None = None  # which it goes on from
    shown_from: int = 0  # the first chunk that its reader gets
    warnings: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        return self.origin.size

    @property
    def seed(self) -> int:
        return self.origin.seed

    @property
    def preset(self) -> Preset:
        return self.origin.preset

    @property
    def chunks(self) -> int | None:
        return None if self.frames is None else math.ceil(latent_frames(self.frames) / self.preset.chunk_frames)

    def to_arrays(self) -> dict[str, Any]:
        """What a queued job stores of it, besides its walk, prompt and length."""
        return {"keys": np.array(self.keys, dtype=str)} | (vars(self.trajectory) if self.trajectory else {})

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], spec: ModelSpec, walk: Walk, prompt: Prompt, frames: int) -> Self:
        trajectory = Trajectory(arrays["poses"], arrays["intrinsics"]) if "poses" in arrays else None
        return cls(walk.origin, prompt, frames, arrays["keys"].tolist(), trajectory, walk)

    def script(self) -> controls.Move | None:
        kept = self.walk.chunks * self.preset.chunk_frames if self.walk else 0
        if self.trajectory is None or self.frames is None or self.chunks is None:
            return controls.key_script(self.keys[0 if kept else 1 :]) if self.keys else None
        # A path's first pose is where the camera stands: at the image, or at the end of the walk.
        poses, before = self.trajectory.poses, max(kept - 1, 0)
        whole_chunks = self.chunks * self.preset.chunk_frames - before
        samples = min(whole_chunks, latent_frames(max(len(poses), self.frames - 4 * before)))
        return controls.recorded(camera.path_motions(camera.resample(poses[: video_frames(samples)], samples))[1:])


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
    preset: PresetOptions | None = None,
    walk: Walk | None = None,
    at: int | None = None,
    endless: bool = False,
    image_field: str = "image",
) -> Request:
    """Without `frames`, the length is the camera's; without that too, it is `endless` or a default.

    After a `walk`, the length is what is added to it, and a clip's default is to add nothing.
    """
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise InputError(f"must be between 0 and {MAX_SEED}", "seed")
    if frames is not None and frames < 1:
        raise InputError("must be at least 1", "frames")
    if keys and trajectory is not None:
        raise InputError("give keys or a trajectory, not both", "camera")
    if (keys or trajectory is not None) and not spec.dit.camera:
        raise InputError(f"{spec.name} has no camera control", "camera")
    chosen = None if size is None else parse_size(size)
    words = None if prompt is None else read_prompt(spec, prompt)
    if walk is None:
        if at is not None:
            raise InputError("goes with a walk", "at")
        origin = _new_origin(spec, largest, words, image, chosen, seed, trajectory, preset, image_field)
    else:
        walk = walk.cut(at)
        origin = _checked_origin(spec, largest, walk, image is not None and image_field, chosen, seed, preset)
        if not endless and not walk.replays:
            raise InputError("is so long that it has forgotten its middle; it can only go on as a stream", "walk")

    kept = walk.chunks * origin.preset.chunk_frames if walk else 0
    start = video_frames(kept)
    posed = 0 if trajectory is None else len(trajectory.poses) - bool(kept)
    scripted = posed or video_frames(kept + len(keys)) - start
    if walk and kept and not endless and (frames or not scripted):
        start = walk.frames  # a clip may have ended inside its last chunk
    added = frames or scripted or (None if endless else 0 if kept else DEFAULT_CLIP_FRAMES)
    if added == 0 and words not in (None, walk and walk.prompt):
        raise InputError("would change nothing: give frames or camera input to add to the walk", "prompt")
    warnings = list(words.warnings if words else ())
    if spec.native_size not in (None, origin.size):
        warnings.append(f"{spec.name} was trained for {spec.native_size}, not {origin.size}")
    if added and scripted and latent_frames(video_frames(kept) + scripted) > latent_frames(start + added):
        warnings.append(f"the camera input covers {scripted} frames, and only the first {added} are made")
    if added and trajectory is not None and scripted < added:
        warnings.append(f"the {scripted} poses are spread over {added} frames")
    return Request(
        origin=origin,
        prompt=words or (walk.prompt if walk else origin.prompt),
        frames=None if added is None else start + added,
        keys=keys,
        trajectory=trajectory,
        walk=walk,
        shown_from=walk.chunks if walk and endless else 0,
        warnings=tuple(warnings),
    )


def _new_origin(
    spec: ModelSpec,
    largest: Size,
    prompt: Prompt | None,
    image: np.ndarray | None,
    size: Size | None,
    seed: int | None,
    trajectory: Trajectory | None,
    options: PresetOptions | None,
    image_field: str,
) -> Origin:
    if prompt is None:
        if spec.default_prompt is None:
            raise InputError("is required", "prompt")
        prompt = read_prompt(spec, spec.default_prompt)
    if image is not None and not spec.dit.takes_image:
        raise InputError(f"{spec.name} makes video from text alone", image_field)
    if image is None and spec.dit.takes_image:
        if not spec.start_images:
            raise InputError(f"is required: {spec.name} starts from an image", image_field)
        image = read_image(spec.start_images[0].read_bytes())
    size = size or default_size(spec, largest, image)
    if size.area > largest.area:
        raise InputError(f"{size} has a larger area than the limit, {largest}", "size")
    preset = spec.preset if options is None else check_fits(options.over(spec.preset), spec.preset)
    lens = (
        camera.default_intrinsics(size) if trajectory is None else camera.scaled_intrinsics(trajectory.intrinsics, size)
    )
    return Origin(
        model=spec.name,
        fingerprint=spec.fingerprint,
        preset=preset,
        size=size,
        seed=secrets.randbits(32) if seed is None else seed,
        intrinsics=lens,
        image=None if image is None else fit_image(image, *size),
        prompt=prompt,
        restore_depth=restore_depth(spec, preset),
    )


def _checked_origin(
    spec: ModelSpec,
    largest: Size,
    walk: Walk,
    image_field: str | bool,
    size: Size | None,
    seed: int | None,
    options: PresetOptions | None,
) -> Origin:
    """A walk keeps its start, so a request may only repeat it."""
    origin = walk.origin
    walk.check_fits(spec, largest)
    if isinstance(image_field, str):
        raise InputError("cannot be given with a walk, which has its own", image_field)
    asked = {"size": size, "seed": seed} | (options.model_dump() if options else {})
    for name, value in asked.items():
        if value is not None and value != (own := getattr(origin, name, None) or getattr(origin.preset, name, 0)):
            raise InputError(f"is {own} in this walk, and cannot be changed", name)
    return origin
