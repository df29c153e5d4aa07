"""What has become of each unit. Every change here is made whole, whenever Ctrl-C comes."""

from __future__ import annotations

import copy
import heapq
from collections import deque
from collections.abc import Iterable

from controller.control.graph import Node
from controller.control.interrupts import uninterrupted
from controller.stream.episodes import Episode
from controller.stream.selection import Selection
from controller.stream.tries import Try
from dataproto import Metrics


class Ledger:
    """A pending unit is under way, or to be restarted. One under way is kept, or not yet judged."""

    def __init__(self, selection: Selection) -> None:
        self.batches = self.started = self.delivered = self.rejected = self.rejected_in_a_row = 0
        self.under_way: dict[int, Try] = {}
        self.kept: dict[int, Try] = {}
        self.to_restart: list[int] = []  # a heap
        self.failures: dict[int, int] = {}  # the tries that pending units have used up
        self.metrics = Metrics()  # for the next batch
        self.unbegun: list[Episode] = []  # The stream clears this once it has started them.
        self._unjudged = selection
        self._finished = _Finished()

    @property
    def has_unjudged(self) -> bool:
        return bool(self._unjudged)

    def next_to_start(self) -> int:
        return self.to_restart[0] if self.to_restart else self.started

    def next_to_judge(self) -> Try | Node:
        """The try that takes the batch's next place, or what to wait for before asking again."""
        finished = self._finished
        finished.news = news = Node()
        while finished.tries:
            unit = (first := finished.tries[0]).unit
            if unit in self._unjudged and self.under_way[unit] is first:
                self._unjudged.finish(unit)
            finished.tries.popleft()
        found = self._unjudged.next(self.batches, len(self.kept))
        return news if found is None else self.under_way[found]

    def candidates(self) -> list[Try]:
        """The tries that may take that place, finished or not."""
        tries = map(self.under_way.get, self._unjudged.candidates(self.batches, len(self.kept)))
        return [each for each in tries if each is not None]  # The watchdog may ask too late.

    @uninterrupted()
    def start(self, one: Try) -> None:
        """Of the unit that is `next_to_start`."""
        if self.to_restart:
            heapq.heappop(self.to_restart)
        else:
            self.started += 1
        self.add(one)

    def add(self, one: Try) -> None:
        self.under_way[one.unit] = one
        if isinstance(one, Episode):
            self.unbegun.append(one)
        self._unjudged.add(one.unit, one.start)
        if not self._unjudged.is_in_order:
            one.watch(self._finished.add)

    @uninterrupted()
    def keep(self, one: Try) -> None:
        self._unjudged.remove(one.unit)
        self.kept[one.unit], self.rejected_in_a_row = one, 0

    @uninterrupted()
    def reject(self, one: Try, measured: Metrics) -> None:
        self._remove(one)
        self.failures.pop(one.unit, None)
        self.rejected += 1
        self.rejected_in_a_row += 1
        self.metrics.add("stream/rejected", 1, reduce="sum")
        self.metrics.merge(measured)  # This comes last, so that if it raises, it does so once.

    @uninterrupted()
    def retry(self, one: Try) -> None:
        self.failures[one.unit] = self.failures.get(one.unit, 0) + 1
        self.metrics.add("stream/retries", 1, reduce="sum")
        self.restart_later([one])

    @uninterrupted()
    def restart_later(self, tries: Iterable[Try]) -> None:
        for each in tries:
            self._remove(each)
            heapq.heappush(self.to_restart, each.unit)

    def after_delivery(self) -> Ledger:
        """The ledger once the kept units have been handed out. This one stays as it is."""
        after, kept = copy.copy(self), self.kept
        after.under_way = {unit: each for unit, each in self.under_way.items() if unit not in kept}
        after.failures = {unit: count for unit, count in self.failures.items() if unit not in kept}
        after.delivered, after.batches = self.delivered + len(kept), self.batches + 1
        after.kept, after.metrics = {}, Metrics()
        return after

    def _remove(self, one: Try) -> None:
        del self.under_way[one.unit]
        if self.kept.pop(one.unit, None) is None:
            self._unjudged.remove(one.unit)


class _Finished:
    """Tries as they finish, from any thread. It does not keep its stream alive."""

    def __init__(self) -> None:
        self.tries: deque[Try] = deque()
        self.news = Node()

    def add(self, one: Try) -> None:
        self.tries.append(one)
        self.news.finish()
