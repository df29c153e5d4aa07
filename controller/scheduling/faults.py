"""The errors that the schedule ends calls with."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from controller.errors import (
    StoreFullError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
    name_ranks,
)
from controller.transport.messages import Cause, Failure
from dataproto import DataProtoError

_ERRORS: dict[Cause, type[WorkerError]] = {
    Cause.TIMED_OUT: WorkerTimeoutError,
    Cause.LOST: WorkerDiedError,
    Cause.STORE_FULL: StoreFullError,
}


class Fault(NamedTuple):
    """Why a call failed. The worker's exception stays packed: unpickling it runs a user's code."""

    error: BaseException
    failure: Failure | None = None
    piece: int | None = None

    def anew(self) -> Fault:
        """An equal one for another call, since whoever reads an error may add to its message."""
        return self._replace(error=copy.copy(self.error))


@dataclass(eq=False)
class Outage:
    """A failure that takes down many calls: a broken or closed group, or a failed `replay` call.

    Their errors all name it, so that it is reported once. Any thread may note that it has been.
    """

    known_since: float = math.inf  # when it was raised to the driver, or the group was restarted

    @property
    def is_known(self) -> bool:
        return self.known_since < math.inf

    def note_known(self, now: float) -> None:
        self.known_since = min(self.known_since, now)

    def __reduce__(self) -> tuple[Any, ...]:
        return Outage, ()  # An error may be pickled, and another process has another clock.


def outage_of(error: BaseException) -> Outage | None:
    return vars(error).get("_outage")


def blame(error: BaseException, outage: Outage | None = None) -> Outage:
    """Name `outage`, or a new one, as the error's cause. One that it has already stays."""
    return vars(error).setdefault("_outage", outage or Outage())


def failed(method: str, failures: Mapping[int, Failure]) -> Fault:
    ranks = sorted(failures)
    failure = failures[ranks[0]]
    message = f"{method} failed on rank {ranks[0]}: {failure.summary}"
    kind = _ERRORS.get(failure.cause, WorkerError)
    return Fault(kind(message, ranks, method, failure.traceback), failure)


def died(method: str, ranks: Sequence[int], details: str, is_replaced: bool) -> WorkerError:
    then = ", and was replaced." if is_replaced else "; restart() the group."
    message = f"{name_ranks(ranks)} died, in or before {method}{then}"
    return WorkerDiedError(message, ranks, method, details)


def timed_out(
    method: str, ranks: Sequence[int], seconds: float, advice: str, stacks: str = ""
) -> WorkerTimeoutError:
    message = f"{method} is still running on {name_ranks(ranks)} after {seconds:g} s. {advice}"
    return WorkerTimeoutError(message, ranks, method, stacks)


def following(cause: Fault, method: str, words: str) -> Fault:
    """What `method` fails with because of an outage. `words` lead up to the cause's message."""
    error, summary = cause.error, str(cause.error).partition("\n")[0]
    if isinstance(error, WorkerError):
        new = type(error)(f"{words}: {summary}", error.ranks, error.method, error.remote_traceback)
    else:
        new = WorkerError(f"{words}: {type(error).__name__}: {summary}", (), method)
    blame(new, blame(error))
    return Fault(new, cause.failure)


class Refusal(NamedTuple):
    """Why a group takes no call: it is broken, or closed."""

    cause: Fault
    words: str  # that lead up to the cause, with a place for the method

    def of(self, method: str) -> Fault:
        return following(self.cause, method, self.words.format(method))


def broken(fault: Fault) -> Refusal:
    words = "Cannot run {} until restart(), after an earlier failure"
    copied = fault.anew()  # The traceback of an error that is raised keeps its group alive.
    blame(copied.error, blame(fault.error))
    return Refusal(copied, words)


def stopped(reason: str, now: float) -> Refusal:
    blame(error := WorkerError(f"the group {reason}."), Outage(known_since=now))
    return Refusal(Fault(error), "Cannot finish {}")


def session_lost(rank: int, reason: str) -> Fault:
    message = f"The state of this session is gone: rank {rank} {reason}, and was replaced."
    return Fault(WorkerDiedError(message, [rank]))


def undeclared(method: str) -> Fault:
    error = DataProtoError(
        f"{method} probably sets its workers' state, since it takes tensors or returns None. This "
        "group can replace a worker, and the new one would lack that state. Register the method "
        "with replay=True to have it repeated there, with replay=False if it sets no state, or "
        'with replay="never" if it cannot be repeated.'
    )
    blame(error)
    return Fault(error)
