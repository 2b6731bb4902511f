"""One clip from the command line to its file."""

import logging
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress, track

from worldreel.arguments import Keywords, to_request
from worldreel.client import Client
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.walk_file import save_walk
from worldreel.server.video.outputs import open_writer, writer_for

log = logging.getLogger("worldreel")


@dataclass(frozen=True)
class ClipToSave:
    keywords: Keywords
    fps: int
    out: Path
    walk_out: Path | None

    def __post_init__(self) -> None:
        writer_for(self.out, self.fps)
        if self.walk_out and (self.walk_out.is_dir() or self.walk_out.resolve() == self.out.resolve()):
            raise InputError(f"must be a file of its own, not {self.walk_out}", "save_walk")

    def make_here(self, config: EngineConfig) -> None:
        with closing(LocalEngine(config)) as engine:
            request = to_request(engine.spec, engine.largest, self.keywords, endless=False)
            for warning in request.warnings:
                log.warning("%s", warning)
            self._make_folders()
            session, interrupted = Session(request), False
            # Ctrl-C reaches only the main thread, so it cannot stop this one in the middle of a frame.
            with open_writer(self.out, request.size, self.fps) as writer, ThreadPoolExecutor(1) as thread:
                engine.start()
                try:
                    for chunk in track(engine.stream(session), "Generating", session.chunks, console=_console()):
                        started = session.clock()
                        thread.submit(writer.write, chunk.frames()).result()
                        chunk.entry.update(encode_ms=1000 * (session.clock() - started))
                except KeyboardInterrupt:
                    thread.shutdown()
                    if not (interrupted := writer.frames > 0):
                        raise
        if self.walk_out:
            session.walk.end_at(writer.frames)
            save_walk(self.walk_out, session.walk.cut(replace(request, frames=writer.frames).chunks))
        if interrupted:
            log.warning("Interrupted. The first %d of %d frames are kept.", writer.frames, request.frames)
        self._report(writer.frames, request.size, request.seed, request.report()["prompts"])
        if interrupted:
            raise KeyboardInterrupt

    def make_there(self, url: str, api_key: str | None) -> None:
        self._make_folders()
        with Client(url, api_key) as client, Progress(console=_console()) as progress, warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: log.warning("%s", message)  # type: ignore[assignment, misc]
            task = progress.add_task("Generating")

            def show(percent: int) -> None:
                progress.update(task, completed=percent)

            clip = client._clip(self.keywords, show, self.walk_out)
        clip.save(self.out)
        self._report(clip.num_frames, clip.size, clip.seed, clip.prompts)

    def _make_folders(self) -> None:
        """Now, so that a bad one shows before the clip is made."""
        for file in filter(None, (self.out, self.walk_out)):
            file.parent.mkdir(parents=True, exist_ok=True)

    def _report(self, frames: int, size: tuple[int, int], seed: int, prompts: Iterable[dict[str, Any]]) -> None:
        print(f"{self.out}: {frames} frames of {size[0]}x{size[1]}, seed {seed}")
        for timed in prompts:
            if timed["frame"] < frames:
                print(f"{timed['prompt']!r} from frame {timed['frame']} ({timed['frame'] / self.fps:.2f}s)")


def _console() -> Console:
    return Console(stderr=True)
