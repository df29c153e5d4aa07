"""The errors that the schedule ends calls with."""

from collections.abc import Sequence
from typing import NamedTuple

from controller.errors import (
    StoreFullError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
    name_ranks,
)
from controller.scheduling.records import Attempt
from controller.transport.messages import Cause, Failure

_ERRORS: dict[Cause, type[WorkerError]] = {
    Cause.TIMED_OUT: WorkerTimeoutError,
    Cause.INPUT_LOST: WorkerDiedError,
    Cause.STORE_FULL: StoreFullError,
}


class Fault(NamedTuple):
    """Why a call failed. The worker's exception stays packed: unpickling it runs a user's code."""

    error: BaseException
    failure: Failure | None = None
    piece: int | None = None


def failed(attempt: Attempt) -> Fault:
    ranks, method = sorted(attempt.failures), attempt.state.terms.method
    failure = attempt.failures[ranks[0]]
    message = f"{method} failed on rank {ranks[0]}: {failure.summary}"
    kind = _ERRORS.get(failure.cause, WorkerError)
    return Fault(kind(message, ranks, method, failure.traceback), failure)


def died(ranks: Sequence[int], method: str, details: str, is_replaced: bool) -> WorkerError:
    then = ", and was replaced." if is_replaced else "; restart() the group."
    message = f"{name_ranks(ranks)} died, in or before {method}{then}"
    return WorkerDiedError(message, ranks, method, details)


def timed_out(method: str, ranks: Sequence[int], seconds: float, advice: str) -> WorkerTimeoutError:
    message = f"{method} is still running on {name_ranks(ranks)} after {seconds:g} s. {advice}"
    return WorkerTimeoutError(message, ranks, method)


def held_up(straggler: Attempt, method: str, seconds: float) -> WorkerTimeoutError:
    advice = (
        f"That call has failed, so they may be waiting in a collective, and {method} cannot run. "
        "restart() frees them."
    )
    return timed_out(straggler.state.terms.method, sorted(straggler.waiting), seconds, advice)


def after(fault: WorkerError, method: str) -> WorkerError:
    """What any call raises once `fault` has broken the group."""
    message = f"Cannot run {method} until restart(), after an earlier failure: {fault}"
    error = type(fault)(message, fault.ranks, fault.method)
    error.__cause__ = fault
    return error


def stopped(method: str, reason: str) -> WorkerError:
    return WorkerError(f"Cannot finish {method}: the group {reason}.", (), method)
