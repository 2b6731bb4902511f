"""Slots, and the queue in front of them: first come, first served, for clips and live streams alike."""

import asyncio
from typing import Literal

from worldreel.server.errors import Refusal, shutting_down

Kind = Literal["clip", "stream"]


class Place:
    """One request's claim, from joining the queue until it leaves."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.slot: int | None = None
        self.granted = asyncio.Event()
        self.left = False


class Admission:
    def __init__(self, slots: int | None, max_queue: int) -> None:
        self.slots = slots  # None until the ranks have measured their memory
        self.max_queue = max_queue
        self.running: list[Place] = []
        self.waiting: list[Place] = []
        self.draining = False
        self._granting = False

    def check_room(self) -> None:
        if self.draining:
            raise shutting_down()
        if len(self.running) + len(self.waiting) >= (self.slots or 1) + self.max_queue:
            raise Refusal(429, "queue_full", f"every slot is in use and the queue of {self.max_queue} is full")

    def enter(self, kind: Kind, ahead: bool = False) -> Place:
        place = Place(kind)
        self.waiting.insert(0 if ahead else len(self.waiting), place)
        self._grant()
        return place

    def leave(self, place: Place) -> None:
        if not place.left:
            place.left = True
            (self.waiting if place.slot is None else self.running).remove(place)
            self._grant()

    def position(self, place: Place) -> int | None:
        """1 is next."""
        return self.waiting.index(place) + 1 if place in self.waiting else None

    def open(self, slots: int) -> None:
        self.slots, self._granting = slots, True
        self._grant()

    def pause(self) -> None:
        self._granting = False

    def _grant(self) -> None:
        while self._granting and not self.draining and self.waiting and len(self.running) < (self.slots or 0):
            place = self.waiting.pop(0)
            place.slot = min(set(range(len(self.running) + 1)) - {other.slot for other in self.running})
            self.running.append(place)
            place.granted.set()
