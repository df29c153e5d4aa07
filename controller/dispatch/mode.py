"""`Mode`, what every dispatch mode is, and the `Options` of a method."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from controller.control.order import Order
from controller.dispatch.shards import Sharding
from controller.scheduling.records import Replay, Replica, Rules
from controller.transport.batch import StoredBatch
from controller.transport.messages import ArgumentKey
from controller.transport.values import Result, StoredValue, ValueList
from dataproto import DataProtoError
from dataproto.transit import Key, ShardInfo

# A batch is a `StoredBatch`. Any other argument is itself, or a `Result` that stands for it.
Arguments = dict[ArgumentKey, Any]


class Execute(Enum):
    """Which ranks run a method."""

    ALL = auto()
    """Those that its dispatch mode names."""
    RANK_ZERO = auto()
    """Rank 0 alone gets the arguments as they are, and its bare result is returned."""


@dataclass(frozen=True)
class Options:
    """What `register` was told of one method."""

    dispatch_mode: Mode
    execute_mode: Execute = Execute.ALL
    blocking: bool = True
    materialize_futures: bool = True
    pad: bool = False
    balance: Key | None = None
    columns: tuple[Key, ...] | None = None
    copy: bool = True
    together: Key | None = None
    pad_values: Mapping[Key, Any] = field(default_factory=dict)
    totals: tuple[Key, ...] = ()
    replay: Replay = None
    overlap: bool = False
    priority: int = 0

    @property
    def names_columns(self) -> bool:
        return bool(self.columns or self.together or self.balance or self.totals)

    def summed_keys(self) -> list[Key]:
        return [*self.totals, *([] if self.balance is None else [self.balance])]


class CallSpec(NamedTuple):
    """A method, and how it is called."""

    rules: Rules  # which the schedule reads
    options: Options
    mode: Mode  # as `execute_mode` leaves it
    function: Callable[..., Any] | None = None  # of the library's, to run in place of a method

    @property
    def method(self) -> str:
        return self.rules.method


class Planner(Protocol):
    """What a mode may ask while it splits a call."""

    size: int  # of the group, in ranks
    order: Order  # the call's place
    group: Any  # the `WorkerGroup`, for a user's functions

    def replicas(self, mesh: str | None) -> Sequence[Replica]:
        """Those of a mesh, by shard. With no mesh, the group's own: by default, its ranks."""

    def row_sums(self, key: Key, option: str) -> np.ndarray:
        """The sum of each row of a column of the arguments, which `option` names."""

    def row_groups(self, key: Key) -> list[np.ndarray]:
        """The positions of the rows that have each value of a column, in first-seen order."""


class Split(NamedTuple):
    """A call's tasks, as a mode makes them."""

    tasks: Sequence[Arguments]
    replicas: Sequence[Replica]  # Task `i` goes to replica `i`, unless there are `pieces`.
    pieces: Sequence[int] = ()  # For a queue: the tasks, in the order to start them.
    sharding: Sharding | None = None  # which rows each task has
    info: ShardInfo | None = None  # what every task's batches are told of the whole call
    result: Result | None = None  # of a call that has no tasks
    is_for_all: bool = False  # whether every rank has the same task, however many there are
    notes: Any = None  # whatever else the mode's `collect` needs


class Returned(NamedTuple):
    """The result of one task. `rank` is None if a fallback made it."""

    result: StoredBatch | StoredValue
    rank: int | None


class Mode(ABC):
    """How a call's arguments are split among ranks, and their results collected.

    A new mode is a subclass with `split`, in a file of its own. Its instances can be given to
    `register`.
    """

    name: str
    takes: ClassVar[frozenset[str]] = frozenset({"replay"})  # of the options that not all modes do
    deals_lists: ClassVar[bool] = False  # whether a list may hold an argument for each rank
    joins_rows: ClassVar[bool] = False  # whether the result is one batch
    passes_arguments_on: ClassVar[bool] = True  # so that they must fit the method's signature
    returns_weights: ClassVar[bool] = False  # whether a rank's result is stored as shards
    mesh: str | None = None  # the mesh that `split` needs

    @abstractmethod
    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        """The tasks. No row is moved: a shard is `batch.take(rows)`."""

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        """The call's result, from those of its collected tasks in order.

        By default it is a list by rank, with None for a newcomer that the call has ended without.
        """
        tasks = range(len(split.replicas))
        return ValueList([returned[task].result if task in returned else None for task in tasks])

    def part(
        self, split: Split, task: int, returned: Returned, spec: CallSpec
    ) -> tuple[np.ndarray, Result]:
        """One task's share of the input and of the result, for `as_completed`."""
        return np.array([task]), returned.result

    def with_options(self, options: Mapping[str, Any]) -> Mode:
        """The same mode with other values for its own parameters."""
        known = ", ".join(each.name for each in fields(Options))
        raise DataProtoError(
            f"A method with {self!r} has no option {next(iter(options))!r}. It has those of "
            f"register ({known}), and with a queue those of Dispatch.queue."
        )

    def check(self, options: Options, is_async: bool | None) -> None:
        """Refuse options that mean nothing here. `is_async` is None until the method is known."""
        for name, purpose in _NOT_FOR_EVERY_MODE.items():
            if getattr(options, name) and name not in self.takes:
                raise DataProtoError(
                    f"{name} has no meaning with {self!r}: it {purpose}. Drop one of the two."
                )
        if options.overlap and (is_async is False or options.replay):
            raise DataProtoError(
                "overlap=True lets later work start beside an `async def` method. It has no "
                "meaning for a plain method, or with replay, for which later work must wait."
            )

    def __repr__(self) -> str:
        return f"Dispatch.{self.name}"


@functools.lru_cache(16)
def each_rank(size: int, width: int = 1) -> Sequence[Replica]:
    """Each rank as a replica of its own, or each `width` of them as one."""
    return tuple(Replica(range(rank, rank + width), rank) for rank in range(0, size, width))


_ROWS = "as Dispatch.DP_COMPUTE_PROTO and Dispatch.mesh(...) do with Execute.ALL"
_NOT_FOR_EVERY_MODE = {
    "pad": f"is for modes that give every rank one shard of the rows, {_ROWS}",
    "balance": f"is for modes that split rows, {_ROWS}",
    "together": f"is for modes that choose each rank's rows themselves, {_ROWS}",
    "totals": f"is for modes that choose each rank's rows themselves, {_ROWS}",
    "pad_values": f"is for modes that join the results into one batch, {_ROWS}",
    "replay": "repeats a worker's own share of a call, and a queue gives no worker a fixed share",
}
