"""Numbered things that are lent and returned: slots, pages, places for snapshots and cells of host memory."""

from collections.abc import Iterable
from heapq import heappop, heappush


class Pool:
    """The lowest free number is lent first, since a card keeps experts in the pages above the highest that is held."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self._free, self._reach = list(range(size)), 0  # the first is a heap
        self._lent = [False] * size

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def reach(self) -> int:
        """All numbers from this one on are free."""
        while self._reach and not self._lent[self._reach - 1]:
            self._reach -= 1
        return self._reach

    def take(self, count: int) -> list[int]:
        numbers = [heappop(self._free) for _ in range(count)]
        self._reach = max(self._reach, numbers[-1] + 1 if numbers else 0)
        for number in numbers:
            self._lent[number] = True
        return numbers

    def give_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self._lent[number] = False
            heappush(self._free, number)

    def audit(self, held: Iterable[int]) -> None:
        """Prove that each number is either free or held, and once only."""
        listed = [*self._free, *held]
        distinct = len(set(listed))
        if (lost := self.size - distinct) | (twice := len(listed) - distinct):
            raise AssertionError(f"Of {self.size:,} {self.name}, {lost:,} are lost and {twice:,} are counted twice.")
