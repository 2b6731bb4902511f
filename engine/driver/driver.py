"""The one way that a chunk is made, for the server, `Engine` and the bench: `begin`, `make`, `finish`.

A driver knows what one group of ranks holds. A session that they do not hold, because it is new, was parked or has
lost its ranks, is first restored from its walk.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from worldreel.engine.driver.restore import Turn, restore_turns
from worldreel.engine.driver.session import MadeChunk, Part, Plan, Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.ledger.rows import Row, Run, complete_row, start_row
from worldreel.engine.ledger.store import Ledger
from worldreel.engine.link import messages
from worldreel.engine.link.messages import Decoded, Denoised, Done, Work
from worldreel.engine.shapes import video_frames

NO_WORK = Work(camera_frames=0, encoded_frames=0, text_rows=0, new_prompt=False)


@dataclass
class Held:
    """A session in a slot of the ranks."""

    session: Session
    slot: int
    todo: deque[Turn] = field(default_factory=deque)  # before its next new chunk
    restore_turns: int = 0
    prompt: Prompt | None = None  # the one that the slot has
    text_ticket: int | None = None  # of the one that the encoder is working on
    text_asked_at: float = 0.0
    text_ms: float | None = None
    restored: dict[str, float] = field(default_factory=dict)  # for the row of the next chunk that is shown

    @property
    def turn(self) -> Turn:
        return self.todo[0] if self.todo else Turn(self.session.walk.chunks)


class Driver:
    """Use from one thread at a time. Only `waits_for_text` and `restore_progress` are safe from others."""

    def __init__(self, ranks: Ranks, run: Run, ledger: Ledger) -> None:
        self.ranks, self.run, self.ledger = ranks, run, ledger
        self.held: dict[Session, Held] = {}
        self._unfinished: tuple[Held, Turn, Row | None] | None = None

    def open(self, session: Session, slot: int) -> None:
        """Put a session in a slot, in place of any other."""
        for other in [other for other, held in self.held.items() if held.slot == slot]:
            self.close(other)
        walk, origin = session.walk, session.walk.origin
        twin = self._twin(session)
        opened = messages.Open(
            slot=slot, size=origin.size, seed=origin.seed, intrinsics=origin.intrinsics, preset=origin.preset
        )
        self.ranks.send(opened, b"" if origin.image is None else origin.image.tobytes())
        self.held[session] = held = Held(session, slot)
        if twin is not None:
            self.ranks.send(messages.Copy(slot=slot, source=twin.slot))
            held.prompt = twin.prompt
        else:
            held.todo.extend(restore_turns(self.run.spec, walk, session.made, session.chunks != walk.chunks))
            held.restore_turns = sum(turn.chunk < session.made for turn in held.todo)

    def close(self, session: Session) -> None:
        if (held := self.held.pop(session, None)) is not None:
            self.ranks.texts.pop(held.text_ticket, None)
            self.ranks.send(messages.Close(slot=held.slot))

    def restore_progress(self, session: Session) -> float | None:
        """From 0 to 1, while its turns show nothing new."""
        if (held := self.held.get(session)) is None or held.restored.get("chunks", 0) >= held.restore_turns:
            return None
        return held.restored.get("chunks", 0) / held.restore_turns

    def waits_for_text(self, session: Session) -> bool:
        held = self.held.get(session)
        return held is not None and self.ranks.texts.get(held.text_ticket, b"") is None

    def begin(self, session: Session) -> bool:
        """Sample the controls, and say whether `make` may follow. If not, the text encoder has been asked. Quick."""
        held = self.held[session]
        turn = held.turn
        prompt = session.plan(turn.chunk).stride.prompt
        if not turn.commit or prompt == held.prompt:
            return True
        if held.text_ticket is None:
            held.text_ticket, held.text_asked_at = self.ranks.encode(prompt.ids), time.monotonic()
        if (rows := self.ranks.texts[held.text_ticket]) is None:
            return False
        self.ranks.send(messages.SetText(slot=held.slot), rows)
        del self.ranks.texts[held.text_ticket]
        held.prompt, held.text_ticket, held.text_ms = prompt, None, 1000 * (time.monotonic() - held.text_asked_at)
        return True

    def make(
        self, session: Session, queue_ms: float = 0.0, on_part: Callable[[Part], object] = lambda part: None
    ) -> MadeChunk | None:
        """One turn. Returns when the frames exist, while the ranks commit. A restore's turn returns nothing."""
        self.finish()
        held = self.held[session]
        turn, plan = held.turn, session.plan(held.turn.chunk)
        shown = turn.chunk == session.made
        self._command(held, turn, plan, shown)
        denoised, state = self.ranks.receive(0, Denoised)
        chunk = self._collect(session, turn, plan, denoised, on_part) if shown else None
        if turn.denoise and (chunk is None or chunk.finite):
            session.record(turn.chunk, bytes(state))
        if held.todo:
            held.todo.popleft()
        self._unfinished = held, turn, chunk.row if chunk else None
        if chunk is not None:
            chunk.row.queue_ms, chunk.row.text_ms, chunk.row.restore = queue_ms, held.text_ms, held.restored or None
            held.text_ms, held.restored, held.restore_turns = None, {}, 0
            if chunk.finite:
                session.made += 1
            else:
                self.close(session)  # its slot is spoilt
        return chunk

    def finish(self) -> Row | None:
        """Wait for the end of the latest turn, and store its row."""
        if self._unfinished is None:
            return None
        (held, turn, row), self._unfinished = self._unfinished, None
        try:
            done = self.ranks.from_all(Done)
            if row is None:
                costs = {"chunks": 1, "denoised": turn.denoise, "committed": turn.commit, "decoded": turn.decode}
                for name, cost in (costs | {"ms": sum(done[0].times.values())}).items():
                    held.restored[name] = held.restored.get(name, 0) + cost
            else:
                complete_row(row, self.run, done)
                held.session.cache_write_ms = row.cache_write_ms or 0.0
        finally:
            if row is not None:  # its frames were delivered, even if the ranks were lost in its commit
                self.ledger.put(row)
        return row

    def _command(self, held: Held, turn: Turn, plan: Plan, shown: bool) -> None:
        """All of a turn is sent at once, so that the ranks never wait for us between its stages."""
        slot, send = held.slot, self.ranks.send
        motions = [tuple(motion.flat) for motion in plan.stride.motions]
        if turn.denoise:
            send(messages.Denoise(slot=slot, chunk=turn.chunk, motions=motions))
        else:
            recall = messages.Recall(slot=slot, chunk=turn.chunk, motions=motions if turn.commit else None)
            send(recall, held.session.walk.states[turn.chunk])
        if turn.decode:
            send(messages.Decode(show=shown))
        if turn.commit:
            send(messages.Commit())
        send(messages.Finish())

    def _collect(
        self, session: Session, turn: Turn, plan: Plan, denoised: Denoised, on_part: Callable[[Part], object]
    ) -> MadeChunk:
        origin, poses, denoised_s = session.walk.origin, plan.stride.poses, session.clock()
        first, end = session.frames_before(turn.chunk), session.frames_before(turn.chunk + 1)
        parts, at, finite, times = [], first, True, denoised.times | {"decode": 0.0}
        for pose in poses:
            decoded, body = self.ranks.receive(0, Decoded)
            frames = np.frombuffer(body, np.uint8).reshape(-1, origin.size.height, origin.size.width, 3)[: end - at]
            finite &= decoded.finite
            times["decode"] += decoded.ms
            if finite and len(frames) and at == session.frames_given:  # a fault may have come between two parts
                session.frames_given += len(frames)
                on_part(Part(turn.chunk, at, frames, pose, plan.sample, plan.sampled_s, denoised_s, session.clock()))
            parts.append(frames)
            at += len(frames)
        work = denoised.work or NO_WORK
        row = start_row(self.run, session.id, turn.chunk, origin.size, origin.preset, work, times, not turn.denoise)
        row.first_frame, row.frames, row.decoded_s = first, end - first, session.clock()
        row.events = [
            {"event_id": event.id, "received_s": event.received_s, "first_frame": video_frames(frame)}
            for event, frame in plan.sample.started
        ]
        return MadeChunk(parts, poses, row, plan.sample, finite, session.cache_write_ms)

    def _twin(self, session: Session) -> Held | None:
        """A slot that stands exactly where the session's walk ends, and so can be copied."""
        last = session.walk.strides.get(session.walk.chunks - 1)
        if last is None or session.made < session.walk.chunks:
            return None
        for other, held in self.held.items():
            has_ring = not held.todo and not other.finished  # a mere replay commits nothing
            if has_ring and other.walk.strides.get(other.walk.chunks - 1) is last:
                return held
        return None
