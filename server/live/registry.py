"""The live streams that exist, and the tokens by which they are resumed after a drop or a restart."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from pydantic import ValidationError

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.server.config import ServerConfig
from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.live.connection import Connection
from worldreel.server.live.notes import Notes, digest
from worldreel.server.live.stream import LiveStream, Manner
from worldreel.server.schedule.admission import Admission
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.scheduler import Scheduler
from worldreel.server.walks.store import Walks

log = logging.getLogger("worldreel.live")

MAX_ENDED = 8  # ended streams hold frames but no slot, so they need a bound of their own
MAX_ENDED_RESUMES = 3  # or a client could keep those frames here for ever
REMEMBERED_EVENT_IDS = 10_000


@dataclass(eq=False)
class Entry:
    stream: LiveStream
    notes: Notes | None  # of a resumable stream
    token: str = ""  # empty until its viewer is about to be told
    expiry: asyncio.TimerHandle | None = None
    ended_resumes: int = 0
    event_ids: OrderedDict[str, None] = field(default_factory=OrderedDict)

    @property
    def outlives_server(self) -> bool:
        return bool(self.token) and self.stream.error is not None and self.stream.error.code == "shutting_down"

    def remember(self, event_id: str) -> None:
        self.event_ids[event_id] = None
        if len(self.event_ids) > REMEMBERED_EVENT_IDS:
            self.event_ids.popitem(last=False)

    def opens_to(self, token: str) -> bool:
        return bool(self.token) and self.ended_resumes < MAX_ENDED_RESUMES and digest(self.token) == digest(token)


class Registry:
    def __init__(
        self,
        config: ServerConfig,
        spec: ModelSpec,
        admission: Admission,
        scheduler: Scheduler,
        metrics: Metrics,
        walks: Walks,
    ) -> None:
        self._config, self._spec, self._admission, self._walks = config, spec, admission, walks
        self._scheduler, self._metrics = scheduler, metrics
        self._entries: list[Entry] = []
        self._left_over: dict[str, tuple[str, Notes]] = {}  # an earlier server's streams, by their token's digest
        self._reviving = asyncio.Lock()

    @property
    def watched(self) -> int:
        return sum(entry.stream.viewer is not None for entry in self._entries)

    def recover(self) -> None:
        """Streams that an earlier server left take no slot until their viewers come back."""
        for name, fields in self._walks.left_over().items():
            try:
                notes = Notes.model_validate(fields)
                self._left_over[notes.token_digest] = name, notes
            except ValidationError:
                log.warning("%s cannot be resumed: it was stored by another version", name)
        asyncio.get_running_loop().call_later(self._config.restart_window, self._left_over.clear)

    def check_room(self, replaces: str | None = None) -> bool:
        """Says whether a new stream would take the slot of the one that it replaces."""
        old = self._opened_by(replaces)
        inherits = old is not None and old.stream.seat.place in self._admission.running
        if not inherits or self._admission.draining:
            self._admission.check_room()
        return inherits

    async def start(self, session: Session, manner: Manner, viewer: Connection, replaces: str | None = None) -> Entry:
        notes = await asyncio.to_thread(Notes.of, session.request, manner) if manner.resumable else None
        session.id += self._config.id_suffix
        entry = self._enter(session, manner, notes, ahead=self.check_room(replaces))
        entry.stream.attach(viewer)
        if (old := self._opened_by(replaces)) is not None:
            self._send_away(old.stream)
            self._remove(old)
        elif replaces is not None:
            self._left_over.pop(digest(replaces), None)
        return entry

    async def resume(self, token: str, viewer: Connection, next_frame: Callable[[int, int], int]) -> Entry:
        """Also takes a stream over from a connection that has died unnoticed.

        `next_frame` is given a chunk's latent frames and the video frames that exist, and says where to go on.
        """
        if digest(token) in self._left_over:
            async with self._reviving:
                await self._revive(token, next_frame)
        if (entry := self._opened_by(token)) is None:
            if self._admission.draining:  # the next server may know it
                raise shutting_down()
            raise _resume_failed("no stream has this token; it may have expired")
        stream = entry.stream
        frame = next_frame(stream.session.chunk_frames, max(stream.outbox.end_frame, stream.session.walk.frames))
        self._send_away(stream)
        stream.attach(viewer, frame)
        if entry.expiry is not None:
            entry.expiry.cancel()
        entry.ended_resumes += stream.ended
        return entry

    async def issue_token(self, entry: Entry) -> None:
        """Replace a resumable stream's token. Once this returns, it would work after a restart too."""
        if entry.notes is not None:
            entry.token = secrets.token_urlsafe(32)
            entry.notes.token_digest = digest(entry.token)
            self._keep(entry)
            await self._walks.written(entry.stream.session)

    def steered(self, entry: Entry) -> None:
        if entry.notes is not None and not entry.notes.steered:
            entry.notes.steered = True
            self._keep(entry)

    def viewer_left(self, entry: Entry, viewer: Connection, for_good: bool) -> None:
        stream = entry.stream
        if stream.viewer is not viewer:
            return
        stream.park()
        if self._admission.draining:
            return self._remove(entry, entry.outlives_server or (not for_good and bool(entry.token)))
        if for_good or not entry.token:
            return self._remove(entry)
        self._expire_later(entry)
        ended = [other for other in self._entries if other.stream.ended and other.stream.viewer is None]
        for other in ended[:-MAX_ENDED]:
            self._remove(other)

    def shut_down(self, everything: bool) -> None:
        """End the streams that cannot finish, or all of them."""
        for entry in list(self._entries):
            stream = entry.stream
            finishing = stream.session.chunks and stream.viewer is not None and stream.seat.place.granted.is_set()
            if everything or not finishing:
                stream.end(shutting_down())
            if stream.viewer is None:
                self._remove(entry, for_restart=True)

    def _enter(self, session: Session, manner: Manner, notes: Notes | None, ahead: bool) -> Entry:
        stream = LiveStream(self._config, self._admission, self._scheduler, self._metrics, session, manner, ahead)
        self._entries.append(Entry(stream, notes))
        self._walks.keep(session)
        return self._entries[-1]

    async def _revive(self, token: str, next_frame: Callable[[int, int], int]) -> None:
        if (found := self._left_over.get(digest(token))) is None:  # another connection has just done it
            return
        name, notes = found
        try:
            walk = await self._walks.get(name)
            walk.check_fits(self._spec, self._config.largest)
        except (InputError, Refusal) as error:
            raise error if isinstance(error, Refusal) and error.status == 429 else _resume_failed(str(error)) from None
        walk.end_at(notes.frames)
        frame = next_frame(walk.origin.preset.chunk_frames, walk.frames)
        session = await asyncio.to_thread(notes.session, name, self._spec, walk, frame)
        self._admission.check_room()
        self._left_over.pop(digest(token), None)
        entry = self._enter(session, notes.manner, notes, ahead=True)
        entry.token = token
        self._keep(entry)
        self._expire_later(entry)

    def _keep(self, entry: Entry) -> None:
        if entry.notes is not None and entry.token and entry in self._entries:
            self._walks.keep(entry.stream.session, entry.notes.model_dump(mode="json"))

    def _opened_by(self, token: str | None) -> Entry | None:
        return next((entry for entry in self._entries if token is not None and entry.opens_to(token)), None)

    def _send_away(self, stream: LiveStream) -> None:
        if stream.viewer is not None:
            stream.viewer.replaced.set()
            stream.park()

    def _expire_later(self, entry: Entry) -> None:
        entry.expiry = asyncio.get_running_loop().call_later(self._config.resume_window, self._remove, entry)

    def _remove(self, entry: Entry, for_restart: bool = False) -> None:
        if entry.expiry is not None:
            entry.expiry.cancel()
        entry.stream.end()
        entry.stream.outbox.clear()
        self._entries.remove(entry)
        self._walks.end(entry.stream.session, resumable=for_restart)


def _resume_failed(reason: str) -> Refusal:
    return Refusal(404, "resume_failed", f"resume_token: {reason}", "resume_token")
