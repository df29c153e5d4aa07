"""The calls that have not been sent, the open sessions, and the rules for which may go next."""

import bisect
import operator
from collections.abc import Hashable

from controller.scheduling.order import LAST
from controller.scheduling.records import NEXT_STAGES, CallState, SessionState, Stage

Entry = CallState | SessionState
_order = operator.attrgetter("order")


class Unsent:
    """Nothing overtakes an ordinary call. It waits for the queue calls and sessions before it,
    but for those of a lower priority. Queue calls with no ordinary one between them may overtake.
    """

    def __init__(self) -> None:
        # Each list is sorted by order.
        self._ordinary: list[CallState] = []
        self._queued: dict[int, list[Entry]] = {}  # with the sessions, by priority
        self._awaiting_plan: list[CallState] = []
        self._planning: list[CallState] = []
        self._ready: dict[Hashable, list[CallState]] = {}  # queue calls, by the room that they need

    def add(self, entry: Entry) -> None:
        bisect.insort(self._list_of(entry), entry, key=_order)

    def remove(self, entry: Entry) -> None:
        _remove(self._list_of(entry), entry)

    def move(self, state: CallState, stage: Stage) -> None:
        assert stage is Stage.ENDED or stage in NEXT_STAGES[state.stage]
        if (before := self._stage_list_of(state)) is not None:
            _remove(before, state)
            if not before and state.stage is Stage.READY:
                del self._ready[state.room]
        if stage in (Stage.SENT, Stage.ENDED) and state.stage is not Stage.SENT:
            self.remove(state)
        state.stage = stage
        if (after := self._stage_list_of(state)) is not None:
            bisect.insort(after, state, key=_order)

    def next_to_plan(self) -> CallState | None:
        """Plan one call at a time.

        An earlier call may start anyway, because the running plan may be waiting for it.
        """
        if not self._awaiting_plan:
            return None
        first = self._awaiting_plan[0]
        return None if self._planning and self._planning[0].order < first.order else first

    def next_ordinary(self) -> CallState | None:
        """The ordinary call that is ready, and has nothing to wait for."""
        if not self._ordinary or (first := self._ordinary[0]).stage is not Stage.READY:
            return None
        return None if self.first_ahead_of(first) else first

    def next_queued(self) -> list[CallState]:
        """The queue calls that may give out a piece: one for each room, the most urgent first."""
        if not self._ready:
            return []
        barrier = self._ordinary[0].order if self._ordinary else LAST
        firsts = [calls[0] for calls in self._ready.values() if calls[0].order < barrier]
        return sorted(firsts, key=lambda state: (-state.priority, state.order))

    def first_ahead_of(self, state: CallState) -> Entry | None:
        """An entry that this call waits for: the first ordinary call, or else the earliest."""
        if self._ordinary and self._ordinary[0].order < state.order:
            return self._ordinary[0]
        if state.spec.queue is not None:
            return None
        firsts = [each[0] for p, each in self._queued.items() if each and p >= state.priority]
        first = min(firsts, key=_order, default=None)
        return first if first is not None and first.order < state.order else None

    def all_ahead_of(self, state: CallState) -> list[Entry]:
        """Every entry that this call waits for, itself or through an ordinary call before it."""
        ordinary = self._ordinary[: bisect.bisect_right(self._ordinary, state.order, key=_order)]
        ahead: list[Entry] = [*ordinary]
        for priority, entries in self._queued.items():
            if waiters := [each for each in ordinary if each.priority <= priority]:
                ahead += entries[: bisect.bisect_left(entries, waiters[-1].order, key=_order)]
        if state.stage is not Stage.READY:
            ahead += [each for each in self._planning if each.order < state.order]
        return [each for each in ahead if each is not state]

    def _list_of(self, entry: Entry) -> list:
        if isinstance(entry, CallState) and entry.spec.queue is None:
            return self._ordinary
        return self._queued.setdefault(entry.priority, [])

    def _stage_list_of(self, state: CallState) -> list[CallState] | None:
        stage = state.stage
        if stage is Stage.READY:
            return None if state.spec.queue is None else self._ready.setdefault(state.room, [])
        if stage is Stage.AWAITING_PLAN:
            return self._awaiting_plan
        return self._planning if stage is Stage.PLANNING else None


def _remove(entries: list, entry: Entry) -> None:
    del entries[bisect.bisect_left(entries, entry.order, key=_order)]
