"""`Engine`: generate in this program, with no server."""

import copy
import warnings
from concurrent.futures import Future
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from worldreel.arguments import ImageLike, Keywords, to_request
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.events import ChunkMade
from worldreel.engine.driver.local import LocalEngine, Reader
from worldreel.engine.driver.session import Session
from worldreel.engine.inputs import controls
from worldreel.engine.inputs.action import action_move
from worldreel.engine.inputs.prompt import read_prompt
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk_file import save_walk
from worldreel.engine.ledger.report import run_report
from worldreel.engine.ledger.rows import Row, early_facts
from worldreel.stream import Chunk, Stream
from worldreel.video import Frames


class EngineStream(Stream):
    def __init__(self, engine: LocalEngine, session: Session, is_fork: bool = False) -> None:
        self._engine, self._session, self._fps = engine, session, session.request.options.fps
        self._reader = Reader(engine, session, take_free_slot=is_fork)  # while its source's slot can still be copied
        self._closed = False
        self.prompts = tuple(session.request.report()["prompts"])
        self.seed, self.size, self.num_frames = session.request.seed, session.request.size, session.request.frames
        self._chunk_frames, self._has_camera = session.chunk_frames, engine.spec.dit.input != "none"

    def set_prompt(self, prompt: str) -> None:
        words = read_prompt(self._engine.spec, prompt)
        for warning in words.warnings:
            warnings.warn(warning, stacklevel=2)
        self._session.mailbox.put(controls.Event("", self._session.clock(), prompt=words))

    def fork(self, seed: int | None = None) -> Stream:
        session = Session(self._session.request.fork(self._session.walk.cut(), seed))
        return EngineStream(self._engine, session, is_fork=True)

    def close(self) -> None:
        self._closed = True
        self._reader.close()

    def _next(self, action: list[str] | np.ndarray | None) -> Chunk:
        if self._closed:
            raise StopIteration
        begun = self._reader.asked or self._session.planned  # a chunk that was cut short keeps its action
        if action is not None and not begun:
            self._move(action_move(action, self._session.made))
        chunk = self._reader.next_chunk()
        if chunk is None:
            raise StopIteration
        frames = chunk.frames()
        frames.flags.writeable = False
        return Chunk(chunk.index, frames, _own_copy_of_row(chunk), chunk.poses.copy(), chunk.latents)

    def _hold(self, keys: str) -> None:
        self._move(controls.hold(keys))

    def _move(self, move: controls.Move) -> None:
        self._session.mailbox.put(controls.Event("", self._session.clock(), move))

    def _save_walk(self, path: Path, latents: bool) -> None:
        save_walk(path, self._session.walk.cut(), latents)


def _own_copy_of_row(chunk: ChunkMade) -> dict[str, Any]:
    """The caller may do anything to it. The commit's figures are added when they are known."""
    row = chunk.entry.row
    facts = early_facts(row, chunk.entry.run, chunk.earlier_cache_write_ms)
    ledger = copy.deepcopy(vars(row)) | {"mfu": facts["mfu"], "flops": facts["flops"]}

    def complete(committed: Future[Row]) -> None:
        row = committed.result()
        if row.cache_write_ms is not None:
            ledger.update(copy.deepcopy({"cache_write_ms": row.cache_write_ms, "mfu": row.mfu, "ranks": row.ranks}))

    chunk.entry.committed.add_done_callback(complete)
    return ledger


class Engine:
    """Runs a model on rank processes, which start with the first request. `options` are the command line's flags."""

    def __init__(self, model: str | PathLike = "demo", **options: Any) -> None:
        self._engine = LocalEngine(EngineConfig.checked(model=str(model), **options))

    def stream(self, prompt: str | None = None, image: ImageLike | None = None, **options: Any) -> Stream:
        """Endless, unless `frames`, `actions` or `trajectory` gives it a length."""
        return self._open(self._request({"prompt": prompt, "image": image, **options}, endless=True))

    def generate(self, prompt: str | None = None, image: ImageLike | None = None, **options: Any) -> Frames:
        """A whole clip, as uint8 (T, H, W, 3)."""
        request = self._request({"prompt": prompt, "image": image, **options}, endless=False)
        with closing(self._open(request)) as stream:
            frames = np.concatenate([chunk.frames for chunk in stream]).view(Frames)
        frames.fps, frames.seed, frames.prompts = request.options.fps, stream.seed, stream.prompts
        return frames

    def ledger(self) -> dict[str, Any]:
        """The steady-state report of what this engine has made."""
        self._engine.finish()
        run = self._engine.manager.run or self._engine.start()
        return run_report(self._engine.ledger, run.describe())

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, keywords: Keywords, endless: bool) -> Request:
        request = to_request(self._engine.spec, self._engine.largest, keywords, endless)
        for warning in request.warnings:
            warnings.warn(warning, stacklevel=3)
        return request

    def _open(self, request: Request) -> EngineStream:
        return EngineStream(self._engine, Session(request))
