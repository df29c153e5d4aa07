"""`Call`: what a future holds, and what the schedule gives the answers to."""

from __future__ import annotations

import concurrent.futures
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from controller.call.fallback import fall_back
from controller.call.plan import Plan
from controller.call.result import Finished, ResultReader
from controller.call.scheduler import OfAGroup, Scheduler
from controller.call.spec import Submitted
from controller.control.graph import Blockers, Node, when_done
from controller.control.order import Order
from controller.control.pool import POOL, Kind
from controller.control.thread import CONTROL
from controller.dispatch.mode import CallSpec
from controller.scheduling.blockers import blockers
from controller.scheduling.faults import Fault
from controller.scheduling.records import (
    Answer,
    CallState,
    Piece,
    Recipient,
    SessionState,
    Stage,
    Tasks,
)
from controller.transport.messages import Message
from controller.transport.values import Result
from dataproto import DataProtoError, Metrics

T = TypeVar("T")
MakePlan = Callable[["Call", Submitted], tuple[Plan, Tasks]]


class Call(Recipient, OfAGroup):
    """Once it is submitted, only the control thread writes the attributes of the first block."""

    def __init__(
        self,
        scheduler: Scheduler,
        spec: CallSpec,
        order: Order,
        session: SessionState | None,
        group: object,
    ) -> None:
        super().__init__(order)
        self.scheduler, self.spec = scheduler, spec
        self.state: CallState | None = CallState(self, spec.rules, order, session)  # until its end
        self.inputs: Sequence[Call] = ()  # the calls whose futures it takes, until it is planned
        self.plan: Plan | None = None
        self.finished: list[Finished] = []  # in the order of their arrival
        self.fault: Fault | None = None
        self._sent: Node | None = None  # These two are made when someone asks for them.
        self._news: Node | None = None
        self._unplanned: Callable[[], tuple[Plan, Tasks]] | None = None
        self._group = group  # It must not be dropped, and so closed, before the call has ended.
        # Written by the threads that use its future:
        self.has_future = True
        self._is_claimed = False
        self._reader = ResultReader()

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.scheduler.group.name}.{self.spec.method}"

    @property
    def short_name(self) -> str:
        return self.spec.method

    def plan_later(self, make_plan: MakePlan, submitted: Submitted) -> None:
        """Before it is submitted."""
        self._unplanned = functools.partial(make_plan, self, submitted)

    # On the control thread

    def admit(self, tasks: Tasks | None) -> None:
        state, schedule = self.state, self.scheduler.schedule
        assert state is not None
        if tasks is None:
            state.inputs = [each.state for each in self.inputs if each.state is not None]
        schedule.submit(state, tasks)
        if state.stage is Stage.AWAITING_INPUTS:
            when_done(
                self.inputs, functools.partial(self.scheduler.post, schedule.inputs_ready, state)
            )

    def start_planning(self) -> None:
        assert self._unplanned is not None
        self._in_the_pool(self._unplanned, self._planned, Kind.OWN)

    def was_sent(self) -> None:
        if self._sent is not None:
            self._sent.finish()

    def accept(self, task: int, answer: Answer, retries: int) -> None:
        if not self.is_done:
            self.finished.append(Finished(task, answer, retries))
            self._tell_the_news()

    def fall_back(self, piece: Piece, message: Message, fault: Fault) -> None:
        plan, store, schedule = self.plan, self.scheduler.backend.store, self.scheduler.schedule
        assert plan is not None and plan.context is not None
        job = functools.partial(plan.context.copy().run, fall_back, plan, store, message, fault)
        self._in_the_pool(job, functools.partial(schedule.fell_back, piece), Kind.FALLBACK)

    def spoil_inputs(self) -> None:
        """The futures of that data must raise from now on."""
        for reference in self.plan.borrowed if self.plan else ():
            if (lent := reference()) is not None:
                lent.spoiled_by = self.spec.method

    def end(self, fault: Fault | None) -> None:
        # A `replay` call may outlive its future's end, to be made after a restart.
        if self.state is not None and self.state.stage is Stage.ENDED:
            self.state, self._unplanned, self.inputs = None, None, ()
        if self.is_done:
            return
        if (plan := self.plan) is not None:
            fault = fault or _spoiled(plan)
            for batch in plan.batches if fault is None else ():
                batch.mark_read()
            plan.batches, plan.inputs, plan.context = (), (), None
        self.fault, self._group = fault, None
        if fault is not None and not isinstance(fault.error, concurrent.futures.CancelledError):
            self.scheduler.unread[self] = None
            if self._is_claimed:
                self.claim()
        self.finish(has_failed=fault is not None)
        self.was_sent()
        self._tell_the_news()

    def blockers(self) -> Blockers:
        return (
            blockers(self.scheduler.schedule, self.state) if self.state else Blockers("has ended")
        )

    def progress(self) -> int:
        return sum(1 - len(call.finished) for call in with_inputs([self]) if not call.is_done)

    def _in_the_pool(self, job: Callable[[], T], then: Callable[[T], None], kind: Kind) -> None:
        scheduler, state = self.scheduler, self.state
        assert state is not None

        def run() -> None:
            try:
                if state.stage is not Stage.ENDED:
                    scheduler.post(then, job())
            except BaseException as error:
                scheduler.post(scheduler.schedule.fail, state, Fault(error))

        POOL.run(run, kind, self.order)

    def _planned(self, planned: tuple[Plan, Tasks]) -> None:
        if self.state is not None:
            self.plan = self.plan if self.is_done else planned[0]
            self._unplanned, self.inputs = None, ()
            self.scheduler.schedule.planned(self.state, planned[1])

    def _tell_the_news(self) -> None:
        if (news := self._news) is not None:
            self._news = None
            news.finish()

    def _next_news(self) -> Node:
        self._news = self._news or Node(self.order)
        return self._news

    def _when_sent(self) -> Node:
        self._sent = self._sent or Node(self.order)
        if self.is_done or (self.state is not None and self.state.stage is Stage.SENT):
            self._sent.finish()
        return self._sent

    # On any other

    def sent(self) -> Node:
        """What ends when the call has had its turn in the order, or has ended."""
        return CONTROL.ask(self._when_sent)

    def news(self) -> Node:
        """What ends when the call has next finished a task, or has ended."""
        return CONTROL.ask(self._next_news)

    def claim(self) -> None:
        """Someone answers for its failure, if it has one, so that its group need not raise it."""
        self._is_claimed = True
        self.scheduler.unread.pop(self, None)

    def raise_if_failed(self) -> None:
        if self.has_failed and self.fault is not None:
            self.claim()
            raise self._reader.error(self.plan, self.fault)

    def result(self) -> Result:
        """Of a call that is done."""
        self.raise_if_failed()
        assert self.plan is not None
        return self._reader.result(self.plan, self.finished)

    def is_quick_to_read(self) -> bool:
        """Whether its result came with the replies, and no user's function makes it."""
        is_inline = all(each.answer.reply.small_body is not None for each in self.finished)
        return is_inline and len(self.finished) <= 8 and self.spec.mode.passes_arguments_on

    def part(self, finished: Finished) -> tuple[np.ndarray, Result]:
        assert self.plan is not None
        return self._reader.part(self.plan, finished)

    def metrics(self) -> list[Metrics]:
        """Of the batches that it has returned."""
        plan = self.plan
        return [] if plan is None or self.has_failed else self._reader.metrics(plan, self.finished)


def with_inputs(calls: Iterable[Call]) -> list[Call]:
    """The calls, those whose futures they are waiting for, and so on."""
    found = dict.fromkeys(calls)
    unvisited = list(found)
    while unvisited:
        new = [each for each in unvisited.pop().inputs if each not in found]
        found |= dict.fromkeys(new)
        unvisited += new
    return list(found)


def cancel(calls: Sequence[Call], running: bool = False, spares: bool = True) -> bool:
    """Drop what has not begun, and return whether there was any. See `Schedule.cancel`.

    If it `spares`, a call stays while any other that is not cancelled with it needs its result.
    """
    if not CONTROL.is_current():
        return not all(call.is_done for call in calls) and CONTROL.ask(
            _cancel, calls, running, spares
        )
    # This is a finalizer, in the middle of an event. It can only leave a mark, which the schedule
    # looks at before it sends a call or lets one succeed.
    doomed = []
    for call in _latest_first(calls):
        if (state := call.state) and not call.is_done and not (spares and _is_needed(state)):
            if state.stage not in (Stage.SENT, Stage.ENDED) or (running and state.rules.slots):
                state.is_doomed = True
                doomed.append(call)
    CONTROL.post(_cancel, doomed, running, False)
    return bool(doomed)


def cancel_soon(calls: Sequence[Call]) -> None:
    """`cancel(running=True)`, with no wait for the answer."""
    if calls:
        CONTROL.post(_cancel, calls, True, False)


def abandon(calls: Sequence[Call], cancels: bool = True) -> None:
    """Their caller has stopped waiting for them, so `close` does not wait either."""

    def event() -> None:
        if cancels:
            _cancel(calls, running=True, spares=True)
        for call in calls:
            if call.state is not None and not _is_needed(call.state):
                call.scheduler.handle(setattr, call.state, "is_abandoned", True)

    CONTROL.post(event)


def _cancel(calls: Iterable[Call], running: bool, spares: bool) -> bool:
    has_cancelled = False
    for call in _latest_first(calls):
        if (state := call.state) is not None and not (spares and _is_needed(state)):
            scheduler = call.scheduler
            has_cancelled |= bool(scheduler.handle(scheduler.schedule.cancel, state, running))
    return has_cancelled


def _latest_first(calls: Iterable[Call]) -> list[Call]:
    return sorted(calls, key=lambda call: call.order, reverse=True)


def _is_needed(state: CallState) -> bool:
    return not all(each.is_doomed or each.recipient.is_done for each in state.dependents)


def _spoiled(plan: Plan) -> Fault | None:
    """Another call may have written to its inputs meanwhile."""
    try:
        for each in plan.inputs:
            each.check()
    except DataProtoError as error:
        return Fault(error)
    return None
