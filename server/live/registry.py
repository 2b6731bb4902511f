"""The live streams that this replica has, their records, and the tokens by which they are resumed anywhere."""

import asyncio
import json
import logging
import secrets
from dataclasses import dataclass
from functools import partial
from typing import Any

from worldreel.engine.driver.events import State as SessionState
from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.server import context
from worldreel.server.access.callers import API_KEY, Caller
from worldreel.server.access.limits import Limits, Newcomer, out_of_seconds
from worldreel.server.errors import Refusal, resumed_elsewhere, shutting_down
from worldreel.server.live.connection import Connection
from worldreel.server.live.options import StreamOptions
from worldreel.server.live.resume import StreamDetails, digest
from worldreel.server.live.stream import LiveStream
from worldreel.server.record import sessions
from worldreel.server.record.outage import Away, DiskFailure
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State, now
from worldreel.server.schedule.metrics import Metrics
from worldreel.server.schedule.queue import Queue, Waiter
from worldreel.server.schedule.real_time import RealTime

log = logging.getLogger("worldreel.live")

MAX_ENDED = 8  # ended streams hold frames but no slot, so they need a bound of their own
MAX_ENDED_RESUMES = 3  # or a client could keep those frames here for ever
START_S = 20  # for a new stream's start to be stored
LAST_WRITE_S = 1


@dataclass
class Entry:
    """What is kept beside a stream."""

    recorder: Recorder
    details: StreamDetails
    # Every stream has a token while it waits, with which its viewer follows it to whichever replica takes it.
    token_digest: str | None
    token: str = ""  # empty until a viewer has shown it, if the stream came from another replica
    told: bool = False  # its viewer has been given the token, so it is resumable
    visited: bool = False  # a viewer has been attached on this replica
    moved_to: str | None = None  # the replica that took it from the queue
    expiry: asyncio.TimerHandle | None = None
    ended_resumes: int = 0


class Registry:
    def __init__(
        self, manager: Manager, records: Records, queue: Queue, limits: Limits, real_time: RealTime, metrics: Metrics
    ) -> None:
        self._config, self._manager, self._records = records.config, manager, records
        self._queue, self.limits, self._real_time, self._metrics = queue, limits, real_time, metrics
        self.entries: dict[LiveStream, Entry] = {}

    @property
    def watched(self) -> int:
        return sum(stream.viewer is not None for stream in self.entries)

    def new_stream(self, session: Session, options: StreamOptions) -> LiveStream:
        return LiveStream(self._config, self._manager, self._metrics, session, options)

    def fits(self, details: StreamDetails) -> bool:
        return details.options.lockstep or self._real_time.fits(details.tokens, details.period_s)

    def find(self, token: str | None) -> LiveStream | None:
        wanted = None if token is None else digest(token)
        for stream, entry in self.entries.items():
            if wanted is not None and entry.token_digest == wanted and not entry.recorder.fenced:
                return stream
        return None

    def by_id(self, session_id: str | None) -> LiveStream | None:
        streams = (stream for stream, entry in self.entries.items() if not entry.recorder.fenced)
        return next((stream for stream in streams if stream.session.id == session_id), None)

    def set_watchers(self, stream: LiveStream, count: int) -> None:
        if count != stream.watchers and not stream.ended:
            self.entries[stream].recorder.update(watchers=count)
        stream.watchers = count

    def ration(self, stream: LiveStream, frames: int, max_seconds: float) -> None:
        """Let a stream have this many frames in all, which is what its token has left for it."""
        if stream in self.entries:
            first_frame = stream.session.frames_before(self.entries[stream].details.first_chunk)
            stream.ration(first_frame + frames, out_of_seconds(max_seconds))

    def store_slot_times(self) -> None:
        """So that `--stream-timeout` goes on counting if another replica resumes or replaces a stream."""
        for stream, entry in self.entries.items():
            if stream.slot_seconds and not stream.ended:
                entry.recorder.update(slot_seconds=stream.slot_seconds)

    async def own_token(self, caller: Caller, token: str) -> str:
        """Another user's resume token is turned into one that no stream has, and so gets the same answers."""
        if caller.role is API_KEY:
            return token
        stream = self.find(token)
        session = await self._row_of(token) if stream is None else self.entries[stream].recorder
        return token if session is not None and caller.owns(session.user) else ""

    # Starting

    async def check_room(self, replaces: str | None = None) -> int:
        """Returns the number of free places. A stream that replaces another takes its place, so it needs none."""
        old = self.find(replaces)
        if old is None or old.ended or self._manager.draining:
            try:
                return await self._queue.check_room()
            except Refusal as refusal:
                row = await self._row_of(replaces) if refusal.status == 429 else None
                if row is None or row.state not in sessions.LIVE:
                    raise
        return 0

    async def start(
        self,
        caller: Caller,
        session: Session,
        options: StreamOptions,
        viewer: Connection,
        source: str | None = None,
        replaces: str | None = None,
        movable: bool = False,
        **values: Any,
    ) -> LiveStream:
        """`source` is the id of the walk that it goes on from, and `values` are columns of its row.

        It is `movable` if its viewer can be relayed to another replica that has room sooner.
        """
        free_places = await self.check_room(replaces)
        replaced_row = None if self.find(replaces) else await self._row_of(replaces)
        session.id += self._config.id_suffix
        newcomer = Newcomer(session.id, "stream", replaces=self._live_id(self.find(replaces), replaced_row))
        frames_left = await self.limits.admit(caller, newcomer, free_places)
        if options.group and caller.user is not None:  # a group shares slots, so each user has groups of their own
            options = options.model_copy(update={"group": json.dumps([caller.user, options.group])})
        context.session_id.set(session.id)
        log.info("%s accepted: %s, %s frames", session.id, session.request.size, session.request.frames or "endless")
        details, token = StreamDetails.of(session, options), secrets.token_urlsafe(32)
        values |= {"kind": "stream", "request_id": context.request_id.get(), "movable": movable, **caller.columns}
        values |= {"details": details.model_dump(mode="json"), "token_digest": digest(token), "state": State.QUEUED}
        recorder = self._records.begin(session, waits_for_latents=False, **values)
        stream = self.new_stream(session, options)
        self.add(stream, Entry(recorder, details, digest(token), token))
        self.attach(stream, viewer, token)
        had_slot = replaced_row is not None and replaced_row.state == State.RUNNING
        if replaced_row is not None and had_slot:
            stream.earlier_slot_s = replaced_row.slot_seconds
            recorder.update(slot_seconds=stream.earlier_slot_s)
        if frames_left is not None and caller.token is not None and caller.token.max_seconds is not None:
            self.ration(stream, frames_left, caller.token.max_seconds)
        replaced = self.find(replaces)
        if replaced is not None and values.get("channel") and replaced.session.request.size == session.request.size:
            stream.latest_frame = replaced.latest_frame  # watchers see it while the world is restored
        self._find_slot(stream, source, replaced, ahead=had_slot)
        try:
            if replaced_row is not None:
                await self._records.end(replaced_row.id, self._config.walk_ttl)
            if options.resumable or self._config.database or self._config.store:
                await recorder.started(START_S)
        except DiskFailure:
            pass  # a stream needs no disk. It is stored when there is room again
        except BaseException as error:
            stream.end(error if isinstance(error, Away) else None)
            self._records.abandon(recorder)
            self.remove(stream)
            raise
        return stream

    def _find_slot(self, stream: LiveStream, source: str | None, replaced: LiveStream | None, ahead: bool) -> None:
        """It takes the slot of a stream that it replaces. In lockstep, a stream and its forks share their slots."""
        sibling = next((other for other in self.entries if other.session.id == source), None)
        stream.group = stream.group or (source if sibling is None else sibling.session.group)
        if replaced is not None and replaced.session in self._manager.slots.holders:
            self._skip_queue(stream, replaced, ahead=True)
        elif sibling is not None and sibling.session.park_after_s is not None:
            self._skip_queue(stream, sibling)
        else:
            self.enqueue(stream, ahead)
        if replaced is not None:
            self._send_away(replaced)
            self.remove(replaced)

    def _skip_queue(self, stream: LiveStream, other: LiveStream, ahead: bool = False) -> None:
        """It uses the other stream's turn, so its time limit does not start afresh."""
        stream.earlier_slot_s = max(stream.earlier_slot_s, other.slot_seconds)
        self.entries[stream].recorder.update(state=State.RUNNING, movable=False, slot_seconds=stream.earlier_slot_s)
        stream.admit(ahead)

    def _live_id(self, stream: LiveStream | None, row: sessions.Row | None) -> str | None:
        """Of a stream that is here or has this row, if it still has its place."""
        if stream is not None:
            return None if stream.ended else stream.session.id
        return row.id if row is not None and row.state in sessions.LIVE else None

    def add(self, stream: LiveStream, entry: Entry) -> None:
        self.entries[stream] = entry
        stream.on_end = partial(self._ended, stream)
        entry.recorder.fence_listeners.append(partial(self._fenced, stream))
        # A chunk's inputs are stored while it is denoised, so that its frames need not wait for the database.
        stream.session.on_plan = partial(asyncio.get_running_loop().call_soon_threadsafe, entry.recorder.update)
        self._expire_later(stream)

    def enqueue(self, stream: LiveStream, ahead: bool) -> None:
        """A stream whose group is here already shares the slots of that group, and so skips the queue."""
        entry, group = self.entries[stream], stream.options.group
        for other in self.entries:
            if group and other.options.group == group and other.admitted and not other.ended:
                return self._skip_queue(stream, other)
        self._queue.enter(
            Waiter(entry.recorder, partial(self.fits, entry.details), partial(stream.admit, ahead)), ahead
        )

    async def _row_of(self, token: str | None) -> sessions.Row | None:
        return None if token is None else await self._records.database.run(sessions.find_by_token, digest(token))

    # A viewer's stay

    def attach(self, stream: LiveStream, viewer: Connection, token: str, next_frame: int = 0) -> None:
        """Also takes a stream over from a connection that has died unnoticed."""
        entry = self.entries[stream]
        self._send_away(stream)
        stream.attach(viewer, next_frame)
        if entry.expiry is not None:
            entry.expiry.cancel()
        entry.token, entry.visited = token, True
        entry.ended_resumes += stream.ended

    def may_resume(self, stream: LiveStream) -> bool:
        return self.entries[stream].ended_resumes < MAX_ENDED_RESUMES

    def was_told(self, stream: LiveStream) -> bool:
        return stream in self.entries and self.entries[stream].told

    async def token(self, stream: LiveStream, renew: bool) -> str:
        """For `video.start`. Empty unless the stream is resumable; if it is, the token now works on any replica."""
        entry = self.entries.get(stream)
        if entry is None or not stream.options.resumable:
            return ""
        if renew or not entry.told:
            entry.token = secrets.token_urlsafe(32)
            entry.token_digest, entry.told = digest(entry.token), True
            if entry.recorder.state != State.ENDED:
                entry.recorder.update(token_digest=entry.token_digest, resumable=True)
            await entry.recorder.written()
        return entry.token

    async def keep_inputs(self, stream: LiveStream, chunk: int) -> bool:
        """Says whether a chunk's frames may leave. Those of a resumable stream must be ones that can be made again."""
        entry = self.entries.get(stream)
        return entry is None or await entry.recorder.keep_inputs(chunk, wait=stream.options.resumable)

    async def keep_controls(self, stream: LiveStream) -> bool:
        """Says whether the input that a stream has accepted is as safe as the stream itself."""
        entry = self.entries.get(stream)
        return entry is None or not stream.options.resumable or await entry.recorder.keep_controls()

    async def pin(self, stream: LiveStream) -> bool:
        """Keep a waiting stream on this replica, since it is about to get input. False if it has moved already."""
        entry = self.entries.get(stream)
        if entry is not None and not stream.admitted and not stream.ended:
            entry.recorder.update(movable=False)
            await entry.recorder.written()
        return entry is None or entry.moved_to is None

    async def stop(self, stream: LiveStream) -> None:
        """End a stream at its viewer's wish, so that it stays ended whatever becomes of this replica."""
        stream.end()
        if stream in self.entries:
            recorder = self.entries[stream].recorder
            recorder.update(**self._ending(stream))
            await recorder.written()

    async def secure(self, stream: LiveStream) -> None:
        """Before its viewer is told that a stream can go on elsewhere, make that true if it can be."""
        if stream in self.entries:
            await self.entries[stream].recorder.flush(LAST_WRITE_S, through_failures=True)

    def viewer_left(self, stream: LiveStream, viewer: Connection, for_good: bool) -> bool:
        """Says whether the stream was ended by a shutdown, and can go on at another server."""
        if stream.viewer is not viewer:
            return False
        stream.detach()
        entry = self.entries[stream]
        interrupted = entry.told and stream.error is not None and stream.error.code == "shutting_down"
        outlives_server = interrupted and (entry.recorder.fenced or entry.recorder.resumable)
        may_come_back = entry.told and not for_good and not entry.recorder.fenced
        if self._manager.draining:
            self.remove(stream, for_restart=interrupted or may_come_back)
        elif may_come_back:
            self._expire_later(stream)
            ended = [other for other in self.entries if other.ended and other.viewer is None]
            for other in ended[:-MAX_ENDED]:
                self.remove(other)
        else:
            self.remove(stream)
        return outlives_server

    # Ending

    def drain(self) -> None:
        """Streams that are playing go on, in a fleet until a successor is ready. A lone server ends endless ones."""
        for stream, entry in list(self.entries.items()):
            has_slot = stream.session.state in (SessionState.RESTORING, SessionState.RUNNING)
            playing = has_slot and stream.viewer is not None
            if not playing or not (self._config.database or stream.session.chunks):
                self._interrupt(stream)
            elif entry.told:
                entry.recorder.update(leaving=True)

    def shut_down(self) -> None:
        for stream in list(self.entries):
            self._interrupt(stream)

    def remove(self, stream: LiveStream, for_restart: bool = False) -> None:
        entry = self.entries.pop(stream)
        if entry.expiry is not None:
            entry.expiry.cancel()
        stream.end()
        stream.buffer.clear()
        stream.session.on_plan = None
        if for_restart and entry.told and entry.recorder.state != State.ENDED:
            self._records.close(entry.recorder, **self._detaching(), owner=None)
        else:
            self._records.close(entry.recorder, **self._ending(stream))

    def _interrupt(self, stream: LiveStream) -> None:
        stream.end(shutting_down())
        if stream.viewer is None and stream in self.entries:
            self.remove(stream, for_restart=True)

    def _ended(self, stream: LiveStream) -> None:
        """It has no slot now. Its viewer may yet come back for frames that were lost, or to another server."""
        self._queue.leave(stream.session.id)
        if (entry := self.entries.get(stream)) is None:
            return
        failed = stream.error is not None and stream.error.code != "shutting_down"
        resumable = stream.options.resumable and not failed
        entry.recorder.update(**(self._detaching() if resumable else self._ending(stream)))

    def _fenced(self, stream: LiveStream, row: sessions.Row | None) -> None:
        if (entry := self.entries.get(stream)) is None:
            return
        if row is None or row.state in (State.ENDED, State.ERASED):
            error = Refusal(409, "session_ended", "another request has ended this stream")
        elif not stream.admitted:
            entry.moved_to, error = row.owner, shutting_down()
        elif self._manager.draining:
            error = shutting_down()
        else:
            error = resumed_elsewhere()
        stream.end(error, moved=row is not None and row.state in sessions.LIVE)
        if stream.viewer is None:
            self.remove(stream)

    def _detaching(self) -> dict[str, Any]:
        longest_s = max(self._config.restart_window, self._config.resume_window)
        return {"state": State.DETACHED, "leaving": False, "expires_at": now() + longest_s}

    def _ending(self, stream: LiveStream) -> dict[str, Any]:
        if not stream.session.walk.chunks:  # there is nothing to keep
            return sessions.ending(0) | {"token_digest": None, "walk_bytes": None}
        return sessions.ending(self._config.walk_ttl) | {"token_digest": None}

    def _send_away(self, stream: LiveStream) -> None:
        if stream.viewer is not None:
            stream.viewer.replaced.set()
            stream.detach()

    def _expire_later(self, stream: LiveStream) -> None:
        """A stream that was handed over, and whose viewer does not come, is left for the longer window."""
        entry, loop = self.entries[stream], asyncio.get_running_loop()
        entry.expiry = loop.call_later(self._config.resume_window, self.remove, stream, not entry.visited)
