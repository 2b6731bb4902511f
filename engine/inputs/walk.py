"""A walk: all that a stream is a function of, and the latents from which its state can be rebuilt."""

import math
from dataclasses import dataclass

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.presets import Preset, check_fits
from worldreel.engine.shapes import (
    FLAGS_SHAPE,
    MOTION_SHAPE,
    NOISE_WORDS,
    WAN21_LATENTS,
    Grid,
    LatentFormat,
    Size,
    video_frames,
)

# A walk's bounds. Beyond either, the oldest chunks lose that part, but never those that a restore needs.
MAX_STATE_BYTES = 256 * 2**20
MAX_INPUT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Origin:
    """How a walk began."""

    model: str
    fingerprint: str
    preset: Preset
    size: Size
    seed: int
    intrinsics: Intrinsics
    image: np.ndarray | None  # float32 [3, H, W]
    prompt: Prompt
    restore_depth: int  # how many of the latest chunks a restore reads
    latents: LatentFormat = WAN21_LATENTS
    action_shape: tuple[int, ...] = MOTION_SHAPE  # of one latent frame's entry in `ChunkInputs.motions`
    references: np.ndarray | None = None  # uint8 [slots, side, side, 3]. None: blank, if the preset has them at all

    @property
    def keys_only(self) -> bool:
        return self.action_shape == FLAGS_SHAPE

    @property
    def pictures(self) -> list[np.ndarray]:
        """The first image and then the reference images, as far as it has them."""
        return [picture for picture in (self.image, self.references) if picture is not None]

    @property
    def grid(self) -> Grid:
        return Grid(self.size, self.latents)

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        return self.grid.latent_shape(self.preset.chunk_frames)

    @property
    def state_bytes(self) -> int:
        return 4 * (NOISE_WORDS + math.prod(self.latent_shape))

    def latents_in(self, state: bytes) -> np.ndarray:
        """A read-only view of an entry of `Walk.states`."""
        return np.frombuffer(state, "<f4", offset=4 * NOISE_WORDS).reshape(self.latent_shape)


@dataclass(frozen=True, eq=False)
class ChunkInputs:
    """One chunk's inputs. Forks share these objects, which is how their common past is recognised."""

    motions: np.ndarray  # float64 [F, *action_shape]
    poses: np.ndarray  # float64 [F, 4, 4], camera-to-world, after each motion
    prompt: Prompt  # the one in force


class Walk:
    """One thread may add to it while others read it through `cut`."""

    def __init__(self, origin: Origin, frames: int | None = None) -> None:
        self.origin = origin
        self.chunks = 0
        self.inputs: dict[int, ChunkInputs] = {}
        # What each chunk came to: the generator's words after its draws as uint32, then its float32 latents.
        self.states: dict[int, bytes] = {}
        self.seeds: dict[int, int] = {}  # for each chunk from which the noise is another seed's, in order
        self._frame_limit = frames  # a clip may end inside its last chunk
        self.oldest = origin.preset.sink_chunks  # of the inputs after the sink
        self._input_bytes = 0

    @property
    def frames(self) -> int:
        frames = video_frames(self.chunks * self.origin.preset.chunk_frames)
        return min(frames, self._frame_limit or frames)

    @property
    def prompt(self) -> Prompt:
        return self.inputs[self.chunks - 1].prompt if self.chunks else self.origin.prompt

    @property
    def seed(self) -> int:
        """The one that the next chunk's noise follows from."""
        return next((seed for chunk, seed in reversed(self.seeds.items()) if chunk <= self.chunks), self.origin.seed)

    @property
    def pose(self) -> np.ndarray:
        return self.inputs[self.chunks - 1].poses[-1] if self.chunks else np.eye(4)

    @property
    def replays(self) -> bool:
        """Whether it still has every chunk's inputs."""
        return len(self.inputs) == self.chunks

    @property
    def nbytes(self) -> int:
        pictures = sum(picture.nbytes for picture in self.origin.pictures)
        return pictures + self._input_bytes + len(self.states) * self.origin.state_bytes

    @property
    def kept_states(self) -> int:
        """How many chunks after the sink keep their latents."""
        return max(self.origin.restore_depth, MAX_STATE_BYTES // self.origin.state_bytes)

    def add(self, inputs: ChunkInputs, state: bytes | None, chunk: int | None = None) -> None:
        """The next chunk. Only a walk that has forgotten its middle skips ahead to `chunk`."""
        chunk = self.chunks if chunk is None else chunk
        if chunk > self.chunks:
            self.oldest = chunk
        self.inputs[chunk] = inputs
        self._input_bytes += self._cost(chunk)
        if state is not None:
            self.states[chunk] = state
        self.chunks = chunk + 1
        if chunk - self.kept_states >= self.origin.preset.sink_chunks:
            self.states.pop(chunk - self.kept_states, None)
        while self._input_bytes > MAX_INPUT_BYTES and self.oldest < self.chunks - self.origin.restore_depth:
            self._input_bytes -= self._cost(self.oldest) + self._cost(self.oldest + 1)
            del self.inputs[self.oldest]
            self.states.pop(self.oldest, None)
            self.oldest += 1
            self._input_bytes += self._cost(self.oldest)

    def regain(self, chunk: int, state: bytes) -> None:
        """A replay has made a chunk's latents again."""
        if chunk < self.origin.preset.sink_chunks or chunk >= self.chunks - self.kept_states:
            self.states[chunk] = state

    def reseed(self, seed: int) -> None:
        """Give it another future. The seed that it has already changes nothing."""
        self.seeds.pop(self.chunks, None)
        if seed != self.seed:
            self.seeds[self.chunks] = seed

    def end_at(self, frames: int | None) -> None:
        self._frame_limit = frames

    def cut(self, at: int | None = None) -> "Walk":
        """A walk of its own, with the first `at` chunks. Only without `at` does it keep the seeds planned for later."""
        chunks, recorded, states = self.chunks, self.inputs.copy(), self.states.copy()
        if at is not None and not 0 <= at <= chunks:
            raise InputError(f"must be between 0 and {chunks}, the chunks that the walk has", "at")
        walk = Walk(self.origin, self._frame_limit)
        walk.seeds = {chunk: seed for chunk, seed in self.seeds.items() if at is None or chunk <= at}
        at = chunks if at is None else at
        for chunk, inputs in recorded.items():
            if chunk < at:
                walk.add(inputs, states.get(chunk), chunk)
        if walk.chunks != at or not (walk.replays or walk.restores):
            raise InputError(f"this walk is so long that it no longer has the chunks before {at}", "at")
        forgotten = [chunk for chunk in walk.seeds if chunk < at and chunk not in walk.inputs]
        for chunk in forgotten[:-1]:  # the last may still be the walk's seed
            del walk.seeds[chunk]
        return walk

    @property
    def restores(self) -> bool:
        """Whether it can go on without its middle."""
        end = max(self.states, default=-1) + 1  # a crash may have cost the latest chunks their latents
        sink, latest = range(self.origin.preset.sink_chunks), range(end - self.origin.restore_depth, end)
        return end > self.oldest and all(chunk in self.states for chunk in (*sink, *latest) if 0 <= chunk < end)

    def check_fits(self, spec: ModelSpec, largest: Size) -> None:
        """Refuse a walk that these ranks cannot go on with."""
        origin = self.origin
        if origin.fingerprint != spec.fingerprint:
            raise InputError(f"was made with another model: {origin.model}'s weights are not those running", "walk")
        if origin.size.area > largest.area:
            raise InputError(f"is {origin.size}, a larger area than the limit, {largest}", "walk")
        check_fits(origin.preset, spec.preset, "walk")
        prompts = {id(inputs.prompt): inputs.prompt for inputs in self.inputs.values()}.values()
        known_words = all(max(prompt.ids) < spec.umt5.vocab_size for prompt in (origin.prompt, *prompts))
        same_depth = origin.restore_depth == restore_depth(spec, origin.preset)
        if not known_words or not same_depth or not _same_inputs(origin, spec):
            raise InputError(f"does not fit {spec.name}: it is damaged, or was made with other parts", "walk")

    def _cost(self, chunk: int) -> int:
        inputs, before = self.inputs[chunk], self.inputs.get(chunk - 1)
        prompt = inputs.prompt
        own_prompt = before is None or before.prompt is not prompt
        return 512 + 2 * inputs.poses.nbytes + own_prompt * (4 * len(prompt.text) + 40 * len(prompt.ids))


def _same_inputs(origin: Origin, spec: ModelSpec) -> bool:
    references = spec.dit.reference_slots, spec.reference_side, spec.reference_side, 3
    return (
        (origin.latents, origin.action_shape) == (spec.vae.latents, spec.dit.action_shape)
        and (origin.image is not None) == spec.dit.takes_image
        and origin.preset.reference_tokens in (0, spec.preset.reference_tokens)
        and (origin.references is None or origin.references.shape == references)
    )


def commit_depth(spec: ModelSpec, preset: Preset) -> int:
    """A layer's keys depend only on the window of the layer below, so this many commits rebuild the whole ring."""
    reach = -(-(preset.window - preset.sink - preset.chunk_frames) // preset.chunk_frames)
    return reach * spec.dit.layers + 1


def decode_depth(spec: ModelSpec, preset: Preset) -> int:
    """The decoder's convolutions reach back less far than this many chunks."""
    return -(-(8 * spec.vae.res_blocks + 26) // preset.chunk_frames)


def restore_depth(spec: ModelSpec, preset: Preset) -> int:
    return max(commit_depth(spec, preset), decode_depth(spec, preset))
