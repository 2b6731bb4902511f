"""One world's watchers on this replica. It follows the world from stream to stream, and from replica to replica."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from worldreel.engine import clock
from worldreel.engine.driver.manager import Manager
from worldreel.server.errors import Refusal, as_refusal
from worldreel.server.live.registry import Registry
from worldreel.server.live.relay import Relays
from worldreel.server.live.stream import LiveStream
from worldreel.server.record.outage import StorageFailure
from worldreel.server.record.records import Records
from worldreel.server.record.sessions import Row
from worldreel.server.watch import channels
from worldreel.server.watch.feed import Feed
from worldreel.server.watch.playout import Playout
from worldreel.server.watch.upstream import Upstream
from worldreel.server.watch.watcher import Watcher

POLL_S = 0.25
GRACE_S = 1  # after the last frame: a rewind may have ended one stream, and not yet have recorded the next


class Replica(NamedTuple):
    """The parts of this server that a broadcast uses."""

    manager: Manager
    records: Records
    streams: Registry
    relays: Relays


class Supply(NamedTuple):
    origin: LiveStream | str
    supplier: Playout | Upstream
    task: asyncio.Task


class Broadcast:
    def __init__(self, replica: Replica, row: Row) -> None:
        self._replica, self.channel = replica, channels.channel_of(row)
        self.watchers: set[Watcher] = set()
        self.session_ids: set[str] = set()  # by which its watchers came
        self.row = row  # of the channel's latest stream
        self._origin: LiveStream | str | None = None  # that stream if it is here, or else the replica that has it
        self._feeds: dict[str, Feed] = {}
        self._supplies: dict[str, Supply] = {}
        self._locate()
        self._following = asyncio.create_task(self._follow())
        self._following.add_done_callback(self._end_if_failed)

    def add(self, format: str, is_replica: bool) -> Watcher:
        watcher = Watcher(format, self._feeds.setdefault(format, Feed()), is_replica)
        self.watchers.add(watcher)
        self._arrange_supplies()
        return watcher

    def remove(self, watcher: Watcher) -> None:
        self.watchers.remove(watcher)
        if not any(other.format == watcher.format for other in self.watchers):
            del self._feeds[watcher.format]
        self._arrange_supplies()
        if not self.watchers:
            self._count()
            self._following.cancel()
            self._origin = None  # the cancelled task's traceback would hold the stream in a cycle

    @property
    def over(self) -> bool:
        return self._following.done()

    @property
    def is_live(self) -> bool:
        """False as soon as its stream may have ended."""
        stopped_here = isinstance(self._origin, LiveStream) and self._origin.ended
        return not (self.over or stopped_here or channels.has_ended(self.row))

    def end(self, error: Refusal | None = None) -> None:
        self._following.cancel()
        for watcher in self.watchers:
            watcher.end(error)

    async def _follow(self) -> None:
        alive_at = clock.now()
        while clock.now() - alive_at < GRACE_S:
            await asyncio.sleep(POLL_S)
            plays_here = isinstance(self._origin, LiveStream) and not self._origin.ended
            if not plays_here:
                with suppress(StorageFailure):  # without the database, watching goes on where it is
                    row = await self._replica.records.database.run(channels.latest, self.channel)
                    self.row = self.row if row is None else row
                self._locate()
            self._arrange_supplies()
            self._count()
            if not channels.has_ended(self.row) or any(supply.supplier.has_more for supply in self._supplies.values()):
                alive_at = clock.now()
        self.end()

    def _locate(self) -> None:
        """While no replica has the stream, the origin stays, so that its last picture does."""
        owner = self.row.owner
        if owner == self._replica.records.lease.id:
            self._origin = self._replica.streams.by_id(self.row.id) or self._origin
        elif owner is not None:
            self._origin = owner

    def _audience(self) -> Counter[str]:
        """How many watch each format. Relays are served only by the stream's owner, so they never form a loop."""
        counts: Counter[str] = Counter()
        for watcher in self.watchers:
            if isinstance(self._origin, LiveStream) or not watcher.is_replica:
                counts[watcher.format] += watcher.stands_for
        return counts

    def _arrange_supplies(self) -> None:
        """Give each format that is watched one supplier, from wherever the stream is now."""
        formats = self._audience().keys()
        for format, supply in list(self._supplies.items()):
            if format not in formats or supply.origin != self._origin:
                self._supplies.pop(format).task.cancel()
        if self._origin is not None:
            for format in formats - self._supplies.keys():
                self._supplies[format] = self._supply(self._origin, format)

    def _supply(self, origin: LiveStream | str, format: str) -> Supply:
        supplier: Playout | Upstream
        if isinstance(origin, LiveStream):
            supplier = Playout(self._replica.manager, origin, format, self._feeds[format])
        else:
            supplier = Upstream(self._replica.relays, origin, self.channel, format, self._feeds[format])
        task = asyncio.create_task(supplier.run())
        task.add_done_callback(self._end_if_failed)
        return Supply(origin, supplier, task)

    def _count(self) -> None:
        """The stream's owner adds up the watchers, and the other replicas pass its total on.

        Everyone is told of a change, so this is done on a timer: at each arrival, a crowd would cost its square.
        """
        counts = self._audience()
        count = counts.total()
        for format, (_, supplier, _) in self._supplies.items():
            if isinstance(supplier, Upstream):
                supplier.watchers_here = counts[format]
                count = max(count, supplier.watchers_everywhere)
        if isinstance(self._origin, LiveStream):
            self._replica.streams.set_watchers(self._origin, count)
        for feed in self._feeds.values():
            feed.set_watchers(count)

    def _end_if_failed(self, task: asyncio.Task) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.end(as_refusal(error))
