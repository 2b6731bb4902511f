"""A model of torch's caching allocator, for how much of a card the real allocations would hold, holes included."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from itertools import count

MIB = 2**20
NUMBERS = count()


@dataclass(eq=False)
class Block:
    """Part of a segment, which is one allocation from the driver."""

    size: int
    before: "Block | None" = None
    after: "Block | None" = None
    free: bool = False

    def __post_init__(self) -> None:
        self.number = next(NUMBERS)

    def __lt__(self, other: "Block") -> bool:
        return (self.size, self.number) < (other.size, other.number)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Pool:
    """Best fit, with blocks split on the way out and merged on the way back. Small requests are only added up."""

    def __init__(self) -> None:
        self.reserved = 0
        self.idle = 0  # in segments that are wholly free, which the allocator gives back before it fails
        self._free: list[Block] = []

    def take(self, size: int) -> Block:
        size = round_up(size, 512)
        if size <= MIB:
            self.reserved += size
            return Block(size)
        index = bisect_left(self._free, size, key=lambda block: block.size)
        if index < len(self._free):
            block = self._unlist(self._free[index])
        else:
            block = Block(20 * MIB if size < 10 * MIB else round_up(size, 2 * MIB))
            self.reserved += block.size
        if block.size - size > MIB:
            rest = Block(block.size - size, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._list(rest)
        return block

    def give_back(self, block: Block) -> None:
        if block.size <= MIB:
            self.reserved -= block.size
            return
        if block.before and block.before.free:
            block = self._merge(self._unlist(block.before), block)
        if block.after and block.after.free:
            block = self._merge(block, self._unlist(block.after))
        self._list(block)

    def empty_cache(self) -> None:
        self._free = [block for block in self._free if block.before or block.after]
        self.reserved, self.idle = self.reserved - self.idle, 0

    def _merge(self, first: Block, second: Block) -> Block:
        first.size, first.after = first.size + second.size, second.after
        if second.after:
            second.after.before = first
        return first

    def _list(self, block: Block) -> None:
        block.free = True
        self.idle += 0 if block.before or block.after else block.size
        insort(self._free, block)

    def _unlist(self, block: Block) -> Block:
        block.free = False
        self.idle -= 0 if block.before or block.after else block.size
        return self._free.pop(bisect_left(self._free, block))
