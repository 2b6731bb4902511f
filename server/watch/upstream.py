"""Fills a feed from the replica that has the stream. One socket serves all who watch that format here."""

import asyncio
import json
from contextlib import suppress
from typing import Any, NoReturn

from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from worldreel.server.live.relay import Relays
from worldreel.server.record.outage import StorageFailure
from worldreel.server.video.frames import Payload
from worldreel.server.watch.feed import Feed, Track, unpack

RETRY_S = 1


class Upstream:
    def __init__(self, relays: Relays, replica: str, channel: str, format: str, feed: Feed) -> None:
        self._relays, self.replica, self._feed = relays, replica, feed
        self._watch = json.dumps({"type": "session.watch", "session_id": channel, "format": format})
        self.has_more = False  # the owner is still sending
        self.watchers_here = 0  # which the owner is told
        self.watchers_everywhere = 0  # which the owner tells

    async def run(self) -> NoReturn:
        while True:
            with suppress(StorageFailure, ConnectionClosed):
                if (owner := await self._relays.connect(self.replica)) is not None:
                    await self._relay(owner)
            await asyncio.sleep(RETRY_S)

    async def _relay(self, owner: ClientConnection) -> None:
        try:
            self.has_more = True
            await owner.send(self._watch)
            await self._receive(owner)
        finally:
            self.has_more, self.watchers_everywhere = False, 0
            owner.transport.abort()  # a frozen owner would never answer a polite close

    async def _receive(self, owner: ClientConnection) -> None:
        """Until the owner closes the socket. Whether the stream has ended is for the record to say."""
        reported = None
        while True:
            if reported != self.watchers_here:
                reported = self.watchers_here
                await owner.send(json.dumps({"type": "session.watchers", "count": reported}))
            message = json.loads(await owner.recv())
            match message["type"]:
                case "session.watchers":
                    self.watchers_everywhere = message["count"]
                case "video.start":
                    track = _track_of(message)
                case "video.chunk_metadata":
                    payload = Payload(await owner.recv(decode=False), message.get("payload_lengths"))
                    pictures = unpack(payload, message["frame_numbers"], track)
                    track = pictures[0].track
                    self._feed.add(pictures)


def _track_of(start: dict[str, Any]) -> Track:
    return Track(start["format"], start["codec"], start["width"], start["height"], start["fps"])
