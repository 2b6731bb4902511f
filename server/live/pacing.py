"""When a live stream's next chunk may start. The later it starts, the fresher the keys that it acts on."""

import time
from typing import Literal

from pydantic import Field

from worldreel.server.intake.message import Integer, Message, Number

SAFETY_S = 0.15  # for encoding and the network


class PacingOptions(Message):
    enabled: bool = True
    mode: Literal["client_playhead"] = "client_playhead"
    max_lead_ms: Number = Field(1500, gt=0, le=600_000)
    max_output_bytes: Integer | None = Field(None, gt=0)
    idle_timeout_s: Number = Field(30, gt=0, le=600)


class Pacer:
    """Follows the viewer's playhead if it is reported, or else the clock, or with neither runs flat out."""

    def __init__(self, fps: int, by_clock: bool, options: PacingOptions | None) -> None:
        self.fps, self.by_clock = fps, by_clock
        self.options = options if options and options.enabled else None
        self.due = self.active_at = time.monotonic()  # `due` is when the viewer runs out of frames
        self.made_s = self.playhead_s = 0.0
        self._unplayed: list[tuple[float, int]] = []  # each sent chunk's end and size

    @property
    def retained_bytes(self) -> int:
        return sum(size for _, size in self._unplayed)

    def delay(self, next_frames: int, round_s: float) -> float | None:
        """Seconds until the next chunk may start, or None until the viewer has played more."""
        if self.options is None:
            return self.due - time.monotonic() - 1.5 * round_s - SAFETY_S if self.by_clock else 0
        lead_s = self.made_s - self.playhead_s
        if lead_s <= 2 / self.fps:  # players stall just short of the end, and then nothing else would free them
            return 0
        too_far = 1000 * (lead_s + next_frames / self.fps) > self.options.max_lead_ms + 1e-6
        too_much = self.retained_bytes >= (self.options.max_output_bytes or float("inf"))
        return None if too_far or too_much else 0

    def made(self, frames: int) -> float | None:
        """Returns by how many seconds the chunk beat its deadline. The first has none."""
        now = self.active_at = time.monotonic()
        slack_s = self.due - now if self.made_s else None
        self.made_s += frames / self.fps
        self.due = max(self.due, now) + frames / self.fps
        return slack_s

    def sent(self, end_frame: int, size: int) -> None:
        if self.options is not None:
            self._unplayed.append((end_frame / self.fps, size))

    def played(self, position_s: float) -> None:
        position_s = min(position_s, self.made_s)
        if position_s > self.playhead_s:
            self.playhead_s, self.active_at = position_s, time.monotonic()
            self.due = self.active_at + self.made_s - position_s
            self._unplayed = [(end_s, size) for end_s, size in self._unplayed if end_s > position_s]

    def hurry(self, round_s: float) -> None:
        """Let the next chunk start now, without counting it as late."""
        self.due = min(self.due, time.monotonic() + 1.5 * round_s + SAFETY_S)

    def excuse(self, round_s: float) -> None:
        """The viewer was away or not reading, so the next chunk is not late on the server's account."""
        self.active_at = time.monotonic()
        self.due = max(self.due, self.active_at + 1.5 * round_s + SAFETY_S)
