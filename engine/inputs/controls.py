"""A stream's camera and prompt: a script from the start, live events on top, sampled once for each chunk."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.camera import STEP, KeyRig, Rig, blend, nearest_rigid, rigid, rotation_error
from worldreel.engine.inputs.prompt import Prompt

ONLY_KEYS = "this model has no camera: it takes only which of the keys w a s d i j k l are held, and not {}"
MAX_DRIFT = 1e-3
MAX_PENDING_EVENTS = 1024
MAX_WAITING_TAPS = 16  # each holds up later input by a latent frame


@dataclass(frozen=True)
class Move:
    """`step(rig, i)` moves the rig through the i-th latent frame and returns the motion."""

    step: Callable[[Rig, int], np.ndarray]
    frames: int | None = None  # None: until it is replaced
    keys: str | None = None  # set for held keys
    timed: bool = False  # starts as far into its chunk as it arrived into the one before
    from_image: bool = False  # its first step is frame 0's, which a camera leaves out
    beyond_keys: str | None = None  # what it has that a model without a camera cannot take
    goal: np.ndarray | None = field(default=None, compare=False)  # set for a target


def hold(keys: str) -> Move:
    return Move(lambda rig, _: rig.press(keys), keys=keys)


def key_script(entries: Sequence[str]) -> Move:
    amounts = 'amounts, such as "w:0.5"' if any(":" in entry for entry in entries) else None
    return Move(lambda rig, i: rig.press(entries[i]), len(entries), beyond_keys=amounts)


def velocity(step: np.ndarray) -> Move:
    return Move(lambda rig, _: rig.move_to(rig.pose @ step), timed=True, beyond_keys="a velocity")


def target(pose: np.ndarray, frames: int) -> Move:
    def step(rig: Rig, i: int) -> np.ndarray:
        return rig.move_to(blend(rig.pose, pose, 1 / (frames - i)))

    return Move(step, frames, timed=True, beyond_keys="a pose", goal=pose)


def recorded(motions: np.ndarray) -> Move:
    def step(rig: Rig, i: int) -> np.ndarray:
        pose = rig.pose @ rigid(motions[i, :3, :3], STEP * motions[i, :3, 3])
        if rotation_error(pose) > MAX_DRIFT:  # the rounding of a client's motions would add up without end
            pose = nearest_rigid(pose)
        rig.move_to(pose)  # live input may take over
        return motions[i]

    return Move(step, len(motions), beyond_keys="motions")


def replayed(motions: np.ndarray, poses: np.ndarray) -> Move:
    """A walk's own, to the bit. Its motions may also be the flags of keys."""

    def step(rig: Rig, i: int) -> np.ndarray:
        rig.move_to(poses[i])
        return motions[i]

    return Move(step, len(motions))


def refuse_beyond_keys(move: Move | None, field: str) -> None:
    if move is not None and move.beyond_keys:
        raise InputError(ONLY_KEYS.format(move.beyond_keys), field)


@dataclass(frozen=True)
class Script:
    """What a stream does until live events take over."""

    move: Move | None = None
    speed: float = 1.0  # of keys, live ones too
    prompts: Mapping[int, Prompt] = field(default_factory=dict)  # by the latent frame with which a chunk starts
    keys_only: bool = False  # the model takes a flag for each key, and not a camera's motion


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


def prompt_to_json(prompt: Prompt | None) -> list[Any] | None:
    return None if prompt is None else [prompt.text, list(prompt.ids)]


def prompt_from_json(saved: list[Any] | None) -> Prompt | None:
    return None if saved is None else Prompt(saved[0], tuple(saved[1]))


def _event_to_json(event: Event) -> dict[str, Any]:
    saved: dict[str, Any] = {"id": event.id, "prompt": prompt_to_json(event.prompt)}
    if event.move is not None and event.move.goal is not None:
        saved |= {"goal": event.move.goal.tolist(), "frames": event.move.frames}
    elif event.move is not None:  # any other move ends with its connection, but has still replaced the one before
        saved["keys"] = event.move.keys or ""
    return saved


def _event_from_json(saved: dict[str, Any]) -> Event:
    move = None
    if "goal" in saved:
        move = target(np.array(saved["goal"]), saved["frames"])
    elif "keys" in saved:
        move = hold(saved["keys"])
    return Event(saved["id"], 0.0, move, prompt_from_json(saved["prompt"]))


class Controls:
    def __init__(
        self, prompt: Prompt, script: Script | None, chunk_frames: int, chunk: int = 0, pose: np.ndarray | None = None
    ) -> None:
        """`script` starts at the first latent frame that takes input, or at `chunk` of a walk."""
        script = script or Script()
        self._chunk_frames, self._timed_prompts = chunk_frames, script.prompts
        self._rig = KeyRig() if script.keys_only else Rig(script.speed)
        if pose is not None:
            self._rig.move_to(pose)
        self._prompt: Prompt | None = prompt
        self._scripted = script.move
        self._move, self._move_frame = script.move, 0
        self._mover: Event | None = None
        self._pending: list[Event] = []
        self._frame, self._sampled_s = chunk * chunk_frames, 0.0

    @property
    def waiting(self) -> int:
        """Events that no chunk has taken yet."""
        return len(self._pending)

    def push(self, event: Event) -> None:
        if len(self._pending) >= MAX_PENDING_EVENTS and _is_plain_hold(event):
            self._drop_oldest_hold()
        if len(self._pending) >= MAX_PENDING_EVENTS:
            raise InputError(f"{MAX_PENDING_EVENTS} events are already waiting for the next chunk", "interaction")
        if isinstance(self._rig, KeyRig):
            refuse_beyond_keys(event.move, "camera")
        self._pending.append(event)

    def _drop_oldest_hold(self) -> None:
        """A keyboard's thread may outrun the chunks. Only its latest keys could get a frame anyway."""
        oldest = next((event for event in self._pending if _is_plain_hold(event)), None)
        self._pending = [event for event in self._pending if event is not oldest]

    def release(self, now_s: float) -> None:
        """Let go of held keys and velocities, for a viewer who is no longer there."""
        moves = [self._move, *(event.move for event in self._pending)]
        last = next((move for move in reversed(moves) if move), None)
        if last is not None and last.frames is None and last.keys != "":
            self._pending = [event for event in self._pending if event.prompt is not None]
            self._pending.append(Event("", now_s, hold("")))
        self._sampled_s = now_s  # a target that is waiting starts with the next chunk, however long the viewer is away

    def saved(self) -> dict[str, Any]:
        """As JSON: all that a dropped connection would leave, and so all that another server needs."""
        released = copy.copy(self)
        released.release(0)
        move, mover, pending = released._move, released._mover, released._pending
        heads_for_a_target = move is not None and move.goal is not None
        last_prompt = next((event for event in reversed(pending) if event.move is None), None)
        return {
            "chunk": self._frame // self._chunk_frames,
            "prompt": prompt_to_json(self._prompt),
            "scripted": move is not None and move is self._scripted,
            "mover": _event_to_json(mover) if mover and heads_for_a_target else None,
            "move_frame": self._move_frame if move and move.frames else 0,
            "pending": [_event_to_json(event) for event in pending if event.move or event is last_prompt],
        }

    def restore(self, saved: dict[str, Any], pose: np.ndarray) -> None:
        """Stand where the controls of the same script were `saved`, with the camera at `pose`."""
        self._rig.move_to(pose)
        self._frame, self._prompt = saved["chunk"] * self._chunk_frames, prompt_from_json(saved["prompt"])
        self._mover = _event_from_json(saved["mover"]) if saved["mover"] else None
        self._move = self._mover.move if self._mover else None
        if saved["scripted"]:
            self._move = self._scripted
        self._move_frame, self._pending = saved["move_frame"], list(map(_event_from_json, saved["pending"]))
        if self._move is not None and self._move_frame >= (self._move.frames or math.inf):
            self._move = None

    def sample(self, now_s: float) -> Sample:
        frames = range(self._frame, self._frame + self._chunk_frames)
        sample = Sample(prompt=self._timed_prompts.get(frames.start, self._prompt))
        starts = self._start_frames(frames, now_s)
        for frame in frames:
            for event, start in zip(self._pending, starts, strict=True):
                if start == frame:
                    self._start(event, frame, sample)
            sample.motions.append(self._advance(sample) if frame >= self._rig.first_frame else self._rig.stand())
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
        first = max(frames.start, self._rig.first_frame)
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
        if len(taps) > room:
            held_keys = self._move.keys if self._move else None
            taps = _last_chances(moves, held_keys or "")
        return taps[-MAX_WAITING_TAPS:]

    def _start(self, event: Event, frame: int, sample: Sample) -> None:
        if event.id:
            sample.started.append((event, frame))
        sample.prompt = event.prompt or sample.prompt
        if event.move is None:
            sample.completed.append(event.id)
            return
        self._finish(sample)
        self._move, self._mover = event.move, event if event.id else None
        self._move_frame = self._rig.first_frame if event.move.from_image else 0

    def _advance(self, sample: Sample) -> np.ndarray:
        if self._move is None or self._move_frame == self._move.frames:
            motion = self._rig.stand()
        else:
            motion = self._move.step(self._rig, self._move_frame)
            self._move_frame += 1
        if self._move is not None and self._move_frame == self._move.frames:
            self._finish(sample)
        return motion

    def _finish(self, sample: Sample) -> None:
        if self._mover is not None:
            sample.completed.append(self._mover.id)
        self._move = self._mover = None


def _is_plain_hold(event: Event) -> bool:
    """Whether it only holds keys, and nobody waits for its receipt."""
    return not event.id and event.prompt is None and event.move is not None and event.move.keys is not None


def _last_chances(moves: list[tuple[int, str]], held_keys: str) -> list[int]:
    """The indexes of the moves after which a newly pressed key is let go before any frame has shown it.

    Rolling from one key to the next makes many events, and only these need a frame of their own.
    """
    chances = []
    held = set(held_keys)
    not_shown: set[str] = set()
    for (index, keys), (_, next_keys) in pairwise(moves):
        newly_pressed = set(keys) - held
        not_shown |= newly_pressed
        held = set(keys)
        about_to_be_lost = not_shown - set(next_keys)
        if about_to_be_lost:
            chances.append(index)
            not_shown.clear()
    return chances
