"""`Schedule`: every decision of one group, as a state machine with no thread, clock or Ray.

Its methods are events. After each, `advance` sends whatever may now be sent. All that it does
to the world goes through `Effects`, so a simulation can stand in for both.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from controller.errors import WorkerError
from controller.scheduling import faults
from controller.scheduling.faults import Fault
from controller.scheduling.line import Line
from controller.scheduling.records import (
    Attempt,
    CallState,
    Piece,
    Replica,
    Stage,
    Terms,
    Work,
    WorkerState,
)
from controller.transport.messages import Cause, Envelope, Failure

# After one rank fails, the others get this long. The error then names the lowest rank, and a death
# is not hidden by the errors that it causes in its peers.
GRACE_SECONDS = 0.5
# How long a call waits for ranks that are still in a failed one, if the group has no timeout.
STRAGGLER_SECONDS = 30.0
# How long past its timeout an async piece may take to be cancelled, before it counts as hung.
CANCEL_SECONDS = 3.0
MAX_LOSSES = 3  # A worker that keeps dying with no piece to blame is not replaced for ever.


class Address(NamedTuple):
    """Who was sent what. The answer is reported with it."""

    number: int
    rank: int
    life: int


class Effects(Protocol):
    def plan(self, call: Any) -> None:
        """Work out the call's tasks, and report with `planned` or `fail`."""

    def send(self, call: Any, task: int, address: Address, envelope: Envelope) -> None:
        """Give a task to a rank, and report with `answered`."""

    def accept(self, call: Any, task: int, answer: Any) -> None:
        """This answer is the task's result."""

    def retry(self, call: Any, task: int) -> None:
        """The piece will be run again."""

    def fall_back(self, call: Any, fault: Fault) -> None:
        """Get the piece's result from the fallback, and report with `fell_back` or `fail`."""

    def end(self, call: Any, fault: Fault | None) -> None: ...

    def replace(self, rank: int) -> None:
        """End the rank's process, and start an empty one."""

    def dead_ranks(self) -> list[int]: ...


class Schedule:
    def __init__(
        self, size: int, effects: Effects, timeout: float | None, start_timeout: float
    ) -> None:
        self.now = 0.0  # in seconds; whoever reports an event sets it first
        self.broken_by: WorkerError | None = None
        self.stopped_because: str | None = None
        self.replays: list[CallState] = []  # what a new process repeats, in order
        self.replaces_workers = False  # whether any method of the group outlives a worker
        self._effects, self._timeout, self._start_timeout = effects, timeout, start_timeout
        self._workers = [WorkerState() for _ in range(size)]
        self._calls: dict[Any, CallState] = {}
        self._line = Line()
        self._retries: list[Piece] = []
        self._numbers = itertools.count()
        self._attempts: dict[int, Attempt] = {}  # those under way, in the order sent
        self._stragglers: dict[Attempt, None] = {}  # those that have failed on only some ranks
        self._deadlines: list[tuple[float, int]] = []  # a heap, with the attempts' numbers
        self._patience: float | None = None  # when the wait for stragglers ends

    # Events

    def submit(self, call: Any, terms: Terms, work: Work | None) -> None:
        """A new call. Without `work`, it waits for `inputs_ready`."""
        if (error := self.refusal(terms.method)) is not None:
            self._effects.end(call, Fault(error))
            return
        self._calls[call] = state = CallState(call, terms)
        self._line.add(state)
        self.replaces_workers |= terms.queue is not None and terms.queue.outlives_a_worker
        if work is not None:
            self.planned(call, work)

    def inputs_ready(self, call: Any) -> None:
        if (state := self._calls.get(call)) and state.stage is Stage.AWAITING_INPUTS:
            self._line.move(state, Stage.AWAITING_PLAN)

    def planned(self, call: Any, work: Work) -> None:
        if state := self._calls.get(call):
            state.replicas, state.unfinished = work.replicas, len(work.pieces)
            state.unsent.extend(work.pieces)
            self._line.move(state, Stage.READY)

    def answered(
        self, address: Address, answer: Any, failure: Failure | None, in_process_group: bool
    ) -> None:
        attempt, rank = self._attempts.get(address.number), address.rank
        worker = self._workers[rank]
        if attempt is None or address.life != worker.life:
            return
        if failure is not None and failure.cause is Cause.DIED:
            self._lose(rank, failure.summary)
            return
        worker.in_process_group |= in_process_group
        worker.end(attempt)
        attempt.waiting.remove(rank)
        if failure is not None:
            attempt.failures[rank] = failure
        elif rank in attempt.collectors and attempt.piece is not None:
            attempt.answer = answer
        elif rank in attempt.collectors and attempt.state.stage is not Stage.ENDED:
            self._effects.accept(attempt.state.call, attempt.tasks[rank], answer)
        if not attempt.waiting:
            self._conclude(attempt)
        elif attempt.failures and attempt not in self._stragglers:
            self._stragglers[attempt] = None
            self._set_deadline(attempt, GRACE_SECONDS)

    def fell_back(self, call: Any, task: int, answer: Any) -> None:
        if state := self._calls.get(call):
            self._finish_piece(state, task, answer)

    def fail(self, call: Any, fault: Fault) -> None:
        if state := self._calls.get(call):
            self._end(state, fault)

    def cancel(self, call: Any, fault: Fault) -> bool:
        """End the call with `fault` if any of it has yet to be sent."""
        if (state := self._calls.get(call)) is None:
            return False
        if state.stage is Stage.SENT and all(p.state is not state for p in self._retries):
            return False
        self._end(state, fault)
        return True

    def expire(self) -> None:
        """Act on every deadline that has passed."""
        while (due := self._first_deadline()) is not None and due <= self.now:
            attempt = self._attempts[heapq.heappop(self._deadlines)[1]]
            attempt.deadline = None
            self._time_out(attempt)
        if self._patience is not None and self._patience <= self.now:
            self._patience = None
            self._stop_waiting_for_stragglers()

    def stop(self, reason: str) -> None:
        self.stopped_because = self.stopped_because or reason
        self._end_all()

    def break_down(self, error: WorkerError, culprit: CallState | None = None) -> None:
        self.broken_by = self.broken_by or error
        if culprit is not None:
            self._end(culprit, Fault(error))
        self._end_all()

    def advance(self) -> None:
        """Start all that may start."""
        if state := self._line.next_to_plan():
            self._line.move(state, Stage.PLANNING)
            self._effects.plan(state.call)
        if self._retries:
            self._retries = [piece for piece in self._retries if not self._give_out(piece)]
        while self._send_a_piece() or self._send_an_ordinary_call():
            pass
        self._start_clocks()

    # Questions

    def refusal(self, method: str) -> WorkerError | None:
        """Why no call can succeed, if none can."""
        if self.stopped_because is not None:
            return faults.stopped(method, self.stopped_because)
        return None if self.broken_by is None else faults.after(self.broken_by, method)

    def next_deadline(self) -> float | None:
        due = self._first_deadline()
        return due if self._patience is None else min(self._patience, due or self._patience)

    def running_ranks(self, call: Any) -> list[int]:
        attempts = (each for each in self._attempts.values() if each.state.call is call)
        return sorted({rank for attempt in attempts for rank in attempt.waiting})

    # Sending

    def _send_an_ordinary_call(self) -> bool:
        # Stragglers may be in a collective, which the next call's would be paired with.
        if self._stragglers or (state := self._line.next_ordinary()) is None:
            return False
        self._line.move(state, Stage.SENT)
        if state.terms.replay:
            self.replays.append(state)
        collectors = frozenset(replica.collector for replica in state.replicas)
        self._start(Attempt(next(self._numbers), state, state.tasks_by_rank(), collectors))
        return True

    def _send_a_piece(self) -> bool:
        for state in self._line.next_queued():
            if self._give_out(Piece(state, state.unsent[0])):
                state.unsent.popleft()
                if not state.unsent:
                    self._line.move(state, Stage.SENT)
                return True
        return False

    def _give_out(self, piece: Piece) -> bool:
        """Send the piece to the free replica with the least work, if any is free."""
        state, best, least = piece.state, None, None
        for replica in state.replicas:
            if self._is_free(replica, piece):
                worker = self._workers[replica.ranks[0]]
                load = len(worker.running), replica.collector == piece.failed_on, worker.last_piece
                if least is None or load < least:
                    best, least = replica, load
        if best is None:
            return False
        number, tasks = next(self._numbers), dict.fromkeys(best.ranks, piece.task)
        self._workers[best.ranks[0]].last_piece = number
        attempt = Attempt(number, state, tasks, frozenset([best.collector]), piece)
        if (limit := self._limit(attempt)) is not None:
            self._set_deadline(attempt, limit + CANCEL_SECONDS * state.terms.is_async)
        self._start(attempt)
        return True

    def _is_free(self, replica: Replica, piece: Piece) -> bool:
        for rank in replica.ranks:
            if not self._workers[rank].has_room(piece.state.terms, piece.runs_alone):
                return False
        is_whole = (each.tasks.keys().isdisjoint(replica.ranks) for each in self._stragglers)
        return len(replica.ranks) == 1 or all(is_whole)

    def _start(self, attempt: Attempt) -> None:
        self._attempts[attempt.number] = attempt
        attempt.waiting.update(attempt.tasks)
        for rank in attempt.tasks:
            if self._workers[rank].replays is None or attempt.is_replay:
                self._send(attempt, rank)
            else:
                self._workers[rank].backlog.append(attempt)

    def _send(self, attempt: Attempt, rank: int) -> None:
        worker = self._workers[rank]
        worker.begin(attempt)
        settled = worker.settled if attempt.may_hold_a_collective else None
        envelope = Envelope(attempt.number, settled, rank in attempt.collectors)
        address = Address(attempt.number, rank, worker.life)
        self._effects.send(attempt.state.call, attempt.tasks[rank], address, envelope)

    # Ending

    def _conclude(self, attempt: Attempt) -> None:
        """Every rank has answered."""
        del self._attempts[attempt.number]
        self._stragglers.pop(attempt, None)
        for rank in attempt.failures if attempt.may_hold_a_collective else ():
            self._workers[rank].settled = max(self._workers[rank].settled, attempt.number)
        if attempt.failures:
            self._give_up(attempt)
        elif attempt.is_replay:
            self._replay_next(*attempt.tasks)
        elif attempt.piece is not None:
            self._finish_piece(attempt.state, attempt.piece.task, attempt.answer)
        else:
            self._end(attempt.state, None)
        for rank in () if attempt.is_replay else attempt.tasks:
            self._workers[rank].losses = 0

    def _give_up(self, attempt: Attempt) -> None:
        if attempt.is_given_up:
            return
        attempt.is_given_up, fault = True, faults.failed(attempt)
        if attempt.is_replay:
            assert isinstance(fault.error, WorkerError)
            self.break_down(fault.error)
        elif attempt.piece is not None:
            attempt.piece.runs_alone, attempt.piece.failed_on = False, min(attempt.failures)
            self._charge(attempt.piece, fault)
        else:
            self._end(attempt.state, fault)

    def _charge(self, piece: Piece, fault: Fault) -> None:
        """The piece has used up a try."""
        state, policy = piece.state, piece.state.terms.queue
        assert policy is not None
        piece.failures += 1
        if piece.failures <= policy.retries:
            self._retry(piece)
        elif not policy.has_fallback:
            self._end(state, fault._replace(piece=piece.task))
        elif state.stage is not Stage.ENDED:
            self._effects.fall_back(state.call, fault._replace(piece=piece.task))

    def _retry(self, piece: Piece) -> None:
        if piece.state.stage is not Stage.ENDED:
            self._retries.append(piece)
            self._effects.retry(piece.state.call, piece.task)

    def _finish_piece(self, state: CallState, task: int, answer: Any) -> None:
        if state.stage is not Stage.ENDED:
            self._effects.accept(state.call, task, answer)
            state.unfinished -= 1
            if not state.unfinished:
                self._end(state, None)

    def _end(self, state: CallState, fault: Fault | None) -> None:
        if state.stage is Stage.ENDED:
            return
        self._line.move(state, Stage.ENDED)
        del self._calls[state.call]
        if self._retries:
            self._retries = [piece for piece in self._retries if piece.state is not state]
        if state in self.replays:  # Only a method's last call that succeeded is repeated.
            earlier = self.replays[: self.replays.index(state)]
            dropped = [state] if fault else [s for s in earlier if s.terms[:2] == state.terms[:2]]
            self.replays = [each for each in self.replays if each not in dropped]
        self._effects.end(state.call, fault)

    def _end_all(self) -> None:
        for state in list(self._calls.values()):
            error = self.refusal(state.terms.method)
            assert error is not None
            self._end(state, Fault(error))
        self._attempts, self._stragglers, self._patience = {}, {}, None
        self._workers = [WorkerState() for _ in self._workers]

    # Time

    def _limit(self, attempt: Attempt) -> float | None:
        terms = attempt.state.terms
        if attempt.is_replay or terms.role is None:
            return self._start_timeout
        return (terms.queue.timeout if terms.queue else None) or self._timeout

    def _set_deadline(self, attempt: Attempt, seconds: float) -> None:
        attempt.deadline = self.now + seconds
        heapq.heappush(self._deadlines, (attempt.deadline, attempt.number))

    def _first_deadline(self) -> float | None:
        while self._deadlines:
            due, number = self._deadlines[0]
            if number in self._attempts and self._attempts[number].deadline == due:
                return due
            heapq.heappop(self._deadlines)
        return None

    def _start_clocks(self) -> None:
        # An ordinary call's time starts when nothing is before it, since it may wait for any rank.
        first = next(iter(self._attempts.values()), None)
        if first is not None and first.deadline is None and not first.failures:
            limit = self._limit(first)
            if limit is not None and all(self._workers[r].replays is None for r in first.waiting):
                self._set_deadline(first, limit)
        if not (self._stragglers and self._held_up_by_stragglers()):
            self._patience = None
        elif self._patience is None:
            self._patience = self.now + (self._timeout or STRAGGLER_SECONDS)

    def _time_out(self, attempt: Attempt) -> None:
        if attempt.failures:  # The grace is over.
            self._give_up(attempt)
            return
        terms, ranks = attempt.state.terms, sorted(attempt.waiting)
        others = (each for rank in ranks for each in self._workers[rank].running)
        if attempt.piece and terms.is_async and any(not o.state.terms.is_async for o in others):
            self._set_deadline(attempt, CANCEL_SECONDS)  # Its worker is busy, which is not hung.
            return
        for rank in ranks:
            if self.broken_by is None:
                self._lose(rank, "", hung_in=attempt)

    def _held_up_by_stragglers(self) -> CallState | None:
        if state := self._line.next_ordinary():
            return state
        healthy = (each for each in self._attempts.values() if not each.failures)
        if self._timeout is not None and (sent := [a.state for a in healthy if a.piece is None]):
            return sent[0]
        if len(self._attempts) > len(self._stragglers):
            return None
        return next(iter([piece.state for piece in self._retries] + self._line.next_queued()), None)

    def _stop_waiting_for_stragglers(self) -> None:
        if not self._stragglers or (state := self._held_up_by_stragglers()) is None:
            return
        attempt = next(iter(self._stragglers))
        advice = (
            "That call has failed, so they may be waiting in a collective, and "
            f"{state.terms.method} cannot run. restart() frees them."
        )
        seconds = self._timeout or STRAGGLER_SECONDS
        error = faults.timed_out(
            attempt.state.terms.method, sorted(attempt.waiting), seconds, advice
        )
        if self._timeout is None:
            self._end(state, Fault(error))
        else:
            self.break_down(error, state)

    # Replacing a worker

    def _lose(self, rank: int, details: str, hung_in: Attempt | None = None) -> None:
        """The rank's process is dead, or hung. Replace it if no state that matters is lost."""
        worker = self._workers[rank]
        running = list(worker.running)
        # Nothing behind a call that is not async has begun.
        blocking = [n for n, attempt in enumerate(running) if not attempt.state.terms.is_async]
        begun = running[: blocking[0] + 1] if blocking else running
        pieces = [attempt.piece for attempt in running if attempt.piece is not None]
        fatal = [attempt for attempt in begun if not self._outlives_its_worker(attempt)]
        worker.losses += not pieces
        is_replaced = not (fatal or worker.in_process_group or worker.losses > MAX_LOSSES)

        culprit = hung_in or (fatal or begun)[0]
        method = culprit.state.terms.method
        if hung_in is None:
            ranks = [rank] if is_replaced else sorted({rank, *self._effects.dead_ranks()})
            error = faults.died(ranks, method, details, is_replaced)
        else:
            ranks = [rank] if is_replaced else sorted(hung_in.waiting)
            advice = "It was replaced." if is_replaced else "restart() frees them."
            error = faults.timed_out(method, ranks, self._limit(hung_in) or 0, advice)
        if not is_replaced:
            self.break_down(error, culprit.state)
            return

        self._replace(rank, running)
        for piece in pieces:
            piece.runs_alone = True
            if len(pieces) > 1:
                self._retry(piece)
            else:
                self._charge(piece, Fault(error))

    def _outlives_its_worker(self, attempt: Attempt) -> bool:
        terms = attempt.state.terms
        if terms.queue is not None:
            return terms.queue.outlives_a_worker
        return terms.replay and self.replaces_workers

    def _replace(self, rank: int, running: Sequence[Attempt]) -> None:
        old = self._workers[rank]
        backlog = [each for each in running if each.piece is None and not each.is_replay]
        for attempt in running:
            if attempt not in backlog:
                del self._attempts[attempt.number]
            elif not attempt.failures:
                attempt.deadline = None
        backlog += old.backlog
        to_be_sent = {attempt.state for attempt in backlog}
        last_calls: dict[tuple[Any, ...], CallState] = {}
        for state in self.replays:
            if state not in to_be_sent and rank in state.tasks_by_rank():
                last_calls.pop(state.terms[:2], None)
                last_calls[state.terms[:2]] = state
        self._workers[rank] = WorkerState(
            old.life + 1, replays=deque(last_calls.values()), backlog=backlog, losses=old.losses
        )
        self._effects.replace(rank)
        self._replay_next(rank)

    def _replay_next(self, rank: int) -> None:
        worker = self._workers[rank]
        if worker.replays:
            state = worker.replays.popleft()
            tasks = {rank: state.tasks_by_rank()[rank]}
            attempt = Attempt(next(self._numbers), state, tasks, frozenset(), is_replay=True)
            self._set_deadline(attempt, self._start_timeout)
            self._start(attempt)
            return
        backlog, worker.replays, worker.backlog = worker.backlog, None, []
        for attempt in backlog:
            self._send(attempt, rank)
