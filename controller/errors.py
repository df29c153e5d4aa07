"""The ways in which a group can fail."""

from collections.abc import Sequence
from typing import Any

from dataproto import DataProtoError


class WorkerError(RuntimeError):
    """A call failed on `rank`, the first of `ranks`. What the worker raised is the `__cause__`."""

    def __init__(
        self, message: str, ranks: Sequence[int] = (), method: str = "", remote_traceback: str = ""
    ) -> None:
        super().__init__(f"{message}\n\n{remote_traceback}" if remote_traceback else message)
        self.ranks = list(ranks)
        self.rank = self.ranks[0] if self.ranks else None
        self.method = method
        self.remote_traceback = remote_traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)


class WorkerDiedError(WorkerError):
    """The processes of `ranks` are gone. Calls raise until `restart()`."""


class WorkerTimeoutError(WorkerError, TimeoutError):
    """`ranks` were still running when the time was up."""


class ResultError(WorkerError, DataProtoError):
    """A rank returned something that its method's dispatch mode cannot collect."""


class ResourceError(RuntimeError):
    """The cluster does not have, or did not free in time, what was asked for."""


def name_ranks(ranks: Sequence[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return named if len(ranks) <= 8 else f"{named} and {len(ranks) - 8} more"
