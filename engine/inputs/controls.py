"""A stream's camera and prompt: a script from the start, live events on top, sampled once for each chunk."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import STEP, Rig, blend, rigid
from worldreel.engine.inputs.prompt import Prompt

MAX_PENDING_EVENTS = 1024
MAX_WAITING_TAPS = 16  # each holds up later input by a latent frame


@dataclass(frozen=True)
class Move:
    """`step(rig, i)` moves the rig through the i-th latent frame and returns the motion."""

    step: Callable[[Rig, int], np.ndarray]
    frames: int | None = None  # None: until it is replaced
    keys: str | None = None  # set for held keys
    timed: bool = False  # starts as far into its chunk as it arrived into the one before


def hold(keys: str) -> Move:
    return Move(lambda rig, _: rig.press(keys), keys=keys)


def key_script(entries: Sequence[str]) -> Move:
    return Move(lambda rig, i: rig.press(entries[i]), len(entries))


def velocity(step: np.ndarray) -> Move:
    return Move(lambda rig, _: rig.move_to(rig.pose @ step), timed=True)


def target(pose: np.ndarray, frames: int) -> Move:
    return Move(lambda rig, i: rig.move_to(blend(rig.pose, pose, 1 / (frames - i))), frames, timed=True)


def recorded(motions: np.ndarray) -> Move:
    def step(rig: Rig, i: int) -> np.ndarray:
        rig.move_to(rig.pose @ rigid(motions[i, :3, :3], STEP * motions[i, :3, 3]))  # live input may take over
        return motions[i]

    return Move(step, len(motions))


@dataclass(frozen=True)
class Script:
    """What a stream does until live events take over."""

    move: Move | None = None
    speed: float = 1.0  # of keys, live ones too
    prompts: Mapping[int, Prompt] = field(default_factory=dict)  # by the latent frame with which a chunk starts


@dataclass(frozen=True)
class Event:
    id: str  # empty for the server's own, which get no receipts
    received_s: float  # on the session's clock
    move: Move | None = None
    prompt: Prompt | None = None


@dataclass
class Sample:
    motions: list[np.ndarray] = field(default_factory=list)
    poses: list[np.ndarray] = field(default_factory=list)  # camera-to-world, after each motion
    prompt: Prompt | None = None  # only when it changes
    started: list[tuple[Event, int]] = field(default_factory=list)  # each with its first latent frame
    active: list[str] = field(default_factory=list)
    completed: list[str] = field(default_factory=list)


class Controls:
    def __init__(
        self, prompt: Prompt, script: Script | None, chunk_frames: int, chunk: int = 0, pose: np.ndarray | None = None
    ) -> None:
        """`script` starts at latent frame 1, since frame 0 is the image and never moves; or at `chunk` of a walk."""
        script = script or Script()
        self._chunk_frames, self._timed_prompts = chunk_frames, script.prompts
        self._rig = Rig(script.speed)
        if pose is not None:
            self._rig.move_to(pose)
        self._prompt: Prompt | None = prompt
        self._move, self._move_frame = script.move, 0
        self._mover: Event | None = None
        self._pending: list[Event] = []
        self._frame, self._sampled_s = chunk * chunk_frames, 0.0

    @property
    def waiting(self) -> int:
        """Events that no chunk has taken yet."""
        return len(self._pending)

    def push(self, event: Event) -> None:
        if len(self._pending) >= MAX_PENDING_EVENTS:
            raise InputError(f"{MAX_PENDING_EVENTS} events are already waiting for the next chunk", "interaction")
        self._pending.append(event)

    def release(self, now_s: float) -> None:
        """Let go of held keys and velocities, for a viewer who is no longer there."""
        moves = [self._move, *(event.move for event in self._pending)]
        last = next((move for move in reversed(moves) if move), None)
        if last is not None and last.frames is None and last.keys != "":
            self._pending = [event for event in self._pending if event.prompt is not None]
            self._pending.append(Event("", now_s, hold("")))

    def sample(self, now_s: float) -> Sample:
        frames = range(self._frame, self._frame + self._chunk_frames)
        sample = Sample(prompt=self._timed_prompts.get(frames.start, self._prompt))
        starts = self._start_frames(frames, now_s)
        for frame in frames:
            for event, start in zip(self._pending, starts, strict=True):
                if start == frame:
                    self._start(event, frame, sample)
            sample.motions.append(self._advance(sample) if frame else np.eye(4))
            sample.poses.append(self._rig.pose)
        if self._mover is not None:
            sample.active.append(self._mover.id)
        self._pending = [event for event, start in zip(self._pending, starts, strict=True) if start not in frames]
        self._prompt, self._frame, self._sampled_s = None, frames.stop, now_s
        return sample

    def _start_frames(self, frames: range, now_s: float) -> list[int]:
        """Events start at once, but keys that were already let go still get a frame each, so that no tap is lost.

        Taps for which this chunk has no room wait for the next, and so do the moves that came after them.
        """
        first = max(frames.start, 1)
        taps, starts, frame = self._taps(room=frames.stop - first - 1), [], first
        for index, event in enumerate(self._pending):
            if event.move and event.move.timed:
                share = (event.received_s - self._sampled_s) / max(now_s - self._sampled_s, 1e-9)
                frame = max(frame, frames.start + min(int(share * len(frames)), len(frames) - 1))
            starts.append(frame if event.move else frames.start)
            frame += index in taps
        return starts

    def _taps(self, room: int) -> list[int]:
        """Which of the pending events hold keys that a later one replaces."""
        moves = [(index, event.move.keys or "") for index, event in enumerate(self._pending) if event.move]
        taps = [index for index, keys in moves[:-1] if keys]
        if len(taps) > room:  # rolling from one key to the next makes many events: keep those that would go unseen
            taps, unseen, held = [], set[str](), set((self._move and self._move.keys) or "")
            for (index, keys), (_, following) in pairwise(moves):
                unseen, held = unseen | (set(keys) - held), set(keys)
                if unseen - set(following):
                    taps.append(index)
                    unseen = set()
        return taps[-MAX_WAITING_TAPS:]

    def _start(self, event: Event, frame: int, sample: Sample) -> None:
        if event.id:
            sample.started.append((event, frame))
        sample.prompt = event.prompt or sample.prompt
        if event.move is None:
            sample.completed.append(event.id)
            return
        self._finish(sample)
        self._move, self._move_frame, self._mover = event.move, 0, event if event.id else None

    def _advance(self, sample: Sample) -> np.ndarray:
        motion = np.eye(4)
        if self._move is not None and self._move.frames != 0:
            motion = self._move.step(self._rig, self._move_frame)
            self._move_frame += 1
        if self._move is not None and self._move_frame == self._move.frames:
            self._finish(sample)
        return motion

    def _finish(self, sample: Sample) -> None:
        if self._mover is not None:
            sample.completed.append(self._mover.id)
        self._move = self._mover = None
