"""The errors that the schedule ends calls with."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from controller.errors import (
    StoreFullError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
    name_ranks,
)
from controller.scheduling.outages import FailedReplay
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
    ranks, method = sorted(attempt.failures), attempt.state.spec.method
    failure = attempt.failures[ranks[0]]
    message = f"{method} failed on rank {ranks[0]}: {failure.summary}"
    kind = _ERRORS.get(failure.cause, WorkerError)
    return Fault(kind(message, ranks, method, failure.traceback), failure)


def died(ranks: Sequence[int], method: str, details: str, is_replaced: bool) -> WorkerError:
    then = ", and was replaced." if is_replaced else "; restart() the group."
    message = f"{name_ranks(ranks)} died, in or before {method}{then}"
    return WorkerDiedError(message, ranks, method, details)


def timed_out(
    method: str, ranks: Sequence[int], seconds: float, advice: str, stacks: str = ""
) -> WorkerTimeoutError:
    message = f"{method} is still running on {name_ranks(ranks)} after {seconds:g} s. {advice}"
    return WorkerTimeoutError(message, ranks, method, stacks)


def held_up(straggler: Attempt, method: str, seconds: float, stacks: str) -> WorkerTimeoutError:
    advice = (
        f"That call has failed, so they may be waiting in a collective, and {method} cannot run. "
        "restart() frees them."
    )
    ranks = sorted(straggler.waiting)
    return timed_out(straggler.state.spec.method, ranks, seconds, advice, stacks)


def after(fault: WorkerError, method: str) -> WorkerError:
    """What any call raises once `fault` has broken the group."""
    message = f"Cannot run {method} until restart(), after an earlier failure: {fault}"
    error = type(fault)(message, fault.ranks, fault.method)
    error.__cause__ = fault
    return error


def of_replay(error: BaseException, method: str) -> WorkerError:
    """What is kept of a `replay` call's error, which may be any error of one of its arguments."""
    summary = str(error).partition("\n")[0]
    if not isinstance(error, WorkerError):
        return WorkerError(f"{type(error).__name__}: {summary}", (), method)
    return type(error)(summary, error.ranks, error.method, error.remote_traceback)


def after_replay(failed: FailedReplay, method: str) -> Fault:
    """What a queue call ends with, that would have run on the state that `failed` did not set."""
    cause = failed.error
    summary = str(cause).partition("\n")[0]
    message = f"{method} needs the state that {failed.spec.method} sets, and that failed: {summary}"
    error = type(cause)(message, cause.ranks, cause.method, cause.remote_traceback)
    failed.outage.mark(error)
    return Fault(error, failed.failure)


def session_lost(rank: int, details: str) -> WorkerError:
    message = f"The state of this session is gone: rank {rank} {details}, and was replaced."
    return WorkerDiedError(message, [rank])


def anew(fault: Fault) -> Fault:
    """An equal fault for another call, since whoever reads an error may add to its message."""
    return fault._replace(error=copy.copy(fault.error))


def stopped(method: str, reason: str) -> WorkerError:
    return WorkerError(f"Cannot finish {method}: the group {reason}.", (), method)
