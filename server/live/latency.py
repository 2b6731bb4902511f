"""Key-to-picture time: where an event's time goes, from its arrival until the viewer shows its first frame."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from worldreel.engine.driver.session import Part
from worldreel.engine.ledger.rows import Row
from worldreel.engine.shapes import video_frames
from worldreel.server.schedule.metrics import Metrics

SERVER_PARTS = ("wait_ms", "denoise_ms", "decode_ms", "encode_ms")
WATCHED = 1024  # a viewer need not report its playhead


def events_in(parts: Sequence[Part]) -> list[dict[str, Any]]:
    """The ledger's entries for the events that first show in these latent frames, which leave together."""
    last = parts[-1]
    frames = range(parts[0].first_frame, last.first_frame + len(last.frames))
    return [
        {
            "event_id": event.id,
            "received_s": event.received_s,
            "first_frame": video_frames(latent_frame),
            "wait_ms": 1000 * (last.sampled_s - event.received_s),
            "denoise_ms": 1000 * (last.denoised_s - last.sampled_s),
            "decode_ms": 1000 * (last.decoded_s - last.denoised_s),
            "encode_ms": None,
            "display_ms": None,
        }
        for event, latent_frame in last.sample.started
        if video_frames(latent_frame) in frames
    ]


class Unshown:
    """The events and chunks that a viewer has been sent, until its playhead passes them."""

    def __init__(self, fps: int, metrics: Metrics, store: Callable[[Row], None]) -> None:
        self._fps, self._metrics, self._store = fps, metrics, store
        self._first_ready_s = math.inf
        self._events: deque[dict[str, Any]] = deque(maxlen=WATCHED)
        self._rows: deque[tuple[Row, float]] = deque(maxlen=WATCHED // 4)

    def add_events(self, events: list[dict[str, Any]], ready_s: float, now_s: float) -> None:
        """Call for every message. An event from before the first would measure the queue, and is left out."""
        self._first_ready_s = min(self._first_ready_s, ready_s)
        for event in events:
            if event["received_s"] > self._first_ready_s:
                self._metrics.key_to_frame.labels("sent").observe(now_s - event["received_s"])
                self._events.append(event)

    def add_row(self, row: Row, ready_s: float) -> None:
        """`ready_s` is when its first frame left."""
        self._rows.append((row, ready_s))

    def played(self, position_s: float, now_s: float) -> None:
        """A report crosses the same line as a key, so the time between their arrivals is what the viewer waited."""
        frame = position_s * self._fps
        began_s = now_s - position_s  # reports are sparse, so look back from this one
        while self._events and frame > self._events[0]["first_frame"]:
            event = self._events.popleft()
            server_ms = sum(event[part] for part in SERVER_PARTS)
            total_ms = max(server_ms, 1000 * (began_s + event["first_frame"] / self._fps - event["received_s"]))
            event["display_ms"] = total_ms - server_ms
            self._metrics.key_to_frame.labels("displayed").observe(total_ms / 1000)
        while self._rows and frame > _last_awaited(self._rows[0][0]):
            row, ready_s = self._rows.popleft()
            row.displayed_s = max(began_s + row.first_frame / self._fps, ready_s)
            self._store(row)


def _last_awaited(row: Row) -> int:
    return max([row.first_frame, *(event["first_frame"] for event in row.events)])
