"""A live stream's frames as messages, from their decoding until the viewer can no longer ask for them again."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldreel.engine.driver.events import ChunkMade, FramesDecoded
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.shapes import video_frames

REPLAY_BYTES, REPLAY_CHUNKS = 128 * 2**20, 128  # more than socket buffers can swallow


@dataclass(eq=False)
class Packet:
    """What one message carries: a whole chunk, or one latent frame of it. Times are on the session's clock."""

    parts: list[FramesDecoded]
    events: list[dict[str, Any]]  # the ledger's entries for the input that first shows here
    earlier: list["Packet"]  # the packets of its chunk that came before it
    chunk: ChunkMade | None  # set only on a chunk's last packet
    previous_entry: LedgerEntry | None  # the ledger's entry for the chunk before
    slack_s: float | None = None
    encode_ms: float = 0.0
    encoded_s: float = 0.0
    was_sent: bool = False

    @property
    def index(self) -> int:
        """The index of its chunk."""
        return self.parts[0].chunk

    @property
    def first_frame(self) -> int:
        return self.parts[0].first_frame

    @property
    def end_frame(self) -> int:
        return self.parts[-1].first_frame + len(self.parts[-1].frames)

    @property
    def with_earlier(self) -> list["Packet"]:
        return [*self.earlier, self]

    @property
    def chunk_events(self) -> list[dict[str, Any]]:
        return [event for packet in self.with_earlier for event in packet.events]

    def frames(self) -> np.ndarray:
        arrays = [part.frames for part in self.parts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


class SendBuffer:
    """The packets not sent yet, and those kept in case the connection has lost them."""

    def __init__(self, first_index: int, first_frame: int, replays: bool) -> None:
        self.end_index, self.end_frame = first_index, first_frame
        self.parts: list[FramesDecoded] = []  # decoded, and in no packet yet
        self.unsent: deque[Packet] = deque()
        self._kept: deque[Packet] = deque()
        self._kept_chunks = REPLAY_CHUNKS if replays else 0
        self._unfinished: list[Packet] = []
        self._entry: LedgerEntry | None = None

    @property
    def next_index(self) -> int:
        return self.unsent[0].index if self.unsent else self.end_index

    @property
    def next_frame(self) -> int:
        return self.unsent[0].first_frame if self.unsent else self.end_frame

    @property
    def unsent_chunks(self) -> int:
        return sum(packet.chunk is not None for packet in self.unsent)

    def pack(self, chunk: ChunkMade | None) -> Packet:
        """Make a packet of the parts that have come. With `chunk`, they are its last."""
        parts, self.parts = self.parts, []
        packet = Packet(parts, _events_in(parts), self._unfinished, chunk, self._entry)
        if chunk is None:
            self._unfinished = packet.with_earlier
        else:
            self._unfinished, self._entry, self.end_index = [], chunk.entry, chunk.index + 1
        self.unsent.append(packet)
        self.end_frame = packet.end_frame
        return packet

    def mark_sent(self) -> None:
        packet = self.unsent.popleft()
        packet.was_sent = True
        self._kept.append(packet)
        most_frames = REPLAY_BYTES // packet.parts[0].frames[0].nbytes
        while len(self._kept) > 1 and packet.end_frame - self._kept[0].first_frame > most_frames:
            self._kept.popleft()
        while self._kept and packet.index - self._kept[0].index >= self._kept_chunks:
            self._kept.popleft()

    def go_to(self, frame: int) -> None:
        """Send next the packet that holds this frame, or else the oldest that there is."""
        packets = [*self._kept, *self.unsent]
        self._kept = deque(packet for packet in packets if packet.end_frame <= frame)
        self.unsent = deque(packets[len(self._kept) :])

    def clear(self) -> None:
        self.unsent.clear()
        self._kept.clear()


def _events_in(parts: Sequence[FramesDecoded]) -> list[dict[str, Any]]:
    """The ledger's entries for the events that first show in these latent frames, which leave together."""
    last = parts[-1]
    frames = range(parts[0].first_frame, last.first_frame + len(last.frames))
    return [
        {
            "event_id": event.id,
            "received_s": event.received_s,
            "first_frame": video_frames(latent_frame),
            "wait_ms": 1000 * (last.sampled_s - event.received_s),
            "denoise_ms": 1000 * (last.denoised_s - last.sampled_s),
            "decode_ms": 1000 * (last.decoded_s - last.denoised_s),
            "encode_ms": None,
            "display_ms": None,
        }
        for event, latent_frame in last.sample.started
        if video_frames(latent_frame) in frames
    ]
