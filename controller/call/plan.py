"""The second phase of a call: its tasks, serialized.

The caller's thread makes the plan if it can. If that needs a future's result, a planner's does.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np

from controller import tracing
from controller.call.spec import CallSpec, FutureArgument, Submitted, as_argument, leaves, mapped
from controller.dispatch.lists import OneToAll
from controller.dispatch.mode import Arguments, Split, each_rank
from controller.dispatch.queue import Queue
from controller.dispatch.shards import declared_replicas
from controller.scheduling.records import Replica
from controller.scheduling.schedule import GroupSpec
from controller.scheduling.scheduler import Scheduler
from controller.transport.batch import StoredBatch
from controller.transport.messages import Place
from controller.transport.outbox import Message, Outbox
from controller.transport.packet import pickling
from controller.transport.store import Lendable
from controller.transport.values import Computed, StoredValue
from controller.worker import Worker
from dataproto import DataProto, DataProtoError, transit
from dataproto.transit import Key

# `ask(mode, function, *args)` runs a function on the call's own workers, just ahead of the call.
Ask = Callable[..., Any]


class Plan(NamedTuple):
    spec: CallSpec
    split: Split  # without its tasks, which are now the messages
    messages: Sequence[Message]  # by task
    outbox: Outbox  # which also reads the replies
    has_batch: bool
    batches: Sequence[StoredBatch]  # among its arguments, until the call has ended
    inputs: Sequence[Lendable]  # the stored data that it reads
    borrowed: Sequence[weakref.ref[Lendable]]  # those that it reads in place, with `copy=False`
    context: Context | None  # the caller's, until the call has ended


def needs_nothing_more(submitted: Submitted) -> bool:
    """Whether it can be planned without waiting."""
    return not submitted.futures and _is_declared(submitted.spec.mode.mesh, submitted)


def plan(submitted: Submitted, scheduler: Scheduler, ask: Ask) -> Plan:
    """Of a call whose futures are done. No message is sent, so a failure here reaches no rank."""
    spec, options, backend = submitted.spec, submitted.spec.options, scheduler.backend
    planner = Planner(submitted, scheduler.group.size, ask)
    arguments, split = planner.split()
    if split.pieces:  # Any worker may get any of them.
        nodes = [set(backend.nodes)] * len(split.tasks)
    else:
        nodes = [{backend.nodes[rank] for rank in replica.ranks} for replica in split.replicas]
    outbox = Outbox(backend.store)
    with pickling(f"An argument of {spec.method}"):
        messages = outbox.messages(
            split.tasks,
            nodes,
            role=spec.role,
            method=spec.function or spec.method,
            borrow=not options.copy,
            as_futures=() if options.materialize_futures else _places_of_futures(submitted),
            timeout=_piece_timeout(spec, scheduler.group),
            is_traced=tracing.is_on(),
            returns_weights=spec.mode.returns_weights,
            info=split.info,
        )

    batches = _batches(arguments)
    blocks: list[Lendable] = [block for batch in batches for block in batch.blocks()]
    values = [each for each in leaves(arguments) if isinstance(each, StoredValue)]
    borrowed = () if options.copy else [weakref.ref(each) for each in blocks or values]
    split = split._replace(tasks=())
    inputs = [*blocks, *values]
    return Plan(
        spec, split, messages, outbox, bool(batches), batches, inputs, borrowed, submitted.context
    )


class Planner:
    """Answers what a mode asks while it splits a call. It lives no longer than that."""

    def __init__(self, submitted: Submitted, size: int, ask: Ask) -> None:
        self.size, self.group = size, submitted.group
        self._submitted, self._spec, self._ask = submitted, submitted.spec, ask
        arguments = submitted.arguments
        self._arguments = mapped(self._resolved, arguments) if submitted.futures else arguments

    def replicas(self, mesh: str | None) -> Sequence[Replica]:
        """The replicas of a mesh, by shard. With no mesh, each rank is one."""
        if mesh is None:
            return each_rank(self.size)
        meshes = self._submitted.meshes
        if not _is_declared(mesh, self._submitted):  # It may be, since the workers were built.
            meshes[:] = self._ask(OneToAll(), _meshes_of)
        return declared_replicas(mesh, [declared.get(mesh) for declared in meshes])

    def row_sums(self, key: Key, option: str) -> np.ndarray:
        """The sum of each row of a column of the arguments, which `option` names."""
        batch = self._column(key, option)
        if (sums := batch.row_sums(key)) is not None:
            return sums
        # Whoever stored these rows did not know that they would be summed, so workers do it now.
        summed = self._ask(Queue(math.ceil(batch.length / self.size)), _sum_rows, batch, key)
        if "error" in summed.meta_info:
            raise DataProtoError(summed.meta_info["error"])
        return summed.non_tensor_batch["sums"]

    def row_groups(self, key: Key) -> list[np.ndarray]:
        """The positions of the rows that have each value of a column, in first-seen order."""
        return transit.row_groups(self._column(key, "together").fetch(), key)

    def split(self) -> tuple[Arguments, Split]:
        """The arguments with only the columns that the method names, and the mode's tasks."""
        spec, arguments, batches = self._spec, self._arguments, _batches(self._arguments)
        is_void = batches and not any(batch.has_columns for batch in batches)
        if is_void and spec.options.names_columns and spec.mode.joins_rows:
            # As when every row fell back to `DataProto()`: there is no column to plan by.
            return {}, Split((), (), result=functools.reduce(StoredBatch.union, batches))
        if (keys := spec.options.columns) is not None:
            for key in keys if batches else ():
                self._holder(key, "columns")
            arguments = mapped(
                lambda v: v.narrowed(keys) if isinstance(v, StoredBatch) else v, arguments
            )
        return arguments, spec.mode.split(arguments, spec, self)

    def _resolved(self, value: Any) -> Any:
        if not isinstance(value, FutureArgument):
            return value
        result, spec = value._finished_result(), self._spec
        is_computed = isinstance(result, Computed)
        return as_argument(result.fetch(), spec.mode, spec.options) if is_computed else result

    def _holder(self, key: Key, option: str) -> StoredBatch:
        for batch in _batches(self._arguments):
            if batch.schema.has(key):
                return batch
        raise DataProtoError(
            f"{self._spec.method} is registered with {key!r} in {option}=, but no batch that it "
            "was given has that column."
        )

    def _column(self, key: Key, option: str) -> StoredBatch:
        """A `DataProto` of that column and nothing else."""
        return self._holder(key, option).narrowed([key]).rows_alone()


def _batches(arguments: Arguments) -> list[StoredBatch]:
    return [each for each in leaves(arguments) if isinstance(each, StoredBatch)]


def _places_of_futures(submitted: Submitted) -> tuple[Place, ...]:
    arguments = submitted.arguments.items()
    return tuple(place for place, value in arguments if isinstance(value, FutureArgument))


def _piece_timeout(spec: CallSpec, group: GroupSpec) -> float | None:
    return (spec.queue.timeout or group.timeout) if spec.queue and group.has_processes else None


def _is_declared(mesh: str | None, submitted: Submitted) -> bool:
    return mesh is None or all(mesh in declared for declared in submitted.meshes)


def _meshes_of(worker: Worker) -> Mapping[str, tuple[int, bool]]:
    return worker._meshes


def _sum_rows(worker: Worker, batch: DataProto, key: Key) -> DataProto:
    try:
        return DataProto(None, {"sums": transit.sum_rows(batch, key)})
    except DataProtoError as error:  # The caller's mistake, not this worker's failure.
        return DataProto(meta_info={"error": str(error)})
