"""`Engine`: generate in this program, with no server."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from typing import Any, Self, Unpack

import numpy as np

from worldreel.arguments import ImageLike, Shot, to_request
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.keys import held_keys
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.ledger.report import run_report
from worldreel.engine.ledger.rows import early_facts
from worldreel.stream import Chunk, Stream


class EngineStream(Stream):
    def __init__(self, engine: LocalEngine, session: Session) -> None:
        self._engine, self._session, self._closed = engine, session, False
        self.seed, self.size, self.num_frames = session.request.seed, session.request.size, session.request.frames

    def __next__(self) -> Chunk:
        if self._closed or self._session.finished:
            self.close()
            raise StopIteration
        chunk = self._engine.next_chunk(self._session)
        assert self._engine.run is not None
        facts = early_facts(chunk.row, self._engine.run, chunk.earlier_cache_write_ms)
        return Chunk(chunk.row.chunk, chunk.frames, vars(chunk.row) | facts, chunk.poses)

    def hold(self, keys: str | Sequence[str]) -> None:
        if not self._engine.spec.dit.camera:
            raise InputError("this model has no camera control", "keys")
        self._session.controls.push(controls.Event("", self._session.clock(), controls.hold(held_keys(keys, "keys"))))

    def set_prompt(self, prompt: str) -> None:
        words = read_prompt(self._engine.spec, prompt)
        self._session.controls.push(controls.Event("", self._session.clock(), prompt=words))

    def close(self) -> None:
        self._closed = True
        self._engine.release(self._session)


class Engine:
    """Runs a model on rank processes, which start with the first request. `options` are the command line's flags."""

    def __init__(self, model: str | PathLike = "demo", **options: Any) -> None:
        self._engine = LocalEngine(EngineConfig.checked(model=str(model), **options))

    def stream(self, prompt: str | None = None, image: ImageLike | None = None, **shot: Unpack[Shot]) -> Stream:
        """Endless, unless `frames`, `actions` or `trajectory` gives it a length."""
        return self._open(prompt, image, shot, endless=True)

    def generate(self, prompt: str | None = None, image: ImageLike | None = None, **shot: Unpack[Shot]) -> np.ndarray:
        """A whole clip, as uint8 (T, H, W, 3)."""
        with closing(self._open(prompt, image, shot, endless=False)) as stream:
            return np.concatenate([chunk.frames for chunk in stream])

    def ledger(self) -> dict[str, Any]:
        """The steady-state report of what this engine has made."""
        self._engine.finish()
        run = self._engine.run or self._engine.start().run
        return run_report(self._engine.ledger, run.describe())

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, prompt: str | None, image: ImageLike | None, shot: Shot, endless: bool) -> EngineStream:
        request = to_request(self._engine.spec, self._engine.largest, prompt, image, shot, endless)
        for warning in request.warnings:
            warnings.warn(warning, stacklevel=3)
        return EngineStream(self._engine, Session(request))
