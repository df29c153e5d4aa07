"""How long an attempt may take, and which one's time is up next."""

import heapq
import math
from collections.abc import Mapping

from controller.scheduling.records import Attempt, GroupSpec

# How long past its timeout an async piece may take to be cancelled, before it counts as hung.
CANCEL_SECONDS = 3.0


class Deadlines:
    """`attempts` are those under way, by number. One that leaves them loses its deadline."""

    def __init__(self, attempts: Mapping[int, Attempt], group: GroupSpec) -> None:
        self._attempts, self._group = attempts, group
        self._heap: list[tuple[float, int]] = []

    def limit(self, attempt: Attempt) -> float:
        """The seconds that the attempt may run."""
        rules = attempt.state.rules
        if attempt.is_repeat:
            return self._group.start_timeout
        return math.inf if rules.overlap else rules.timeout or self._group.timeout or math.inf

    def start(self, attempt: Attempt, now: float) -> None:
        if (limit := self.limit(attempt)) < math.inf:
            is_cancelled_first = attempt.piece is not None and attempt.state.rules.is_async
            attempt.due = now + limit + CANCEL_SECONDS * is_cancelled_first
            self.set(attempt, attempt.due)

    def extend(self, attempt: Attempt, now: float, is_replaceable: bool) -> bool:
        """Give more time, if any is left, to an async piece whose event loop may be blocked.

        A plain method or a `replay` call may be what keeps the piece from being cancelled. A worker
        that can be replaced gets the piece's time once more. Giving up on any other breaks the
        group, so it gets all that a call may take.
        """
        last = attempt.due + (
            self.limit(attempt) if is_replaceable else self._group.timeout or math.inf
        )
        if now < last:
            self.set(attempt, min(now + CANCEL_SECONDS, last))
        return now < last

    def set(self, attempt: Attempt, deadline: float) -> None:
        if self._group.has_processes:
            attempt.deadline = deadline
            heapq.heappush(self._heap, (deadline, attempt.number))

    def first(self) -> float:
        """The earliest deadline, or infinity."""
        while self._heap:
            deadline, number = self._heap[0]
            if number in self._attempts and self._attempts[number].deadline == deadline:
                return deadline
            heapq.heappop(self._heap)
        return math.inf

    def pop_passed(self, now: float) -> Attempt | None:
        if self.first() > now:
            return None
        attempt = self._attempts[heapq.heappop(self._heap)[1]]
        attempt.deadline = None
        return attempt
