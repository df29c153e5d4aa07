"""What each worker has under way, and which one gets the next piece."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from controller.scheduling.records import Attempt, Piece, Replica


@dataclass(eq=False)
class WorkerState:
    life: int = 0  # how many times it has been replaced
    losses: int = 0  # deaths in a row that no piece was to blame for
    backlog: deque[Attempt] | None = None  # while it is being replaced: what it must run first
    running: dict[Attempt, None] = field(default_factory=dict)  # in the order sent
    blocking: int = 0  # how many of those leave room for no piece
    async_pieces: Counter[Hashable] = field(default_factory=Counter)  # by method
    last_piece: int = -1  # the number of the last attempt of a piece
    settled: int = -1  # see `Envelope`
    in_process_group: bool = False

    def begin(self, attempt: Attempt) -> None:
        self.running[attempt] = None
        self._count(attempt, 1)

    def end(self, attempt: Attempt) -> None:
        del self.running[attempt]
        self._count(attempt, -1)

    def has_room(self, piece: Piece) -> bool:
        """Whether the piece would start at once."""
        if self.blocking or self.backlog is not None:
            return False
        if piece.runs_alone:
            return not self.async_pieces.total()
        return self.async_pieces[piece.state.terms.key] < piece.policy.slots

    def begun(self) -> list[Attempt]:
        """The attempts that may have begun: nothing has behind a method that is not async."""
        begun = []
        for attempt in self.running:
            begun.append(attempt)
            if not attempt.state.terms.is_async:
                break
        return begun

    def pieces(self) -> list[Piece]:
        return [attempt.piece for attempt in self.running if attempt.piece is not None]

    def _count(self, attempt: Attempt, change: int) -> None:
        terms, piece = attempt.state.terms, attempt.piece
        if not terms.is_async or (piece is not None and piece.runs_alone):
            self.blocking += change
        elif piece is not None:
            self.async_pieces[terms.key] += change


def free_replica(
    workers: Sequence[WorkerState], piece: Piece, stragglers: Iterable[Attempt]
) -> Replica | None:
    """Of the replicas with room, the one with the least work under way.

    A tie goes to one where the piece has not just failed, and then to the one idle for longest.
    """
    best, least = None, None
    for replica in piece.state.replicas:
        ranks = replica.ranks
        first = workers[ranks[0]]
        if not first.has_room(piece):
            continue
        if len(ranks) > 1 and not (
            all(workers[rank].has_room(piece) for rank in ranks)
            and all(each.tasks.keys().isdisjoint(ranks) for each in stragglers)
        ):
            continue
        load = len(first.running), piece.failed_on in ranks, first.last_piece
        if least is None or load < least:
            best, least = replica, load
    return best
