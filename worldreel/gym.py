"""Worlds as Gymnasium environments: `gymnasium.make` or `gymnasium.make_vec` of "worldreel.gym:Worldreel-v0"."""

import io
import weakref
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from worldreel.arguments import ImageLike, as_walk
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.action import read_action
from worldreel.engine.inputs.camera import whole_keys
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import read_walk, write_walk
from worldreel.stream import Chunk, Stream
from worldreel.worlds import Worlds, open_worlds


@dataclass(eq=False)
class Snapshot:
    """A world's state, for any environment with the same model and size. It is pickled as a walk file and a chunk."""

    walk: Walk
    chunk: Chunk  # the walk's last

    def __getstate__(self) -> dict[str, Any]:
        write_walk(file := io.BytesIO(), self.walk)
        return {"walk": file.getvalue(), "chunk": vars(self.chunk)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.walk, self.chunk = read_walk(io.BytesIO(state["walk"])), Chunk(**state["chunk"])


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
        *,
        _shared: Worlds | None = None,
        **options: Any,
    ) -> None:
        """`options` are `references`, and `Engine`'s options or else a server's `base_url` and `api_key`."""
        if render_mode not in (None, "rgb_array"):
            raise InputError("can only be rgb_array", "render_mode")
        self.render_mode, self._owns_worlds = render_mode, _shared is None
        self._worlds = worlds = _shared or open_worlds(prompt, image, size, **options)
        self._kept_states: weakref.WeakKeyDictionary[Snapshot, Stream | None] = weakref.WeakKeyDictionary()
        self._stream: Stream | None = None
        self._step_frames = 4 * worlds.chunk_frames
        self.metadata = self.metadata | {"render_fps": DEFAULT_FPS / self._step_frames}  # one picture for each step
        width, height = worlds.size
        self.observation_space = gymnasium.spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.action_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)

    @property
    def stream(self) -> Stream:
        """The current world's, which can change its prompt and save its walk."""
        if self._stream is None:  # before the first reset
            self._stream = self._worlds.begin(self._draw_seed(), {})
        return self._stream

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """`options` may have another `prompt` or `image`, a `snapshot`, or a `walk` and `at`.

        Without a `seed`, a snapshot or a walk keeps the future that it had.
        """
        super().reset(seed=seed)
        options = options or {}
        known = {"snapshot"} if "snapshot" in options else {"walk", "at"} if "walk" in options else {"prompt", "image"}
        if unknown := options.keys() - known:
            raise InputError("give prompt and image, or snapshot, or walk and at", f"options.{min(unknown)}")
        if "snapshot" in options:
            return self._go_back(options["snapshot"], None if seed is None else self._draw_seed())
        if "walk" in options:
            walk = as_walk(options["walk"]).cut(RequestOptions.checked(at=options.get("at")).at)
            stream = self._worlds.go_on(walk, None if seed is None else self._draw_seed(), repeat_last_chunk=True)
        else:
            stream = self._worlds.begin(self._draw_seed(), options)
        self._change_to(stream)
        return self._observe(next(stream))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        observation, info = self._observe(self.stream.step(_as_model_takes(self._worlds, action)))
        return observation, 0.0, False, False, info

    def snapshot(self) -> Snapshot:
        """The world as it is now, for `reset(options={"snapshot": ...})`, any number of times."""
        walk = self._worlds.walk_of(self.stream)
        snapshot = Snapshot(walk, replace(self._chunk, ledger={}))
        self._kept_states[snapshot] = self._worlds.keep_state(self.stream)
        return snapshot

    def render(self) -> Any:
        return self._chunk.frames[-1].copy() if self.render_mode else None

    def close(self) -> None:
        self._change_to(None)
        if self._owns_worlds:
            self._worlds.close()

    def _draw_seed(self) -> int:
        return int(self.np_random.integers(2**32))

    def _go_back(self, snapshot: Snapshot, seed: int | None) -> tuple[np.ndarray, dict]:
        if not isinstance(snapshot, Snapshot):
            raise InputError("must be what snapshot() gave", "options.snapshot")
        if snapshot not in self._kept_states:  # it was unpickled, or taken by another environment
            self._kept_states[snapshot] = self._worlds.keep_state(snapshot.walk)
        self._change_to(self._worlds.go_on(snapshot.walk, seed))
        return self._observe(snapshot.chunk)

    def _change_to(self, stream: Stream | None) -> None:
        old, self._stream = self._stream, stream
        if old is not None:
            old.close()

    def _observe(self, chunk: Chunk) -> tuple[np.ndarray, dict]:
        """Vector environments stack each value of `info`, so a short first chunk starts with copies of its image."""
        self._chunk = chunk
        frames = np.pad(chunk.frames, [(self._step_frames - len(chunk.frames), 0), (0, 0), (0, 0), (0, 0)], "edge")
        return frames[-1].copy(), {"frames": frames, "poses": chunk.poses.copy(), "latents": np.array(chunk.latents)}


class WorldVectorEnv(SyncVectorEnv):
    """Many environments on one engine, or on one server or fleet. Each equals the same environment run alone."""

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        autoreset_mode: Any = None,
        **options: Any,
    ) -> None:
        if num_envs < 1:
            raise InputError("must be at least 1", "num_envs")
        self._worlds = open_worlds(**options)
        self._members = [WorldEnv(render_mode=render_mode, _shared=self._worlds) for _ in range(num_envs)]
        limited = [TimeLimit(env, max_episode_steps) if max_episode_steps else env for env in self._members]
        mode = {} if autoreset_mode is None else {"autoreset_mode": autoreset_mode}
        super().__init__([lambda env=env: env for env in limited], **mode)  # type: ignore[misc]

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """All members ask before any waits, so that the replicas of a fleet work at the same time."""
        checked = [read_action(_as_model_takes(self._worlds, action), self._worlds.chunk_frames) for action in actions]
        for member, action, will_reset in zip(self._members, checked, self._autoreset_envs, strict=True):
            if not will_reset:
                member.stream._ask_ahead(action)
        return super().step(actions)

    def close_extras(self, **options: Any) -> None:
        super().close_extras(**options)
        self._worlds.close()


def _as_model_takes(worlds: Worlds, action: np.ndarray) -> np.ndarray:
    """The action is two sticks, and some models take no amounts."""
    return whole_keys(np.asarray(action)) if worlds.keys_only else action


gymnasium.register("Worldreel-v0", WorldEnv, vector_entry_point=WorldVectorEnv)  # type: ignore[arg-type]
