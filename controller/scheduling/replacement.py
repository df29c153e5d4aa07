"""When a lost worker may be replaced, and what its successor must run to catch up."""

from collections import deque
from collections.abc import Iterator

from controller.scheduling.records import Attempt, CallState
from controller.scheduling.workers import WorkerState

MAX_LOSSES = 3  # A worker that keeps dying with no piece to blame is not replaced for ever.


class Replacement:
    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted  # whether any queue or session of the group outlives a worker
        # In the order sent: each `replay` method's last call that succeeded, and those under way.
        self.replays: list[CallState] = []

    def record_success(self, state: CallState) -> None:
        """A `replay` call has succeeded, so its method's earlier calls need not be repeated."""
        key, number = state.spec.key, state.number
        self.replays = [s for s in self.replays if s.spec.key != key or s.number >= number]

    def record_failure(self, state: CallState) -> None:
        self.replays = [each for each in self.replays if each is not state]

    def obstacle(self, worker: WorkerState) -> Attempt | None:
        """The first attempt that has begun, and cannot be run again on another process."""
        return next((each for each in worker.begun() if not self._can_be_rerun(each)), None)

    def is_possible(self, worker: WorkerState, has_a_suspect: bool = True) -> bool:
        keeps_dying = worker.losses >= MAX_LOSSES and not has_a_suspect
        return not (worker.in_process_group or keeps_dying or self.obstacle(worker))

    def successor(self, rank: int, lost: WorkerState, numbers: Iterator[int]) -> WorkerState:
        """A new worker, which holds the repeats and the calls that `lost` has not answered."""
        owed = {each.state: each for each in (*lost.running, *lost.held) if each.is_ordinary}
        last_calls = {
            state.spec.key: state
            for state in self.replays
            if state not in owed and rank in state.tasks_by_rank()
        }
        for state in last_calls.values():
            tasks = {rank: state.tasks_by_rank()[rank]}
            owed[state] = Attempt(next(numbers), state, tasks, frozenset(), is_repeat=True)
        in_order = deque(sorted(owed.values(), key=lambda attempt: attempt.state.number))
        return WorkerState(lost.generation + 1, lost.losses, in_order)

    def _can_be_rerun(self, attempt: Attempt) -> bool:
        return attempt.state.outlives_a_worker or (attempt.state.spec.replay and self.is_wanted)
