"""The sampler's schedule and the window's shape, as data."""

from dataclasses import dataclass, replace

from engine.errors import InputError

# The image fades from the VAE encoder's history: its output is constant from this many latent frames on.
CONDITION_FRAMES = 30


@dataclass(frozen=True)
class Preset:
    chunk_frames: int
    sink: int
    window: int  # includes the sink and the current chunk
    timesteps: tuple[float, ...]
    sigmas: tuple[float, ...]
    renoise: tuple[float, ...]  # the noise level that follows each step but the last
    shift: float

    @property
    def steps(self) -> int:
        return len(self.timesteps)

    def ring_slot(self, frame: int) -> int:
        """Where a latent frame's keys live. Past the window, it replaces the oldest frame after the sink."""
        return frame if frame < self.window else self.sink + (frame - self.sink) % (self.window - self.sink)

    def visible_frames(self, chunk: int) -> int:
        """The ring fills from the front, so a chunk sees its first this-many slots."""
        return min((chunk + 1) * self.chunk_frames, self.window)

    @property
    def first_steady_chunk(self) -> int:
        """From here on the window is full and the condition encoder has stopped."""
        return max(-(-self.window // self.chunk_frames) - 1, -(-CONDITION_FRAMES // self.chunk_frames))


def shifted(shift: float, points: tuple[float, ...] = (1, 0.75, 0.5, 0.25)) -> Preset:
    sigmas = tuple(shift * u / (1 + (shift - 1) * u) for u in points)
    return Preset(3, 6, 18, tuple(1000 * sigma for sigma in sigmas), sigmas, sigmas[1:], shift)


def override(
    preset: Preset, sink: int | None, window: int | None, chunk_frames: int | None, shift: float | None
) -> Preset:
    schedule = preset if shift is None else shifted(shift)
    preset = replace(
        schedule,
        sink=preset.sink if sink is None else sink,
        window=window or preset.window,
        chunk_frames=chunk_frames or preset.chunk_frames,
    )
    if preset.window < preset.sink + preset.chunk_frames:
        raise InputError(
            f"{preset.window} frames cannot hold a sink of {preset.sink} and a chunk of {preset.chunk_frames}", "window"
        )
    return preset
