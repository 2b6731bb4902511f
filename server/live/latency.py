"""Where the time between a key and its picture goes, for the ledger and the metrics."""

import math
from collections import deque
from typing import Any, NamedTuple

from worldreel.engine.driver.session import Session
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.server.live.packets import Packet
from worldreel.server.schedule.metrics import Metrics

SERVER_TIMES = ("wait_ms", "denoise_ms", "decode_ms", "encode_ms")
MAX_AWAITED = 1024  # a viewer need not report its playhead


class SentChunk(NamedTuple):
    entry: LedgerEntry
    events: list[dict[str, Any]]
    ready_s: float  # when its first frame left

    @property
    def last_awaited_frame(self) -> int:
        return max([self.entry.row.first_frame, *(event["first_frame"] for event in self.events)])


class LatencyMeter:
    """Follows each packet from its encoding until the viewer's playhead passes it. A resent one counts once."""

    def __init__(self, session: Session, fps: int, metrics: Metrics) -> None:
        self._session, self._fps, self._metrics = session, fps, metrics
        self._first_ready_s = math.inf
        self._events: deque[dict[str, Any]] = deque(maxlen=MAX_AWAITED)
        self._chunks: deque[SentChunk] = deque(maxlen=MAX_AWAITED // 4)

    def encoded(self, packet: Packet, started_s: float) -> None:
        packet.encoded_s = self._session.clock()
        packet.encode_ms = 1000 * (packet.encoded_s - started_s)
        for event in packet.events:
            event["encode_ms"] = 1000 * (packet.encoded_s - packet.parts[-1].decoded_s)
        if packet.chunk is not None:
            encode_ms = sum(each.encode_ms for each in packet.with_earlier)
            packet.chunk.entry.update(encode_ms=encode_ms, events=_copied(packet.chunk_events))

    def sent(self, packet: Packet) -> None:
        now_s = self._session.clock()
        self._first_ready_s = min(self._first_ready_s, packet.encoded_s)
        for event in packet.events:
            if event["received_s"] > self._first_ready_s:  # an earlier event's wait would include the queue
                self._metrics.key_to_frame.labels("sent").observe(now_s - event["received_s"])
                self._events.append(event)
        if packet.chunk is not None:
            entry = packet.chunk.entry
            self._chunks.append(SentChunk(entry, packet.chunk_events, packet.with_earlier[0].encoded_s))
            self._metrics.observe_delivery(self._session.delivered(entry), "stream")

    def played(self, position_s: float) -> None:
        """A report crosses the same line as a key, so the time between their arrivals is what the viewer waited."""
        frame = position_s * self._fps
        began_s = self._session.clock() - position_s  # reports are sparse, so look back from this one
        while self._events and frame > self._events[0]["first_frame"]:
            event = self._events.popleft()
            server_ms = sum(event[name] for name in SERVER_TIMES)
            shown_s = began_s + event["first_frame"] / self._fps
            total_ms = max(server_ms, 1000 * (shown_s - event["received_s"]))
            event["display_ms"] = total_ms - server_ms
            self._metrics.key_to_frame.labels("displayed").observe(total_ms / 1000)
        while self._chunks and frame > self._chunks[0].last_awaited_frame:
            entry, events, ready_s = self._chunks.popleft()
            entry.update(displayed_s=max(began_s + entry.row.first_frame / self._fps, ready_s), events=_copied(events))


def _copied(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A row never changes, while these go on being filled in."""
    return [dict(event) for event in events]
