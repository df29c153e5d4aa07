"""`Call`: where a future finds the current phase of its call."""

from __future__ import annotations

import concurrent.futures
import contextvars
import functools
import logging
import weakref
from collections.abc import Callable

import numpy as np

from controller.call.fallback import fall_back
from controller.call.plan import Plan
from controller.call.result import Finished, Outcome, ResultReader
from controller.call.spec import Submitted
from controller.scheduling.faults import Fault
from controller.scheduling.outages import outages_of
from controller.scheduling.scheduler import Answer, Scheduler
from controller.transport.outbox import Message
from controller.transport.values import Result
from controller.waiting import Watchable
from dataproto import DataProtoError, Metrics

_log = logging.getLogger("controller")


class Call(Watchable):
    def __init__(
        self,
        submitted: Submitted,
        scheduler: Scheduler,
        make_plan: Callable[[Call, Submitted], Plan],
    ) -> None:
        super().__init__()
        self.spec, self.scheduler, self._make_plan = submitted.spec, scheduler, make_plan
        # Written by the scheduler's thread:
        self.phase: Submitted | Plan | Outcome = submitted
        self.finished: list[Finished] = []  # in the order of their arrival
        self._group = submitted.group  # kept alive until the end
        # Written by the threads that use its future:
        self.dependents: list[weakref.ref[Call]] = []
        self.is_read = False
        self._reader = ResultReader()

    # On the scheduler's thread

    def planning(self) -> Callable[[], Plan]:
        """The job for a planner's thread."""
        assert isinstance(self.phase, Submitted)
        return functools.partial(self._make_plan, self, self.phase)

    def take_plan(self, plan: Plan) -> None:
        # The schedule keeps the messages, and lets go of each piece's as it finishes.
        self.phase = plan if self.spec.replay else plan._replace(messages=())

    def falling_back(self, message: Message, fault: Fault) -> Callable[[], Answer]:
        """The job for a fallback's thread."""
        plan, store = self.phase, self.scheduler.backend.store
        assert isinstance(plan, Plan) and plan.context is not None
        return functools.partial(plan.context.copy().run, fall_back, plan, store, message, fault)

    def accept(self, task: int, answer: Answer, retries: int) -> None:
        self.finished.append(Finished(task, answer, retries))
        self._progress()

    def spoil_inputs(self) -> None:
        """A worker has written to what it borrowed, so the futures of that data must raise."""
        for reference in plan.borrowed if (plan := self.plan) else ():
            if (lent := reference()) is not None:
                lent.spoiled_by = self.spec.method

    def end(self, fault: Fault | None) -> None:
        phase, plan, unplanned = self.phase, None, None
        if isinstance(phase, Plan):
            fault = fault or _spoiled(phase)
            for batch in phase.batches if fault is None else ():
                batch.mark_read()
            plan = phase._replace(batches=(), inputs=(), context=None)
        elif isinstance(phase, Submitted) and self.spec.replay:
            unplanned = phase._replace(group=None, context=contextvars.Context())
        self.phase, self._group = Outcome(plan, tuple(self.finished), fault, unplanned), None
        self._finish(has_failed=fault is not None)

    # On any other

    @property
    def plan(self) -> Plan | None:
        phase = self.phase
        return phase.plan if isinstance(phase, Outcome) else phase if type(phase) is Plan else None

    def inputs(self) -> list[Call]:
        """The calls that it may still be waiting for."""
        return phase.inputs() if isinstance(phase := self.phase, Submitted) else []

    def cancel(self, running: bool = False) -> bool:
        scheduler = self.scheduler
        return not self.is_done and bool(scheduler.ask(scheduler.schedule.cancel, self, running))

    def raise_if_failed(self) -> None:
        if isinstance(outcome := self.phase, Outcome) and outcome.fault is not None:
            self.is_read = True
            raise self._reader.error(outcome.plan, outcome.fault)

    def result(self) -> Result:
        """Of a call that is done."""
        self.raise_if_failed()
        outcome = self.phase
        assert isinstance(outcome, Outcome) and outcome.plan is not None
        return self._reader.result(outcome.plan, outcome.finished)

    def is_quick_to_read(self) -> bool:
        """Whether its result came with the replies, and no user's function makes it."""
        is_inline = all(isinstance(each.answer.body.handle, bytes) for each in self.finished)
        return is_inline and len(self.finished) <= 8 and self.spec.mode.passes_arguments_on

    def part(self, finished: Finished) -> tuple[np.ndarray, Result]:
        plan = self.plan
        assert plan is not None
        return self._reader.part(plan, finished)

    def metrics(self) -> list[Metrics]:
        """Of the batches that it has returned."""
        plan = self.plan
        return [] if plan is None or self.has_failed else self._reader.metrics(plan, self.finished)

    def __del__(self) -> None:
        outcome = vars(self).get("phase")
        if not isinstance(outcome, Outcome) or outcome.fault is None or self.is_read:
            return
        error = outcome.fault.error
        if isinstance(error, concurrent.futures.CancelledError):
            return
        # A broken group says so at its next call, and a failed `replay` call is logged once.
        for outage in outages_of(error):
            if outage.is_dealt_with or outage.scheduler is None or not self.spec.replay:
                return
        problem = str(error).partition("\n")[0]
        _log.warning("Nobody read the future of %s: %s", self.spec.method, problem)


def _spoiled(plan: Plan) -> Fault | None:
    """Another call may have written to its inputs meanwhile."""
    try:
        for each in plan.inputs:
            each.check()
    except DataProtoError as error:
        return Fault(error)
    return None
