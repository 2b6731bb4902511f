"""Who has each slot, who waits for one, and who gives one up. The manager uses it under its lock."""

import weakref

from worldreel.engine.driver.session import Session


class SlotTable:
    def __init__(self, count: int | None) -> None:
        self.count = count  # None until the ranks have measured their memory
        self.queue: list[Session] = []
        self.holders: dict[Session, int] = {}
        self.parked: weakref.WeakSet[Session] = weakref.WeakSet()  # a program may forget a stream without closing it
        self._granted_at: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self.queue) + len(self.holders) + len(self.parked)

    @property
    def sessions(self) -> list[Session]:
        return [*self.holders, *self.queue, *self.parked]

    @property
    def free(self) -> list[int]:
        taken = set(self.holders.values())
        return [slot for slot in range(self.count or 0) if slot not in taken]

    def enqueue(self, session: Session, ahead: bool = False) -> None:
        self.remove(session)
        self.queue.insert(0 if ahead else len(self.queue), session)

    def grant(self, session: Session, now: float) -> None:
        self.remove(session)
        self.holders[session] = slot = self.free[0]
        self._granted_at[slot] = now

    def park(self, session: Session) -> None:
        self.remove(session)
        self.parked.add(session)

    def remove(self, session: Session) -> None:
        self.holders.pop(session, None)
        self.parked.discard(session)
        if session in self.queue:
            self.queue.remove(session)

    def holder_to_park(self, waiting: Session | None, now: float) -> Session | None:
        """Of the holders that must make way for a waiting session, the one that was used longest ago.

        Within a group that happens as soon as a chunk is asked for, since one thread may be stepping both sessions.
        For anybody else a holder must have been idle for a while, since a restore costs far more than a chunk.
        """
        candidates = []
        for holder in self.holders:
            if holder.park_after_s is None or holder.demand.asking:
                continue
            wanted_by_its_group = waiting is not None and waiting.demand.asking and waiting.group == holder.group
            if wanted_by_its_group or now - self._used_at(holder) >= holder.park_after_s:
                candidates.append(holder)
        return min(candidates, key=self._used_at, default=None)

    def _used_at(self, holder: Session) -> float:
        return max(self._granted_at[self.holders[holder]], holder.demand.asked_at, holder.demand.ran_at)
