"""The sampler's schedule and the window's shape, as data."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from worldreel.engine.errors import InputError

# The image fades from the VAE encoder's history: its output is constant from this many latent frames on.
CONDITION_FRAMES = 30
MIN_SHIFT = 1e-6  # far below this, the schedule's formula divides by zero


class Level(NamedTuple):
    """One step of denoising."""

    timestep: float
    sigma: float
    renoise: float | None  # the noise level that follows it; none after the last


@dataclass(frozen=True)
class Preset:
    chunk_frames: int
    sink: int
    window: int  # includes the sink and the current chunk
    timesteps: tuple[float, ...]
    sigmas: tuple[float, ...]
    renoise: tuple[float, ...]  # the noise level that follows each step but the last
    shift: float
    points: tuple[float, ...] = ()  # the noise levels before the shift; none if the schedule is a fixed table
    steps: int = 4  # how many of the timesteps are used
    # Keys that chunk 0 leaves beside the window for good. Not in the repr, by which stored batches know a preset.
    reference_tokens: int = field(default=0, repr=False)

    @property
    def schedule(self) -> list[Level]:
        """Fewer steps are spread over the timesteps that the model was distilled for."""
        used = [step * len(self.timesteps) // self.steps for step in range(self.steps)]
        following = [self.renoise[index - 1] for index in used[1:]]
        return [Level(self.timesteps[i], self.sigmas[i], r) for i, r in zip(used, [*following, None], strict=True)]

    @property
    def sink_chunks(self) -> int:
        """How many chunks from the start leave keys that are never evicted."""
        return max(-(-self.sink // self.chunk_frames), int(self.reference_tokens > 0))

    def ring_slot(self, frame: int) -> int:
        """Where a latent frame's keys live. Past the window, it replaces the oldest frame after the sink."""
        return frame if frame < self.window else self.sink + (frame - self.sink) % (self.window - self.sink)

    def visible_frames(self, chunk: int) -> int:
        """The ring fills from the front, so a chunk sees its first this-many slots."""
        return min((chunk + 1) * self.chunk_frames, self.window)

    def visible_keys(self, chunk: int, frame_tokens: int) -> int:
        return self.reference_tokens + self.visible_frames(chunk) * frame_tokens

    def as_dict(self) -> dict[str, Any]:
        """For reports. Earlier clients make a `Preset` of it, so it mentions references only where there are some."""
        return {name: value for name, value in vars(self).items() if value or name != "reference_tokens"}

    @property
    def first_steady_chunk(self) -> int:
        """From here on the window is full and the condition encoder has stopped."""
        return max(-(-self.window // self.chunk_frames) - 1, -(-CONDITION_FRAMES // self.chunk_frames))


def shifted(shift: float, points: tuple[float, ...] = (1, 0.75, 0.5, 0.25)) -> Preset:
    sigmas = tuple(shift * u / (1 + (shift - 1) * u) for u in points)
    return Preset(3, 6, 18, tuple(1000 * sigma for sigma in sigmas), sigmas, sigmas[1:], shift, points)


def launch(shift: float, timesteps: tuple[float, ...], sigmas: tuple[float, ...], renoise: tuple[float, ...]) -> Preset:
    """The authors' launch scripts cut timesteps to integers, and then look each up again in a table of 1000."""
    return Preset(4, 6, 18, timesteps, sigmas, renoise, shift)


PRESETS = {
    "default": shifted(5),
    "diffusers": replace(shifted(5), sink=9),
    "launch-14b": launch(
        10, (999, 967, 908, 768), (0.9998999, 0.9679494, 0.9089255, 0.7689939), (0.9677834, 0.9085941, 0.7680442)
    ),
    "launch-1.3b": launch(
        5, (999, 937, 833, 624), (0.9997998, 0.9378895, 0.8336104, 0.6246874), (0.9375778, 0.8330554, 0.6246874)
    ),
    # Its authors evict nothing. This window does the same for 81 video frames, and --window extends that.
    "v1": replace(shifted(10, (1, 0.821, 0.642, 0.321)), window=21),
    "self-forcing": replace(shifted(5), sink=0, window=21),
    "abot": replace(shifted(5), sink=0, window=21),
}


def named(name: str) -> Preset:
    if name not in PRESETS:
        raise InputError(f"{name!r} is not one of {', '.join(PRESETS)}", "preset")
    return PRESETS[name]


def override(
    preset: Preset,
    sink: int | None = None,
    window: int | None = None,
    chunk_frames: int | None = None,
    shift: float | None = None,
    steps: int | None = None,
) -> Preset:
    if shift not in (None, preset.shift) and not preset.points:
        raise InputError("this preset's schedule is a fixed table, and cannot be shifted", "shift")
    if shift is not None and shift < MIN_SHIFT:
        raise InputError(f"must be at least {MIN_SHIFT:f}", "shift")
    schedule = preset if shift is None or shift == preset.shift else shifted(shift, preset.points)
    preset = replace(
        schedule,
        sink=preset.sink if sink is None else sink,
        window=window or preset.window,
        chunk_frames=chunk_frames or preset.chunk_frames,
        steps=steps or preset.steps,
        reference_tokens=preset.reference_tokens,
    )
    if preset.steps > len(preset.timesteps):
        raise InputError(f"can be at most {len(preset.timesteps)}, which this model was distilled for", "steps")
    if preset.window < preset.sink + preset.chunk_frames:
        raise InputError(
            f"{preset.window} frames cannot hold a sink of {preset.sink} and a chunk of {preset.chunk_frames}", "window"
        )
    return preset


def check_fits(preset: Preset, most: Preset, field: str | None = None) -> Preset:
    """The engine's own window and chunk are the most that a slot holds."""
    for name in ("window", "chunk_frames"):
        if (asked := getattr(preset, name)) > (limit := getattr(most, name)):
            flag = f"--{name.replace('_', '-')} {asked}"
            raise InputError(f"{name} {asked} is more than the {limit} that a slot holds (see {flag})", field or name)
    return preset
