"""How a stream comes to this replica from the record: by a resume, from the queue, or from a replica that drains."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress

from worldreel.engine.driver.manager import Manager
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.shapes import video_frames
from worldreel.server import context
from worldreel.server.access.callers import Caller
from worldreel.server.errors import Refusal, resumed_elsewhere, shutting_down
from worldreel.server.live.connection import Connection
from worldreel.server.live.registry import Entry, Registry
from worldreel.server.live.relay import Relays
from worldreel.server.live.resume import StreamDetails, digest
from worldreel.server.live.stream import LiveStream
from worldreel.server.record import sessions
from worldreel.server.record.outage import Away, StorageFailure
from worldreel.server.record.recorder import Recorder
from worldreel.server.record.records import Records
from worldreel.server.record.schema import State
from worldreel.server.record.sessions import Row
from worldreel.server.record.walks import StoredWalk
from worldreel.server.walks import Walks

log = logging.getLogger("worldreel.live")

# Given a chunk's latent frames and the video frames that exist, it says which frame a viewer wants next.
NextFrame = Callable[[int, int], int]

ARRIVAL_S, ARRIVAL_POLL_S = 60, 0.02  # for a stream that this replica is still reading from the record
OVERLAP_CHUNKS = 3  # a successor decodes these too, since the viewer may not have been sent them yet
REST_S = 5  # after a stream could not be read, so that other replicas get their chance


class Takeover:
    def __init__(self, manager: Manager, records: Records, registry: Registry, walks: Walks, relays: Relays) -> None:
        self._manager, self._records, self._database, self._lease = manager, records, records.database, records.lease
        self._registry, self._walks, self._relays = registry, walks, relays
        self._successions: set[asyncio.Task] = set()
        self._resting: set[str] = set()

    async def resume(self, caller: Caller, token: str, viewer: Connection, next_frame: NextFrame) -> LiveStream:
        """Raises `Elsewhere` if another replica has the stream, and answers."""
        token = await self._registry.own_token(caller, token)
        try:
            async with asyncio.timeout(ARRIVAL_S):
                while (stream := await self._own_stream(token)) is None:
                    await self._fetch(caller, token, viewer, next_frame)
        except TimeoutError:
            raise Away("store") from None
        session = stream.session
        frame = next_frame(session.chunk_frames, max(stream.buffer.end_frame, session.walk.frames))
        await stream.followed_to(frame)
        if self._registry.find(token) is not stream or not self._registry.may_resume(stream):
            raise shutting_down() if self._manager.draining else _resume_failed()
        # A client that lost this connection during a slow resume may have come back on a newer one meanwhile.
        if stream.viewer is not None and stream.viewer.opened_at > viewer.opened_at:
            raise resumed_elsewhere()
        context.session_id.set(session.id)
        self._registry.attach(stream, viewer, token, frame)
        return stream

    async def _own_stream(self, token: str) -> LiveStream | None:
        """A replica that was frozen may not know yet that it has lost a stream. A write tells it."""
        if (stream := self._registry.find(token)) is not None and self._database.shared:
            recorder = self._registry.entries[stream].recorder
            recorder.update()
            await recorder.written()
        return self._registry.find(token)

    async def _fetch(self, caller: Caller, token: str, viewer: Connection, next_frame: NextFrame) -> None:
        """One attempt to bring a stream here. An owner that does not answer loses it, and its epoch keeps it out."""
        row = await self._database.run(sessions.find_by_token, digest(token))
        recorder = None if row is None else self._records.recorders.get(row.id)
        if row is None or row.state == State.ENDED or (recorder is not None and recorder.state == State.ENDED):
            raise shutting_down() if self._manager.draining else _resume_failed()  # the next server may know it
        if recorder is not None and not recorder.fenced:
            return await asyncio.sleep(ARRIVAL_POLL_S)
        if row.owner not in (None, self._lease.id):
            await self._relays.try_owner(row.owner, viewer)
        await self._registry.check_room()
        if row.state == State.DETACHED:
            await self._registry.limits.check_return(caller)
        if row.fingerprint != self._manager.spec.fingerprint and self._lease.has_peer_for(row.fingerprint):
            raise Refusal(503, "shutting_down", "this replica runs another model; try again to reach one that fits")
        try:
            stream, stored = await self._read(row, next_frame)
        except (InputError, Refusal) as error:
            passing = isinstance(error, Refusal) and error.status in (429, 503)
            asked_amiss = isinstance(error, InputError) and error.field != "walk"
            raise error if passing or asked_amiss else _resume_failed(str(error)) from None
        if (entry := await self._adopt(row, stream, stored)) is not None:
            entry.details.next_frame = stream.buffer.next_frame
            entry.recorder.update(details=entry.details.model_dump(mode="json"), movable=True)
            self._registry.enqueue(stream, ahead=True)

    # For the queue

    def has_room_for(self, row: Row) -> bool:
        return row.id not in self._resting and self._registry.fits(StreamDetails.model_validate(row.details))

    async def start_queued(self, row: Row) -> None:
        """Its viewer waits at another replica, which will relay it here."""
        if row.owner == self._lease.id:
            return  # it has ended, and its row is out of date
        try:
            stream, stored = await self._read(row, lambda *_: row.details["next_frame"])
        except (InputError, Refusal) as error:
            return self._rest(row, error)
        if await self._adopt(row, stream, stored) is not None:
            stream.admit()

    async def succeed(self, row: Row) -> None:
        """Restore a draining replica's stream while that still plays it. Returns when the copy has its slot."""
        if not await self._database.run(sessions.change_successor, row.id, row.successor, self._lease.id):
            return
        has_slot = asyncio.Event()
        task = asyncio.create_task(self._succeed(row, has_slot), context=context.of_session(row.id, row.request_id))
        self._successions.add(task)
        task.add_done_callback(self._successions.discard)
        task.add_done_callback(lambda _: has_slot.set())
        await has_slot.wait()

    def stop(self) -> None:
        for task in self._successions:
            task.cancel()

    async def _succeed(self, row: Row, has_slot: asyncio.Event) -> None:
        stream = None
        try:
            stream, stored = await self._read(row, _overlap)
            stream.follow()
            has_slot.set()
            current = await self._catch_up(row, stream, stored)
            if current is not None:
                await self._adopt(current, stream, stored)
        except (InputError, Refusal) as error:
            self._rest(row, error)
        finally:
            if stream not in self._registry.entries:
                if stream is not None:
                    stream.end(moved=True)
                with suppress(StorageFailure):
                    await self._database.run(sessions.change_successor, row.id, self._lease.id, None)

    async def _catch_up(self, row: Row, stream: LiveStream, stored: StoredWalk) -> Row | None:
        """Follow the owner until we are a chunk behind, or gain no more. None if the stream is no longer there."""
        behind = math.inf
        while True:
            await stream.followed_to(stored.walk.frames)
            if stream.error is not None:
                raise stream.error
            before, was_behind = stored.walk.chunks, behind
            await stored.catch_up(only_with_latents=True)
            behind = stored.walk.chunks - before
            stream.follow()
            current = await self._database.run(sessions.find, row.id)
            if current is None or (current.epoch, current.state) != (row.epoch, State.RUNNING):
                return None
            if behind <= 1 or behind >= was_behind:
                return current

    # For all three

    async def _read(self, row: Row, next_frame: NextFrame) -> tuple[LiveStream, StoredWalk]:
        """A stream as far as its record goes. It is not this replica's yet."""
        details, stored = StreamDetails.model_validate(row.details), await self._walks.read(row)
        request = await self._walks.read_request(row, stored.walk)
        frame = next_frame(stored.walk.origin.preset.chunk_frames, stored.walk.frames)
        session = await asyncio.to_thread(details.session, row.id, request, frame)
        stored.walk = session.walk
        stream = self._registry.new_stream(session, details.options)
        stream.earlier_slot_s = row.slot_seconds
        return stream, stored

    async def _adopt(self, seen: Row, stream: LiveStream, stored: StoredWalk) -> Entry | None:
        """Raise the epoch, and then read what the last owner wrote before that. None if another replica was quicker."""
        if self._manager.draining or (taken := await self._records.take(seen)) is None:
            return None
        recorder, row = taken
        try:
            await self._finish_reading(recorder, row, stream.session, stored)
        except BaseException:
            self._records.abandon(recorder)
            raise
        entry = Entry(recorder, StreamDetails.model_validate(row.details), row.token_digest, told=row.resumable)
        self._registry.add(stream, entry)
        if stream.following:
            stream.follow()
        log.info("%s taken over at chunk %d", row.id, stream.session.walk.chunks)
        return entry

    async def _finish_reading(self, recorder: Recorder, row: Row, session: Session, stored: StoredWalk) -> None:
        if row.controls["chunk"] > session.walk.chunks:
            await stored.catch_up()
        session.mailbox.restore(row.controls, session.walk.pose)
        recorder.go_on(session, stored)

    def _rest(self, row: Row, error: Exception) -> None:
        log.warning("%s cannot be taken over: %s", row.id, error)
        self._resting.add(row.id)
        asyncio.get_running_loop().call_later(REST_S, self._resting.discard, row.id)


def _overlap(chunk_frames: int, made_frames: int) -> int:
    return max(0, made_frames - video_frames(OVERLAP_CHUNKS * chunk_frames))


def _resume_failed(reason: str = "no stream has this token; it may have expired") -> Refusal:
    return Refusal(404, "resume_failed", f"resume_token: {reason}", "resume_token")
