"""A world as a Gymnasium environment: `gymnasium.make("worldreel.gym:Worldreel-v0", **engine_options)`."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from worldreel.api import Engine
from worldreel.arguments import ImageLike
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.stream import Chunk, Stream


@dataclass(frozen=True)
class Snapshot:
    stream: Stream
    chunk: Chunk


class WorldEnv(gymnasium.Env):
    """A step is one chunk. The action is (forward, right, yaw, pitch) in keys, and the observation its last frame.

    A world has no goal and no end, so the reward is 0. Wrap it to give it either.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": DEFAULT_FPS}  # noqa: RUF012 (Gymnasium's own attribute)

    def __init__(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        size: str | tuple[int, int] | None = None,
        render_mode: str | None = None,
        **engine_options: Any,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise InputError("can only be rgb_array", "render_mode")
        self.render_mode, self._engine = render_mode, Engine(**engine_options)
        self._start: dict[str, Any] = {"prompt": prompt, "image": image}
        self.stream = self._engine.stream(**self._start, size=size)  # it checks the options, and makes nothing yet
        width, height = self.stream.size
        self.observation_space = gymnasium.spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.action_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """`options` may have another `prompt` or `image`, or else a `snapshot` to go back to."""
        super().reset(seed=seed)
        options = options or {}
        if unknown := options.keys() - ({"snapshot"} if "snapshot" in options else self._start.keys()):
            raise InputError("give prompt and image, or snapshot alone", f"options.{min(unknown)}")
        self.stream.close()
        if "snapshot" in options:
            self.stream = options["snapshot"].stream.fork()
            return self._observe(options["snapshot"].chunk)
        noise = int(self.np_random.integers(2**32))
        self.stream = self._engine.stream(**self._start | options, size=self.stream.size, seed=noise)
        return self._observe(next(self.stream))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, info = self._observe(self.stream.step(action))
        return observation, 0.0, False, False, info

    def snapshot(self) -> Snapshot:
        """The world as it is now, for `reset(options={"snapshot": ...})`, any number of times."""
        return Snapshot(self.stream.fork(), self._chunk)

    def render(self) -> Any:
        return self._chunk.frames[-1].copy() if self.render_mode else None

    def close(self) -> None:
        self._engine.close()

    def _observe(self, chunk: Chunk) -> tuple[np.ndarray, dict]:
        self._chunk = chunk
        return chunk.frames[-1].copy(), {"frames": chunk.frames.copy(), "poses": chunk.poses.copy()}


gymnasium.register("Worldreel-v0", WorldEnv)  # type: ignore[arg-type]
