"""The ways in which a group can fail."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from dataproto import DataProtoError


class WorkerError(RuntimeError):
    """A call failed. What the worker raised is the `__cause__`.

    Attributes:
        ranks: The ranks on which it failed.
        rank: The first of them, or None if no rank is to blame.
        method: The name of the method.
        remote_traceback: The worker's traceback, as text.
        rows: For a piece of a queue call, the positions of its rows in the input. Else empty.
        unit: If a `Stream` raised it, the number of the unit that failed. Else None.
    """

    rows: Sequence[int] = ()
    unit: int | None = None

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
    """The processes of `ranks` are gone, or a result was lost with its node."""


class WorkerTimeoutError(WorkerError, TimeoutError):
    """`ranks` were still running when the time was up."""


class ResultError(WorkerError, DataProtoError):
    """A rank returned something that cannot be read, or that its dispatch mode cannot collect."""


class ResourceError(RuntimeError):
    """The cluster does not have, or did not free in time, what was asked for."""


class StoreFullError(WorkerError, ResourceError):
    """A worker's result did not fit in the object store."""


def add_context(error: BaseException, before: str = "", after: str = "") -> None:
    """Say more in an error of any class: in its message if that is plain text, else in a note."""
    is_plain = len(error.args) == 1 and error.args[0] == str(error)
    if is_plain:
        error.args = (f"{before}{': ' * bool(before)}{error}\n\n{after}".rstrip(),)
    else:
        error.add_note(f"{before}{after}")


def name_ranks(ranks: Sequence[int]) -> str:
    named = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return named if len(ranks) <= 8 else f"{named} and {len(ranks) - 8} more"


def name_ranges(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-2, 4"."""
    ranks = sorted(ranks)
    consecutive = itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in consecutive]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs[:6])
    if more := sum(map(len, runs[6:])):
        text += f" and {more} more"
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"
