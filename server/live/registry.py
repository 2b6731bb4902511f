"""The live streams that exist, and the tokens by which dropped ones are resumed."""

import asyncio
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from worldreel.engine.driver.session import Session
from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.live.connection import Connection
from worldreel.server.live.stream import LiveStream, Manner
from worldreel.server.schedule.admission import Admission

MAX_ENDED = 8  # ended streams hold frames but no slot, so they need a bound of their own
MAX_ENDED_RESUMES = 3  # or a client could keep those frames here for ever
REMEMBERED_EVENT_IDS = 10_000


@dataclass(eq=False)
class Entry:
    stream: LiveStream
    token: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    expiry: asyncio.TimerHandle | None = None
    ended_resumes: int = 0
    event_ids: OrderedDict[str, None] = field(default_factory=OrderedDict)

    def remember(self, event_id: str) -> None:
        self.event_ids[event_id] = None
        if len(self.event_ids) > REMEMBERED_EVENT_IDS:
            self.event_ids.popitem(last=False)

    def opens_to(self, token: str) -> bool:
        allowed = self.stream.manner.resumable and self.ended_resumes < MAX_ENDED_RESUMES
        return allowed and secrets.compare_digest(self.token.encode(), token.encode(errors="replace"))


class Registry:
    def __init__(self, resume_window_s: float, admission: Admission) -> None:
        self._window_s, self._admission = resume_window_s, admission
        self._entries: list[Entry] = []

    @property
    def watched(self) -> int:
        return sum(entry.stream.viewer is not None for entry in self._entries)

    def add(self, stream: LiveStream, viewer: Connection) -> Entry:
        self._entries.append(Entry(stream))
        stream.attach(viewer)
        return self._entries[-1]

    def check_room(self, replaces: str | None = None) -> bool:
        """Says whether a new stream would take the slot of the one that it replaces."""
        old = self._opened_by(replaces)
        inherits = old is not None and old.stream.seat.place in self._admission.running
        if not inherits or self._admission.draining:
            self._admission.check_room()
        return inherits

    def start(
        self, parts: Any, session: Session, manner: Manner, viewer: Connection, replaces: str | None = None
    ) -> Entry:
        session.id += parts[0].id_suffix
        entry = self.add(
            LiveStream(parts[0], parts[1], parts[2], parts[3], session, manner, self.check_room(replaces)), viewer
        )
        if (old := self._opened_by(replaces)) is not None:
            self._send_away(old.stream)
            self._remove(old)
        return entry

    def find(self, token: str) -> Entry:
        if (entry := self._opened_by(token)) is None:
            message = "resume_token: no stream has this token; it may have expired"
            raise Refusal(404, "resume_failed", message, "resume_token")
        return entry

    def resume(self, entry: Entry, viewer: Connection, next_frame: int, keep_token: bool) -> None:
        """Also takes a stream over from a connection that has died unnoticed."""
        self._send_away(entry.stream)
        entry.stream.attach(viewer, next_frame)
        if entry.expiry is not None:
            entry.expiry.cancel()
        if not keep_token:
            entry.token = secrets.token_urlsafe(32)
        entry.ended_resumes += entry.stream.ended

    def viewer_left(self, entry: Entry, viewer: Connection, for_good: bool) -> None:
        stream = entry.stream
        if stream.viewer is not viewer:
            return
        stream.park()
        begun = stream.seat.place.granted.is_set()
        if for_good or not stream.manner.resumable or not begun or self._admission.draining:
            return self._remove(entry)
        entry.expiry = asyncio.get_running_loop().call_later(self._window_s, self._remove, entry)
        ended = [other for other in self._entries if other.stream.ended and other.stream.viewer is None]
        for other in ended[:-MAX_ENDED]:
            self._remove(other)

    def shut_down(self, everything: bool) -> None:
        """End the streams that cannot finish, or all of them."""
        for stream in [entry.stream for entry in self._entries]:
            finishing = stream.session.chunks and stream.viewer is not None and stream.seat.place.granted.is_set()
            if everything or not finishing:
                stream.end(shutting_down())

    def _opened_by(self, token: str | None) -> Entry | None:
        return next((entry for entry in self._entries if token is not None and entry.opens_to(token)), None)

    def _send_away(self, stream: LiveStream) -> None:
        if stream.viewer is not None:
            stream.viewer.replaced.set()
            stream.park()

    def _remove(self, entry: Entry) -> None:
        if entry.expiry is not None:
            entry.expiry.cancel()
        entry.stream.end()
        entry.stream.outbox.clear()
        self._entries.remove(entry)
