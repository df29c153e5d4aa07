"""What a dispatch mode is given: a call's arguments, and what the driver can find out of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from controller.backends.host import Meshes
from controller.dispatch.lists import OneToAll
from controller.dispatch.mode import Arguments, Mode, Options, each_rank
from controller.dispatch.queue import Queue
from controller.dispatch.shards import declared_replicas
from controller.scheduling.records import Replica, Terms
from controller.transport.batch import StoredBatch
from controller.transport.blocks import Block
from controller.transport.store import Store
from controller.transport.values import Computed, Result, StoredValue, ValueList
from controller.waiting import Watchable
from controller.worker import Worker
from dataproto import DataProto, DataProtoError, transit
from dataproto.transit import Key

# Runs a function of a worker on the call's own group, just ahead of the call.
Ask = Callable[..., Any]


class Pending(ABC):
    """An argument that is still being made: a `DataProtoFuture`."""

    _calls: Sequence[Watchable]  # those that it waits for

    @abstractmethod
    def _result(self) -> Result: ...


def as_argument(value: Any, mode: Mode, options: Options) -> Any:
    """A batch as a `StoredBatch` of the columns that the call reads. Anything else as it is."""
    if transit.is_batch(value):
        planned = [*options.summed_keys(), options.together or ""]
        return StoredBatch.of(value, options.columns and [*options.columns, *planned])
    if mode.deals_lists and type(value) in (list, tuple):
        is_narrowed = options.columns is not None
        if any(isinstance(i, Pending) or (is_narrowed and transit.is_batch(i)) for i in value):
            return ValueList(
                [as_argument(item, OneToAll(), options) for item in value], type(value)
            )
    return value


def leaves(arguments: Arguments) -> Iterator[Any]:
    """Each argument, or each item of one that is a `ValueList`."""
    for value in arguments.values():
        yield from value.items if isinstance(value, ValueList) else [value]


def mapped(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    """The arguments, with `function` of each of their `leaves`."""
    return {
        place: ValueList([*map(function, value.items)], value.sequence)
        if isinstance(value, ValueList)
        else function(value)
        for place, value in arguments.items()
    }


def stored_inputs(arguments: Arguments) -> tuple[list[Block], list[StoredValue]]:
    """The blocks of the batches, and the other values that lie in the store."""
    blocks: list[Block] = []
    values: list[StoredValue] = []
    for each in leaves(arguments):
        if isinstance(each, StoredBatch):
            blocks += each.blocks()
        elif isinstance(each, StoredValue):
            values.append(each)
    return blocks, values


def snapshot(value: Any, store: Store) -> Any:
    """An argument that whatever the caller does next cannot change."""
    if isinstance(value, Pending | StoredValue):
        return value
    return value.snapshot(store) if isinstance(value, StoredBatch) else StoredValue.of(value, store)


def resolved(value: Any, mode: Mode, options: Options) -> Any:
    """A finished future's result, in place of it."""
    if not isinstance(value, Pending):
        return value
    result = value._result()
    return as_argument(result.fetch(), mode, options) if isinstance(result, Computed) else result


class CallFacts:
    """The `CallView` of a call. `arguments`, `group` and `ask` are set while it is planned."""

    def __init__(self, terms: Terms, options: Options, size: int, meshes: list[Meshes]) -> None:
        self.terms, self.options, self.size, self._meshes = terms, options, size, meshes
        self.arguments: Arguments = {}
        self.group: Any = None
        self.ask: Any = None

    def knows(self, mesh: str | None) -> bool:
        return mesh is None or all(mesh in declared for declared in self._meshes)

    def replicas(self, mesh: str | None) -> list[Replica]:
        if mesh is None:
            return each_rank(self.size)
        if not self.knows(mesh):  # It may have been declared since the workers were built.
            self._meshes[:] = self.ask(OneToAll(), _meshes_of)
        return declared_replicas(mesh, [declared.get(mesh) for declared in self._meshes])

    def row_sums(self, key: Key, option: str) -> np.ndarray:
        batch = self._column(key, option)
        if (sums := batch.row_sums(key)) is not None:
            return sums
        # Whoever stored these rows did not know that they would be summed, so workers do it now.
        summed = self.ask(Queue(math.ceil(batch.length / self.size)), _sum_rows, batch, key)
        if "error" in summed.meta_info:
            raise DataProtoError(summed.meta_info["error"])
        return summed.non_tensor_batch["sums"]

    def row_groups(self, key: Key) -> list[np.ndarray]:
        return transit.row_groups(self._column(key, "together").fetch(), key)

    def narrowed(self) -> Arguments:
        """The arguments, with only the columns that the method names."""
        if (keys := self.options.columns) is None:
            return self.arguments
        for key in keys if self._batches() else ():
            self._holder(key, "columns")
        return mapped(
            lambda v: v.narrowed(keys) if isinstance(v, StoredBatch) else v, self.arguments
        )

    def _batches(self) -> list[StoredBatch]:
        return [each for each in leaves(self.arguments) if isinstance(each, StoredBatch)]

    def _holder(self, key: Key, option: str) -> StoredBatch:
        for batch in self._batches():
            if batch.schema.has(key):
                return batch
        raise DataProtoError(
            f"{self.terms.method} is registered with {key!r} in {option}=, but no batch that it "
            "was given has that column."
        )

    def _column(self, key: Key, option: str) -> StoredBatch:
        """A `DataProto` of that column and nothing else."""
        return self._holder(key, option).narrowed([key]).rows_alone()


def _meshes_of(worker: Worker) -> Mapping[str, tuple[int, bool]]:
    return worker._meshes


def _sum_rows(worker: Worker, batch: DataProto, key: Key) -> DataProto:
    try:
        return DataProto(None, {"sums": transit.sum_rows(batch, key)})
    except DataProtoError as error:  # The caller's mistake, not this worker's failure.
        return DataProto(meta_info={"error": str(error)})
