"""What each worker has under way, and what it may start beside that."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from controller.scheduling.records import Attempt, Breaker, Piece, SessionState


@dataclass(eq=False, slots=True)
class Start:
    """Workers that start together. They serve once all of them have caught up."""

    ranks: range
    is_of_the_group: bool  # If not, the other workers go on meanwhile.
    has_processes: bool = False


@dataclass(eq=False, slots=True)
class WorkerState:
    start: Start | None = None  # until it serves
    is_joining: bool = False  # It is being added, and no ordinary call is planned for it yet.
    is_draining: bool = False  # It takes no new work, and exits when it has finished what it has.
    losses: int = 0  # of its predecessors, in a row, with no piece to blame
    is_irreplaceable: bool = False  # It holds state that no successor could have.
    breaker: Breaker = field(default_factory=Breaker)
    held: deque[Attempt] = field(default_factory=deque)  # ordinary calls and repeats, not yet sent
    running: dict[Attempt, float] = field(default_factory=dict)  # since when, in the order sent
    failed: list[Attempt] = field(default_factory=list)  # here, and not yet over on its peers
    sessions: dict[SessionState, None] = field(default_factory=dict)
    last_piece: int = -1  # the number of its last attempt at a piece
    last_session: int = -1  # how many sessions the group had placed before its last
    # Counts of the running attempts:
    blocking: int = 0  # those beside which nothing may start
    alone: int = 0  # those beside which no piece may start
    async_pieces: Counter[Hashable] = field(default_factory=Counter)  # by method

    def begin(self, attempt: Attempt, now: float) -> None:
        self.running[attempt] = now
        self._count(attempt, 1)

    def end(self, attempt: Attempt) -> None:
        del self.running[attempt]
        self._count(attempt, -1)

    def in_the_way(self, attempt: Attempt) -> Attempt | None:
        """What has to end here before an ordinary call, or a repeat, may start."""
        if self.failed:  # Its peers may be in a collective, which this call's would be paired with.
            return self.failed[0]
        rules = attempt.state.rules
        for each in self.running if self.blocking or rules.replay else ():
            is_urgent = rules.priority > each.state.priority
            if is_blocking(each) or (rules.replay and each.piece is not None and not is_urgent):
                return each
        return None

    def has_room(self, piece: Piece) -> bool:
        """Whether the piece would start at once."""
        if self.blocking or self.alone or self.held or self.start:
            return False
        if self.failed and any(each.state.rules.replay for each in self.failed):
            return False
        if piece.runs_alone:
            return not self.async_pieces.total()
        rules = piece.state.rules
        return self.async_pieces[rules.key] < rules.slots

    def _count(self, attempt: Attempt, change: int) -> None:
        if is_blocking(attempt):
            self.blocking += change
        elif attempt.is_alone:
            self.alone += change
        elif attempt.piece is not None:
            self.async_pieces[attempt.state.rules.key] += change


def is_blocking(attempt: Attempt) -> bool:
    rules = attempt.state.rules
    return not (rules.overlap if attempt.piece is None else rules.is_async)
