"""`Schedule`: every decision of one group, as a state machine with no thread, clock or Ray.

Its methods are events. After each, `advance` sends whatever may now be sent. `records.py` has the
table of a call's stages. The group itself has three states:

| state   | entered by                                 | a new call                 |
| ------- | ------------------------------------------ | -------------------------- |
| running | being made                                 | takes its place            |
| broken  | `break_down`: a loss that cannot be mended | fails, and says to restart |
| stopped | `stop`, from either of the others          | fails, and says why        |
"""

from __future__ import annotations

import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, NamedTuple

from controller.errors import WorkerError
from controller.scheduling import faults
from controller.scheduling.deadlines import Deadlines
from controller.scheduling.effects import Address, Effects, Recipient
from controller.scheduling.faults import Fault
from controller.scheduling.outages import FailedReplay, FailedReplays, Outage
from controller.scheduling.records import Attempt, CallState, Piece, SessionState, Stage
from controller.scheduling.replacement import Replacement
from controller.scheduling.routing import Router
from controller.scheduling.unsent import Unsent
from controller.scheduling.workers import WorkerState
from controller.transport.messages import Cause, Envelope, Failure

if TYPE_CHECKING:
    from controller.call.plan import Plan
    from controller.call.spec import CallSpec, SessionSpec

_log = logging.getLogger("controller")

# After one rank fails, the others get this long. The error then names the lowest rank, and a death
# is not hidden by the errors that it causes in its peers.
GRACE_SECONDS = 0.5
# How long a call waits for ranks that are still in a failed one, if the group has no timeout.
STRAGGLER_SECONDS = 30.0


class GroupSpec(NamedTuple):
    name: str
    size: int
    timeout: float | None
    start_timeout: float
    stall_seconds: float = math.inf
    has_processes: bool = True  # Without, no worker times out or is replaced.
    wants_replacement: bool = False  # whether a registered queue outlives a worker


class Schedule:
    def __init__(self, group: GroupSpec, effects: Effects) -> None:
        self.now = 0.0  # in seconds; whoever reports an event sets it first
        self.broken_by: WorkerError | None = None
        self.stopped_because: str | None = None
        # The `replay` calls that the group's end took down, and whether each is safe to repeat.
        self.cut_short: dict[Any, bool] = {}
        self.replacement = Replacement(group.wants_replacement)
        self.workers = [WorkerState() for _ in range(group.size)]
        self.calls: dict[Any, CallState] = {}
        self.sessions: dict[SessionSpec, SessionState] = {}
        self.unsent = Unsent()
        self.retries: list[Piece] = []
        self.stragglers: dict[Attempt, None] = {}  # attempts that have failed on only some ranks
        self._group, self._effects = group, effects
        self._outage = Outage()
        self._failed_replays = FailedReplays()
        self._router = Router(group.name, self.workers, self.stragglers)
        self._numbers = itertools.count()
        # Those under way. A plain dict is slow to find its first item after many have left.
        self._attempts: OrderedDict[int, Attempt] = OrderedDict()
        self._deadlines = Deadlines(self._attempts, group.timeout, group.start_timeout)
        self._straggler_deadline = math.inf
        self._overlapped: set[str] = set()  # async methods during which a piece has started

    # Events of calls

    def submit(self, call: Recipient, spec: CallSpec, plan: Plan | None) -> None:
        """A new call. Without a plan, it waits for `inputs_ready`."""
        if (fault := self._objection(spec)) is not None:
            call.end(fault)
            return
        state = self.calls[call] = CallState(call, spec, spec.order, spec.priority, self.now)
        self.unsent.add(state)
        if spec.session is not None:
            state.session = self.sessions[spec.session]
            state.session.calls[state] = None
        if spec.replay:
            self._failed_replays.note_call(state)
        self.replacement.is_wanted |= state.outlives_a_worker
        if plan is not None:
            self.planned(call, plan)

    def inputs_ready(self, call: Recipient) -> None:
        if (state := self.calls.get(call)) and state.stage is Stage.AWAITING_INPUTS:
            self.unsent.move(state, Stage.AWAITING_PLAN)

    def planned(self, call: Recipient, plan: Plan) -> None:
        if (state := self.calls.get(call)) is None:
            return
        state.replicas, state.messages = plan.split.replicas, list(plan.messages)
        state.has_batch = plan.has_batch
        if (queue := state.spec.queue) is not None:
            state.unsent.extend([Piece(state, task) for task in plan.split.pieces])
            state.unfinished = len(state.unsent)
            pinned_to = state.session.rank if state.session and state.is_pinned else None
            state.room = state.spec.key, queue.slots, queue.mesh, state.priority, pinned_to
        self.unsent.move(state, Stage.READY)
        if not state.messages:
            self._end(state, None)

    def answered(
        self, address: Address, answer: Any, failure: Failure | None, in_process_group: bool
    ) -> None:
        rank, worker = address.rank, self.workers[address.rank]
        attempt = self._attempts.get(address.number)
        if address.generation != worker.generation or attempt not in worker.running:
            return
        if self.is_over:
            worker.end(attempt)
            return
        if failure is not None and failure.cause is Cause.DIED:
            self._lose(rank, attempt, failure)
            return
        state = attempt.state
        worker.in_process_group |= in_process_group
        worker.end(attempt)
        attempt.waiting.remove(rank)
        if failure is not None:
            attempt.failures[rank] = failure
            if attempt.is_ordinary and state.spec.replay and state.outage is None:
                self._fail_replay(state, faults.failed(attempt))
        elif rank in attempt.collectors and attempt.piece is not None:
            attempt.answer = answer
        elif rank in attempt.collectors and state.stage is not Stage.ENDED:
            state.call.accept(attempt.tasks[rank], answer, 0)
        # Before this attempt is settled, so that every rank is told the same of a held call.
        if worker.held and not (attempt.is_repeat and failure):
            self._send_held(rank)
        if not attempt.waiting:
            self._conclude(attempt)
        elif attempt.failures and attempt not in self.stragglers:
            self.stragglers[attempt] = None
            self._deadlines.set(attempt, self.now + GRACE_SECONDS)

    def fell_back(self, piece: Piece, answer: Any) -> None:
        self._finish_piece(piece, answer)

    def fail(self, call: Recipient, fault: Fault) -> None:
        if state := self.calls.get(call):
            self._end(state, fault)

    def cancel(self, call: Recipient, running: bool = False, why: str = "") -> bool:
        """End the call if any of it has yet to be sent, or with `running` if it is a queue's."""
        if (state := self.calls.get(call)) is None:
            return False
        has_unsent = state.stage is not Stage.SENT or any(p.state is state for p in self.retries)
        running &= state.spec.queue is not None
        if not (has_unsent or running):
            return False
        self._end(state, Fault(CancelledError(f"{state.spec.method} was cancelled{why}.")))
        for attempt in state.attempts if running and state.spec.is_async else ():
            attempt.is_given_up = True  # Its failure will be nobody's fault.
            for rank in attempt.waiting:
                self._effects.abort(Address(attempt.number, rank, self.workers[rank].generation))
        return True

    def acknowledge(self, outage: Outage) -> None:
        """The failure of a `replay` call has been raised to someone, or the group is restarted."""
        outage.dealt_with_at = min(outage.dealt_with_at, self.now)

    # Events of sessions

    def open_session(self, spec: SessionSpec) -> None:
        rank = self._router.rank_for(spec.places)
        session = self.sessions[spec] = SessionState(spec, spec.order, self.now, rank)
        self.workers[rank].sessions[session] = None
        self.unsent.add(session)
        self.replacement.is_wanted = True
        if failed := self._failed_replays.covering(spec.order):
            session.fault = faults.after_replay(failed, "This session")

    def close_session(self, spec: SessionSpec) -> None:
        if session := self.sessions.pop(spec, None):
            for state in list(session.calls):
                self.cancel(state.call, True, ", as its session closed. Await it inside the block")
            self._router.close(session)
            self.unsent.remove(session)

    # Events of the group

    def expire(self) -> None:
        """Act on every deadline that has passed."""
        while attempt := self._deadlines.pop_passed(self.now):
            self._time_out(attempt)
        if self._straggler_deadline <= self.now:
            self._straggler_deadline = math.inf
            self._stop_waiting_for_stragglers()

    def stop(self, reason: str, is_restart: bool = False) -> None:
        self.stopped_because = self.stopped_because or reason
        if is_restart:
            self.acknowledge(self._outage)
        for state in self.calls.values():
            if state.spec.replay and state.attempts:  # It may be the very call that hangs.
                self.cut_short[state.call] = False
        self._end_all()

    def break_down(self, error: WorkerError, culprit: CallState | None = None) -> None:
        self.broken_by = self.broken_by or error
        if culprit is not None:
            self._outage.mark(error)
            if culprit.spec.replay and culprit.stage is not Stage.ENDED:
                self.cut_short.setdefault(culprit.call, False)
            self._end(culprit, Fault(error))
        self._end_all()

    def advance(self) -> None:
        """Start all that may start."""
        if self.is_over:
            self._straggler_deadline = math.inf
            return
        if state := self.unsent.next_to_plan():
            self.unsent.move(state, Stage.PLANNING)
            self._effects.plan(state.call)
        if self.retries:
            self.retries = [piece for piece in self.retries if not self._give_out(piece)]
        while self._send_an_ordinary_call() or self._send_a_piece():
            pass
        self._start_clocks()

    # Questions

    @property
    def is_over(self) -> bool:
        return self.broken_by is not None or self.stopped_because is not None

    def refusal(self, method: str) -> WorkerError | None:
        """Why no call can succeed, if none can. Any thread may ask."""
        if self.stopped_because is not None:
            error = faults.stopped(method, self.stopped_because)
        elif self.broken_by is not None:
            error = faults.after(self.broken_by, method)
        else:
            return None
        self._outage.mark(error)
        return error

    def next_deadline(self) -> float:
        """When `expire` or `advance` next has something to do, or infinity."""
        deadline = min(self._deadlines.first(), self._straggler_deadline)
        for piece in self.retries:
            if self.now < piece.choosy_until < deadline:
                deadline = piece.choosy_until
        return deadline

    def running_ranks(self, call: Recipient) -> list[int]:
        attempts = state.attempts if (state := self.calls.get(call)) else ()
        return sorted({rank for attempt in attempts for rank in attempt.waiting})

    def rank_of(self, spec: SessionSpec) -> int | None:
        return session.rank if (session := self.sessions.get(spec)) else None

    def ahead_of(self, call: Recipient) -> list[Any]:
        """The calls that must be sent, and the sessions that must close, before this is sent."""
        if (state := self.calls.get(call)) is None or state.stage is Stage.SENT:
            return []
        ahead = self.unsent.all_ahead_of(state)
        return [each.call if isinstance(each, CallState) else each.spec for each in ahead]

    def _objection(self, spec: CallSpec) -> Fault | None:
        """Why a new call cannot succeed, if it cannot."""
        if (error := self.refusal(spec.method)) is not None:
            return Fault(error)
        if spec.session is not None:
            if (session := self.sessions.get(spec.session)) is None:
                return Fault(CancelledError(f"The session of {spec.method} was closed."))
            return session.fault and faults.anew(session.fault)
        failed = spec.is_users_queue and self._failed_replays.covering(spec.order)
        return faults.after_replay(failed, spec.method) if failed else None

    # Sending

    def _send_an_ordinary_call(self) -> bool:
        # Stragglers may be in a collective, which the next call's would be paired with.
        if self.stragglers or (state := self.unsent.next_ordinary()) is None:
            return False
        self.unsent.move(state, Stage.SENT)
        state.number = next(self._numbers)
        if state.spec.replay:
            self.replacement.replays.append(state)
        collectors = frozenset([replica.collector for replica in state.replicas])
        attempt = Attempt(state.number, state, state.tasks_by_rank(), collectors)
        self._begin(attempt)
        attempt.held = len(attempt.tasks)
        for rank in attempt.tasks:
            self.workers[rank].held.append(attempt)
            self._send_held(rank)
        return True

    def _send_held(self, rank: int) -> None:
        worker = self.workers[rank]
        while worker.held and worker.may_start(worker.held[0]):
            attempt = worker.held.popleft()
            if attempt.is_repeat:
                self._begin(attempt)
                self._deadlines.start(attempt, self.now)
            else:
                attempt.held -= 1
            self._send(attempt, rank)

    def _send_a_piece(self) -> bool:
        for state in self.unsent.next_queued():
            if self._give_out(state.unsent[0]):
                state.unsent.popleft()
                if not state.unsent:
                    self.unsent.move(state, Stage.SENT)
                return True
        return False

    def _give_out(self, piece: Piece) -> bool:
        if (replica := self._router.replica_for(piece, self.now)) is None:
            return False
        state = piece.state
        tasks, collectors = dict.fromkeys(replica.ranks, piece.task), frozenset([replica.collector])
        attempt = Attempt(next(self._numbers), state, tasks, collectors, piece)
        self._begin(attempt)
        self._deadlines.start(attempt, self.now)
        if state.session is not None:
            state.session.pieces_sent += 1
        for rank in tasks:
            worker = self.workers[rank]
            if worker.async_calls and state.spec.is_users_queue:
                self._warn_of_overlap(state, worker)
            worker.last_piece = attempt.number
            attempt.is_trial |= self._router.is_a_trial(rank)
            self._send(attempt, rank)
        return True

    def _warn_of_overlap(self, state: CallState, worker: WorkerState) -> None:
        for method in {each.state.spec.method for each in worker.running if each.is_ordinary}:
            if method not in self._overlapped:
                self._overlapped.add(method)
                _log.warning(
                    "A piece of %s starts while the async method %s is running on its worker. If "
                    "that sets the worker's state, as loading weights does, register it with "
                    "replay=True, and pieces will wait for it.",
                    *(state.spec.method, method),
                )

    def _begin(self, attempt: Attempt) -> None:
        self._attempts[attempt.number] = attempt
        attempt.state.attempts[attempt] = None
        attempt.waiting.update(attempt.tasks)

    def _send(self, attempt: Attempt, rank: int) -> None:
        worker, state = self.workers[rank], attempt.state
        worker.begin(attempt, self.now)
        settled = worker.settled if attempt.may_hold_a_collective else None
        envelope = Envelope(attempt.number, settled, rank in attempt.collectors)
        address = Address(attempt.number, rank, worker.generation)
        self._effects.send(state.call, state.messages[attempt.tasks[rank]], address, envelope)

    # Ending

    def _forget(self, attempt: Attempt) -> None:
        del self._attempts[attempt.number], attempt.state.attempts[attempt]
        self.stragglers.pop(attempt, None)

    def _conclude(self, attempt: Attempt) -> None:
        """Every rank has answered."""
        self._forget(attempt)
        for rank in attempt.failures if attempt.may_hold_a_collective else ():
            self.workers[rank].settled = max(self.workers[rank].settled, attempt.number)
        for rank in () if attempt.is_repeat else attempt.tasks:
            self.workers[rank].losses = 0
        if attempt.failures:
            self._give_up(attempt)
        elif (piece := attempt.piece) is not None:
            self._finish_piece(piece, attempt.answer)
            if piece.state.spec.is_users_queue:
                for rank in self._router.record_success(attempt, piece):
                    self._replace_if_possible(rank, piece.state)
        elif not attempt.is_repeat:
            self._end(attempt.state, None)

    def _give_up(self, attempt: Attempt) -> None:
        if attempt.is_given_up:
            return
        attempt.is_given_up, fault = True, faults.failed(attempt)
        if fault.failure is not None and fault.failure.cause is Cause.INTERRUPTED:
            Outage(dealt_with_at=self.now).mark(fault.error)  # The user has had the Ctrl-C.
        if attempt.is_repeat:
            assert isinstance(fault.error, WorkerError)
            self.break_down(fault.error)
        elif (piece := attempt.piece) is not None:
            piece.runs_alone = False
            if piece.state.spec.is_users_queue:
                self._router.record_failure(attempt, piece)
            self._charge(piece, fault)
        else:
            self._end(attempt.state, fault)

    def _charge(self, piece: Piece, fault: Fault) -> None:
        """The piece has used up a try."""
        state, queue = piece.state, piece.state.spec.queue
        assert queue is not None
        piece.failures += 1
        if piece.failures <= queue.retries and not state.is_pinned:
            piece.retries += 1
            self._run_again(piece)
        elif queue.fallback is None:
            self._end(state, fault._replace(piece=piece.task))
        elif state.stage is not Stage.ENDED:
            message = state.messages[piece.task]
            self._effects.fall_back(state.call, piece, message, fault._replace(piece=piece.task))

    def _run_again(self, piece: Piece) -> None:
        if piece.state.stage is not Stage.ENDED:
            piece.choosy_until = self.now + self._group.stall_seconds
            self.retries.append(piece)

    def _finish_piece(self, piece: Piece, answer: Any) -> None:
        if (state := piece.state).stage is not Stage.ENDED:
            state.messages[piece.task] = None
            state.call.accept(piece.task, answer, piece.retries)
            state.unfinished -= 1
            if not state.unfinished:
                self._end(state, None)

    def _end(self, state: CallState, fault: Fault | None) -> None:
        if state.stage is Stage.ENDED:
            return
        self.unsent.move(state, Stage.ENDED)
        del self.calls[state.call]
        state.unsent.clear()
        if state.session is not None:
            del state.session.calls[state]
        if self.retries:
            self.retries = [piece for piece in self.retries if piece.state is not state]
        if state.spec.replay and fault is None:
            self.replacement.record_success(state)
        elif state.spec.replay and fault is not None:
            self._end_failed_replay(state, fault)
        state.call.end(fault)

    def _end_failed_replay(self, state: CallState, fault: Fault) -> None:
        self.replacement.record_failure(state)
        if state.outage is None and not (self.is_over or isinstance(fault.error, CancelledError)):
            self._fail_replay(state, fault)
        if state.outage is not None:
            state.outage.mark(fault.error)

    def _fail_replay(self, state: CallState, fault: Fault) -> None:
        """A worker lacks the state that the call was to set, so no later piece may run."""
        self.replacement.record_failure(state)
        state.outage = Outage(self._effects)
        error = faults.of_replay(fault.error, state.spec.method)
        failed = FailedReplay(state.spec, error, fault.failure, state.outage)
        self._failed_replays.add(failed, self.calls.values())
        for session in self.sessions.values():
            if failed.covers(session.order):
                session.fault = faults.after_replay(failed, "This session")
        for each in list(self.calls.values()):
            if each.spec.is_users_queue and failed.covers(each.order):
                self._end(each, faults.after_replay(failed, each.spec.method))

    def _end_all(self) -> None:
        for state in list(self.calls.values()):
            error = self.refusal(state.spec.method)
            assert error is not None
            if state.spec.replay:
                self.cut_short.setdefault(state.call, state.outage is None)
            self._end(state, Fault(error))
        for attempt in self._attempts.values():
            attempt.deadline = None
        self.stragglers.clear()

    # Time

    def _start_clocks(self) -> None:
        # An ordinary call's time starts when nothing is before it, since it may wait for any rank.
        first = next(iter(self._attempts.values()), None)
        is_untimed = first is not None and first.deadline is None and first.is_ordinary
        if first is not None and is_untimed and not (first.failures or first.held):
            self._deadlines.start(first, self.now)
        if self.stragglers and self._held_up_by_stragglers():
            seconds = self._group.timeout or STRAGGLER_SECONDS
            self._straggler_deadline = min(self._straggler_deadline, self.now + seconds)
        else:
            self._straggler_deadline = math.inf

    def _time_out(self, attempt: Attempt) -> None:
        if attempt.failures:  # The grace is over.
            self._give_up(attempt)
            return
        workers = {rank: self.workers[rank] for rank in sorted(attempt.waiting)}
        if attempt.piece is not None and attempt.state.spec.is_async:
            is_busy = any(worker.may_block_its_loop() for worker in workers.values())
            is_replaceable = all(map(self.replacement.is_possible, workers.values()))
            if is_busy and self._deadlines.extend(attempt, self.now, is_replaceable):
                return
        for rank in workers:
            if not self.is_over:
                self._lose(rank, attempt, None)

    def _held_up_by_stragglers(self) -> CallState | None:
        if state := self.unsent.next_ordinary():
            return state
        if self._group.timeout is not None:
            for attempt in self._attempts.values():
                if attempt.is_ordinary and not attempt.failures:
                    return attempt.state
        if len(self._attempts) > len(self.stragglers):
            return None
        return next(iter([piece.state for piece in self.retries] + self.unsent.next_queued()), None)

    def _stop_waiting_for_stragglers(self) -> None:
        if not self.stragglers or (state := self._held_up_by_stragglers()) is None:
            return
        straggler, seconds = next(iter(self.stragglers)), self._group.timeout or STRAGGLER_SECONDS
        stacks = self._effects.stacks(sorted(straggler.waiting))
        error = faults.held_up(straggler, state.spec.method, seconds, stacks)
        if self._group.timeout is None:
            self._end(state, Fault(error))
        else:
            self.break_down(error, state)

    # Losing a worker

    def _lose(self, rank: int, seen_in: Attempt, death: Failure | None) -> None:
        """The rank's process is dead, or hung. Replace it if no state that matters is lost."""
        worker = self.workers[rank]
        running = list(worker.running)
        # Attempts begin in order. Those before `sure` have begun, and those from `maybe` on not.
        sure, maybe = running.index(seen_in) + 1, len(running)
        if death is None:
            sure = maybe
        elif not death.had_begun:
            sure, maybe = 0, sure - 1
        suspects = {each: each.piece for each in running[:maybe] if each.piece is not None}
        is_replaced = self.replacement.is_possible(worker, bool(suspects))
        culprit = seen_in if death is None else self.replacement.obstacle(worker) or running[0]
        error = self._loss_error(rank, culprit, death, is_replaced)
        if not is_replaced:
            if culprit.is_ordinary and culprit.state.spec.replay and culprit in running[maybe:]:
                self.cut_short[culprit.state.call] = culprit.state.outage is None
            self.break_down(error, culprit.state)
            return

        worker.losses += not suspects
        reason = f"hung in {culprit.state.spec.method}" if death is None else "died"
        self._replace(rank, reason, running[:maybe])
        for attempt, piece in suspects.items():
            piece.runs_alone = True
            if len(suspects) == 1 and attempt in running[:sure]:
                self._charge(piece, Fault(error))
            else:
                piece.retries += 1
                self._run_again(piece)

    def _loss_error(
        self, rank: int, culprit: Attempt, death: Failure | None, is_replaced: bool
    ) -> WorkerError:
        method = culprit.state.spec.method
        if death is not None:
            ranks = [rank] if is_replaced else sorted({rank, *self._effects.dead_ranks()})
            return faults.died(ranks, method, death.summary, is_replaced)
        ranks = [rank] if is_replaced else sorted(culprit.waiting)
        advice = "It was replaced." if is_replaced else "restart() frees them."
        seconds, stacks = self._deadlines.limit(culprit) or 0, self._effects.stacks(ranks)
        return faults.timed_out(method, ranks, seconds, advice, stacks)

    def _replace_if_possible(self, rank: int, refuted_by: CallState) -> None:
        """The rank lives, but fails the pieces that others finish."""
        worker = self.workers[rank]
        is_wanted = self._group.has_processes and refuted_by.outlives_a_worker
        if is_wanted and self.replacement.is_possible(worker):
            pieces = [each.piece for each in worker.running if each.piece is not None]
            self._replace(rank, "kept failing pieces that others finished", [*worker.running])
            for piece in pieces:
                piece.retries += 1
                self._run_again(piece)

    def _replace(self, rank: int, reason: str, begun: Sequence[Attempt]) -> None:
        """Start a new worker. The pieces among `begun` are the caller's to run again."""
        _log.warning("Rank %d of %s %s, and is being replaced.", rank, self._group.name, reason)
        lost = self.workers[rank]
        new = self.workers[rank] = self.replacement.successor(rank, lost, self._numbers)
        for attempt in lost.running:
            if attempt.is_ordinary:
                attempt.held += 1
                attempt.deadline = attempt.deadline if attempt.failures else None
                continue
            self._forget(attempt)
            if attempt.piece is not None and attempt not in begun:
                self._run_again(attempt.piece)
                if attempt.state.session is not None:
                    attempt.state.session.pieces_sent -= 1
        for session in lost.sessions:
            if session.spec.is_stateful and session.pieces_sent:
                session.fault = session.fault or Fault(faults.session_lost(rank, reason))
                for state in list(session.calls):
                    self._end(state, faults.anew(session.fault))
            else:
                new.sessions[session] = None
        self._effects.replace(rank)
        self._send_held(rank)
