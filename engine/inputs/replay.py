"""A replay: a new video from a walk's inputs alone, with the model and the options that are given now.

It is a request like any other. The walk supplies the options that were left out, and a course of its moves and prompts.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.inputs.course import Course
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.timing import MAX_TIMED_CHARACTERS, TimedPrompt
from worldreel.engine.inputs.walk import Origin, Walk
from worldreel.engine.shapes import video_frames


class Replay:
    def __init__(self, given: RequestOptions, source: Walk) -> None:
        for name in ("walk", "actions", "trajectory", "speed", "scale"):
            if getattr(given, name) is not None:
                raise InputError("cannot be given with replay, which takes the camera's moves from its walk", name)
        if given.fit is not None and given.image is None:
            raise InputError("goes with an image: the walk's own picture has been fitted already", "fit")
        self._given, self._source = given, source.cut(given.at)
        if not self._source.replays:
            raise InputError("is so long that it has forgotten its middle; it can only go on as a stream", "replay")
        if not self._source.chunks:
            raise InputError("has no chunks to make again", "replay")
        self._keeps_prompts = given.prompt is None and given.prompts is None

    def check_model(self, spec: ModelSpec) -> None:
        """Any weights will do, but the model must take the same kinds of input."""
        origin, recorded = self._source.origin, self._source.inputs.values()
        if origin.keys_only != spec.dit.keys:
            holds = "keys" if origin.keys_only else "a camera's motions"
            raise InputError(f"holds {holds}, which {spec.name} does not take", "replay")
        if spec.dit.input == "none" and any((inputs.motions != np.eye(4)).any() for inputs in recorded):
            raise InputError(f"moves the camera, and {spec.name} has no camera control", "replay")
        if origin.image is not None and not spec.dit.takes_image:
            raise InputError(f"starts from an image, and {spec.name} makes video from text alone", "replay")

    def options(self) -> RequestOptions:
        """Those that were given, and the walk's for the rest. The preset is left to the engine."""
        given, origin = self._given, self._source.origin
        own: dict[str, Any] = {"size": str(origin.size), "seed": origin.seed}
        if given.seconds is None:
            own["frames"] = self._source.frames
        if 0 not in dict(given.prompts or []):
            own["prompt"] = self._source.inputs[0].prompt.text
        if given.image is None and origin.image is not None:
            pixels = ((origin.image + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
            own |= {"image": pixels.transpose(1, 2, 0), "fit": "stretch"}
        if origin.references is not None:
            own["references"] = list(origin.references)
        elif origin.keys_only and not origin.preset.reference_tokens:
            own["references"] = "none"
        left_out = {name: value for name, value in own.items() if getattr(given, name) is None}
        return given.model_copy(update=left_out | {"replay": None, "at": None})

    def origin(self, new: Origin) -> Origin:
        """`new` was made from `options`. This gives it the walk's own picture to the bit, and the walk's lens."""
        old, keeps_picture = self._source.origin, self._given.image is None
        if keeps_picture and old.image is not None and new.size == old.size:
            new = replace(new, image=old.image)
        if self._given.fov is None and (keeps_picture or new.size == old.size):
            zoom = np.tile(np.divide(new.size, old.size), 2)
            new = replace(new, intrinsics=Intrinsics(*(zoom * old.intrinsics).tolist()))
        return new

    def course(self, course: Course, origin: Origin, frames: int) -> Course:
        """`course` was made from `options`, and has only the timed prompts that were given."""
        recorded, first = self._source.inputs.values(), 0 if origin.keys_only else 1  # a camera rests at the image
        motions = np.concatenate([inputs.motions for inputs in recorded])[first:]
        poses = np.concatenate([inputs.poses for inputs in recorded])[first:]
        prompts = self._timed_prompts(origin, frames) if self._keeps_prompts else course.prompts
        return Course(motions=motions, poses=poses, prompts=prompts)

    def start(self, origin: Origin) -> Walk:
        """A walk with no chunks yet, which takes each later seed where the source did. A given seed replaces all."""
        walk, source = Walk(origin), self._source
        if self._given.seed is None:
            later = {chunk: seed for chunk, seed in source.seeds.items() if chunk < source.chunks}
            walk.seeds = {self._new_chunk(chunk, origin): seed for chunk, seed in later.items()}
        return walk

    def warnings(self, origin: Origin) -> list[str]:
        """The engine's preset may differ from the walk's without the caller having meant that."""
        old, new = self._source.origin.preset, origin.preset
        return [
            f"the walk was made with {name} {getattr(old, name):g}, and is replayed with {getattr(new, name):g}"
            for name in PresetOptions.model_fields
            if getattr(self._given, name) is None and getattr(old, name) != getattr(new, name)
        ]

    def _timed_prompts(self, origin: Origin, frames: int) -> tuple[TimedPrompt, ...]:
        source, by_frame = self._source, {}
        for chunk, (before, inputs) in enumerate(pairwise(source.inputs.values()), start=1):
            frame = video_frames(self._new_chunk(chunk, origin) * origin.preset.chunk_frames)
            if inputs.prompt.text != before.prompt.text and frame < frames:
                seconds = video_frames(chunk * source.origin.preset.chunk_frames) / self._given.fps
                by_frame[frame] = TimedPrompt(inputs.prompt.text, seconds, frame)
        if sum(map(len, {timed.prompt for timed in by_frame.values()})) > MAX_TIMED_CHARACTERS:
            reason = f"its later prompts have more than the limit of {MAX_TIMED_CHARACTERS:,} characters"
            raise InputError(f"{reason}; cut it with at, or give a prompt", "replay")
        return tuple(by_frame.values())

    def _new_chunk(self, chunk: int, origin: Origin) -> int:
        """The first chunk that starts no earlier than the source's did. The two may have different lengths."""
        return math.ceil(chunk * self._source.origin.preset.chunk_frames / origin.preset.chunk_frames)
