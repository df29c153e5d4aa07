"""Making a call. `submit` tells the story."""

from __future__ import annotations

import contextvars
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from controller.backends.local import LocalBackend
from controller.call.call import Call, abandon
from controller.call.plan import Plan, is_declared, plan
from controller.call.scheduler import OfAGroup, Scheduler
from controller.call.spec import FutureArgument, Submitted, as_argument, leaves, spec_of
from controller.control import waiting
from controller.control.caller import CALLER, Caller, Scope
from controller.control.graph import Blockers, reachable
from controller.control.order import LAST, Order, just_after, just_before
from controller.control.thread import CONTROL
from controller.dispatch.mode import CallSpec, Mode, Options
from controller.scheduling.faults import outage_of
from controller.scheduling.records import SessionState, Tasks
from controller.transport.packet import pickling
from controller.transport.values import Result


class Hold(OfAGroup):
    """A place in the order that only code on the driver gives up: a session, or a stream's gate."""

    def __init__(
        self, scheduler: Scheduler, order: Order, name: str, episode: Scope | None
    ) -> None:
        super().__init__(order)
        self.scheduler, self.name, self.episode = scheduler, name, episode
        self.session: SessionState | None = None
        self.is_released = False

    def release(self) -> None:
        """Any thread may, any number of times."""
        if not self.is_released:
            self.scheduler.post(self._release)
            self.is_released = True

    def _release(self) -> None:
        if self.session is None:
            self.scheduler.schedule.remove_gate(self)
            self.finish()
        else:
            self.scheduler.schedule.close_session(self.session)

    def finish(self, has_failed: bool = False) -> None:
        super().finish(has_failed)
        self.episode = None

    def blockers(self) -> Blockers:
        calls = [each.recipient for each in self.session.calls] if self.session else []
        return Blockers("is still open", [self.episode, *calls] if self.episode else calls)


def submit(
    scheduler: Scheduler,
    spec: CallSpec,
    given: Mapping[Any, Any],
    group: object = None,
    session: Hold | None = None,
) -> Call:
    """Make a call, with arguments by position or keyword. A blocking one is this and a `get`."""
    caller = CALLER.get()
    episode = caller.episode if session is None else session.episode
    is_nested = caller.place is not LAST and episode is None
    if scheduler.unread and caller.is_driver and episode is None:
        raise_unread([each for each in unread(scheduler) if not each.has_future][:1])
    if not is_nested:
        check(scheduler, spec.method)

    # What was asked. Each batch becomes a description of its rows, and the call takes its place.
    arguments = {place: as_argument(v, spec.mode, spec.options) for place, v in given.items()}
    futures = [each for each in leaves(arguments) if isinstance(each, FutureArgument)]
    inputs = cast(list[Call], [call for future in futures for call in future._calls])
    order = _place(scheduler, spec, caller, session, inputs)
    call = Call(scheduler, spec, order, session.session if session else None, group)
    assert call.state is not None
    call.inputs, call.state.is_nested = inputs, is_nested
    weak_group = None if spec.mode.passes_arguments_on else weakref.ref(group)
    submitted = Submitted(arguments, futures, weak_group, contextvars.copy_context())

    # Planning splits the arguments into tasks, and serializes each. If it has to wait for a future,
    # the arguments are stored as they are now, and the schedule has it done later.
    tasks = None
    try:
        scheduler.submitting.add(call)
        if futures or not is_declared(spec, scheduler):
            with pickling(f"An argument of {spec.method}"):
                call.plan_later(_make_plan, submitted.snapshot(scheduler.backend.store))
        else:
            call.plan, tasks = _make_plan(call, submitted)
        # From here the schedule sends the tasks in their turn, and gives the call their answers.
        scheduler.post(call.admit, tasks)
    finally:
        scheduler.submitting.discard(call)
    if episode is not None:
        episode.adopt(call)
    if not scheduler.group.has_processes:
        try:
            run_here(call)
        except BaseException:
            call.claim()
            abandon([call])
            raise
    return call


def check(scheduler: Scheduler, method: str) -> None:
    """Raise if the group is broken or closed."""
    if (refusal := scheduler.schedule.refusal) is not None:
        raise noted(refusal.of(method).error)


def noted(error: BaseException) -> BaseException:
    """The error is about to be raised to the user. What an episode gets, its stream will raise."""
    if (outage := outage_of(error)) is not None and CALLER.get().episode is None:
        outage.note_known(time.monotonic())
    return error


def unread(scheduler: Scheduler) -> list[Call]:
    """The calls whose failures nobody has heard of, in their order."""
    calls = cast(list[Call], list(scheduler.unread.copy()))
    for call in calls:
        if call.fault and (outage := outage_of(call.fault.error)) and outage.is_known:
            call.claim()
    return sorted((call for call in calls if call in scheduler.unread), key=lambda call: call.order)


def raise_unread(calls: Iterable[Call]) -> None:
    """Raise the first of these failures, with the others as notes."""
    errors = []
    for call in calls:
        try:
            call.raise_if_failed()
        except BaseException as error:
            if not ((outage := outage_of(error)) and outage.is_known):
                errors.append((call.name, noted(error)))
    if errors:
        (name, first), *others = errors
        first.add_note(f"This is the failure of an earlier call of {name}, which nobody has read.")
        for name, other in others[:8]:
            first.add_note(f"{name} has failed too: " + str(other).partition("\n")[0])
        raise first


def result_of(call: Call) -> Result:
    """Wait for a call that no future stands for."""
    waiting.Wait([[call]]).block()
    return call.result()


def run_here(call: Call) -> None:
    """Local workers have no thread, so the caller lends its own, unless it must not wait."""
    backend = call.scheduler.backend
    assert isinstance(backend, LocalBackend)
    if waiting.must_not_block():
        backend.defer()
    elif CONTROL.ask(_is_behind_a_hold, call) or call.spec.rules.overlap:
        backend.defer()
        backend.serve_the_rest()
    else:
        waiting.Wait([[call]]).block(workers=backend)
        backend.serve_the_rest()


def _is_behind_a_hold(call: Call) -> bool:
    return any(isinstance(each, Hold) for each in reachable([call]))


def _place(
    scheduler: Scheduler,
    spec: CallSpec,
    caller: Caller,
    session: Hold | None,
    inputs: Sequence[Call],
) -> Order:
    """Where the call stands among all others.

    A session's call, or an episode's, has an earlier place than the moment that it is made. So it
    can be given the future of a call that stands after it, and that it would hold up.
    """
    place = caller.next_place() if session is None else just_before(session.order)
    if not (later := [call for call in inputs if call.order > place]):
        return place
    needed = CONTROL.ask(lambda: list(reachable(later, since=place)))
    if session is not None:
        if session in needed:
            raise waiting.deadlock(f"an argument of {spec.method}", session)
        return place
    # No call may hold up its own input.
    calls = (each for each in needed if isinstance(each, Call) and each.scheduler is scheduler)
    held_up = [each.order for each in calls if not (spec.rules.slots and each.spec.rules.slots)]
    return just_after(max(held_up)) if held_up else place


def _make_plan(call: Call, submitted: Submitted) -> tuple[Plan, Tasks]:
    """Calls that are made meanwhile, by the library or by a `dispatch_fn`, go just ahead of it."""
    scheduler, rules = call.scheduler, call.spec.rules

    def ask(mode: Mode, function: Callable[..., Any], *args: Any) -> Any:
        options = Options(mode, copy=False, priority=rules.priority)
        asked = spec_of(rules.role, rules.method, options, function=function)
        return result_of(submit(scheduler, asked, dict(enumerate(args)))).fetch()

    def ahead_of_itself() -> tuple[Plan, Tasks]:
        if any(each.has_failed for each in call.inputs):
            for each in call.inputs:  # Their failures pass to this call.
                each.claim()
            next(each for each in call.inputs if each.has_failed).raise_if_failed()
        caller = CALLER.get()
        CALLER.set(Caller(call.order, caller.episode, (*caller.holds, call)))
        return plan(call.spec, call.order, submitted, scheduler, ask)

    return submitted.context.copy().run(ahead_of_itself)
