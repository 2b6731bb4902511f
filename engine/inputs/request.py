"""A request that has been checked against the model, so that no rank can fail on it."""

import math
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.controls import Script
from worldreel.engine.inputs.course import Course, Direction, make_course
from worldreel.engine.inputs.framing import Framing
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.prompt import Prompt, read_prompt
from worldreel.engine.inputs.timing import DEFAULT_FPS as DEFAULT_FPS
from worldreel.engine.inputs.timing import parse_prompts
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.inputs.walk import Origin, Walk, restore_depth
from worldreel.engine.presets import Preset, check_fits
from worldreel.engine.shapes import Size, latent_frames, parse_size

MAX_SEED = 2**63 - 1


@dataclass(frozen=True)
class Request:
    origin: Origin
    prompt: Prompt  # of its first new chunk
    frames: int | None  # counted from frame 0, a walk's included. None: endless
    course: Course = field(default_factory=Course)
    timed_prompts: tuple[Prompt, ...] = ()  # the course's, as the model reads them
    walk: Walk | None = None  # which it goes on from
    shown_from: int = 0  # the first chunk that its reader gets
    warnings: tuple[str, ...] = ()
    camera: str | None = None  # what a camera file was taken for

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

    def report(self) -> dict[str, Any]:
        """What its caller could not know beforehand, and is told at every door."""
        prompts = [prompt._asdict() for prompt in self.course.prompts]
        return {"prompts": prompts, "camera": self.camera, "intrinsics": list(self.origin.intrinsics)}

    def to_arrays(self) -> dict[str, Any]:
        """What a queued job stores of it, besides its walk, prompt and length."""
        return self.course.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], spec: ModelSpec, walk: Walk, prompt: Prompt, frames: int) -> Self:
        if "course" in arrays:
            course = Course.from_arrays(arrays)
        else:  # the first format held the camera input as it was given
            path = Trajectory(arrays["poses"]) if "poses" in arrays else None
            given = Direction(frames, keys=arrays["keys"].tolist(), trajectory=path)
            course = make_course(given, walk.origin.preset.chunk_frames, None, endless=False)[0]
        return cls(walk.origin, prompt, frames, course, _read_prompts(spec, course), walk)

    def script(self) -> Script:
        starts = (latent_frames(prompt.frame) if prompt.frame else 0 for prompt in self.course.prompts)
        return Script(self.course.move(), self.course.speed, dict(zip(starts, self.timed_prompts, strict=True)))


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
    seed: int | None = None,
    fit: str | None = None,
    fov: float | None = None,
    preset: PresetOptions | None = None,
    walk: Walk | None = None,
    at: int | None = None,
    endless: bool = False,
    image_field: str = "image",
    **direction: Any,
) -> Request:
    """`direction` are the fields of a `Direction`: the length, the camera input and the timed prompts."""
    given = Direction(**direction)
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise InputError(f"must be between 0 and {MAX_SEED}", "seed")
    if not spec.dit.camera and (given.moves or given.speed is not None or fov is not None):
        raise InputError(f"{spec.name} has no camera control", "camera")
    chosen = None if size is None else parse_size(size)
    if prompt is None and walk is None:
        prompt = dict(parse_prompts(given.prompts)).get(0, spec.default_prompt)
    words = None if prompt is None else read_prompt(spec, prompt)
    if walk is None:
        if at is not None:
            raise InputError("goes with a walk", "at")
        framing = Framing(fit or "stretch", fov, given.trajectory)
        origin = _new_origin(spec, largest, words, image, chosen, seed, framing, preset, image_field)
        warnings = framing.warnings(spec, origin.size)
    else:
        walk, warnings = walk.cut(at), []
        for name, value in ((image_field, image), ("fit", fit), ("fov", fov)):
            if value is not None:
                raise InputError("cannot be given with a walk, which keeps the picture and lens it began with", name)
        origin = _checked_origin(spec, largest, walk, chosen, seed, preset)
        if not endless and not walk.replays:
            raise InputError("is so long that it has forgotten its middle; it can only go on as a stream", "walk")

    course, frames, doubts = make_course(given, origin.preset.chunk_frames, walk, endless)
    if walk and frames == walk.frames and words not in (None, walk.prompt):
        raise InputError("would change nothing: give frames or camera input to add to the walk", "prompt")
    timed = _read_prompts(spec, course)
    if words and timed and course.prompts[0].seconds == 0 and words.text not in (timed[0].text, spec.default_prompt):
        doubts.append("the timed prompt at 0s takes the place of the prompt")
    if spec.native_size not in (None, origin.size):
        warnings.append(f"{spec.name} was trained for {spec.native_size}, not {origin.size}")
    cuts = [warning for read in (words, *timed) if read for warning in read.warnings]
    return Request(
        origin=origin,
        prompt=words or (walk.prompt if walk else origin.prompt),
        frames=frames,
        course=course,
        timed_prompts=timed,
        walk=walk,
        shown_from=walk.chunks if walk and endless else 0,
        warnings=(*cuts, *warnings, *doubts),
        camera=given.trajectory.describe() if given.trajectory else None,
    )


def _read_prompts(spec: ModelSpec, course: Course) -> tuple[Prompt, ...]:
    return tuple(read_prompt(spec, timed.prompt, "prompts") for timed in course.prompts)


def _new_origin(
    spec: ModelSpec,
    largest: Size,
    prompt: Prompt | None,
    image: np.ndarray | None,
    size: Size | None,
    seed: int | None,
    framing: Framing,
    options: PresetOptions | None,
    image_field: str,
) -> Origin:
    if prompt is None:
        raise InputError("is required", "prompt")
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
    return Origin(
        model=spec.name,
        fingerprint=spec.fingerprint,
        preset=preset,
        size=size,
        seed=secrets.randbits(32) if seed is None else seed,
        intrinsics=framing.lens(spec, size, image),
        image=None if image is None else framing.picture(image, size),
        prompt=prompt,
        restore_depth=restore_depth(spec, preset),
    )


def _checked_origin(
    spec: ModelSpec,
    largest: Size,
    walk: Walk,
    size: Size | None,
    seed: int | None,
    options: PresetOptions | None,
) -> Origin:
    """A walk keeps its start, so a request may only repeat it."""
    origin = walk.origin
    walk.check_fits(spec, largest)
    asked = {"size": size, "seed": seed} | (options.model_dump() if options else {})
    for name, value in asked.items():
        if value is not None and value != (own := getattr(origin, name, None) or getattr(origin.preset, name, 0)):
            raise InputError(f"is {own} in this walk, and cannot be changed", name)
    return origin
