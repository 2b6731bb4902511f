"""All that is watched through this replica: who may join, and a broadcast for each world."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from worldreel.server.errors import Refusal, shutting_down
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.sessions import Row
from worldreel.server.watch import channels
from worldreel.server.watch.broadcast import Broadcast, Replica
from worldreel.server.watch.watcher import Watcher


class Broadcasts:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._database = replica, replica.records.database
        self._by_channel: dict[str, Broadcast] = {}
        self._stopped = False
        self.watchers = 0  # connected to this replica, without other replicas' relays

    async def channel_for(self, user: str | None, walk: str | None, replaces: str | None) -> str | None:
        """For a new stream. One that goes on from the stream that it replaces keeps that one's watchers."""
        if walk is not None and replaces is not None:
            with suppress(StorageFailure):  # playing matters more
                return await self._database.run(channels.to_go_on_in, user, walk, replaces)
        return None

    @asynccontextmanager
    async def watching(self, session_id: str, format: str, is_replica: bool = False) -> AsyncIterator[Watcher]:
        row = await self._latest_stream(session_id)
        self._check_room(is_replica)
        broadcast = self._broadcast_of(row)
        broadcast.session_ids.add(session_id)
        watcher = broadcast.add(format, is_replica)
        self.watchers += not is_replica
        try:
            yield watcher
        finally:
            self.watchers -= not is_replica
            broadcast.remove(watcher)
            if not broadcast.watchers and self._by_channel.get(broadcast.channel) is broadcast:
                del self._by_channel[broadcast.channel]

    async def _latest_stream(self, session_id: str) -> Row:
        for broadcast in self._by_channel.values():  # a crowd comes by one link, so only its first asks the database
            if session_id in broadcast.session_ids and broadcast.is_live:
                return broadcast.row
        row = await self._database.run(channels.latest, session_id)
        if row is None:
            raise Refusal(404, "not_found", "there is no live stream with this id", "session_id")
        if channels.has_ended(row):
            raise Refusal(409, "session_ended", "this stream has ended", "session_id")
        return row

    def _broadcast_of(self, row: Row) -> Broadcast:
        channel = channels.channel_of(row)
        if channel not in self._by_channel or self._by_channel[channel].over:
            self._by_channel[channel] = Broadcast(self._replica, row)
        return self._by_channel[channel]

    def _check_room(self, is_replica: bool) -> None:
        if self._stopped:
            raise shutting_down()
        limit = self._replica.records.config.max_watchers
        if self.watchers >= limit and not is_replica:
            raise Refusal(429, "too_many_watchers", f"this server has its limit of {limit} watchers (--max-watchers)")

    def stop(self) -> None:
        self._stopped = True
        for broadcast in self._by_channel.values():
            broadcast.end(shutting_down())
