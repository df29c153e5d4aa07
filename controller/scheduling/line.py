"""The calls that have not been sent, and the rules for which may go next."""

import bisect
import itertools
import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from controller.scheduling.records import CallState, Order, Stage

_numbers = itertools.count()
_prefix: ContextVar[Order] = ContextVar("prefix", default=())


def next_order() -> Order:
    """A place for a new call. One order runs through all groups, so no wait can form a cycle."""
    return (*_prefix.get(), next(_numbers), math.inf)


@contextmanager
def ahead_of(order: Order) -> Iterator[None]:
    """Calls that are made in the block come just before the call with this order.

    A function that a call runs on the driver may call a group, and must not then wait behind
    calls that are waiting for it.
    """
    token = _prefix.set(order[:-1])
    try:
        yield
    finally:
        _prefix.reset(token)


class Line:
    """An ordinary call keeps its place. Queue calls with none between them may overtake."""

    def __init__(self) -> None:
        # Each list is sorted by order.
        self._ordinary: list[CallState] = []
        self._queued: list[CallState] = []
        self._awaiting_plan: list[CallState] = []
        self._planning: list[CallState] = []
        self._ready: dict[Hashable, list[CallState]] = {}  # queue calls that need the same room

    def add(self, state: CallState) -> None:
        for calls in self._lists_with(state):
            bisect.insort(calls, state, key=_order)

    def move(self, state: CallState, stage: Stage) -> None:
        before = self._lists_with(state)
        state.stage = stage
        after = self._lists_with(state)
        for calls in before[bool(after) :]:
            del calls[bisect.bisect_left(calls, _order(state), key=_order)]
        for calls in after[1:]:
            bisect.insort(calls, state, key=_order)

    def next_to_plan(self) -> CallState | None:
        """One at a time, but no plan waits for that of a later call, which may need it."""
        if not self._awaiting_plan:
            return None
        first = self._awaiting_plan[0]
        return None if self._planning and _order(self._planning[0]) < _order(first) else first

    def next_ordinary(self) -> CallState | None:
        """The ordinary call that is ready and has nothing before it."""
        if not self._ordinary or (first := self._ordinary[0]).stage is not Stage.READY:
            return None
        return None if self._queued and _order(self._queued[0]) < _order(first) else first

    def next_queued(self) -> list[CallState]:
        """Of the queue calls that may give out a piece, the first of each sort, in order."""
        if not self._queued:
            return []
        barrier = _order(self._ordinary[0]) if self._ordinary else (math.inf,)
        firsts = [calls[0] for calls in self._ready.values() if calls]
        return sorted([state for state in firsts if _order(state) < barrier], key=_order)

    def _lists_with(self, state: CallState) -> list[list[CallState]]:
        """First the list that holds it until it is sent, then any for its stage."""
        terms = state.terms
        own = self._ordinary if terms.queue is None else self._queued
        match state.stage:
            case Stage.SENT | Stage.ENDED:
                return []
            case Stage.AWAITING_PLAN:
                return [own, self._awaiting_plan]
            case Stage.PLANNING:
                return [own, self._planning]
            case Stage.READY if terms.queue is not None:
                sort = terms.key, terms.queue.slots, terms.queue.mesh
                return [own, self._ready.setdefault(sort, [])]
        return [own]


def _order(state: CallState) -> Order:
    return state.terms.order
