"""Ranks and a ledger for programs that need no server. Its sessions take turns in the slots that there are."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.driver import Driver
from worldreel.engine.driver.session import MadeChunk, Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import GenerationError
from worldreel.engine.ledger.rows import Run
from worldreel.engine.ledger.store import Ledger

log = logging.getLogger("worldreel")


class LocalEngine:
    """The ranks start with the first chunk, so that a bad request fails before the model is loaded."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config if config.max_streams else config.model_copy(update={"max_streams": 1})
        self.largest = config.largest
        self.spec = find_model(config)
        if self.spec.description:
            log.warning("%s: %s", self.spec.name, self.spec.description)
        self.ledger = Ledger(config.home, config.ledger_rows)
        self.run: Run | None = None
        self._ranks: Ranks | None = None
        self._driver: Driver | None = None
        self._closed = False
        self._lock = threading.RLock()

    def start(self) -> Driver:
        with self._in_step():
            if self._closed:
                raise GenerationError("the engine was closed")
            if self._driver is None:
                self._ranks = Ranks(self.config, self.spec)
                self._ranks.spawn()
                self.run = Run(self.config, self.spec, self._ranks.load())
                self.ledger.add_run(self.run)
                self._driver = Driver(self._ranks, self.run, self.ledger)
            return self._driver

    def next_chunk(self, session: Session, on_restore: Callable[[float], object] = lambda share: None) -> MadeChunk:
        """Its row is completed and stored by whatever this engine is asked next."""
        with self._in_step():
            driver, chunk = self.start(), None
            self.seat(session, evict=True)
            while chunk is None:
                driver.finish()
                if (share := driver.restore_progress(session)) is not None:
                    on_restore(share)
                while not driver.begin(session):
                    driver.ranks.watch(wait_ms=100)
                chunk = driver.make(session)
        chunk.check()
        session.delivered(chunk.row)
        return chunk

    def stream(self, session: Session) -> Iterator[MadeChunk]:
        try:
            while not session.finished:
                yield self.next_chunk(session)
        finally:
            self.release(session)

    def seat(self, session: Session, evict: bool) -> None:
        """Give a session a free slot, or with `evict` that of the one used longest ago, which is parked."""
        with self._in_step():
            if (driver := self._driver) is None:
                return
            if session in driver.held:
                driver.held[session] = driver.held.pop(session)
                return
            taken = [held.slot for held in driver.held.values()]
            free = [slot for slot in range(driver.run.ready.slots) if slot not in taken]
            if free or evict:
                driver.open(session, (free or taken)[0])

    def finish(self) -> None:
        """Complete the latest chunk's row."""
        with self._in_step():
            if self._driver is not None:
                self._driver.finish()

    def release(self, session: Session) -> None:
        with self._in_step():
            self.finish()
            if self._driver is not None:
                self._driver.close(session)

    def close(self) -> None:
        with self._lock:
            try:
                self.finish()
            finally:
                self._closed = True
                self._drop_ranks()
                self.ledger.close()

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After a fault or Ctrl-C the ranks' replies are out of step. New ones restore each session from its walk."""
        with self._lock:
            try:
                yield
            except BaseException:
                self._drop_ranks()
                raise

    def _drop_ranks(self) -> None:
        if self._ranks is not None:
            self._ranks.stop()
        self._ranks = self._driver = None
