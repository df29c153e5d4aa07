"""`Schedule`: every decision of one group, as a state machine with no thread, clock or Ray.

Its methods are events. After each, `advance` sends whatever may now be sent.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from typing import Any

from controller.errors import WorkerError
from controller.scheduling import faults
from controller.scheduling.deadlines import Deadlines
from controller.scheduling.effects import Address, Effects
from controller.scheduling.faults import Fault
from controller.scheduling.line import Line
from controller.scheduling.records import Attempt, CallState, Piece, Stage, Terms, Work
from controller.scheduling.replacement import Replacement
from controller.scheduling.workers import WorkerState, free_replica
from controller.transport.messages import Cause, Envelope, Failure

# After one rank fails, the others get this long. The error then names the lowest rank, and a death
# is not hidden by the errors that it causes in its peers.
GRACE_SECONDS = 0.5
# How long a call waits for ranks that are still in a failed one, if the group has no timeout.
STRAGGLER_SECONDS = 30.0


class Schedule:
    def __init__(
        self, size: int, effects: Effects, timeout: float | None, start_timeout: float
    ) -> None:
        self.now = 0.0  # in seconds; whoever reports an event sets it first
        self.broken_by: WorkerError | None = None
        self.stopped_because: str | None = None
        self.replacement = Replacement()
        self._effects, self._timeout = effects, timeout
        self._workers = [WorkerState() for _ in range(size)]
        self._calls: dict[Any, CallState] = {}
        self._line = Line()
        self._retries: list[Piece] = []
        self._numbers = itertools.count()
        # Those under way. A plain dict is slow to find its first item after many have left.
        self._attempts: OrderedDict[int, Attempt] = OrderedDict()
        self._deadlines = Deadlines(self._attempts, timeout, start_timeout)
        self._stragglers: dict[Attempt, None] = {}  # those that have failed on only some ranks
        self._patience = math.inf  # when the wait for stragglers ends

    # Events

    def submit(self, call: Any, terms: Terms, work: Work | None) -> None:
        """A new call. Without `work`, it waits for `inputs_ready`."""
        if (error := self.refusal(terms.method)) is not None:
            self._effects.end(call, Fault(error))
            return
        self._calls[call] = state = CallState(call, terms)
        self._line.add(state)
        self.replacement.is_wanted |= terms.queue is not None and terms.queue.outlives_a_worker
        if work is not None:
            self.planned(call, work)

    def inputs_ready(self, call: Any) -> None:
        if (state := self._calls.get(call)) and state.stage is Stage.AWAITING_INPUTS:
            self._line.move(state, Stage.AWAITING_PLAN)

    def planned(self, call: Any, work: Work) -> None:
        if state := self._calls.get(call):
            state.replicas, state.unfinished = work.replicas, len(work.pieces)
            if (policy := state.terms.queue) is not None:
                state.unsent.extend(Piece(state, task, policy) for task in work.pieces)
            self._line.move(state, Stage.READY)

    def answered(
        self, address: Address, answer: Any, failure: Failure | None, in_process_group: bool
    ) -> None:
        attempt, rank = self._attempts.get(address.number), address.rank
        worker = self._workers[rank]
        if attempt is None or address.life != worker.life or rank not in attempt.waiting:
            return
        if failure is not None and failure.cause is Cause.DIED:
            self._lose(rank, failure.summary)
            return
        worker.in_process_group |= in_process_group
        worker.end(attempt)
        attempt.waiting.remove(rank)
        if failure is not None:
            attempt.failures[rank] = failure
            if attempt.is_ordinary and attempt.state.terms.replay:
                self.replacement.record_failure(attempt.state)
        elif rank in attempt.collectors and attempt.piece is not None:
            attempt.answer = answer
        elif rank in attempt.collectors and attempt.state.stage is not Stage.ENDED:
            self._effects.accept(attempt.state.call, attempt.tasks[rank], answer)
        if not attempt.waiting:
            self._conclude(attempt)
        elif attempt.failures and attempt not in self._stragglers:
            self._stragglers[attempt] = None
            self._deadlines.set(attempt, self.now + GRACE_SECONDS)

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
        while attempt := self._deadlines.pop_passed(self.now):
            self._time_out(attempt)
        if self._patience <= self.now:
            self._patience = math.inf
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

    def next_deadline(self) -> float:
        """When `expire` next has something to do, or infinity."""
        return min(self._deadlines.first(), self._patience)

    def running_ranks(self, call: Any) -> list[int]:
        attempts = (each for each in self._attempts.values() if each.state.call is call)
        return sorted({rank for attempt in attempts for rank in attempt.waiting})

    # Sending

    def _send_an_ordinary_call(self) -> bool:
        # Stragglers may be in a collective, which the next call's would be paired with.
        if self._stragglers or (state := self._line.next_ordinary()) is None:
            return False
        self._line.move(state, Stage.SENT)
        state.number = next(self._numbers)
        if state.terms.replay:
            self.replacement.replays.append(state)
        collectors = frozenset(replica.collector for replica in state.replicas)
        attempt = Attempt(state.number, state, state.tasks_by_rank(), collectors)
        self._begin(attempt)
        for rank in attempt.tasks:
            if (backlog := self._workers[rank].backlog) is None:
                self._send(attempt, rank)
            else:
                backlog.append(attempt)
        return True

    def _send_a_piece(self) -> bool:
        for state in self._line.next_queued():
            if self._give_out(state.unsent[0]):
                state.unsent.popleft()
                if not state.unsent:
                    self._line.move(state, Stage.SENT)
                return True
        return False

    def _give_out(self, piece: Piece) -> bool:
        if (replica := free_replica(self._workers, piece, self._stragglers)) is None:
            return False
        tasks, collectors = dict.fromkeys(replica.ranks, piece.task), frozenset([replica.collector])
        attempt = Attempt(next(self._numbers), piece.state, tasks, collectors, piece)
        self._begin(attempt)
        self._deadlines.start(attempt, self.now)
        for rank in tasks:
            self._workers[rank].last_piece = attempt.number
            self._send(attempt, rank)
        return True

    def _begin(self, attempt: Attempt) -> None:
        self._attempts[attempt.number] = attempt
        attempt.waiting.update(attempt.tasks)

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
        for rank in () if attempt.is_replay else attempt.tasks:
            self._workers[rank].losses = 0
        if attempt.failures:
            self._give_up(attempt)
        elif attempt.is_replay:
            self._catch_up(*attempt.tasks)
        elif attempt.piece is not None:
            self._finish_piece(attempt.state, attempt.piece.task, attempt.answer)
        else:
            self._end(attempt.state, None)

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
        piece.failures += 1
        if piece.failures <= piece.policy.retries:
            self._retry(piece)
        elif not piece.policy.has_fallback:
            self._end(piece.state, fault._replace(piece=piece.task))
        elif piece.state.stage is not Stage.ENDED:
            self._effects.fall_back(piece.state.call, fault._replace(piece=piece.task))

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
        state.unsent.clear()
        if self._retries:
            self._retries = [piece for piece in self._retries if piece.state is not state]
        if state.terms.replay and fault is None:
            self.replacement.record_success(state)
        elif state.terms.replay:
            self.replacement.record_failure(state)
        self._effects.end(state.call, fault)

    def _end_all(self) -> None:
        for state in list(self._calls.values()):
            error = self.refusal(state.terms.method)
            assert error is not None
            self._end(state, Fault(error))
        self._attempts.clear()
        self._stragglers, self._patience = {}, math.inf
        self._workers = [WorkerState() for _ in self._workers]

    # Time

    def _start_clocks(self) -> None:
        # An ordinary call's time starts when nothing is before it, since it may wait for any rank.
        first = next(iter(self._attempts.values()), None)
        is_new = first and first.is_ordinary and first.deadline is None and not first.failures
        if first and is_new and all(self._workers[rank].backlog is None for rank in first.waiting):
            self._deadlines.start(first, self.now)
        if self._stragglers and self._held_up_by_stragglers():
            self._patience = min(self._patience, self.now + (self._timeout or STRAGGLER_SECONDS))
        else:
            self._patience = math.inf

    def _time_out(self, attempt: Attempt) -> None:
        if attempt.failures:  # The grace is over.
            self._give_up(attempt)
            return
        workers = {rank: self._workers[rank] for rank in sorted(attempt.waiting)}
        if attempt.piece is not None and attempt.state.terms.is_async:
            is_busy = any(not a.state.terms.is_async for w in workers.values() for a in w.running)
            is_replaceable = all(map(self.replacement.is_possible, workers.values()))
            if is_busy and self._deadlines.extend(attempt, self.now, is_replaceable):
                return
        for rank in workers:
            if self.broken_by is None:
                self._lose(rank, "", hung_in=attempt)

    def _held_up_by_stragglers(self) -> CallState | None:
        if state := self._line.next_ordinary():
            return state
        if self._timeout is not None:
            for attempt in self._attempts.values():
                if attempt.is_ordinary and not attempt.failures:
                    return attempt.state
        if len(self._attempts) > len(self._stragglers):
            return None
        return next(iter([piece.state for piece in self._retries] + self._line.next_queued()), None)

    def _stop_waiting_for_stragglers(self) -> None:
        if not self._stragglers or (state := self._held_up_by_stragglers()) is None:
            return
        seconds = self._timeout or STRAGGLER_SECONDS
        error = faults.held_up(next(iter(self._stragglers)), state.terms.method, seconds)
        if self._timeout is None:
            self._end(state, Fault(error))
        else:
            self.break_down(error, state)

    # Losing a worker

    def _lose(self, rank: int, details: str, hung_in: Attempt | None = None) -> None:
        """The rank's process is dead, or hung. Replace it if no state that matters is lost."""
        worker = self._workers[rank]
        is_replaced = self.replacement.is_possible(worker)
        culprit = hung_in or self.replacement.obstacle(worker) or worker.begun()[0]
        method = culprit.state.terms.method
        if hung_in is None:
            ranks = [rank] if is_replaced else sorted({rank, *self._effects.dead_ranks()})
            error = faults.died(ranks, method, details, is_replaced)
        else:
            ranks = [rank] if is_replaced else sorted(hung_in.waiting)
            advice = "It was replaced." if is_replaced else "restart() frees them."
            error = faults.timed_out(method, ranks, self._deadlines.limit(hung_in) or 0, advice)
        if not is_replaced:
            self.break_down(error, culprit.state)
            return

        self._replace(rank)
        pieces = worker.pieces()
        for piece in pieces:
            piece.runs_alone = True
            if len(pieces) > 1:
                self._retry(piece)
            else:
                self._charge(piece, Fault(error))

    def _replace(self, rank: int) -> None:
        lost = self._workers[rank]
        for attempt in lost.running:
            if not attempt.is_ordinary:
                del self._attempts[attempt.number]
            elif not attempt.failures:
                attempt.deadline = None
        self._workers[rank] = self.replacement.successor(rank, lost, self._numbers)
        self._effects.replace(rank)
        self._catch_up(rank)

    def _catch_up(self, rank: int) -> None:
        """Send a new worker its backlog, as far as the next replay, whose answer is awaited."""
        worker = self._workers[rank]
        while worker.backlog:
            attempt = worker.backlog.popleft()
            self._send(attempt, rank)
            if attempt.is_replay:
                self._begin(attempt)
                self._deadlines.start(attempt, self.now)
                return
        worker.backlog = None
