"""`Engine`: generate in this program, with no server."""

import warnings
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from worldreel.arguments import ImageLike, Shot, to_request
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.driver.session import Session
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.action import action_move
from worldreel.engine.inputs.course import Course
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.engine.inputs.walk_file import save_walk
from worldreel.engine.ledger.report import run_report
from worldreel.engine.ledger.rows import early_facts
from worldreel.stream import Chunk, Stream
from worldreel.video import Frames


class EngineStream(Stream):
    def __init__(self, engine: LocalEngine, session: Session, fps: int) -> None:
        self._engine, self._session, self._fps, self._closed = engine, session, fps, False
        self.prompts = tuple(session.request.report()["prompts"])
        self.seed, self.size, self.num_frames = session.request.seed, session.request.size, session.request.frames
        self._chunk_frames, self._has_camera = session.chunk_frames, engine.spec.dit.camera

    def set_prompt(self, prompt: str) -> None:
        words = read_prompt(self._engine.spec, prompt)
        for warning in words.warnings:
            warnings.warn(warning, stacklevel=2)
        self._session.controls.push(controls.Event("", self._session.clock(), prompt=words))

    def fork(self) -> Stream:
        request, walk = self._session.request, self._session.walk
        course = Course(speed=request.course.speed)
        session = Session(Request(request.origin, walk.prompt, None, course, walk=walk, shown_from=walk.chunks))
        self._engine.seat(session, evict=False)  # now, while this stream's slot can still be copied
        return EngineStream(self._engine, session, self._fps)

    def close(self) -> None:
        self._closed = True
        self._engine.release(self._session)

    def _next(self, action: list[str] | np.ndarray | None) -> Chunk:
        if self._closed or self._session.finished:
            self.close()
            raise StopIteration
        if action is not None and not self._session.planned:  # a chunk that a fault cut short keeps its action
            self._move(action_move(action, self._session.made))
        chunk = self._engine.next_chunk(self._session)
        assert self._engine.run is not None
        facts = early_facts(chunk.row, self._engine.run, chunk.earlier_cache_write_ms)
        ledger = vars(chunk.row)  # the row itself, which its commit then completes
        ledger.update(mfu=facts["mfu"], flops=facts["flops"])
        return Chunk(chunk.row.chunk, chunk.frames, ledger, chunk.poses)

    def _hold(self, keys: str) -> None:
        self._move(controls.hold(keys))

    def _move(self, move: controls.Move) -> None:
        self._session.controls.push(controls.Event("", self._session.clock(), move))

    def _save_walk(self, path: Path, latents: bool) -> None:
        save_walk(path, self._session.walk, latents)


class Engine:
    """Runs a model on rank processes, which start with the first request. `options` are the command line's flags."""

    def __init__(self, model: str | PathLike = "demo", **options: Any) -> None:
        self._engine = LocalEngine(EngineConfig.checked(model=str(model), **options))

    def stream(
        self, prompt: str | None = None, image: ImageLike | None = None, *, fps: int = DEFAULT_FPS, **shot: Unpack[Shot]
    ) -> Stream:
        """Endless, unless `frames`, `actions` or `trajectory` gives it a length."""
        return self._open(prompt, image, shot, fps, endless=True)

    def generate(
        self, prompt: str | None = None, image: ImageLike | None = None, *, fps: int = DEFAULT_FPS, **shot: Unpack[Shot]
    ) -> Frames:
        """A whole clip, as uint8 (T, H, W, 3)."""
        with closing(self._open(prompt, image, shot, fps, endless=False)) as stream:
            frames = np.concatenate([chunk.frames for chunk in stream]).view(Frames)
        frames.fps, frames.seed, frames.prompts = fps, stream.seed, stream.prompts
        return frames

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

    def _open(self, prompt: str | None, image: ImageLike | None, shot: Shot, fps: int, endless: bool) -> EngineStream:
        request = to_request(self._engine.spec, self._engine.largest, prompt, image, shot, endless, fps)
        for warning in request.warnings:
            warnings.warn(warning, stacklevel=3)
        return EngineStream(self._engine, Session(request), fps)
