"""`Engine`: generate in this program, with no server."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from worldreel.arguments import Actions, ImageLike, action_list, image_array
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.keys import held_keys
from worldreel.engine.inputs.request import check_prompt, make_request
from worldreel.engine.inputs.trajectory import load_trajectory
from worldreel.engine.ledger.report import steady_report


@dataclass(frozen=True)
class Chunk:
    index: int
    frames: np.ndarray  # uint8 (T, H, W, 3), read-only
    ledger: dict[str, Any]


class Stream:
    """An iterator of chunks that can be steered between them. Close it to stop early."""

    def __init__(self, engine: LocalEngine, session: Session) -> None:
        self._session, self._has_camera = session, engine.spec.dit.camera
        self._chunks = engine.stream(session)
        self.seed: int = session.request.seed
        self.size: tuple[int, int] = session.request.size
        self.num_frames: int | None = session.request.frames

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        chunk = next(self._chunks)
        return Chunk(chunk.row.chunk, chunk.frames, vars(chunk.row))

    def hold(self, keys: str | Sequence[str]) -> None:
        """Hold these keys, such as "wl", from the next chunk on. "" lets go."""
        if not self._has_camera:
            raise InputError("this model has no camera control", "keys")
        self._session.controls.push(controls.Event("", self._session.clock(), controls.hold(held_keys(keys, "keys"))))

    def set_prompt(self, prompt: str) -> None:
        self._session.controls.push(controls.Event("", self._session.clock(), prompt=check_prompt(prompt)))

    def close(self) -> None:
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Engine:
    """Runs a model on rank processes, which start with the first request. `options` are the command line's flags."""

    def __init__(self, model: str | PathLike = "demo", **options: Any) -> None:
        self._engine = LocalEngine(EngineConfig.checked(model=str(model), **options))

    def stream(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        *,
        size: str | tuple[int, int] | None = None,
        frames: int | None = None,
        seed: int | None = None,
        actions: Actions | None = None,
        trajectory: str | PathLike | None = None,
    ) -> Stream:
        """Endless, unless `frames`, `actions` or `trajectory` gives it a length."""
        return self._open(prompt, image, size, frames, seed, actions, trajectory, endless=True)

    def generate(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        *,
        size: str | tuple[int, int] | None = None,
        frames: int | None = None,
        seed: int | None = None,
        actions: Actions | None = None,
        trajectory: str | PathLike | None = None,
    ) -> np.ndarray:
        """A whole clip, as uint8 (T, H, W, 3)."""
        with closing(self._open(prompt, image, size, frames, seed, actions, trajectory, endless=False)) as stream:
            return np.concatenate([chunk.frames for chunk in stream])

    def ledger(self) -> dict[str, Any]:
        """The steady-state report of what this engine has made."""
        run = self._engine.run or self._engine.start()[1]
        return steady_report(run.describe(), self._engine.ledger.run_rows(run.id, steady_only=True))

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(
        self,
        prompt: str | None,
        image: ImageLike | None,
        size: str | tuple[int, int] | None,
        frames: int | None,
        seed: int | None,
        actions: Actions | None,
        trajectory: str | PathLike | None,
        endless: bool,
    ) -> Stream:
        request = make_request(
            self._engine.spec,
            self._engine.largest,
            prompt=prompt,
            image=None if image is None else image_array(image),
            size=size,
            frames=frames,
            seed=seed,
            keys=action_list(actions),
            trajectory=None if trajectory is None else load_trajectory(Path(trajectory).expanduser()),
            endless=endless,
        )
        for warning in request.warnings:
            warnings.warn(warning, stacklevel=3)
        return Stream(self._engine, Session(request, self._engine.spec.preset.chunk_frames))
