"""When a lost worker may be replaced, and what its successor must run to catch up."""

from collections import deque
from collections.abc import Iterator

from controller.scheduling.records import Attempt, CallState
from controller.scheduling.workers import WorkerState

MAX_LOSSES = 3  # A worker that keeps dying with no piece to blame is not replaced for ever.


class Replacement:
    def __init__(self) -> None:
        self.is_wanted = False  # whether any queue of the group outlives a worker
        # In the order sent: each `replay` method's last call that succeeded, and those under way.
        self.replays: list[CallState] = []

    def record_success(self, state: CallState) -> None:
        """A `replay` call has succeeded, so its method's earlier calls need not be repeated."""
        key, number = state.terms.key, state.number
        self.replays = [s for s in self.replays if s.terms.key != key or s.number >= number]

    def record_failure(self, state: CallState) -> None:
        self.replays = [each for each in self.replays if each is not state]

    def obstacle(self, worker: WorkerState) -> Attempt | None:
        """The first attempt that has begun, and cannot be run again on another process."""
        return next((each for each in worker.begun() if not self._can_be_rerun(each)), None)

    def is_possible(self, worker: WorkerState) -> bool:
        keeps_dying = worker.losses >= MAX_LOSSES and not worker.pieces()
        return not (worker.in_process_group or keeps_dying or self.obstacle(worker))

    def successor(self, rank: int, lost: WorkerState, numbers: Iterator[int]) -> WorkerState:
        """A new worker, whose backlog is the replays and the calls that `lost` has not answered."""
        owed = (*lost.running, *(lost.backlog or ()))
        backlog = {each.state: each for each in owed if each.is_ordinary}
        last_calls = {
            state.terms.key: state
            for state in self.replays
            if state not in backlog and rank in state.tasks_by_rank()
        }
        for state in last_calls.values():
            tasks = {rank: state.tasks_by_rank()[rank]}
            backlog[state] = Attempt(next(numbers), state, tasks, frozenset(), is_replay=True)
        in_order = deque(sorted(backlog.values(), key=lambda attempt: attempt.state.number))
        return WorkerState(lost.life + 1, lost.losses + (not lost.pieces()), in_order)

    def _can_be_rerun(self, attempt: Attempt) -> bool:
        terms = attempt.state.terms
        if terms.queue is not None:
            return terms.queue.outlives_a_worker
        return terms.replay and self.is_wanted
