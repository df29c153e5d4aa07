"""What each worker has under way, and what it may start beside that."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from controller.scheduling.health import Health
from controller.scheduling.records import Attempt, Piece, SessionState


@dataclass(eq=False, slots=True)
class WorkerState:
    generation: int = 0  # how many times it has been replaced
    losses: int = 0  # deaths in a row that no piece was to blame for
    held: deque[Attempt] = field(default_factory=deque)  # ordinary calls and repeats, not yet sent
    running: dict[Attempt, float] = field(default_factory=dict)  # when each was sent, in order
    sessions: dict[SessionState, None] = field(default_factory=dict)
    health: Health = field(default_factory=Health)
    last_piece: int = -1  # the number of the last attempt of a piece
    last_session: int = -1  # how many sessions the group had placed before its last
    settled: int = -1  # see `Envelope`
    in_process_group: bool = False
    # Counts of the running attempts:
    exclusive: int = 0  # those that leave room for no piece
    replays: int = 0
    repeats: int = 0
    async_pieces: Counter[Hashable] = field(default_factory=Counter)  # by method
    async_calls: int = 0  # ordinary ones, with which pieces may overlap

    @property
    def is_new(self) -> bool:
        """Whether it is still catching up with the worker that it replaces."""
        return bool(self.repeats or (self.held and self.held[0].is_repeat))

    def begin(self, attempt: Attempt, now: float) -> None:
        self.running[attempt] = now
        self._count(attempt, 1)

    def end(self, attempt: Attempt) -> None:
        del self.running[attempt]
        self._count(attempt, -1)

    def may_start(self, attempt: Attempt) -> bool:
        """A `replay` call sets the worker's state, so whatever depends on that waits for it."""
        state = attempt.state
        return not (self.repeats or (self.replays and (state.spec.replay or state.has_batch)))

    def has_room(self, piece: Piece) -> bool:
        """Whether the piece would start at once."""
        if self.exclusive or self.held:
            return False
        if piece.runs_alone:
            return not self.async_pieces.total()
        spec = piece.state.spec
        return self.async_pieces[spec.key] < spec.queue.slots  # type: ignore[union-attr]

    def begun(self) -> list[Attempt]:
        """A synchronous method blocks the worker, so later attempts have not started."""
        begun = []
        for attempt in self.running:
            begun.append(attempt)
            if not attempt.state.spec.is_async:
                break
        return begun

    def may_block_its_loop(self) -> bool:
        return bool(self.replays) or any(not each.state.spec.is_async for each in self.running)

    def _count(self, attempt: Attempt, change: int) -> None:
        spec, piece = attempt.state.spec, attempt.piece
        self.replays += change * spec.replay
        self.repeats += change * attempt.is_repeat
        if spec.replay or not spec.is_async or (piece is not None and piece.runs_alone):
            self.exclusive += change
        elif piece is not None:
            self.async_pieces[spec.key] += change
        else:
            self.async_calls += change
