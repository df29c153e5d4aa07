"""`Schedule`: every decision of one group. To its calls, this file adds what becomes of workers.

There is one way to get a worker, `_start`: a new process runs the constructor and the `replay`
calls, and only then serves. A group's first start, a restart, the replacement of a lost worker and
the adding of a replica differ only in their ranks.

| the group is | after                                           | a new call                 |
| ------------ | ----------------------------------------------- | -------------------------- |
| running      | `restart`, which is also how it first starts    | takes its place            |
| broken       | `break_down`: a loss that no replacement mends  | fails, and says to restart |
| closing      | `close`, while it finishes the work that it has | fails                      |
| closed       | that work, or the time for it, has ended        | fails                      |
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

from controller.errors import WorkerError, WorkerTimeoutError, name_ranks
from controller.scheduling import faults
from controller.scheduling.calls import CallSchedule
from controller.scheduling.faults import Fault, Refusal
from controller.scheduling.records import Attempt, CallState, Effects, GroupSpec, Replica, Stage
from controller.scheduling.workers import Start, WorkerState
from dataproto import DataProtoError

_log = logging.getLogger("controller")

STRAGGLER_SECONDS = 30.0  # how long ranks may stay in a call that has failed on their peers
MOST_LOSSES = 3  # A worker that keeps dying with no piece to blame is not replaced for ever.
RESTART_SECONDS, EXIT_SECONDS = 30.0, 600.0  # for idle workers to exit: in a restart, and else

Done = Callable[[Fault | None], None]


class _Resizing(NamedTuple):
    done: Done
    earlier: Collection[CallState] = ()  # ordinary calls that may be planned for leaving replicas
    fault: Fault | None = None  # why new replicas are leaving again


class _Closing(NamedTuple):
    done: Done
    seconds: float
    deadline: float


class Schedule(CallSchedule):
    def __init__(self, group: GroupSpec, effects: Effects) -> None:
        super().__init__(group, effects)
        self._restarting: Done | None = None
        self._restart_fault: Fault | None = None  # of the first repeat that has failed in it
        self._resizing: _Resizing | None = None
        self._closing: _Closing | None = None
        self._straggler_deadline = math.inf
        self._add_ranks(group.size * (group.replicas or 1))

    # Events

    def restart(self, constructor: CallState, done: Done) -> None:
        """Replace every rank."""
        restarted = faults.stopped("was restarted", self.now)
        self._halt(restarted, [each for each in self.attempts.values() if each.has_begun])
        assert self.refusal is not None
        faults.blame(self.refusal.cause.error).note_known(self.now)
        for attempt in list(self.attempts.values()):
            self._forget(attempt)
        if joining := [rank for rank, each in enumerate(self.workers) if each.is_joining]:
            self._retire(range(joining[0], len(self.workers)), _ignore)
        self._replays.restart(
            constructor, Fault(WorkerError("the group has been restarted since."))
        )
        self.refusal = self.undeclared = self._closing = self._restart_fault = None
        self.is_halted, self._restarting = False, done
        self._start(range(len(self.workers)), "was restarted", is_of_the_group=True)

    def resize(self, replicas: int, done: Done) -> None:
        ranks, size = replicas * self._group.size, len(self.workers)
        if ranks <= sum(not each.is_draining for each in self.workers):
            for worker in self.workers[ranks:]:
                worker.is_draining = True
            earlier = [each for each in self.calls if not each.rules.slots]
            self._resizing = _Resizing(_ignore if self.refusal else done, earlier)
            if self.refusal is not None:  # They leave after a restart.
                done(self.refusal.of("resize()"))
        elif fault := self.refusal.of("resize()") if self.refusal else self._why_not_grow():
            done(fault)
        else:
            self._resizing = _Resizing(done)
            self._add_ranks(ranks - size, is_joining=True)
            for first in range(size, ranks, self._group.size):
                self._start(self._replica_of(first), "is new")

    def close(self, seconds: float, is_abrupt: bool, done: Done) -> None:
        """Finish the work within `seconds`, unless it `is_abrupt`. Then end the workers."""
        self._closing = _Closing(done, seconds, self.now + seconds)
        if is_abrupt or self.is_halted:
            self._stop_workers(kills_busy=True)
            return
        self.refusal, self.unsent.gates = faults.stopped("is closed", self.now), []
        for session in list(self.sessions):
            self.close_session(session)
        for state in list(self.calls):
            if state.rules.slots and not (state.is_pinned or state.is_nested or _is_needed(state)):
                error = CancelledError(f"{state.rules.method} was cancelled: its group is closed.")
                faults.blame(error, faults.outage_of(self.refusal.cause.error))
                self.cancel(state, True, Fault(error))

    def died(self, ranks: Sequence[int], begun: Collection[int], details: str) -> None:
        """The process of `ranks[0]` is gone, and perhaps others with its node.

        `begun` has the numbers of the attempts that may be to blame.
        """
        if self.is_halted or not (running := list(self.workers[ranks[0]].running)):
            return
        suspects = [each for each in running if each.number in begun]
        culprit = next((each for each in running if not self._may_rerun(each)), running[0])
        method = culprit.state.rules.method
        self._lose(
            ranks[0],
            culprit,
            suspects,
            "died",
            lambda alone: faults.died(
                method, ranks[:1] if alone else sorted(ranks), details, alone
            ),
        )

    def break_down(self, fault: Fault, spoiled: Collection[Attempt] = ()) -> None:
        """The `spoiled` attempts have failed with the group, and one may be the cause."""
        for attempt in spoiled:
            if attempt.is_repeat and not attempt.state.rules.is_internal:
                self._replays.fail(attempt.state, fault)
        self._halt(faults.broken(fault), spoiled)

    def expire(self) -> None:
        """Act on every deadline that has passed."""
        while attempt := self._deadlines.pop_passed(self.now):
            self._look_at(attempt)
        if self._straggler_deadline <= self.now and self.stragglers:
            self._straggler_deadline = self.now + STRAGGLER_SECONDS
            ranks = sorted(next(iter(self.stragglers)).waiting)
            self._effects.examine(ranks, self._stop_waiting_for_stragglers)

    def advance(self) -> None:
        super().advance()
        if self.stragglers and self._held_up_by_stragglers():
            seconds = self._group.timeout or STRAGGLER_SECONDS
            self._straggler_deadline = min(self._straggler_deadline, self.now + seconds)
        else:
            self._straggler_deadline = math.inf
        if self._closing is not None:
            if self.now >= self._closing.deadline or not self.awaited_by_close():
                self._stop_workers(kills_busy=False)
        elif self._resizing and not self.is_halted and not self._restarting:
            self._go_on_resizing()

    # Questions

    def next_deadline(self) -> float:
        """When `expire` or `advance` next has something to do, or infinity."""
        deadline = min(self._deadlines.first(), self._straggler_deadline)
        for piece in self.retries:
            if self.now < piece.patient_until < deadline:
                deadline = piece.patient_until
        return min(deadline, self._closing.deadline) if self._closing else deadline

    def awaited_by_close(self) -> list[CallState]:
        calls = (each for each in self.calls if not each.recipient.is_done)
        return [each for each in calls if not (each.rules.overlap or each.is_abandoned)]

    # Starting

    def _add_ranks(self, count: int, is_joining: bool = False) -> None:
        width = self._group.size if self._group.replicas else 1
        for first in range(len(self.workers), len(self.workers) + count, width):
            self.replicas.append(Replica(range(first, first + width), first))
        self.workers += [WorkerState(is_joining=is_joining) for _ in range(count)]

    def _replica_of(self, rank: int) -> range:
        width = len(self.replicas[0].ranks)
        return range(rank - rank % width, rank - rank % width + width)

    def _start(
        self,
        ranks: range,
        reason: str,
        owed: Collection[Attempt] = (),
        is_of_the_group: bool = False,
    ) -> None:
        """New workers for the ranks. They hold the repeats and the `owed` calls, in one order."""
        start, lost = Start(ranks, is_of_the_group), self.workers[ranks.start : ranks.stop]
        for rank, old in zip(ranks, lost):
            losses = 0 if is_of_the_group else old.losses
            self.workers[rank] = WorkerState(start, old.is_joining, old.is_draining, losses)
        states = {each.state for each in owed}
        to_repeat = [state for state in self._replays.repeatable() if state not in states]
        attempts = [*owed, *(each for state in to_repeat for each in self._repeats(state, ranks))]
        for attempt in sorted(attempts, key=lambda each: each.state.number):
            self._hold(attempt, [rank for rank in attempt.tasks if rank in ranks])
        seconds = RESTART_SECONDS * is_of_the_group
        self._effects.start(ranks, seconds, functools.partial(self._started, start))
        self._rebind_sessions(lost, reason)

    def _rebind_sessions(self, lost: Iterable[WorkerState], reason: str) -> None:
        """Those of workers that are gone. A session that had state there is lost with it."""
        for session in [each for worker in lost for each in worker.sessions]:
            if session.is_stateful and session.pieces_sent:
                session.fault = faults.session_lost(session.rank, reason)
                for state in list(session.calls):
                    self._end(state, session.fault.anew())
                continue
            if session.rank >= len(self.workers) or self.workers[session.rank].is_joining:
                session.rank = self._router.rank_for(self.replicas)
            self.workers[session.rank].sessions[session] = None

    def _started(self, start: Start, error: Exception | None) -> None:
        rank = start.ranks[0]
        if self.is_halted or rank >= len(self.workers) or self.workers[rank].start is not start:
            return
        if error is not None:
            self._start_failed(rank, Fault(error), ())
            return
        start.has_processes = True
        for rank in start.ranks:
            self._send_held(rank)

    def _serve_if_caught_up(self, ranks: Iterable[int]) -> None:
        if not (start := self.workers[next(iter(ranks))].start) or self.is_halted:
            return
        workers = self.workers[start.ranks.start : start.ranks.stop]
        if any(each.is_repeat for w in workers for each in (*w.running, *w.held, *w.failed)):
            return
        for worker in workers:
            worker.start = None
        if start.is_of_the_group and (done := self._restarting):
            self._restarting = None
            done(self._restart_fault)

    def _repeat_failed(self, attempt: Attempt, fault: Fault) -> None:
        state, start = attempt.state, self.workers[rank := min(attempt.failures)].start
        is_needed = state in self._replays.repeatable()
        # After a restart the driver learns of the failure, and may make the call again.
        is_raised = start is not None and start.is_of_the_group and not state.rules.is_internal
        if attempt.waiting or (is_needed and not is_raised):
            self._start_failed(rank, fault, [attempt])
            return
        if is_needed:
            self._restart_fault = self._restart_fault or fault
            self._replays.fail(state, fault, is_final=False)
        self._forget(attempt)
        self._serve_if_caught_up(attempt.tasks)

    def _start_failed(self, rank: int, fault: Fault, spoiled: Collection[Attempt]) -> None:
        worker = self.workers[rank]
        if worker.is_joining and worker.start and not worker.start.is_of_the_group:
            self._stop_growing(fault, self._replica_of(rank))
        elif self._may_replace(rank) and worker.losses < MOST_LOSSES:
            self._count_a_loss(rank)
            self._replace(rank, f"could not catch up ({str(fault.error).splitlines()[0]})")
        else:
            self.break_down(fault, spoiled)

    # Losing workers

    def _look_at(self, attempt: Attempt) -> None:
        """Its deadline has passed."""
        workers = {rank: self.workers[rank] for rank in sorted(attempt.waiting)}
        if attempt.failures and not attempt.is_given_up:  # The grace is over.
            if self._group.replicas:
                self._deadlines.set(attempt, self.now + STRAGGLER_SECONDS)
            self._give_up(attempt)
            return
        if attempt.piece is not None and attempt.state.rules.is_async and not attempt.failures:
            others = (each.state.rules for w in workers.values() for each in w.running)
            if any(rules.replay or not rules.is_async for rules in others):
                if self._deadlines.extend(attempt, self.now, all(map(self._may_replace, workers))):
                    return
        self._effects.examine(list(workers), functools.partial(self._hung, attempt, workers))

    def _hung(self, attempt: Attempt, workers: dict[int, WorkerState], stacks: str) -> None:
        method = attempt.state.rules.method
        seconds = STRAGGLER_SECONDS if attempt.failures else self._deadlines.limit(attempt)

        def error(rank: int, alone: bool) -> WorkerError:
            ranks = [rank] if alone else sorted(attempt.waiting)
            advice = "It was replaced." if alone else "restart() frees them."
            return faults.timed_out(method, ranks, seconds, advice, stacks)

        for rank, worker in workers.items():  # Any of them may have answered meanwhile.
            is_there = rank < len(self.workers) and self.workers[rank] is worker
            if is_there and rank in attempt.waiting and not self.is_halted:
                suspects, reason = list(worker.running), f"hung in {method}"
                self._lose(rank, attempt, suspects, reason, functools.partial(error, rank))

    def _lose(
        self,
        rank: int,
        culprit: Attempt,
        suspects: Sequence[Attempt],
        reason: str,
        error: Callable[[bool], WorkerError],
    ) -> None:
        """Replace a dead or hung worker, if no state that matters is lost with it.

        `suspects` had begun there. `error` is told whether the worker fails alone.
        """
        worker = self.workers[rank]
        pieces = [(each, each.piece) for each in suspects if each.piece is not None]
        keeps_dying = worker.losses >= MOST_LOSSES and not pieces
        if worker.start and worker.is_joining and (keeps_dying or worker.is_draining):
            self._start_failed(rank, Fault(error(False)), suspects)
            return
        if keeps_dying or not self._may_replace(rank):
            fault = Fault(error(False))
            if not culprit.state.rules.replay or culprit in suspects:
                faults.blame(fault.error)
                self._end(culprit.state, fault)
            self.break_down(fault, suspects)
            return
        if not pieces:
            self._count_a_loss(rank)
        ended = [each for each in suspects if each.is_ordinary and not each.state.rules.replay]
        charged = [(each, piece) for each, piece in pieces if not each.is_given_up]
        self._replace(rank, reason, settled=[*ended, *(each for each, _ in pieces)])
        for attempt in ended:
            self._end(attempt.state, Fault(error(True)))
        for _, piece in charged:  # Each runs alone next, so that a second loss shows the culprit.
            piece.runs_alone = True
            if len(pieces) == 1:
                self._charge(piece, Fault(error(True)))
            else:
                piece.retries += 1
                self._run_again(piece)

    def _count_a_loss(self, rank: int) -> None:
        for each in self._replica_of(rank):
            self.workers[each].losses += 1

    def _may_replace(self, rank: int) -> bool:
        workers = [self.workers[each] for each in self._replica_of(rank)]
        if self.undeclared or self._replays.has_unrepeatable():
            return False
        if any(
            each.is_irreplaceable or (each.start and each.start.is_of_the_group) for each in workers
        ):
            return False
        return self._group.replicas is not None or all(map(self._may_rerun, workers[0].running))

    def _may_rerun(self, attempt: Attempt) -> bool:
        state = attempt.state
        return state.outlives_a_worker or (state.rules.replay is True and self.wants_replacement)

    def _replace_broken(self, ranks: Iterable[int], refuted_by: CallState) -> None:
        is_wanted = self._group.has_processes and refuted_by.outlives_a_worker
        for rank in ranks if is_wanted or self._group.replicas else ():
            if self.workers[rank].breaker.refuted and self._may_replace(rank):
                self._replace(rank, "kept failing pieces that others finished")

    def _judge_replay(self, state: CallState) -> None:
        """A `replay` call that fails on a replica is tried on its successor, unless all fail."""
        attempts = [each for each in state.attempts if each.is_ordinary]
        if state not in self.sent or not (failed := [a for a in attempts if a.is_given_up]):
            return
        if not state.has_succeeded and len(failed) < len(attempts):
            return
        is_first = not any(each.is_second_try for each in failed)
        is_alone = state.has_succeeded or len(failed) == 1
        if is_first and is_alone and all(self._may_replace(min(each.tasks)) for each in failed):
            for attempt in failed:
                attempt.is_second_try = True
                self._replace(min(attempt.failures), f"failed {state.rules.method}")
            return
        failures = {rank: failure for each in failed for rank, failure in each.failures.items()}
        self._end(state, faults.failed(state.rules.method, failures))
        for attempt in failed:
            if not attempt.waiting:
                self._forget(attempt)

    def _replace(self, rank: int, reason: str, settled: Collection[Attempt] = ()) -> None:
        """Start the rank's replica anew. The caller deals with the calls of `settled` attempts."""
        _log.warning("Rank %d of %s %s, and is being replaced.", rank, self._group.name, reason)
        ranks = self._replica_of(rank)
        begun = {
            each for r in ranks for each in (*self.workers[r].running, *self.workers[r].failed)
        }
        owed, excused, ended = [], [], []
        for attempt in self._take_from(ranks):
            state = attempt.state
            is_over = state.stage is Stage.ENDED and attempt.tasks.keys() <= set(ranks)
            if attempt.waiting.isdisjoint(ranks) and attempt.waiting:
                continue  # It has failed here, and other workers are still at it.
            if attempt.is_repeat or attempt in settled or is_over:
                self._forget(attempt)
            elif attempt.piece is not None:
                self._put_back(attempt)
            elif (
                self._group.replicas
                and attempt in begun
                and not state.rules.replay
                and (attempt.failures or state.rules.overlap)
            ):
                self._forget(attempt)
                ended.append(attempt)
            elif self._ends_without(attempt, ranks):
                excused.append(attempt)
            else:
                owed.append(attempt)
        for attempt in (*owed, *excused):
            attempt.deadline = attempt.deadline if attempt.failures.keys() - ranks else None
            if self._group.replicas:  # Its whole replica begins afresh.
                attempt.failures, attempt.is_given_up, attempt.deadline = {}, False, None
                attempt.waiting = set(attempt.tasks)
                self.stragglers.pop(attempt, None)
        self._start(ranks, reason, owed)
        for attempt in excused:
            self._excuse(attempt, ranks)
        for attempt in ended:
            method, failures = attempt.state.rules.method, attempt.failures
            lost = Fault(faults.died(method, [rank], f"It {reason}.", is_replaced=True))
            self._end(attempt.state, faults.failed(method, failures) if failures else lost)

    def _take_from(self, ranks: range) -> list[Attempt]:
        """All the attempts of workers that are about to go, which then hold none."""
        taken: dict[Attempt, None] = {}
        for worker in self.workers[ranks.start : ranks.stop]:
            taken |= dict.fromkeys([*worker.failed, *worker.running, *worker.held])
            for attempt in worker.held:
                attempt.held -= 1
            worker.held.clear()
        return list(taken)

    def _ends_without(self, attempt: Attempt, ranks: range) -> bool:
        """Nobody waits for a newcomer to run a `replay` call, if a worker that serves runs it."""
        state = attempt.state
        if state.rules.replay is not True or not state.tasks.is_by_rank or attempt.is_second_try:
            return False
        others = {r for each in state.attempts if each.is_ordinary for r in each.tasks} - set(ranks)
        return state.has_succeeded or any(not self.workers[rank].start for rank in others)

    def _excuse(self, attempt: Attempt, ranks: range) -> None:
        attempt.tasks = {rank: task for rank, task in attempt.tasks.items() if rank not in ranks}
        attempt.waiting.difference_update(ranks)
        if not attempt.waiting:
            self._conclude(attempt)
        elif not (attempt.held or attempt.failures):
            self._deadlines.start(attempt, self.now)

    def _held_up_by_stragglers(self) -> CallState | None:
        """In a group with replicas there is none, since their replica is replaced instead."""
        if self._group.replicas or not self._group.has_processes:
            return None
        for state in self.sent:
            if any(each.held and each.is_ordinary and not each.failures for each in state.attempts):
                return state
        if (first := self.unsent.next_ordinary()) or len(self.attempts) > len(self.stragglers):
            return first
        return next(iter([piece.state for piece in self.retries] + self.unsent.next_queued()), None)

    def _stop_waiting_for_stragglers(self, stacks: str) -> None:
        if not self.stragglers or (state := self._held_up_by_stragglers()) is None:
            return
        straggler, seconds = next(iter(self.stragglers)), self._group.timeout or STRAGGLER_SECONDS
        advice = (
            "That call has failed, so they may be waiting in a collective, and "
            f"{state.rules.method} cannot run. restart() frees them."
        )
        method, ranks = straggler.state.rules.method, sorted(straggler.waiting)
        fault = Fault(faults.timed_out(method, ranks, seconds, advice, stacks))
        self._straggler_deadline = math.inf
        if state in self.sent:
            self._withdraw(state)
        if self._group.timeout is not None:
            faults.blame(fault.error)
        self._end(state, fault)
        if self._group.timeout is not None:
            self.break_down(fault)

    # Resizing

    def _why_not_grow(self) -> Fault | None:
        sized = [each for each in self._replays.repeatable() if each.tasks.world_size is not None]
        if any(each.is_draining for each in self.workers):
            reason = "replicas of an earlier resize() are still leaving"
        elif self.undeclared:
            return faults.undeclared(self.undeclared)
        elif self._replays.has_unrepeatable():
            reason = 'a method with replay="never" has set the state of its workers'
        elif any(each.is_irreplaceable for each in self.workers):
            reason = "an optimizer has stepped in its workers, and new ones would lack that state"
        elif sized:
            reason = (
                f"{sized[0].rules.method} gave each rank its own state. Use Dispatch.ONE_TO_ALL"
            )
        else:
            return None
        return Fault(DataProtoError(f"{self._group.name} cannot grow: {reason}."))

    def _stop_growing(self, fault: Fault, failed: range = range(0)) -> None:
        """The new replicas leave again. The `failed` one stays without processes until then."""
        lost = self.workers[failed.start : failed.stop]
        for attempt in self._take_from(failed):
            self._forget(attempt)
        for rank in failed:
            self.workers[rank] = WorkerState(Start(failed, False), is_joining=True)
        for worker in self.workers:
            worker.is_draining |= worker.is_joining
        self._rebind_sessions(lost, "could not start")
        if self._resizing is not None and self._resizing.fault is None:
            self._resizing = self._resizing._replace(fault=fault)

    def _go_on_resizing(self) -> None:
        assert self._resizing is not None
        done, earlier, fault = self._resizing
        staying = sum(not each.is_draining for each in self.workers)
        if not (leaving := range(staying, len(self.workers))):
            if any(each.is_joining and each.start for each in self.workers):
                return
            if self.workers[-1].is_joining and (fault := self._why_not_grow()):
                self._stop_growing(fault)
                self._go_on_resizing()
                return
            for worker in self.workers:
                worker.is_joining = False
            self._resizing = None
            done(None)
        elif all(each.stage in (Stage.SENT, Stage.ENDED) for each in earlier):
            if all(map(_is_drained, self.workers[staying:])):
                self._resizing = None
                self._retire(leaving, lambda late: done(fault or self._killed_late(late)))

    def _retire(self, ranks: range, then: Callable[[list[int]], None]) -> None:
        lost = self.workers[ranks.start :]
        for attempt in self._take_from(ranks):
            if attempt.is_ordinary and attempt.number in self.attempts:  # It has `overlap`.
                self._excuse(attempt, ranks)
            else:
                self._forget(attempt)
        del self.workers[ranks.start :], self.replicas[ranks.start // self._group.size :]
        self._rebind_sessions(lost, "was restarted")
        self._effects.stop(ranks, EXIT_SECONDS, False, then)

    # Stopping

    def _halt(self, refusal: Refusal, spoiled: Collection[Attempt]) -> None:
        """Send nothing more, and end every call."""
        if self.is_halted:
            return
        self.refusal, self.is_halted = refusal, True
        for state in list(self.calls):
            self._cut_short(state, spoiled)
        for attempt in self.attempts.values():
            attempt.deadline = None
        self.stragglers.clear()
        if done := self._restarting:
            self._restarting = None
            done(refusal.cause.anew())
        if resizing := self._resizing:
            self._stop_growing(refusal.cause)
            self._resizing = _Resizing(_ignore, resizing.earlier)
            resizing.done(refusal.of("resize()"))

    def _stop_workers(self, kills_busy: bool) -> None:
        assert self._closing is not None
        (done, seconds, deadline), self._closing, fault = self._closing, None, None
        if not kills_busy and (unfinished := self.awaited_by_close()):
            methods = ", ".join(dict.fromkeys(each.rules.method for each in unfinished))
            ranks = sorted({r for each in unfinished for a in each.attempts for r in a.waiting})
            where = f" on {name_ranks(ranks)}" if ranks else ""
            message = f"close() waited {seconds:g} s for {methods}, and then killed it{where}."
            error = WorkerTimeoutError(f"{message} Give close a longer timeout.", ranks, methods)
            fault, kills_busy = Fault(error), True
        closed = faults.stopped("is closed", self.now)
        self._halt(closed, [each for each in self.attempts.values() if each.has_begun])
        self.refusal = closed
        for session in list(self.sessions):
            self.close_session(session)
        self._effects.stop(
            range(len(self.workers)),
            max(deadline - self.now, 0),
            kills_busy,
            lambda late: done(fault or self._killed_late(late)),
        )

    def _killed_late(self, ranks: list[int]) -> Fault | None:
        message = (
            f"{name_ranks(ranks)} of {self._group.name} did not exit in time, and had to be "
            "killed. A thread or an atexit function was still running. End it, or give it a longer "
            "timeout."
        )
        return Fault(WorkerTimeoutError(message, ranks)) if ranks else None


def _ignore(outcome: object) -> None:
    """Nobody is waiting for it."""


def _is_drained(worker: WorkerState) -> bool:
    attempts = (*worker.running, *worker.held, *worker.failed)
    return not worker.sessions and all(a.is_repeat or a.state.rules.overlap for a in attempts)


def _is_needed(state: CallState) -> bool:
    """Whether an ordinary call, of any group, is waiting for its result."""
    unvisited = list(state.dependents)
    while unvisited:
        if not (each := unvisited.pop()).rules.slots and each.stage is not Stage.ENDED:
            return True
        unvisited += each.dependents
    return False
