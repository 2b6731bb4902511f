"""The manager for programs that need no server, and would rather wait for each chunk than subscribe."""

import logging
import math
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TypeVar

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.events import ChunkMade, RanksLost, SessionEvent, State, StateChanged
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.ledger.rows import Run
from worldreel.engine.ledger.store import Ledger

log = logging.getLogger("worldreel")
T = TypeVar("T")


class LocalEngine:
    """The ranks start with the first chunk, so that a bad request fails before the model is loaded."""

    def __init__(self, config: EngineConfig) -> None:
        config = config if config.max_streams else config.model_copy(update={"max_streams": 1})
        self.largest = config.largest
        self.spec = find_model(config)
        if self.spec.description:
            log.warning("%s: %s", self.spec.name, self.spec.description)
        self.ledger = Ledger(config.home, config.ledger_rows)
        self.manager = Manager(config, self.spec, self.ledger, on_demand=True)
        self.latest_entry: LedgerEntry | None = None
        weakref.finalize(self, self.manager.stop)  # a forgotten engine must not keep its ranks

    @property
    def config(self) -> EngineConfig:
        return self.manager.config

    def start(self) -> Run:
        """Wait until the ranks are ready."""
        self.with_ranks(lambda ranks: None)
        assert self.manager.run is not None
        return self.manager.run

    def with_ranks(self, job: Callable[[Ranks], T]) -> T:
        self.manager.start()
        return self.manager.with_ranks(job).result()

    def stream(self, session: Session) -> Iterator[ChunkMade]:
        with closing(Reader(self, session)) as reader:
            while chunk := reader.next_chunk():
                yield chunk

    def finish(self) -> None:
        """Wait until the latest chunk's row is complete."""
        if self.latest_entry is not None:
            self.latest_entry.committed.result()

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self.manager.stop()
            self.manager.stopped.result()
            self.ledger.close()


class Reader:
    """The subscriber that sets a session's pace: each call asks for one chunk, and waits for it."""

    def __init__(self, engine: LocalEngine, session: Session, take_free_slot: bool = False) -> None:
        self.engine, self.session = engine, session
        self.asked = False  # after Ctrl-C the chunk is still made, and the next call takes it
        self._lock = threading.Lock()
        inbox: queue.SimpleQueue[SessionEvent] = queue.SimpleQueue()
        self._inbox = inbox

        def subscriber(event: SessionEvent) -> None:
            if isinstance(event, ChunkMade | RanksLost) or event == StateChanged(State.ENDED):
                inbox.put(event)

        # All of an engine's sessions are one group, so each takes a slot from an idle one as soon as it needs it.
        parked = not (take_free_slot and engine.manager.slots.free)
        engine.manager.submit(session, subscriber, group="engine", park_after_s=math.inf, parked=parked)

    def next_chunk(self) -> ChunkMade | None:
        """None once the session has ended. After a rank fault has been raised, the next call goes on where it was."""
        manager, session = self.engine.manager, self.session
        with self._lock:
            if not self.asked:
                manager.start()
                manager.ask(session)
                self.asked = True
            over = session.state is State.ENDED and self._inbox.empty()
            event = None if over else self._inbox.get()
            self.asked = False
        if isinstance(event, ChunkMade):
            self.engine.latest_entry = event.entry
            session.delivered(event.entry)
            return event
        if isinstance(event, RanksLost):
            raise event.error
        if session.error is not None:
            raise session.error
        return None

    def close(self) -> None:
        self.engine.manager.end(self.session)
        self.engine.finish()
