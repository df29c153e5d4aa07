"""What was asked: a method, and its arguments."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, NamedTuple

from controller.dispatch.lists import OneToAll, RankZero
from controller.dispatch.mode import Arguments, CallSpec, Execute, Mode, Options
from controller.dispatch.queue import Queue
from controller.scheduling.records import Recipient, Rules
from controller.transport.batch import StoredBatch
from controller.transport.store import Store
from controller.transport.values import Result, StoredValue, ValueList
from dataproto import transit


class FutureArgument:
    """An argument that may still be in the making: a `DataProtoFuture`."""

    _calls: Sequence[Recipient]  # that it waits for

    def _finished_result(self) -> Result:
        raise NotImplementedError


class Submitted(NamedTuple):
    arguments: Arguments
    futures: Sequence[FutureArgument]  # those among the arguments
    group: weakref.ref[Any] | None  # for a custom mode's functions
    context: Context  # the caller's, for the user's functions that the call runs on the driver

    def snapshot(self, store: Store) -> Submitted:
        """The same, safe from whatever the caller does to the arguments from now on."""

        def stored(value: Any) -> Any:
            if isinstance(value, FutureArgument | StoredValue):
                return value
            is_batch = isinstance(value, StoredBatch)
            return value.snapshot(store) if is_batch else StoredValue.of(value, store)

        return self._replace(arguments=mapped(stored, self.arguments))


def spec_of(
    role: str | None,
    method: str,
    options: Options,
    is_async: bool = False,
    function: Callable[..., Any] | None = None,
) -> CallSpec:
    """With no `role`, the `function` is given the process's `Host` and not a worker."""
    mode = mode_of(options)
    of_a_queue: tuple[Any, ...] = ()
    if isinstance(mode, Queue):
        of_a_queue = mode.slots, mode.retries, mode.timeout, mode.fallback is not None, mode.mesh
    how = is_async, options.replay, options.overlap, options.priority, function is not None
    return CallSpec(Rules(method, role, *how, *of_a_queue), options, mode, function)


def mode_of(options: Options) -> Mode:
    return RankZero() if options.execute_mode is Execute.RANK_ZERO else options.dispatch_mode


def as_argument(value: Any, mode: Mode, options: Options) -> Any:
    """A batch as a `StoredBatch` of the columns that the call reads. Anything else as it is."""
    if type(value) in transit.ATOMS:
        return value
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
