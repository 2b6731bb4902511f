"""Whose chunk is next. Chunks cannot be interrupted, so this is the whole of the scheduling policy."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from worldreel.engine.driver.session import MadeChunk, Part, Session
from worldreel.server.schedule.admission import Place

# Live streams can use all the time there is. This is the share that still goes to clips, so that each one ends.
CLIP_PATIENCE_S = 5.0


@dataclass(eq=False)
class Seat:
    """A session in a slot."""

    place: Place
    session: Session
    due: Callable[[], float] | None = None  # when a live viewer runs out of frames, in `time.monotonic`
    on_fault: Callable[[Exception], None] = lambda error: None
    on_part: Callable[[Part], None] = lambda part: None  # each latent frame, before its chunk
    cost_s: float = 0.0  # of its latest chunk
    asked_at: float = 0.0
    turn: asyncio.Future[MadeChunk | None] | None = None
    committed: asyncio.Event = field(default_factory=asyncio.Event)  # its latest chunk's row is complete
    fault: Exception | None = None  # the ranks were lost, and its owner has not been told yet
    blame: float = 0.0  # rises with each fault in its own turn, and fades as it makes chunks
    needs_text: bool = False

    @property
    def asking(self) -> bool:
        return self.turn is not None and not self.turn.done() and not self.needs_text


def choose(seats: Collection[Seat], now: float, last_clip_at: float) -> Seat | None:
    """The longest waiter, unless that would make a live stream late: then the most urgent live one, or nobody."""
    asking = sorted((seat for seat in seats if seat.asking), key=lambda seat: seat.asked_at)
    clips = [seat for seat in asking if seat.due is None]
    if clips and now - max(clips[0].asked_at, last_clip_at) > CLIP_PATIENCE_S:
        return clips[0]
    # A stream that is late and not asking is waiting for its own viewer, and holds nobody up.
    dues = {seat: seat.due() for seat in seats if seat.due and (seat.asking or seat.due() > now)}
    if not asking or not dues:
        return asking[0] if asking else None
    if now + asking[0].cost_s + sum(seat.cost_s for seat in dues) < min(dues.values()):
        return asking[0]
    return min((seat for seat in asking if seat in dues), key=dues.__getitem__, default=None)
