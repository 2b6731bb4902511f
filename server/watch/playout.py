"""Fills a feed from a stream of this replica, at a steady frame rate.

A player's frames come in bursts, and stop when it pauses or rewinds. FFmpeg, VLC and RTMP services expect a frame at
every tick, so the latest one is repeated until there is another.
"""

import asyncio
from collections import deque
from typing import NoReturn

import numpy as np

from worldreel.engine import clock
from worldreel.engine.driver.events import FramesDecoded, SessionEvent
from worldreel.engine.driver.manager import Manager
from worldreel.server.live.stream import LiveStream
from worldreel.server.schedule.subscribers import on_event_loop
from worldreel.server.video import m4s
from worldreel.server.video.live import Encoder, make_encoder
from worldreel.server.watch.feed import Feed, Picture, Track, unpack

MAX_DELAY_S = 2  # frames that would wait longer are skipped, as when a stream runs flat out
KEY_FRAME_S = 1  # a newcomer begins at the latest key frame, so it is at most this far behind
M4S_WRITES_PER_S = 4  # each write costs every watcher a system call, and a video player has a buffer anyway
CRF, JPEG_QUALITY = 23, 80  # lighter than the player's own, since each byte is sent many times

Frame = tuple[int, np.ndarray]  # its number in the stream, and uint8 [H, W, 3]


class Playout:
    def __init__(self, manager: Manager, stream: LiveStream, format: str, feed: Feed) -> None:
        self._manager, self.stream, self._format, self._feed = manager, stream, format, feed
        most = max(MAX_DELAY_S * stream.options.fps, 2 * 4 * stream.session.chunk_frames)  # two chunks always fit
        self._waiting: deque[Frame] = deque(maxlen=most)
        self._began = asyncio.Event()

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    async def run(self) -> NoReturn:
        session = self.stream.session
        subscriber = on_event_loop(self._on_event)
        self._manager.subscribe(session, subscriber)
        try:
            if self.stream.latest_frame is not None:
                self._queue([self.stream.latest_frame])
            await self._began.wait()
            await self._play()
        finally:
            self._manager.unsubscribe(session, subscriber)

    def _on_event(self, event: SessionEvent) -> None:
        if isinstance(event, FramesDecoded):
            self._queue(list(enumerate(event.frames, event.first_frame)))

    def _queue(self, frames: list[Frame]) -> None:
        self._waiting.extend(frames)
        self._began.set()

    async def _play(self) -> NoReturn:
        (width, height), fps = self.stream.session.request.size, self.stream.options.fps
        encoder = await asyncio.to_thread(_make_encoder, self._format, width, height, fps)
        track = Track(self._format, encoder.codec, width, height, fps)
        per_write = max(1, fps // M4S_WRITES_PER_S) if self._format == "m4s" else 1
        frame, due = self._waiting[0], clock.now()
        pictures: list[Picture] = []
        while True:
            stands_still, frames = not self._waiting, []
            for _ in range(per_write):
                frame = self._waiting.popleft() if self._waiting else frame
                frames.append(frame)
            if self._format == "m4s" or not stands_still:  # the others are whole images, which can be sent again
                pictures = await asyncio.to_thread(_encode, encoder, frames, track)
                track = pictures[0].track
            self._feed.add(pictures)
            due = max(due + per_write / fps, clock.now() - MAX_DELAY_S)
            await asyncio.sleep(due - clock.now())


def _make_encoder(format: str, width: int, height: int, fps: int) -> Encoder:
    if format == "m4s":
        return m4s.M4sEncoder(width, height, fps, key_frame_s=KEY_FRAME_S, crf=CRF)
    return make_encoder(format, width, height, fps, quality=JPEG_QUALITY if format == "jpeg" else None)


def _encode(encoder: Encoder, frames: list[Frame], track: Track) -> list[Picture]:
    payload = encoder.encode(np.stack([pixels for _, pixels in frames]))
    return unpack(payload, [number for number, _ in frames], track)
