"""Reading one group's `Schedule`. Only its scheduler's thread may do that."""

import time
from collections.abc import Iterable

from controller.call.pending import Call
from controller.diagnosis.data import CallStatus, GroupStatus, RankStatus, Run, SessionStatus
from controller.folding import name_ranges
from controller.scheduling.order import Order
from controller.scheduling.records import CallState, SessionState, Stage
from controller.scheduling.scheduler import Scheduler


def id_of(order: Order) -> int:
    """Each place in the order ends with a number of its own, and then infinity."""
    return int(order[-2])


def name_of(call: Call) -> str:
    return f"{call.scheduler.group.name}.{call.spec.method}"


def outline(scheduler: Scheduler) -> GroupStatus:
    """What any thread may know of a group."""
    backend, schedule, condition = scheduler.backend, scheduler.schedule, None
    if (reason := schedule.stopped_because) is not None:
        condition = reason if scheduler.has_ended else "is waiting for its workers to exit"
    elif (error := schedule.broken_by) is not None:
        condition = "is broken: " + str(error).partition("\n")[0].rstrip(".")
    elif (need := backend.waiting_for) is not None:
        condition = f"is waiting for {need}"
    places = enumerate(zip(backend.addresses, backend.pids))
    ranks = [RankStatus(rank, node, pid) for rank, (node, pid) in places]
    return GroupStatus(scheduler.group.name, ranks, condition)


class Survey:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._schedule, self._now = scheduler, scheduler.schedule, time.monotonic()
        self._states = sorted(self._schedule.calls.values(), key=lambda state: state.order)
        self._planning = [state for state in self._states if state.stage is Stage.PLANNING]
        self._retrying = {piece.state for piece in self._schedule.retries}
        self._stragglers = sorted({r for each in self._schedule.stragglers for r in each.waiting})
        self._all_ranks = list(range(scheduler.group.size))

    def group(self) -> GroupStatus:
        group = outline(self._scheduler)
        group.is_surveyed = True
        for rank in group.ranks:
            self._fill_in(rank)
        group.calls = [self._call(state) for state in self._states]
        group.sessions = [self._session(each) for each in self._schedule.sessions.values()]
        return group

    def _fill_in(self, rank: RankStatus) -> None:
        worker = self._schedule.workers[rank.rank]
        begun, last_answer = worker.begun(), self._scheduler.last_answers[rank.rank]
        for attempt in begun:
            spec, began = attempt.state.spec, worker.running[attempt]
            if not spec.is_async:  # It may have been sent while an earlier one was running.
                began = max(began, last_answer)
            rank.running.append(Run(spec.method, id_of(spec.order), self._now - began))
        later = [*list(worker.running)[len(begun) :], *worker.held]
        rank.queued = [attempt.state.spec.method for attempt in later]

    def _session(self, session: SessionState) -> SessionStatus:
        seconds, place = self._now - session.opened_at, session.spec.opened_at
        return SessionStatus(
            id_of(session.order), place, seconds, session.rank, _ids(session.calls)
        )

    def _call(self, state: CallState) -> CallStatus:
        ranks, seconds = self._schedule.running_ranks(state.call), self._now - state.made_at
        call = CallStatus(
            id_of(state.order), state.spec.method, seconds, len(state.call.finished), ranks
        )
        if state.stage is Stage.READY:
            self._explain_its_turn(state, call)
        elif state.stage is not Stage.SENT:
            self._explain_its_plan(state, call)
        elif state in self._retrying:
            call.waits_for, call.needs_ranks = "a worker for a retry", self._all_ranks
        elif not ranks:
            call.waits_for = "its fallback, on the driver"
        return call

    def _explain_its_plan(self, state: CallState, call: CallStatus) -> None:
        if inputs := [each for each in state.call.inputs() if not each.is_done]:
            call.waits_for = f"the result of {', '.join(dict.fromkeys(map(name_of, inputs)))}"
            call.behind = [id_of(each.spec.order) for each in inputs]
        elif state.stage is Stage.AWAITING_PLAN and self._planning:
            call.waits_for = f"the arguments of {self._planning[0].spec.method} to be split"
            call.behind = _ids(self._planning[:1])
        else:
            call.waits_for = "its arguments to be split, on the driver"

    def _explain_its_turn(self, state: CallState, call: CallStatus) -> None:
        ahead = self._schedule.unsent.first_ahead_of(state)
        if isinstance(ahead, SessionState):
            call.waits_for = f"the session that was opened at {ahead.spec.opened_at}"
            call.behind = _ids([ahead])
        elif ahead is not None:
            call.waits_for, call.behind = f"an earlier call of {ahead.spec.method}", _ids([ahead])
        elif state.spec.queue is None:
            call.waits_for = f"{name_ranges(self._stragglers)} to leave a call that has failed"
            call.needs_ranks = self._stragglers
        elif state.session is not None and state.is_pinned:
            rank = state.session.rank
            call.waits_for, call.needs_ranks = f"a free slot on rank {rank}", [rank]
        else:
            call.waits_for, call.needs_ranks = "a free slot", self._all_ranks


def _ids(entries: Iterable[CallState | SessionState]) -> list[int]:
    return [id_of(entry.order) for entry in entries]
