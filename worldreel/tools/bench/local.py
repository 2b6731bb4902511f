"""Measuring one stream on ranks of our own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from worldreel.engine.driver.local import LocalEngine, Reader
from worldreel.engine.driver.session import Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.inputs.controls import Event, key_script
from worldreel.engine.inputs.request import make_request
from worldreel.engine.link.messages import Done, Profile
from worldreel.engine.shapes import Size
from worldreel.tools.bench import workload
from worldreel.tools.bench.receipt import MEASURED, TRACED, WARM_UP, Rows
from worldreel.tools.bench.trace import read_trace

TRACED_CHUNKS = 2
PROFILER_PATIENCE_S = 300


class LocalBench:
    """Each method makes the stream's next chunks and returns their rows."""

    def __init__(self, engine: LocalEngine, size: Size, seed: int, encode: Callable[[np.ndarray], object]) -> None:
        self.engine, self.encode, spec = engine, encode, engine.spec
        image = workload.picture(size) if spec.dit.takes_image else None
        request = make_request(
            spec, engine.largest, prompt=workload.PROMPT, image=image, size=size, seed=seed, endless=True
        )
        self.run, self.session = engine.start(), Session(request)
        self._reader = Reader(engine, self.session)

    def warm_up(self, held: bool) -> Rows:
        """Up to the first steady chunk. The first row also holds what came before it."""
        rows = self.chunks(self.engine.spec.preset.first_steady_chunk, held, WARM_UP)
        rows[0] |= {"load_s": self.run.ready.load_s, "compile_s": self.run.ready.warm_up_s}
        return rows

    def chunks(self, count: int, held: bool, phase: str = MEASURED) -> Rows:
        return [self._chunk(held) | {"phase": phase} for _ in range(count)]

    def trace(self, held: bool, folder: Path) -> Rows:
        """The profiler slows the host, so these chunks count towards no other figure."""
        folder.mkdir(parents=True, exist_ok=True)
        self._profile(None)
        rows = self.chunks(TRACED_CHUNKS, held, TRACED)
        self._profile(folder.absolute())
        by_rank = [read_trace(folder / f"rank{rank}.json") for rank in range(self.engine.config.ranks)]
        return [row | {"trace": list(ranks)} for row, *ranks in zip(rows, *by_rank, strict=True)]

    def _profile(self, write_to: Path | None) -> None:
        def profile(ranks: Ranks) -> None:
            ranks.send(Profile(write_to=write_to))
            ranks.from_all(Done, PROFILER_PATIENCE_S)

        self.engine.with_ranks(profile)

    def _chunk(self, held: bool) -> dict[str, Any]:
        session, frames = self.session, self.session.chunk_frames
        if self.engine.spec.dit.input != "none":
            entries = [workload.keys(session.made * frames + frame, held) for frame in range(frames)]
            session.mailbox.put(Event("", session.clock(), key_script(entries)))
        chunk = self._reader.next_chunk()
        assert chunk is not None  # the stream is endless
        started = session.clock()
        self.encode(chunk.frames())  # while the ranks commit
        chunk.entry.update(encode_ms=1000 * (session.clock() - started))
        self.engine.finish()
        return vars(chunk.entry.row)
