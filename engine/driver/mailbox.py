"""A session's input. Any thread may post to it, and the manager's thread samples it once for each chunk."""

import threading
from typing import Any

import numpy as np

from worldreel.engine.inputs.controls import Controls, Event, Sample


class Mailbox:
    def __init__(self, controls: Controls, begun: bool) -> None:
        self.lock = threading.RLock()  # hold it to change something that a posted move reads
        self._controls = controls
        self.begun = begun  # the first chunk has its inputs
        self.for_second_chunk: Event | None = None  # an event that the first chunk must not take

    @property
    def waiting(self) -> int:
        """Events that no chunk has taken yet."""
        return self._controls.waiting

    def put(self, event: Event) -> None:
        with self.lock:
            self._controls.push(event)

    def release_keys(self, now_s: float) -> None:
        with self.lock:
            self._controls.release(now_s)

    def saved(self) -> dict[str, Any]:
        with self.lock:
            return self._controls.saved()

    def restore(self, saved: dict[str, Any], pose: np.ndarray) -> None:
        with self.lock:
            self._controls.restore(saved, pose)

    def sample(self, now_s: float) -> Sample:
        with self.lock:
            sample = self._controls.sample(now_s)
            if self.for_second_chunk is not None:
                self._controls.push(self.for_second_chunk)
            self.begun, self.for_second_chunk = True, None
            return sample
