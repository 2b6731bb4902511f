"""The live streams that exist, and the tokens by which dropped ones are resumed."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any

from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.live.connection import Connection
from worldreel.server.live.stream import LiveStream
from worldreel.server.schedule.admission import Admission

MAX_ENDED = 8  # ended streams hold frames but no slot, so they need a bound of their own
MAX_ENDED_RESUMES = 3  # or a client could keep those frames here for ever


@dataclass(eq=False)
class Entry:
    stream: LiveStream
    details: Any = None  # what the protocol needs in order to carry on
    token: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    expiry: asyncio.TimerHandle | None = None
    ended_resumes: int = 0

    def opens_to(self, token: str) -> bool:
        allowed = self.stream.resumable and self.ended_resumes < MAX_ENDED_RESUMES
        return allowed and secrets.compare_digest(self.token.encode(), token.encode(errors="replace"))


class Registry:
    def __init__(self, resume_window_s: float, admission: Admission) -> None:
        self._window_s, self._admission = resume_window_s, admission
        self._entries: list[Entry] = []

    @property
    def watched(self) -> int:
        return sum(entry.stream.viewer is not None for entry in self._entries)

    def add(self, stream: LiveStream, viewer: Connection, details: Any = None) -> Entry:
        self._entries.append(Entry(stream, details))
        stream.attach(viewer)
        return self._entries[-1]

    def resume(self, token: str, viewer: Connection, next_index: int) -> Entry:
        """Also takes a stream over from a connection that has died unnoticed."""
        for entry in self._entries:
            if entry.opens_to(token):
                previous = entry.stream.viewer
                entry.stream.attach(viewer, next_index)
                if previous is not None:
                    previous.replaced.set()
                    entry.stream.session.controls.release(entry.stream.session.clock())
                if entry.expiry is not None:
                    entry.expiry.cancel()
                entry.token = secrets.token_urlsafe(32)
                entry.ended_resumes += entry.stream.ended
                return entry
        raise Refusal(
            404, "resume_failed", "resume_token: no stream has this token; it may have expired", "resume_token"
        )

    def viewer_left(self, entry: Entry, viewer: Connection, for_good: bool) -> None:
        stream = entry.stream
        if stream.viewer is not viewer:
            return
        stream.park()
        begun = stream.seat.place.granted.is_set()
        if for_good or not stream.resumable or not begun or self._admission.draining:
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

    def _remove(self, entry: Entry) -> None:
        if entry.expiry is not None:
            entry.expiry.cancel()
        entry.stream.stop()
        self._entries.remove(entry)
