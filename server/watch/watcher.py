"""One watcher's place in a feed. It holds no frames of its own, so a slow one costs no memory."""

import asyncio
from itertools import takewhile
from typing import NamedTuple

from worldreel.server.errors import Refusal
from worldreel.server.video import m4s
from worldreel.server.watch.feed import Feed, Picture, Track


class Portion(NamedTuple):
    """What a watcher gets in one write."""

    track: Track
    opens_track: bool  # it is the first, or the size or the frame rate has changed
    first_frame: int  # in the watcher's own video, which starts at 0 and has no gaps
    pictures: list[Picture]

    def data(self) -> bytes:
        parts = [picture.data for picture in self.pictures]
        if self.track.format == "m4s":
            parts = [self.track.header if self.opens_track else b"", m4s.renumbered(parts, self.first_frame)]
        return b"".join(parts)


class Watcher:
    def __init__(self, format: str, feed: Feed, is_replica: bool) -> None:
        self.format, self.feed, self.is_replica = format, feed, is_replica
        self.stands_for = 0 if is_replica else 1  # a replica says how many watch through it
        self.ended = asyncio.Event()
        self.error: Refusal | None = None  # why it was ended, unless the stream is over
        self._position: int | None = None
        self._track: Track | None = None
        self._frames_taken = 0

    def take(self) -> Portion | None:
        """The pictures that have come since the last call, if there are any."""
        pictures = self.feed.read(self._position)
        if not pictures:
            return None
        track = pictures[0].track
        most = len(pictures) if track.format == "m4s" else 1  # images are large, and a stalled write holds its bytes
        taken = list(takewhile(lambda picture: picture.track == track, pictures[:most]))
        self._position = self.feed.end - len(pictures) + len(taken)
        opens_track, self._track = track != self._track, track
        first_frame = 0 if opens_track else self._frames_taken
        self._frames_taken = first_frame + len(taken)
        return Portion(track, opens_track, first_frame, taken)

    def end(self, error: Refusal | None = None) -> None:
        if not self.ended.is_set():
            self.error = error
            self.ended.set()
