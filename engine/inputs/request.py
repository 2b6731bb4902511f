"""A request that has been checked against the model, so that no rank can fail on it."""

import json
import math
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.footprint import footprint
from worldreel.engine.inputs.controls import ONLY_KEYS, Script, refuse_beyond_keys
from worldreel.engine.inputs.course import Course, make_course
from worldreel.engine.inputs.framing import Framing, reference_pictures
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.prompt import Prompt, read_prompt
from worldreel.engine.inputs.replay import Replay
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.inputs.walk import Origin, Walk, restore_depth
from worldreel.engine.presets import Preset, check_fits
from worldreel.engine.shapes import Size, latent_frames, parse_size

NOTHING_ADDED = "would change nothing: give frames or camera input to add to the walk"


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
    options: RequestOptions = field(default_factory=RequestOptions.checked)  # as given, without their files

    @property
    def size(self) -> Size:
        """Of the frames that its reader gets. The model works at `origin.size`."""
        return self.origin.size.times(self.options.upscale)

    @property
    def seed(self) -> int:
        """Of its first new chunk."""
        return self.origin.seed if self.walk is None else self.walk.seed

    @property
    def preset(self) -> Preset:
        return self.origin.preset

    @property
    def chunks(self) -> int | None:
        return None if self.frames is None else math.ceil(latent_frames(self.frames) / self.preset.chunk_frames)

    @cached_property
    def nbytes(self) -> int:
        """The memory that it holds while it waits."""
        return footprint(self) + (self.walk.nbytes if self.walk else 0)

    def report(self) -> dict[str, Any]:
        """What its caller could not know beforehand, which every interface reports."""
        prompts = [prompt._asdict() for prompt in self.course.prompts]
        intrinsics = [pixels * self.options.upscale for pixels in self.origin.intrinsics]
        return {"prompts": prompts, "camera": self.camera, "intrinsics": intrinsics}

    def fork(self, walk: Walk, seed: int | None = None) -> "Request":
        """An endless request that goes on from the end of `walk`, with the options that a fork inherits."""
        walk = _going_on(walk, None, RequestOptions.checked(seed=seed).seed)
        course, options = Course(speed=self.course.speed), self.options.for_fork()
        return Request(walk.origin, walk.prompt, None, course, walk=walk, shown_from=walk.chunks, options=options)

    def to_arrays(self) -> dict[str, Any]:
        """What is stored of it, besides its walk, prompt and length."""
        options = json.dumps(self.options.given()).encode()
        return self.course.to_arrays() | {"options": np.frombuffer(options, np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], spec: ModelSpec, walk: Walk, prompt: Prompt, frames: int) -> Self:
        if "course" in arrays:
            course = Course.from_arrays(arrays)
        else:  # the first format held the camera input as it was given
            path = Trajectory(arrays["poses"]) if "poses" in arrays else None
            given = RequestOptions.checked(frames=frames, actions=arrays["keys"].tolist(), trajectory=path)
            course = make_course(given, walk.origin.preset.chunk_frames, None, endless=False)[0]
        # The first two formats did not hold the options.
        stored = json.loads(arrays["options"].tobytes()) if "options" in arrays else {"speed": course.speed}
        options = RequestOptions.checked(**stored)
        spec.check_upscale(options.upscale)  # the server may have been started again without its upscaler
        return cls(walk.origin, prompt, frames, course, _read_prompts(spec, course), walk, options=options)

    def script(self) -> Script:
        starts = (latent_frames(prompt.frame) if prompt.frame else 0 for prompt in self.course.prompts)
        prompts = dict(zip(starts, self.timed_prompts, strict=True))
        return Script(self.course.move(), self.course.speed, prompts, self.origin.keys_only)


def default_size(spec: ModelSpec, largest: Size, image: np.ndarray | None) -> Size:
    """The model's own size, or else the image's shape at up to 832x480's area."""
    for own in (spec.native_size, *spec.usual_sizes):
        if own is not None and own.area <= largest.area:
            return own
    height, width = (largest.height, largest.width) if image is None else image.shape[:2]
    area, step = min(largest.area, 832 * 480), spec.vae.latents.token_side

    def side(this: int, other: int) -> int:  # in integers: a float root would turn 480 into 464
        return step * min(max(1, math.isqrt(area * this // other) // step), area // step**2)

    return Size(side(width, height), side(height, width))


def make_request(
    spec: ModelSpec, largest: Size, *, endless: bool = False, image_field: str = "image", **fields: Any
) -> Request:
    """`fields` are those of `RequestOptions`. `image_field` is the name by which the caller gave the image."""
    options = RequestOptions.checked(**fields)
    if options.replay is None:
        return _checked_request(spec, largest, options, endless, image_field)
    replay = Replay(options, options.replay)
    replay.check_model(spec)
    request = _checked_request(spec, largest, replay.options(), False, image_field)
    assert request.frames is not None
    origin = replay.origin(request.origin)
    course = replay.course(request.course, origin, request.frames)
    return replace(
        request,
        origin=origin,
        course=course,
        timed_prompts=_read_prompts(spec, course),
        walk=replay.start(origin),
        warnings=(*request.warnings, *replay.warnings(origin)),
        options=options.without_files(),
    )


def _checked_request(
    spec: ModelSpec, largest: Size, options: RequestOptions, endless: bool, image_field: str
) -> Request:
    _check_camera(spec, options)
    spec.check_upscale(options.upscale)
    prompt = _given_prompt(spec, options)
    if options.walk is None:
        walk = None
        origin, origin_warnings = _new_origin(spec, largest, options, prompt, image_field)
    else:
        walk = _continued_walk(spec, largest, options, options.walk, image_field)
        if not endless and not walk.replays:
            raise InputError("is so long that it has forgotten its middle; it can only go on as a stream", "walk")
        origin, origin_warnings = walk.origin, []

    course, frames, course_warnings = make_course(options, origin.preset.chunk_frames, walk, endless, spec.dit.keys)
    if spec.dit.keys:
        refuse_beyond_keys(course.move(), "actions")
    if walk and frames is not None and latent_frames(frames) <= walk.chunks * origin.preset.chunk_frames:
        if frames == walk.frames and prompt not in (None, walk.prompt):
            raise InputError(NOTHING_ADDED, "prompt")
        if options.seed is not None and walk.chunks in walk.seeds:
            raise InputError(NOTHING_ADDED, "seed")
    timed = _read_prompts(spec, course)

    warnings = [warning for read in (prompt, *timed) if read for warning in read.warnings] + origin_warnings
    if spec.native_size not in (None, origin.size):
        warnings.append(f"{spec.name} was trained for {spec.native_size}, not {origin.size}")
    warnings += course_warnings
    if prompt and timed and course.prompts[0].seconds == 0 and prompt.text not in (timed[0].text, spec.default_prompt):
        warnings.append("the timed prompt at 0s takes the place of the prompt")
    return Request(
        origin=origin,
        prompt=prompt or (walk.prompt if walk else origin.prompt),
        frames=frames,
        course=course,
        timed_prompts=timed,
        walk=walk,
        shown_from=walk.chunks if walk and endless else 0,
        warnings=tuple(dict.fromkeys(warnings)),  # several prompts may give the same one
        camera=options.trajectory.describe() if options.trajectory else None,
        options=options.without_files(),
    )


def _check_camera(spec: ModelSpec, options: RequestOptions) -> None:
    if spec.dit.keys:
        needs_camera = {"trajectory": "a camera path", "speed": "a speed", "fov": "a lens"}
        for name, what in needs_camera.items():
            if getattr(options, name) is not None:
                raise InputError(ONLY_KEYS.format(what), name)
    elif not spec.dit.camera and (options.moves_camera or options.speed is not None or options.fov is not None):
        raise InputError(f"{spec.name} has no camera control", "camera")


def _given_prompt(spec: ModelSpec, options: RequestOptions) -> Prompt | None:
    """With no prompt, a walk keeps its own. A new video takes the timed prompt at 0s, or else the model's default."""
    text = options.prompt
    if text is None and options.walk is None:
        text = dict(options.prompts or []).get(0, spec.default_prompt)
    return None if text is None else read_prompt(spec, text)


def _read_prompts(spec: ModelSpec, course: Course) -> tuple[Prompt, ...]:
    read = {text: read_prompt(spec, text, "prompts") for text in {timed.prompt for timed in course.prompts}}
    return tuple(read[timed.prompt] for timed in course.prompts)


def _new_origin(
    spec: ModelSpec, largest: Size, options: RequestOptions, prompt: Prompt | None, image_field: str
) -> tuple[Origin, list[str]]:
    """The start of a new walk, and any warnings about its lens."""
    if options.references is not None and not spec.dit.reference_slots:
        raise InputError(f"{spec.name} takes no reference pictures", "references")
    if options.at is not None:
        raise InputError("goes with a walk", "at")
    framing = Framing(options.fit or spec.fit, options.fov, options.trajectory, spec.lanczos)
    if prompt is None:
        raise InputError("is required", "prompt")
    image = _start_image(spec, options.image, image_field)
    size = default_size(spec, largest, image) if options.size is None else parse_size(options.size)
    spec.check_size(size)
    if size.area > largest.area:
        raise InputError(f"{size} has a larger area than the limit, {largest}", "size")
    preset = check_fits(options.over(spec.preset), spec.preset)
    if options.references == "none":
        preset = replace(preset, reference_tokens=0)
    origin = Origin(
        model=spec.name,
        fingerprint=spec.fingerprint,
        preset=preset,
        size=size,
        seed=secrets.randbits(32) if options.seed is None else options.seed,
        intrinsics=framing.lens(spec, size, image),
        image=None if image is None else framing.picture(image, size),
        prompt=prompt,
        restore_depth=restore_depth(spec, preset),
        latents=spec.vae.latents,
        action_shape=spec.dit.action_shape,
        references=reference_pictures(spec, options.references) if isinstance(options.references, list) else None,
    )
    return origin, framing.warnings(spec, size)


def _start_image(spec: ModelSpec, image: np.ndarray | None, image_field: str) -> np.ndarray | None:
    if image is not None and not spec.dit.takes_image:
        raise InputError(f"{spec.name} makes video from text alone", image_field)
    if image is None and spec.dit.takes_image:
        if not spec.start_images:
            raise InputError(f"is required: {spec.name} starts from an image", image_field)
        return read_image(spec.start_images[0].read_bytes())
    return image


def _going_on(walk: Walk, at: int | None, seed: int | None) -> Walk:
    walk = walk.cut(walk.chunks if at is None else at)
    if seed is not None:
        walk.reseed(seed)
    return walk


def _continued_walk(spec: ModelSpec, largest: Size, options: RequestOptions, walk: Walk, image_field: str) -> Walk:
    """A copy of the walk, cut at `at`. A walk keeps its start, so the options may only repeat that."""
    walk, origin = _going_on(walk, options.at, options.seed), walk.origin
    for name, value in ((image_field, options.image), ("fit", options.fit), ("fov", options.fov)):
        if value is not None:
            raise InputError("cannot be given with a walk, which keeps the picture and lens it began with", name)
    if options.references is not None:
        raise InputError("cannot be given with a walk, which keeps those it began with", "references")
    walk.check_fits(spec, largest)
    fixed = {"size": str(origin.size)}
    fixed |= {name: getattr(origin.preset, name) for name in PresetOptions.model_fields}
    for name, own in fixed.items():
        if getattr(options, name) not in (None, own):
            raise InputError(f"is {own} in this walk, and cannot be changed", name)
    return walk
