"""A world's latest frames in one format. They are encoded once, and each watcher reads them at its own pace."""

import asyncio
from collections import deque
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from worldreel.server.video import m4s
from worldreel.server.video.frames import Payload

LEAST_KEPT = 16  # pictures. In a format of whole images each is a key frame, and a short delay should skip none
WOKEN_AT_ONCE = 8


@dataclass(frozen=True)
class Track:
    """What a decoder must know before the first frame."""

    format: str
    codec: str
    width: int
    height: int
    fps: int
    header: bytes = b""  # the init segment of m4s


@dataclass(frozen=True)
class Picture:
    """One encoded frame."""

    track: Track
    number: int  # in the player's stream. It repeats while that stands still
    data: bytes
    key: bool  # a watcher can begin here


def unpack(payload: Payload, numbers: list[int], track: Track) -> list[Picture]:
    """A payload's pictures. Only the first has the init segment, so unpack the next with these pictures' track."""
    if payload.lengths is None:
        header, fragments = m4s.split(payload.data)
        track = replace(track, header=header) if header else track
        numbered = zip(numbers, fragments, strict=True)
        return [Picture(track, number, data, m4s.is_key_frame(data)) for number, data in numbered]
    bounds = zip(numbers, pairwise(accumulate(payload.lengths, initial=0)), strict=True)
    return [Picture(track, number, payload.data[start:end], key=True) for number, (start, end) in bounds]


class Feed:
    """It keeps the pictures from the last key frame but one, however many watch and however slow they are."""

    def __init__(self) -> None:
        self.watchers = 0  # of the world, in all formats and on all replicas
        self._pictures: list[Picture] = []
        self._first = 0  # the position of the oldest. Positions count every picture that was ever added
        self._latest_key = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @property
    def end(self) -> int:
        return self._first + len(self._pictures)

    def add(self, pictures: list[Picture]) -> None:
        for picture in pictures:
            if picture.key:
                first = max(self._first, min(self._latest_key, self.end + 1 - LEAST_KEPT))
                del self._pictures[: first - self._first]
                self._first = first
                self._latest_key = self.end
            self._pictures.append(picture)
        self._wake()

    def set_watchers(self, count: int) -> None:
        if count != self.watchers:
            self.watchers = count
            self._wake()

    def read(self, position: int | None) -> list[Picture]:
        """All from this position on. A newcomer, or a watcher that has fallen behind, starts at the last key frame."""
        if position is None or position < self._first:
            position = self._latest_key
        return self._pictures[position - self._first :]

    def changed(self) -> asyncio.Future[None]:
        self._waiting.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def _wake(self) -> None:
        waiting, self._waiting = self._waiting, deque()
        _wake_in_turn(waiting)


def _wake_in_turn(waiting: deque[asyncio.Future[None]]) -> None:
    """A few in each round of the event loop, so that a player's message never waits for all the watchers' sends."""
    for _ in range(min(WOKEN_AT_ONCE, len(waiting))):
        if not (waiter := waiting.popleft()).done():
            waiter.set_result(None)
    if waiting:
        asyncio.get_running_loop().call_soon(_wake_in_turn, waiting)
