"""When a live stream's next chunk may start. The later it starts, the fresher the keys that it acts on."""

import math
from collections import deque
from collections.abc import Callable
from typing import Literal

from pydantic import Field

from worldreel.engine import clock
from worldreel.engine.driver.scheduler import Estimate
from worldreel.server.intake.message import Integer, Message, Number

MARGIN_S = 0.05  # left for the network and the viewer's decoder, until the viewer names its own margin
# A report that the network has delayed makes the next chunk look less urgent than it is. So of the reports in this
# much time, the one that gives the earliest deadline counts.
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
        self.active_at = self._playhead_moved_at = now()
        self.made_s = self.playhead_s = 0.0
        self.margin_s = MARGIN_S
        # How long before it is due a chunk must start, for each of its frames to be in time. A viewer that plays just
        # in time gets a tighter bound: a late frame now and then is better than more lag on every key.
        just_in_time = self.options is not None and self._timed
        self.making = Estimate(deviations=2 if just_in_time else 4)
        self.encoding = Estimate()
        self._due: float | None = None  # when the viewer runs out of frames. None while it is not playing
        self._hurried = False
        self._earliest_start = math.inf  # the earliest that `expected_start` has given for the next chunk
        self._reports: deque[tuple[float, float]] = deque(maxlen=32)  # each one's arrival and position
        self._unplayed: list[tuple[float, int]] = []  # each sent message's end and size

    @property
    def retained_bytes(self) -> int:
        return sum(size for _, size in self._unplayed)

    def start_by(self) -> float | None:
        return None if self._due is None else self._due - self.margin_s - self.encoding.high - self.making.high

    def expected_start(self, next_frames: int) -> float | None:
        """The deadline for which the ranks should keep time. None if the next chunk may never be asked for.

        While a stream waits for its playhead, each report can move its deadline, and others must not wait for ever.
        """
        start_by = self.start_by()
        if start_by is None or self.options is None or not self._too_far_ahead(self.options, next_frames):
            return start_by
        self._earliest_start = min(self._earliest_start, start_by)
        paused = self._now() - self._playhead_moved_at > REPORTS_S
        return None if paused else self._earliest_start

    def delay(self, next_frames: int, lead_s: float) -> float | None:
        """Seconds until the next chunk should ask for a turn that takes `lead_s` to come. None until more is played."""
        if self.options is not None and self._too_far_ahead(self.options, next_frames):
            return None
        start_by = self.start_by()
        if start_by is None or self._hurried or not self._timed:
            return 0
        return start_by - lead_s - self._now()

    def _too_far_ahead(self, options: PacingOptions, next_frames: int) -> bool:
        lead_s = self.made_s - self.playhead_s
        if lead_s <= 2 / self.fps:  # players stall just short of the end, and then nothing else would free them
            return False
        next_s = 0 if self._timed else next_frames / self.fps
        too_many_bytes = self.retained_bytes >= (options.max_output_bytes or math.inf)
        too_many_seconds = 1000 * (lead_s + next_s) > options.max_lead_ms + 1e-6
        return too_many_bytes or too_many_seconds

    def made(self, frames: int) -> float | None:
        """Returns by how many seconds these frames beat their deadline, if they had one."""
        now = self.active_at = self._now()
        slack_s = None if self._due is None else self._due - now
        if slack_s is None or slack_s < 0:
            self._reports.clear()  # they are from before the viewer stood still
        shown_from = now if self._due is None or self._hurried else max(self._due, now)
        self._due = shown_from + frames / self.fps
        self.made_s += frames / self.fps
        self._hurried = False
        self._earliest_start = math.inf
        self._playhead_moved_at = now
        return slack_s

    def sent(self, end_frame: int, size: int) -> None:
        if self.options is not None:
            self._unplayed.append((end_frame / self.fps, size))

    def played(self, position_s: float) -> None:
        now, position_s = self._now(), min(position_s, self.made_s)
        if position_s > self.playhead_s:
            self.playhead_s, self.active_at, self._playhead_moved_at = position_s, now, now
            self._unplayed = [(end_s, size) for end_s, size in self._unplayed if end_s > position_s]
        if position_s == self.playhead_s and self._due is not None:
            self._reports.append((now, position_s))
            recent = [(at, shown_s) for at, shown_s in self._reports if at > now - REPORTS_S]
            playback_began = min(at - shown_s for at, shown_s in recent)
            self._due = playback_began + self.made_s

    def hurry(self) -> None:
        """Let the next chunk start now, for a viewer that will drop what it has buffered."""
        self._hurried = True

    def excuse(self, always: bool = False) -> None:
        """The viewer or the ranks were away, so a chunk that is overdue by now has no deadline."""
        self.active_at = self._now()
        start_by = self.start_by()
        if always or (start_by is not None and start_by < self.active_at):
            self._due = None
