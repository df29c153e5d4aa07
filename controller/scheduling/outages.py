"""Failures that are no one call's own, and the calls that a failed `replay` call takes down."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from controller.errors import WorkerError
from controller.scheduling.order import Order
from controller.scheduling.records import CallState, Stage
from controller.transport.messages import Failure

if TYPE_CHECKING:
    from controller.call.spec import CallSpec


@dataclass(eq=False)
class Outage:
    """A broken or closed group, or a failed `replay` call. The errors that it causes name it."""

    scheduler: Any = None  # that of a failed `replay` call, to be told when someone has seen it
    dealt_with_at: float = math.inf  # when the group was restarted, or the call's failure raised

    @property
    def is_dealt_with(self) -> bool:
        return self.dealt_with_at < math.inf

    def mark(self, error: BaseException) -> None:
        vars(error)["_outages"] = (*outages_of(error), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outage, ()  # Its error may be pickled, and its scheduler cannot.


def outages_of(error: BaseException) -> tuple[Outage, ...]:
    return vars(error).get("_outages", ())


def cause_of_outage(error: BaseException) -> BaseException | None:
    """The error that names an outage: this one, or one that it wraps, as a `TaskGroup` does."""
    unvisited, seen = [error], set()
    while unvisited:
        if outages_of(each := unvisited.pop()):
            return each
        seen.add(id(each))
        wrapped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        causes = (*wrapped, each.__cause__)
        unvisited += [cause for cause in causes if cause is not None and id(cause) not in seen]
    return None


@dataclass(eq=False)
class FailedReplay:
    spec: CallSpec
    error: WorkerError  # a copy, since the traceback of one that is raised keeps groups alive
    failure: Failure | None
    outage: Outage
    next_call: CallState | None = None  # of the same method

    def covers(self, order: Order) -> bool:
        """Whether a call with this place would run on the state that was not set."""
        return self.spec.order < order and (self.next_call is None or order < self.next_call.order)


class FailedReplays:
    """Each is kept until it is raised to someone, or the method's next call has been sent."""

    def __init__(self) -> None:
        self._failed: list[FailedReplay] = []

    def add(self, failed: FailedReplay, calls: Iterable[CallState]) -> None:
        self._failed.append(failed)
        for state in calls:
            self.note_call(state)

    def note_call(self, state: CallState) -> None:
        for failed in self._failed:
            if state.spec.key == failed.spec.key and failed.covers(state.order):
                failed.next_call = state

    def covering(self, order: Order) -> FailedReplay | None:
        if not self._failed:
            return None
        self._failed = [each for each in self._failed if _is_in_force(each)]
        return next((each for each in self._failed if each.covers(order)), None)


def _is_in_force(failed: FailedReplay) -> bool:
    is_outdated = failed.next_call and failed.next_call.stage in (Stage.SENT, Stage.ENDED)
    return not (is_outdated or failed.outage.is_dealt_with)
