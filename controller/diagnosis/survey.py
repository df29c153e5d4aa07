"""Where each group and stream is. All but `add_stacks` runs on the control thread."""

import time
import weakref
from collections.abc import Sequence
from typing import Protocol

from controller.backends import folding
from controller.backends.stacks import Stack
from controller.call.call import Call
from controller.call.scheduler import Scheduler
from controller.control.graph import Blockers
from controller.control.order import id_of
from controller.diagnosis import driver, text
from controller.diagnosis.findings import (
    CallStatus,
    GroupStatus,
    RankStatus,
    Running,
    SessionStatus,
    StreamStatus,
    UnitStatus,
)
from controller.scheduling.blockers import running_ranks, waits_for
from controller.scheduling.records import CallState, SessionState
from controller.scheduling.routing import is_sick
from controller.scheduling.workers import WorkerState

_STACK_SECONDS = 4.0


class Unit(Protocol):
    unit: int
    made_at: float

    def calls(self) -> list[Call]: ...
    def stacks(self) -> list[Stack]: ...
    def blockers(self) -> Blockers: ...


class Stream(Protocol):
    _made_at: str
    _is_closed: bool

    @property
    def counts(self) -> dict[str, int]: ...
    def _unfinished(self) -> Sequence[Unit]: ...


streams: weakref.WeakKeyDictionary[Stream, None] = weakref.WeakKeyDictionary()


def open_streams() -> list[Stream]:
    alive = (reference() for reference in streams.keyrefs())  # Another thread may be adding one.
    return [each for each in alive if each is not None and not each._is_closed]


def of_group(scheduler: Scheduler) -> GroupStatus:
    schedule, condition = scheduler.schedule, scheduler.condition
    if condition == "is starting" and (need := scheduler.backend.waiting_for) is not None:
        condition = f"is waiting for {need}"
    elif condition is None and schedule.refusal is not None:
        condition = "is broken: " + str(schedule.refusal.cause.error).partition("\n")[0].rstrip(".")
    states = sorted(schedule.calls, key=lambda state: state.order)
    return GroupStatus(
        scheduler.group.name,
        [] if condition == "is closed" else _ranks(scheduler),
        condition,
        [_call(scheduler, each) for each in states if not each.recipient.is_done],
        [_session(each) for each in schedule.sessions],
    )


def of_stream(stream: Stream, stacks: bool) -> StreamStatus:
    units = []
    for one in stream._unfinished():
        places = [f"{call.name}, which {call.blockers().state}" for call in one.calls()]
        where = f"is in {text.some(places, 2, '; ')}" if places else one.blockers().state
        calls, seconds = [id_of(call.order) for call in one.calls()], time.monotonic() - one.made_at
        stack = driver.waiting_code(one.stacks()) if stacks else None
        units.append(UnitStatus(one.unit, seconds, where, calls, stack))
    return StreamStatus(stream._made_at, stream.counts, units)


def add_stacks(scheduler: Scheduler, group: GroupStatus) -> None:
    """Those of the ranks that may be busy. This takes up to some seconds."""
    if ranks := [each.rank for each in group.ranks if each.running or group.condition]:
        group.stacks = folding.fold(scheduler.backend.stacks(ranks, _STACK_SECONDS))


def _ranks(scheduler: Scheduler) -> list[RankStatus]:
    schedule, now, found = scheduler.schedule, time.monotonic(), []
    for number, replica in enumerate(schedule.replicas):
        state = _state_of([schedule.workers[rank] for rank in replica.ranks])
        for rank in replica.ranks:
            worker, (_, address, pid) = schedule.workers[rank], scheduler.backend.whereabouts(rank)
            running = [
                Running(each.state.rules.method, id_of(each.state.order), now - since)
                for each, since in worker.running.items()
                if not each.is_bundled
            ]
            later = (*(each for each in worker.running if each.is_bundled), *worker.held)
            queued = [each.state.rules.method for each in later]
            own = number if scheduler.group.replicas else None
            found.append(RankStatus(rank, address, pid, own, state, running, queued))
    return found


def _state_of(workers: Sequence[WorkerState]) -> str:
    if workers[0].is_draining or workers[0].start:
        return "draining" if workers[0].is_draining else "starting"
    return "sick" if any(map(is_sick, workers)) else "serving"


def _call(scheduler: Scheduler, state: CallState) -> CallStatus:
    call, (awaited, nodes) = state.recipient, waits_for(scheduler.schedule, state)
    return CallStatus(
        id_of(state.order),
        state.rules.method,
        time.monotonic() - call.made_at,
        len(call.finished) if isinstance(call, Call) else 0,
        running_ranks(scheduler.schedule, state),
        awaited or None,
        [id_of(node.order) for node in nodes],
    )


def _session(session: SessionState) -> SessionStatus:
    calls, seconds = (
        [id_of(e.order) for e in session.calls],
        time.monotonic() - session.node.made_at,
    )
    return SessionStatus(id_of(session.order), session.opened_at, seconds, session.rank, calls)
