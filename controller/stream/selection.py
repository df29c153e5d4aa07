"""Which unit may take a batch's next place, so that none becomes too stale."""

import heapq
from collections import Counter, defaultdict


class Selection:
    """The units that are under way and not yet judged, by number.

    A unit's *start* is the number of batches that had been handed out when it was started.
    """

    def __init__(self, batch_size: int, max_staleness: int, is_in_order: bool) -> None:
        self._batch_size, self._max_staleness = batch_size, max_staleness
        self.is_in_order = is_in_order
        self._starts: dict[int, int] = {}
        self._counts: Counter[int] = Counter()  # by start
        # Heaps of numbers. One that has been removed stays until it comes to the top.
        self._all: list[int] = []
        self._finished: defaultdict[int, list[int]] = defaultdict(list)  # by start
        self._is_finished: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._starts)

    def __contains__(self, number: int) -> bool:
        return number in self._starts

    def add(self, number: int, start: int) -> None:
        self._starts[number] = start
        self._counts[start] += 1
        if self.is_in_order:
            heapq.heappush(self._all, number)

    def finish(self, number: int) -> None:
        self._is_finished.add(number)
        heapq.heappush(self._finished[self._starts[number]], number)

    def remove(self, number: int) -> None:
        start = self._starts.pop(number)
        self._is_finished.discard(number)
        self._counts[start] -= 1
        if not self._counts[start]:
            del self._counts[start]
            self._finished.pop(start, None)

    def next(self, batches: int, kept: int) -> int | None:
        """The first finished unit that may follow `kept` others into the batch, if there is one.

        In source order there is no choice, so it is the next unit, finished or not.
        """
        if self.is_in_order:
            return self._first()
        latest, firsts = self._latest_start(batches, kept), []
        for start, heap in self._finished.items():
            while heap and not (heap[0] in self._is_finished and self._starts[heap[0]] == start):
                heapq.heappop(heap)
            if heap and start <= latest:
                firsts.append(heap[0])
        return min(firsts, default=None)

    def candidates(self, batches: int, kept: int) -> list[int]:
        """All the units that may take that place, finished or not.

        Unless they are in order, this changes nothing, and any thread may ask.
        """
        if self.is_in_order:
            return [self._first()]
        latest, starts = self._latest_start(batches, kept), self._starts.copy()
        return sorted(number for number, start in starts.items() if start <= latest)

    def _first(self) -> int:
        while self._all[0] not in self._starts:
            heapq.heappop(self._all)
        return self._all[0]

    def _latest_start(self, batches: int, kept: int) -> int:
        """A quick unit may be taken only if that leaves room for all that fall due before it."""
        older = 0
        for start in sorted(self._counts):
            older += self._counts[start]
            batches_left = start + self._max_staleness - batches + 1
            if older >= batches_left * self._batch_size - kept:
                return start
        return batches
