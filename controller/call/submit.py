"""Making a call. `submit` tells the story."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from controller import waiting
from controller.backends.host import Meshes
from controller.backends.local import LocalBackend
from controller.call import context
from controller.call.pending import Call
from controller.call.plan import Plan, needs_nothing_more, plan
from controller.call.result import Outcome
from controller.call.spec import (
    CallSpec,
    FutureArgument,
    SessionSpec,
    Submitted,
    as_argument,
    leaves,
)
from controller.dispatch.mode import Mode, Options
from controller.scheduling import order
from controller.scheduling.scheduler import Scheduler
from controller.transport.packet import pickling
from controller.transport.values import Result


def submit(
    scheduler: Scheduler,
    spec: CallSpec,
    given: Mapping[Any, Any],
    group: Any = None,
    meshes: list[Meshes] | None = None,
) -> Call:
    """Make a call, with arguments by position or keyword. A blocking one is this and a `get`."""
    scheduler.check(spec.method)

    # What was asked. Each batch becomes a description of its rows, and the call takes its place.
    arguments = {place: as_argument(v, spec.mode, spec.options) for place, v in given.items()}
    futures = [each for each in leaves(arguments) if isinstance(each, FutureArgument)]
    spec = spec._replace(order=_place(scheduler, spec, futures))
    submitted = Submitted(spec, arguments, futures, group, meshes or [], contextvars.copy_context())

    # Planning splits the arguments into tasks, and serializes each. If it has to wait for a future,
    # the arguments are stored as they are now, and the scheduler has it done later.
    if needs_nothing_more(submitted):
        call = Call(submitted, scheduler, _make_plan)
        return _start(call, _make_plan(call, submitted))
    with pickling(f"An argument of {spec.method}"):
        submitted = submitted.snapshot(scheduler.backend.store)
    return _start(Call(submitted, scheduler, _make_plan), None)


def again(call: Call, scheduler: Scheduler, group: Any) -> Call:
    """A `replay` call that has ended, as a new call to a restarted group."""
    outcome, spec = call.phase, call.spec._replace(order=order.next_order())
    assert isinstance(outcome, Outcome)
    callers = contextvars.copy_context()
    if outcome.unplanned is not None:
        submitted = outcome.unplanned._replace(spec=spec, group=group, context=callers)
        return _start(Call(submitted, scheduler, _make_plan), None)
    assert outcome.plan is not None
    call = Call(Submitted(spec, {}, (), group, [], callers), scheduler, _make_plan)
    return _start(call, outcome.plan._replace(spec=spec))


def result_of(call: Call) -> Result:
    """Wait for a call that no future stands for."""
    waiting.wait_for([[call]], 1, None)
    return call.result()


def run_here(call: Call) -> None:
    """Local workers have no thread, so the caller lends its own, unless it must not wait."""
    backend = call.scheduler.backend
    if not isinstance(backend, LocalBackend):
        return
    must_not_wait = waiting.is_on_episode_loop() or waiting.is_scheduling()
    if must_not_wait or (context.open_sessions and _waits_for_a_session(call)):
        backend.defer()
    else:
        backend.drive(call)


def cancel_all(calls: Iterable[Call], running: bool = False) -> bool:
    """Cancel the calls, but for those that another pending call needs."""
    doomed: set[Call] = set()
    has_cancelled = False
    for call in sorted(calls, key=lambda call: call.spec.order, reverse=True):
        dependents = (reference() for reference in call.dependents)
        if all(each is None or each.is_done or each in doomed for each in dependents):
            doomed.add(call)
            has_cancelled |= call.cancel(running)
    return has_cancelled


def _start(call: Call, plan: Plan | None) -> Call:
    """From here the scheduler sends the tasks in their turn, and gives the call their answers."""
    for each in call.inputs():
        if not each.is_done:
            each.dependents.append(weakref.ref(call))
    call.scheduler.submit(call, plan)
    if (episode := context.episode.get()) is not None:
        episode.adopt_call(call)
    try:
        run_here(call)
    except BaseException:
        call.cancel()
        call.is_read = True
        raise
    return call


def _place(scheduler: Scheduler, spec: CallSpec, futures: Sequence[FutureArgument]) -> order.Order:
    """Where the call stands among all others (see `scheduling/order.py`).

    A session's call, or an episode's, has an earlier place than the moment that it is made. So it
    can be given the future of a call that stands after it, and that it would hold up.
    """
    session = spec.session
    place = context.next_place() if session is None else order.just_before(session.order)
    if not (later := [c for future in futures for c in future._calls if c.spec.order > place]):
        return place
    needed = context.obstacles(later)
    if session is not None:
        if session in needed:
            raise context.deadlock(f"an argument of {spec.method}", session)
        return place
    # No call may hold up its own input.
    calls = (each for each in needed if isinstance(each, Call) and each.scheduler is scheduler)
    held_up = [c.spec.order for c in calls if spec.queue is None or c.spec.queue is None]
    return order.just_after(max(held_up)) if held_up and max(held_up) > place else place


def _make_plan(call: Call, submitted: Submitted) -> Plan:
    scheduler, spec = call.scheduler, submitted.spec

    def ask(mode: Mode, function: Callable[..., Any], *args: Any) -> Any:
        options = Options(mode, copy=False, priority=spec.priority)
        asked = CallSpec.of(spec.role, spec.method, options, function=function)
        return result_of(submit(scheduler, asked, dict(enumerate(args)))).fetch()

    def ahead_of_itself() -> Plan:
        for each in submitted.inputs():
            each.raise_if_failed()
        context.holds.set((*context.holds.get(), context.Hold(scheduler, spec.order, call)))
        order.go_ahead_of(spec.order)
        return plan(submitted, scheduler, ask)

    return submitted.context.copy().run(ahead_of_itself)


def _waits_for_a_session(call: Call) -> bool:
    return any(isinstance(each, SessionSpec) for each in context.obstacles([call]))
