"""What has become of each unit. Every change here is made whole, whenever Ctrl-C comes."""

import functools
import heapq
from collections import deque
from collections.abc import Iterable

from controller import waiting
from controller.interrupts import uninterrupted
from controller.stream.episodes import Episode
from controller.stream.selection import Selection
from controller.stream.units import Unit


class Ledger:
    """A pending unit is under way, or to be restarted. One under way is kept, or not yet judged."""

    def __init__(self, selection: Selection) -> None:
        self.batches = self.started = self.delivered = self.rejected = self.rejected_in_a_row = 0
        self.under_way: dict[int, Unit] = {}
        self.kept: dict[int, Unit] = {}
        self.to_restart: list[int] = []  # a heap
        self.failures: dict[int, int] = {}  # the tries that pending units have used up
        self.unbegun: list[Episode] = []  # The stream clears this once they have begun.
        self._unjudged = selection
        self._finished = _Finished()

    @property
    def has_unjudged(self) -> bool:
        return bool(self._unjudged)

    def next_to_start(self) -> int:
        return self.to_restart[0] if self.to_restart else self.started

    def next_to_judge(self) -> Unit | waiting.Signal:
        """A finished unit that may take the batch's next place, or else what to wait for."""
        finished = self._finished
        finished.news = news = waiting.Signal()
        while finished.units:
            number, serial = finished.units[0]
            if number in self._unjudged and self.under_way[number].serial == serial:
                self._unjudged.finish(number)
            finished.units.popleft()
        first = self._unjudged.next(self.batches, len(self.kept))
        return news if first is None else self.under_way[first]

    def candidates(self) -> list[Unit]:
        """The units that may take that place, finished or not."""
        units = map(self.under_way.get, self._unjudged.candidates(self.batches, len(self.kept)))
        return [unit for unit in units if unit is not None]  # The watchdog may ask too late.

    @uninterrupted()
    def start(self, unit: Unit) -> None:
        """Of the unit that is `next_to_start`."""
        if self.to_restart:
            heapq.heappop(self.to_restart)
        else:
            self.started += 1
        self.add(unit)

    def add(self, unit: Unit) -> None:
        self.under_way[unit.number] = unit
        if isinstance(unit.production, Episode):
            self.unbegun.append(unit.production)
        self._unjudged.add(unit.number, unit.start)
        note = functools.partial(self._finished.add, unit.number, unit.serial)
        waiting.when_done(unit.production.parts, note)

    @uninterrupted()
    def keep(self, unit: Unit) -> None:
        self._unjudged.remove(unit.number)
        self.kept[unit.number], self.rejected_in_a_row = unit, 0

    @uninterrupted()
    def reject(self, unit: Unit) -> None:
        self._remove(unit)
        self.failures.pop(unit.number, None)
        self.rejected += 1
        self.rejected_in_a_row += 1

    @uninterrupted()
    def restart_later(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self._remove(unit)
            heapq.heappush(self.to_restart, unit.number)

    @uninterrupted()
    def deliver_kept(self) -> None:
        for number in self.kept:
            del self.under_way[number]
            self.failures.pop(number, None)
        self.delivered += len(self.kept)
        self.batches += 1
        self.kept = {}

    def _remove(self, unit: Unit) -> None:
        del self.under_way[unit.number]
        if self.kept.pop(unit.number, None) is None:
            self._unjudged.remove(unit.number)


class _Finished:
    """Units as they finish, from any thread. It does not keep its stream alive."""

    def __init__(self) -> None:
        self.units: deque[tuple[int, int]] = deque()  # each number and serial
        self.news = waiting.Signal()

    def add(self, number: int, serial: int) -> None:
        self.units.append((number, serial))
        self.news.set()
