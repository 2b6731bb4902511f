"""Ranks, ledger and one stream at a time, for programs that need no server."""

import logging
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.session import Chunk, Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import GenerationError
from worldreel.engine.ledger.rows import Run
from worldreel.engine.ledger.store import Ledger

log = logging.getLogger("worldreel")


class LocalEngine:
    """The ranks start with the first stream, so that a bad request fails before the model is loaded."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config if config.max_streams else config.model_copy(update={"max_streams": 1})
        self.largest = config.largest
        self.spec = find_model(config)
        if self.spec.description:
            log.warning("%s: %s", self.spec.name, self.spec.description)
        self.ledger = Ledger(config.home, config.ledger_rows)
        self.run: Run | None = None
        self._ranks: Ranks | None = None
        self._streaming = threading.Lock()

    def start(self) -> tuple[Ranks, Run]:
        if self._ranks is None or self.run is None:
            self._ranks = Ranks(self.config, self.spec)
            with self._in_step():
                self._ranks.spawn()
                self.run = Run(self.config, self.spec, self._ranks.load())
            self.ledger.add_run(self.run)
        return self._ranks, self.run

    def stream(self, session: Session) -> Generator[Chunk, None, None]:
        """A chunk's row is completed and stored when the next chunk is asked for, or the iterator is closed."""
        if not self._streaming.acquire(blocking=False):
            raise GenerationError("another stream of this engine is still open; close it first")
        try:
            ranks, run = self.start()
            session.open(ranks, slot=0)
            while not session.finished:
                if self._ranks is not ranks:
                    raise GenerationError("the engine was closed")
                with self._in_step():
                    chunk = session.make_chunk(ranks, run, session.controls.sample(session.clock()))
                try:
                    chunk.check()
                    session.delivered(chunk.row)
                    yield chunk
                finally:
                    if self._ranks is ranks:
                        with self._in_step():
                            session.finish_chunk(ranks, run, chunk)
                        self.ledger.put(chunk.row)
        finally:
            if self._ranks is not None:
                session.close(self._ranks)
            self._streaming.release()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After a fault or Ctrl-C the ranks' replies are out of step, so the next stream starts new ones."""
        try:
            yield
        except BaseException:
            self._drop_ranks()
            raise

    def close(self) -> None:
        self._drop_ranks()
        self.ledger.close()

    def _drop_ranks(self) -> None:
        if self._ranks is not None:
            self._ranks.stop()
        self._ranks = None
