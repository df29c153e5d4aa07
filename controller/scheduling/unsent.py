"""The calls that have not been sent, the open sessions, and the rules for which may go next."""

import bisect
import operator
from collections.abc import Hashable, Iterator
from typing import TypeVar

from controller.control.order import LAST
from controller.scheduling.records import CallState, Gate, SessionState, Stage

Ahead = CallState | SessionState | Gate
T = TypeVar("T", bound=Ahead)
_order = operator.attrgetter("order")


class Unsent:
    """Nothing overtakes an ordinary call. It waits for the queue calls and sessions before it,
    but for those of a lower priority. Queue calls with no ordinary one between them may overtake.
    """

    def __init__(self) -> None:
        # Each list is sorted by order.
        self.gates: list[Gate] = []
        self._ordinary: list[CallState] = []
        self._queued: dict[int, list[CallState | SessionState]] = {}  # by priority
        self._awaiting_plan: list[CallState] = []
        self._planning: list[CallState] = []
        self._ready: dict[Hashable, list[CallState]] = {}  # queue calls, by the room that they need

    def add(self, entry: CallState | SessionState) -> None:
        if isinstance(entry, CallState) and not entry.rules.slots:
            insert(self._ordinary, entry)
        else:
            insert(self._queued.setdefault(entry.priority, []), entry)

    def remove(self, entry: CallState | SessionState) -> None:
        if isinstance(entry, CallState) and not entry.rules.slots:
            _remove(self._ordinary, entry)
        else:
            _remove(self._queued[entry.priority], entry)

    def move(self, state: CallState, stage: Stage) -> None:
        if (before := self._stage_list_of(state)) is not None:
            _remove(before, state)
            if not before and state.stage is Stage.READY:
                del self._ready[state.room]
        if stage in (Stage.SENT, Stage.ENDED) and state.stage is not Stage.SENT:
            self.remove(state)
        state.stage = stage
        if (after := self._stage_list_of(state)) is not None:
            insert(after, state)

    def next_to_plan(self) -> CallState | None:
        """Calls are planned one at a time, but the running plan may be waiting for an earlier."""
        if self._awaiting_plan and not any(self.planning_before(self._awaiting_plan[0])):
            return self._awaiting_plan[0]
        return None

    def next_ordinary(self) -> CallState | None:
        """The ordinary call that is ready, and has nothing ahead of it."""
        if not self._ordinary or (first := self._ordinary[0]).stage is not Stage.READY:
            return None
        return None if any(self.ahead_of(first)) else first

    def next_queued(self) -> list[CallState]:
        """The queue calls that may give out a piece: one for each room, the most urgent first."""
        if not self._ready:
            return []
        barrier = self._ordinary[0].order if self._ordinary else LAST
        firsts = [calls[0] for calls in self._ready.values() if calls[0].order < barrier]
        return sorted(firsts, key=lambda s: (-s.priority, s.order)) if firsts[1:] else firsts

    def ahead_of(self, state: CallState) -> Iterator[Ahead]:
        """What has to be sent or closed first. The last ordinary call stands for all before it."""
        if earlier := bisect.bisect_left(self._ordinary, state.order, key=_order):
            yield self._ordinary[earlier - 1]
        if state.rules.slots:
            return
        for priority, entries in self._queued.items():
            yield from _before(entries, state) if priority >= state.priority else ()
        for gate in _before(self.gates, state) if state.priority <= 0 else ():
            if gate.holds_all or state.rules.replay:
                yield gate

    def planning_before(self, state: CallState) -> Iterator[CallState]:
        return _before(self._planning, state)

    def _stage_list_of(self, state: CallState) -> list[CallState] | None:
        stage = state.stage
        if stage is Stage.READY:
            return self._ready.setdefault(state.room, []) if state.rules.slots else None
        if stage is Stage.AWAITING_PLAN:
            return self._awaiting_plan
        return self._planning if stage is Stage.PLANNING else None


def insert(entries: list[T], entry: T) -> None:
    bisect.insort(entries, entry, key=_order)


def _remove(entries: list[T], entry: T) -> None:
    del entries[bisect.bisect_left(entries, entry.order, key=_order)]


def _before(entries: list[T], state: CallState) -> Iterator[T]:
    for entry in entries:
        if entry.order >= state.order:
            return
        yield entry
