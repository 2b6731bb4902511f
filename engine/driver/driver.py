"""The one way that a chunk is made: `begin`, `make`, `finish`. Only the manager's thread uses it.

A driver knows what one group of ranks holds. A session gets its state from a twin's slot or from host memory if it
can, and is otherwise restored from its walk.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from worldreel.engine.driver.events import ChunkMade, FramesDecoded
from worldreel.engine.driver.parking import Parking
from worldreel.engine.driver.restore import Turn, restore_turns
from worldreel.engine.driver.session import Plan, Session
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import GenerationError
from worldreel.engine.inputs.prompt import Prompt
from worldreel.engine.ledger.entry import LedgerEntry
from worldreel.engine.ledger.rows import Row, Run, start_row
from worldreel.engine.ledger.store import Ledger
from worldreel.engine.link import messages
from worldreel.engine.link.messages import Command, Decoded, Denoised, Done, Work
from worldreel.engine.shapes import video_frames

NO_WORK = Work(camera_frames=0, encoded_frames=0, text_rows=0, new_prompt=False)


@dataclass
class Slot:
    """What one slot of the ranks holds."""

    number: int
    session: Session
    todo: deque[Turn] = field(default_factory=deque)  # before its next new chunk
    restore_turns: int = 0
    prompt: Prompt | None = None  # the one that the slot has
    text_ticket: int | None = None  # of the one that the encoder is working on
    text_asked_at: float = 0.0
    text_ms: float | None = None
    restored: dict[str, float] = field(default_factory=dict)  # for the row of the next chunk that is shown
    parked_bytes: int = 0  # the host memory that its state would take

    @property
    def can_be_copied(self) -> bool:
        return not self.todo and not self.session.finished  # merely showing a walk again commits nothing

    @property
    def turn(self) -> Turn:
        chunk = self.session.made  # the walk has it already if the session follows another server's
        return self.todo[0] if self.todo else Turn(chunk, denoise=chunk not in self.session.walk.states)

    @property
    def restore_progress(self) -> float | None:
        """From 0 to 1, while its turns show nothing new."""
        done = self.restored.get("chunks", 0)
        return done / self.restore_turns if done < self.restore_turns else None


@dataclass
class OpenTurn:
    """A turn that the ranks have been sent, and whose end they have not reported yet."""

    slot: Slot
    turn: Turn
    entry: LedgerEntry | None = None  # None for a restore's turn


class Driver:
    def __init__(self, ranks: Ranks, run: Run, ledger: Ledger) -> None:
        self.ranks, self.run, self.ledger = ranks, run, ledger
        self.slots: dict[Session, Slot] = {}
        self.parking = Parking(ranks, ranks.config.park_memory_gb)
        self._open_turn: OpenTurn | None = None

    def open(self, session: Session, number: int) -> None:
        """Put a session in a slot, in place of any other."""
        self.close(session)
        twin = self._twin(session)
        if twin is not None and twin.number == number:  # a fork takes over its source's slot just as it is
            self._forget(twin.session)
            self.slots[session] = Slot(number, session, prompt=twin.prompt, parked_bytes=twin.parked_bytes)
            return
        for other in [slot.session for slot in self.slots.values() if slot.number == number]:
            self.close(other)
        walk, origin = session.walk, session.walk.origin
        opened = messages.Open(
            slot=number, size=origin.size, seed=origin.seed, intrinsics=origin.intrinsics, preset=origin.preset
        )
        self.ranks.send(opened, b"".join(picture.tobytes() for picture in origin.pictures))
        self.slots[session] = slot = Slot(number, session)
        if twin is not None:
            self.ranks.send(messages.Copy(slot=number, source=twin.number))
            slot.prompt, slot.parked_bytes = twin.prompt, twin.parked_bytes
        elif parked := self.parking.unpark(session, number):
            slot.prompt, slot.parked_bytes = parked.prompt, parked.nbytes
        else:
            slot.todo.extend(restore_turns(self.run.spec, walk, session.made, session.chunks != walk.chunks))
            slot.restore_turns = sum(turn.chunk < session.made for turn in slot.todo)

    def close(self, session: Session, spoilt: bool = False) -> None:
        if session in self.slots:
            if not spoilt:
                self._offer_to_parking(self.slots[session])
            self.ranks.send(messages.Close(slot=self.slots[session].number))
            self._forget(session)

    def waits_for_text(self, session: Session) -> bool:
        slot = self.slots.get(session)
        return slot is not None and self.ranks.texts.get(slot.text_ticket, b"") is None

    def begin(self, session: Session) -> bool:
        """Sample the mailbox, and say whether `make` may follow. If not, the text encoder has been asked. Quick."""
        slot = self.slots[session]
        turn = slot.turn
        prompt = session.plan(turn.chunk).inputs.prompt
        if not turn.commit or prompt == slot.prompt:
            return True
        if slot.text_ticket is None:
            slot.text_ticket, slot.text_asked_at = self.ranks.encode(prompt.ids), time.monotonic()
        if (rows := self.ranks.texts[slot.text_ticket]) is None:
            return False
        self.ranks.send(messages.SetText(slot=slot.number), rows)
        del self.ranks.texts[slot.text_ticket]
        slot.prompt, slot.text_ticket, slot.text_ms = prompt, None, 1000 * (time.monotonic() - slot.text_asked_at)
        return True

    def make(self, session: Session, queue_ms: float, on_frames: Callable[[FramesDecoded], object]) -> ChunkMade | None:
        """One turn. Returns when the frames exist, while the ranks commit. A restore's turn returns nothing."""
        slot = self.slots[session]
        turn, plan = slot.turn, session.plan(slot.turn.chunk)
        shown = turn.chunk == session.made
        self._offer_to_parking(slot)  # a fork without a slot may still stand here
        # All of a turn is sent at once, so that the ranks never wait for us between its stages.
        for command, body in self._commands(slot, turn, plan, shown):
            self.ranks.send(command, body)
        self._open_turn = OpenTurn(slot, turn)
        denoised, new_state = self.ranks.receive(0, Denoised)
        state = bytes(new_state) if turn.denoise else session.walk.states[turn.chunk]
        chunk = self._collect(slot, plan, denoised, state, queue_ms, on_frames) if shown else None
        if turn.denoise:
            session.record(turn.chunk, state)
        if slot.todo:
            slot.todo.popleft()
        if chunk is not None:
            self._open_turn.entry = chunk.entry
            slot.text_ms, slot.restored, slot.restore_turns = None, {}, 0
            session.made += 1
        return chunk

    def finish(self) -> Row | None:
        """Wait for the end of the turn, and store its row."""
        assert self._open_turn is not None
        slot, turn, entry = self._open_turn.slot, self._open_turn.turn, self._open_turn.entry
        times, self._open_turn = None, None
        try:
            times = self.ranks.from_all(Done)
        finally:
            # Its frames were delivered, so it has a row even if the ranks were lost in its commit.
            row = None if entry is None else entry.commit(times)
        slot.parked_bytes = sum(done.parked_bytes for done in times)
        if row is None:
            costs = {"chunks": 1, "denoised": turn.denoise, "committed": turn.commit, "decoded": turn.decode}
            for name, cost in (costs | {"ms": sum(times[0].times.values())}).items():
                slot.restored[name] = slot.restored.get(name, 0) + cost
        else:
            slot.session.cache_write_ms = row.cache_write_ms or 0.0
        return row

    def abandon(self, session: Session) -> None:
        """After a failure that was not the ranks', skip the rest of their replies, and empty the spoilt slot."""
        if self._open_turn is not None:
            self._open_turn = None
            self.ranks.skip_past(Done)
        self.close(session, spoilt=True)

    def _offer_to_parking(self, slot: Slot) -> None:
        if slot.can_be_copied:
            self.parking.offer(slot.session, slot.number, slot.prompt, slot.parked_bytes)

    def _forget(self, session: Session) -> None:
        self.ranks.texts.pop(self.slots.pop(session).text_ticket, None)

    def _commands(self, slot: Slot, turn: Turn, plan: Plan, shown: bool) -> list[tuple[Command, bytes]]:
        motions = [tuple(motion.flat) for motion in plan.inputs.motions]
        commands: list[tuple[Command, bytes]] = []
        if turn.denoise:
            seed = slot.session.walk.seeds.get(turn.chunk)
            last = turn.chunk + 1 == slot.session.chunks
            denoise = messages.Denoise(slot=slot.number, chunk=turn.chunk, motions=motions, seed=seed, last=last)
            commands.append((denoise, b""))
        else:
            recall = messages.Recall(slot=slot.number, chunk=turn.chunk, motions=motions if turn.commit else None)
            commands.append((recall, slot.session.walk.states[turn.chunk]))
        if turn.decode:
            commands.append((messages.Decode(show=shown, upscale=slot.session.request.options.upscale), b""))
        if turn.commit:
            commands.append((messages.Commit(), b""))
        return [*commands, (messages.Finish(), b"")]

    def _collect(
        self,
        slot: Slot,
        plan: Plan,
        denoised: Denoised,
        state: bytes,
        queue_ms: float,
        on_frames: Callable[[FramesDecoded], object],
    ) -> ChunkMade:
        """Take in the chunk's frames, passing each latent frame's on as it comes."""
        session, index, sample = slot.session, plan.chunk, plan.sample
        origin, poses, denoised_s = session.walk.origin, _read_only(plan.inputs.poses), session.clock()
        first, end = session.frames_before(index), session.frames_before(index + 1)
        parts, at, times = [], first, denoised.times | {"decode": 0.0, "upscale": 0.0}
        size, upscale = session.request.size, session.request.options.upscale
        for pose in poses:
            decoded, body = self.ranks.receive(0, Decoded)
            if not decoded.finite:
                raise GenerationError(f"chunk {index} came out as NaN or infinite")
            times["decode"] += decoded.ms
            times["upscale"] += decoded.upscale_ms
            frames = np.frombuffer(body, np.uint8).reshape(-1, size.height, size.width, 3)
            frames = _read_only(frames[: end - at])  # a clip may end inside its last chunk
            if len(frames) and at == session.frames_given:  # a fault may have come between two latent frames
                session.frames_given += len(frames)
                on_frames(FramesDecoded(index, at, frames, pose, sample, plan.sampled_s, denoised_s, session.clock()))
            parts.append(frames)
            at += len(frames)

        work, recalled = denoised.work or NO_WORK, not slot.turn.denoise
        row = start_row(self.run, session.id, index, origin.size, origin.preset, work, times, recalled, upscale)
        row.first_frame, row.frames, row.decoded_s = first, end - first, session.clock()
        row.queue_ms, row.text_ms, row.restore = queue_ms, slot.text_ms, slot.restored or None
        row.events = [
            {"event_id": event.id, "received_s": event.received_s, "first_frame": video_frames(frame)}
            for event, frame in sample.started
        ]
        entry = LedgerEntry(row, self.run, self.ledger)
        return ChunkMade(index, tuple(parts), poses, origin.latents_in(state), sample, entry, session.cache_write_ms)

    def _twin(self, session: Session) -> Slot | None:
        """A slot that stands exactly where the session's walk ends, and so can be copied."""
        if (place := session.place) is None:
            return None
        return next((slot for slot in self.slots.values() if slot.can_be_copied and slot.session.place is place), None)


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
