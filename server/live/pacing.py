"""When a live stream's next chunk may start. The later it starts, the fresher the keys that it acts on."""

import math
from collections import deque
from collections.abc import Callable
from typing import Literal

from pydantic import Field

from worldreel.server import clock
from worldreel.server.intake.message import Integer, Message, Number
from worldreel.server.schedule.turns import Estimate

MARGIN_S = 0.05  # for the line and the viewer's decoder, until the viewer says what they need
# A report that the line has delayed makes the next chunk look less urgent than it is, so the best of the latest counts.
REPORTS_S = 0.5


class PacingOptions(Message):
    enabled: bool = True
    mode: Literal["client_playhead", "just_in_time"] = "client_playhead"
    max_lead_ms: Number = Field(1500, gt=0, le=600_000)
    max_output_bytes: Integer | None = Field(None, gt=0)
    idle_timeout_s: Number = Field(30, gt=0, le=86_400)


class Pacer:
    """Follows the viewer's playhead if it is reported, or else the clock, or with neither runs flat out."""

    def __init__(
        self, fps: int, by_clock: bool, options: PacingOptions | None, now: Callable[[], float] = clock.now
    ) -> None:
        self.fps, self._now = fps, now
        self.options = options if options and options.enabled else None
        self._timed = self.options.mode == "just_in_time" if self.options else by_clock
        self.active_at = now()
        self.made_s = self.playhead_s = 0.0
        self.margin_s = MARGIN_S
        # How long before it is due a chunk must start, for each of its frames to be in time. Whoever plays just in
        # time would rather have a frame stay a little longer now and then than wait for the slowest chunk every time.
        self.making = Estimate(2 if self._timed and self.options else 4)
        self.encoding = Estimate()
        self._due: float | None = None  # when the viewer runs out of frames. None while it is not playing
        self._hurried = False
        self._reports: deque[tuple[float, float]] = deque(maxlen=32)  # each one's arrival and position
        self._unplayed: list[tuple[float, int]] = []  # each sent message's end and size

    @property
    def retained_bytes(self) -> int:
        return sum(size for _, size in self._unplayed)

    def start_by(self) -> float | None:
        return None if self._due is None else self._due - self.margin_s - self.encoding.high - self.making.high

    def delay(self, next_frames: int, lead_s: float) -> float | None:
        """Seconds until the next chunk should ask for a turn that takes `lead_s` to come. None until more is played."""
        if self.options is not None and self._too_far_ahead(self.options, next_frames):
            return None
        start_by = self.start_by()
        return start_by - lead_s - self._now() if self._timed and start_by and not self._hurried else 0

    def _too_far_ahead(self, options: PacingOptions, next_frames: int) -> bool:
        lead_s = self.made_s - self.playhead_s
        if lead_s <= 2 / self.fps:  # players stall just short of the end, and then nothing else would free them
            return False
        next_s = 0 if self._timed else next_frames / self.fps
        too_much = self.retained_bytes >= (options.max_output_bytes or math.inf)
        return too_much or 1000 * (lead_s + next_s) > options.max_lead_ms + 1e-6

    def made(self, frames: int) -> float | None:
        """Returns by how many seconds these frames beat their deadline, if they had one."""
        now = self.active_at = self._now()
        slack_s = None if self._due is None else self._due - now
        if slack_s is None or slack_s < 0:
            self._reports.clear()  # they are from before the viewer stood still
        self._due = (now if self._hurried else max(self._due or now, now)) + frames / self.fps
        self.made_s += frames / self.fps
        self._hurried = False
        return slack_s

    def sent(self, end_frame: int, size: int) -> None:
        if self.options is not None:
            self._unplayed.append((end_frame / self.fps, size))

    def played(self, position_s: float) -> None:
        now, position_s = self._now(), min(position_s, self.made_s)
        if position_s > self.playhead_s:
            self.playhead_s, self.active_at = position_s, now
            self._unplayed = [(end_s, size) for end_s, size in self._unplayed if end_s > position_s]
        if position_s == self.playhead_s and self._due is not None:
            self._reports.append((now, position_s))
            self._due = self.made_s + min(at - shown_s for at, shown_s in self._reports if at > now - REPORTS_S)

    def hurry(self) -> None:
        """Let the next chunk start now, for a viewer that will drop what it has buffered."""
        self._hurried = True

    def excuse(self, always: bool = False) -> None:
        """The viewer or the ranks were away, so a chunk that is overdue by now has no deadline."""
        self.active_at = self._now()
        if always or (self.start_by() or math.inf) < self.active_at:
            self._due = None
