"""A walk: all that a stream is a function of, and the latents from which its state can be rebuilt."""

from dataclasses import dataclass

import numpy as np

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import Intrinsics
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.presets import Preset, check_fits
from worldreel.engine.shapes import LATENT_CHANNELS, NOISE_WORDS, Size, video_frames

# A walk's bounds. Beyond either, the oldest chunks lose that part, but never those that a restore needs.
MAX_STATE_BYTES = 256 * 2**20
MAX_STRIDE_BYTES = 32 * 2**20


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

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        return LATENT_CHANNELS, self.preset.chunk_frames, self.size.height // 8, self.size.width // 8

    @property
    def state_bytes(self) -> int:
        return 4 * (NOISE_WORDS + LATENT_CHANNELS * self.preset.chunk_frames * self.size.area // 64)


@dataclass(frozen=True, eq=False)
class Stride:
    """One chunk's inputs. Forks share these objects, which is how their common past is recognised."""

    motions: np.ndarray  # float64 [F, 4, 4]
    poses: np.ndarray  # float64 [F, 4, 4], camera-to-world, after each motion
    prompt: Prompt  # the one in force


class Walk:
    """One thread may add to it while others read it through `cut`."""

    def __init__(self, origin: Origin, frames: int | None = None) -> None:
        self.origin = origin
        self.chunks = 0
        self.strides: dict[int, Stride] = {}
        # What each chunk came to: the generator's words after its draws as uint32, then its float32 latents.
        self.states: dict[int, bytes] = {}
        self._frame_limit = frames  # a clip may end inside its last chunk
        self.oldest = origin.preset.sink_chunks  # of the strides after the sink
        self._stride_bytes = 0

    @property
    def frames(self) -> int:
        frames = video_frames(self.chunks * self.origin.preset.chunk_frames)
        return min(frames, self._frame_limit or frames)

    @property
    def prompt(self) -> Prompt:
        return self.strides[self.chunks - 1].prompt if self.chunks else self.origin.prompt

    @property
    def pose(self) -> np.ndarray:
        return self.strides[self.chunks - 1].poses[-1] if self.chunks else np.eye(4)

    @property
    def replays(self) -> bool:
        """Whether it still has every chunk's inputs."""
        return len(self.strides) == self.chunks

    @property
    def nbytes(self) -> int:
        image = 0 if self.origin.image is None else self.origin.image.nbytes
        return image + self._stride_bytes + len(self.states) * self.origin.state_bytes

    @property
    def kept_states(self) -> int:
        """How many chunks after the sink keep their latents."""
        return max(self.origin.restore_depth, MAX_STATE_BYTES // self.origin.state_bytes)

    def add(self, stride: Stride, state: bytes | None, chunk: int | None = None) -> None:
        """The next chunk. Only a walk that has forgotten its middle skips ahead to `chunk`."""
        chunk = self.chunks if chunk is None else chunk
        if chunk > self.chunks:
            self.oldest = chunk
        self.strides[chunk] = stride
        self._stride_bytes += self._cost(chunk)
        if state is not None:
            self.states[chunk] = state
        self.chunks = chunk + 1
        if chunk - self.kept_states >= self.origin.preset.sink_chunks:
            self.states.pop(chunk - self.kept_states, None)
        while self._stride_bytes > MAX_STRIDE_BYTES and self.oldest < self.chunks - self.origin.restore_depth:
            self._stride_bytes -= self._cost(self.oldest) + self._cost(self.oldest + 1)
            del self.strides[self.oldest]
            self.states.pop(self.oldest, None)
            self.oldest += 1
            self._stride_bytes += self._cost(self.oldest)

    def regain(self, chunk: int, state: bytes) -> None:
        """A replay has made a chunk's latents again."""
        if chunk < self.origin.preset.sink_chunks or chunk >= self.chunks - self.kept_states:
            self.states[chunk] = state

    def end_at(self, frames: int | None) -> None:
        self._frame_limit = frames

    def cut(self, at: int | None = None) -> "Walk":
        """A walk of its own, with the first `at` chunks."""
        chunks, strides, states = self.chunks, self.strides.copy(), self.states.copy()
        if at is not None and not 0 <= at <= chunks:
            raise InputError(f"must be between 0 and {chunks}, the chunks that the walk has", "at")
        at = chunks if at is None else at
        walk = Walk(self.origin, self._frame_limit)
        for chunk, stride in strides.items():
            if chunk < at:
                walk.add(stride, states.get(chunk), chunk)
        if walk.chunks != at or not (walk.replays or walk.restores):
            raise InputError(f"this walk is so long that it no longer has the chunks before {at}", "at")
        return walk

    @property
    def restores(self) -> bool:
        """Whether it can go on without its middle."""
        end = self.chunks - (self.chunks - 1 not in self.states)  # a crash may have cost the last chunk its latents
        sink, latest = range(self.origin.preset.sink_chunks), range(end - self.origin.restore_depth, end)
        return all(chunk in self.states for chunk in (*sink, *latest) if 0 <= chunk < end)

    def check_fits(self, spec: ModelSpec, largest: Size) -> None:
        """Refuse a walk that these ranks cannot go on with."""
        origin = self.origin
        if origin.fingerprint != spec.fingerprint:
            raise InputError(f"was made with another model: {origin.model}'s weights are not those running", "walk")
        if origin.size.area > largest.area:
            raise InputError(f"is {origin.size}, a larger area than the limit, {largest}", "walk")
        check_fits(origin.preset, spec.preset, "walk")
        prompts = {id(stride.prompt): stride.prompt for stride in self.strides.values()}.values()
        known_words = all(max(prompt.ids) < spec.umt5.vocab_size for prompt in (origin.prompt, *prompts))
        same_depth = origin.restore_depth == restore_depth(spec, origin.preset)
        if not known_words or not same_depth or (origin.image is not None) != spec.dit.takes_image:
            raise InputError(f"does not fit {spec.name}: it is damaged, or was made with other parts", "walk")

    def _cost(self, chunk: int) -> int:
        stride, before = self.strides[chunk], self.strides.get(chunk - 1)
        prompt = stride.prompt
        own_prompt = before is None or before.prompt is not prompt
        return 512 + 2 * stride.motions.nbytes + own_prompt * (4 * len(prompt.text) + 40 * len(prompt.ids))


def commit_depth(spec: ModelSpec, preset: Preset) -> int:
    """A layer's keys depend only on the window of the layer below, so this many commits rebuild the whole ring."""
    reach = -(-(preset.window - preset.sink - preset.chunk_frames) // preset.chunk_frames)
    return reach * spec.dit.layers + 1


def decode_depth(spec: ModelSpec, preset: Preset) -> int:
    """The decoder's convolutions reach back less far than this many chunks."""
    return -(-(8 * spec.vae.res_blocks + 26) // preset.chunk_frames)


def restore_depth(spec: ModelSpec, preset: Preset) -> int:
    return max(commit_depth(spec, preset), decode_depth(spec, preset))
