"""The first phase of a call: what was asked. It is made on the caller's thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any, NamedTuple

from controller.backends.host import Meshes
from controller.dispatch.lists import OneToAll, RankZero
from controller.dispatch.mode import Arguments, Execute, Mode, Options
from controller.dispatch.queue import Queue
from controller.scheduling.order import LAST, Order
from controller.scheduling.records import Replica
from controller.transport.batch import StoredBatch
from controller.transport.store import Store
from controller.transport.values import Result, StoredValue, ValueList
from dataproto import transit


@dataclass(frozen=True, eq=False)
class SessionSpec:
    order: Order
    is_stateful: bool
    places: Sequence[Replica]  # to one of which it is bound
    opened_at: str  # the file and line


class CallSpec(NamedTuple):
    """Which method is called, how, and when. The modes and the schedule read this."""

    role: str | None  # None for a function of the whole process
    method: str
    options: Options
    mode: Mode
    queue: Queue | None  # the mode, if it is a queue
    is_async: bool = False
    function: Callable[..., Any] | None = None  # of the library's, to run in place of a method
    session: SessionSpec | None = None
    order: Order = LAST  # until it is submitted

    @classmethod
    def of(cls, role: str | None, method: str, options: Options, **rest: Any) -> CallSpec:
        mode = mode_of(options)
        return cls(role, method, options, mode, mode if isinstance(mode, Queue) else None, **rest)

    @property
    def key(self) -> tuple[str | None, str]:
        """What the calls of one method share."""
        return self.role, self.method

    @property
    def replay(self) -> bool:
        return self.options.replay

    @property
    def priority(self) -> int:
        return self.options.priority

    @property
    def is_users_queue(self) -> bool:
        """Whether its pieces depend on a worker's state, and tell of its health."""
        return self.queue is not None and self.function is None


class FutureArgument:
    """An argument that may still be in the making: a `DataProtoFuture`."""

    _calls: Sequence[Any]  # the `Call`s that it waits for

    def _finished_result(self) -> Result:
        raise NotImplementedError


class Submitted(NamedTuple):
    spec: CallSpec
    arguments: Arguments
    futures: Sequence[FutureArgument]  # those among the arguments
    group: Any  # A custom mode is given it, and it must not be dropped before the call has ended.
    meshes: list[Meshes]  # the group's own list, by rank, which a planner may bring up to date
    context: Context  # the caller's, for the user's functions that the call runs on the driver

    def inputs(self) -> list[Any]:
        """The calls that it waits for."""
        return [call for future in self.futures for call in future._calls]

    def snapshot(self, store: Store) -> Submitted:
        """The same, safe from whatever the caller does to the arguments from now on."""

        def stored(value: Any) -> Any:
            if isinstance(value, FutureArgument | StoredValue):
                return value
            is_batch = isinstance(value, StoredBatch)
            return value.snapshot(store) if is_batch else StoredValue.of(value, store)

        return self._replace(arguments=mapped(stored, self.arguments))


def mode_of(options: Options) -> Mode:
    return RankZero() if options.execute_mode is Execute.RANK_ZERO else options.dispatch_mode


def as_argument(value: Any, mode: Mode, options: Options) -> Any:
    """A batch as a `StoredBatch` of the columns that the call reads. Anything else as it is."""
    if transit.is_batch(value):
        planned = [*options.summed_keys(), options.together or ""]
        return StoredBatch.of(value, options.columns and [*options.columns, *planned])
    if mode.deals_lists and type(value) in (list, tuple):
        is_narrowed = options.columns is not None
        if any(
            isinstance(i, FutureArgument) or (is_narrowed and transit.is_batch(i)) for i in value
        ):
            items = [as_argument(item, OneToAll(), options) for item in value]
            return ValueList(items, type(value))
    return value


def leaves(arguments: Arguments) -> list[Any]:
    """Each argument, or each item of one that is a `ValueList`."""
    found = []
    for value in arguments.values():
        found += value.items if type(value) is ValueList else [value]
    return found


def mapped(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    """The arguments, with `function` of each of their `leaves`."""
    return {
        place: ValueList([*map(function, value.items)], value.sequence)
        if isinstance(value, ValueList)
        else function(value)
        for place, value in arguments.items()
    }
