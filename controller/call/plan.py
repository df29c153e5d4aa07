"""A call's tasks, serialized.

The caller's thread makes the plan if it can. If that needs a future's result, the pool does.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass
from typing import Any

import numpy as np

from controller import tracing
from controller.call.scheduler import Scheduler
from controller.call.spec import FutureArgument, Submitted, as_argument, leaves, mapped
from controller.control.order import Order
from controller.dispatch.lists import OneToAll, RankZero
from controller.dispatch.mode import Arguments, CallSpec, Mode, Split, each_rank
from controller.dispatch.queue import Queue
from controller.dispatch.shards import declared_replicas
from controller.scheduling.records import Replica, Tasks
from controller.transport.batch import StoredBatch
from controller.transport.messages import ArgumentKey, Message
from controller.transport.outbox import Outbox
from controller.transport.packet import pickling
from controller.transport.store import Lendable
from controller.transport.values import Computed, StoredValue, tensor_names
from controller.worker import Worker
from dataproto import DataProto, DataProtoError, transit
from dataproto.transit import Key

# `ask(mode, function, *args)` runs a function on the call's own workers, just ahead of the call.
Ask = Callable[..., Any]


@dataclass(eq=False, slots=True)
class Plan:
    """What it takes to read a call's answers."""

    spec: CallSpec
    order: Order
    split: Split  # without its tasks, which are now messages
    outbox: Outbox  # which also reads the replies
    borrowed: Sequence[weakref.ref[Lendable]]  # the inputs that it reads with `copy=False`
    # Until the call has ended:
    batches: Sequence[StoredBatch]  # among its arguments
    inputs: Sequence[Lendable]  # the stored data that it reads
    context: Context | None  # the caller's


def is_declared(spec: CallSpec, scheduler: Scheduler) -> bool:
    """Whether the driver knows the mesh that the call needs, if any."""
    mesh = spec.mode.mesh
    return mesh is None or all(mesh in each for each in scheduler.meshes.get(spec.rules.role, [{}]))


def plan(
    spec: CallSpec, order: Order, submitted: Submitted, scheduler: Scheduler, ask: Ask
) -> tuple[Plan, Tasks]:
    """Of a call whose futures are done. No message is sent, so a failure here reaches no rank."""
    options, rules, group, backend = spec.options, spec.rules, scheduler.group, scheduler.backend
    planner = _Planner(spec, order, submitted, scheduler, ask)
    arguments, split = planner.split()
    nodes = [backend.nodes] * len(split.tasks)  # Any worker may get any piece.
    if len(backend.nodes) > 1 and not rules.slots:
        nodes = [{backend.whereabouts(rank).node for rank in each.ranks} for each in split.replicas]
    outbox = Outbox(backend.store)
    with pickling(f"An argument of {spec.method}"):
        messages = outbox.messages(
            split.tasks,
            nodes,
            role=rules.role,
            method=spec.function or spec.method,
            borrow=not options.copy,
            as_futures=() if options.materialize_futures else _places_of_futures(submitted),
            timeout=(rules.timeout or group.timeout)
            if rules.slots and group.has_processes
            else None,
            is_traced=tracing.is_on(),
            returns_weights=spec.mode.returns_weights,
            info=split.info,
        )

    given = leaves(arguments)
    batches = [each for each in given if isinstance(each, StoredBatch)]
    if rules.slots:
        replicas = split.replicas if rules.mesh else ()
        tasks = Tasks(
            messages, replicas, split.pieces, bool(batches), piece_bytes=_inline_bytes(messages)
        )
    else:
        tasks = _ordinary_tasks(
            Tasks(messages, split.replicas, (), bool(batches)), spec, split, given
        )
    blocks: list[Lendable] = [block for batch in batches for block in batch.blocks()]
    values = [each for each in given if isinstance(each, StoredValue)]
    borrowed = () if options.copy else [weakref.ref(each) for each in blocks or values]
    split, inputs = split._replace(tasks=()), [*blocks, *values]
    return Plan(spec, order, split, outbox, borrowed, batches, inputs, submitted.context), tasks


def _inline_bytes(messages: Sequence[Message]) -> int | None:
    if all(type(each) is bytes for message in messages for each in message):
        return max([sum(map(len, message)) for message in messages], default=0)
    return None


def _ordinary_tasks(tasks: Tasks, spec: CallSpec, split: Split, given: Sequence[Any]) -> Tasks:
    """With what the schedule must know of a call that may set its workers' state."""
    if spec.rules.replay is False or (spec.rules.replay is None and tasks.has_batch):
        return tasks
    is_for_all = split.is_for_all
    suits_any_size = spec.rules.replay is True and (is_for_all or isinstance(spec.mode, RankZero))
    return tasks._replace(
        world_size=None if suits_any_size else sum(len(each.ranks) for each in split.replicas),
        is_for_all=is_for_all,
        is_by_rank=type(spec.mode).collect is Mode.collect,
        tensors=tensor_names(given),
    )


class _Planner:
    """A mode's `Planner`. It lives no longer than the splitting of its call."""

    def __init__(
        self, spec: CallSpec, order: Order, submitted: Submitted, scheduler: Scheduler, ask: Ask
    ) -> None:
        self.size, self.order = scheduler.world_size, order
        self.group = submitted.group and submitted.group()
        self._spec, self._scheduler, self._ask = spec, scheduler, ask
        arguments = submitted.arguments
        self._arguments = mapped(self._resolved, arguments) if submitted.futures else arguments

    def replicas(self, mesh: str | None) -> Sequence[Replica]:
        group, meshes, role = self._scheduler.group, self._scheduler.meshes, self._spec.rules.role
        if mesh is None:
            return each_rank(self.size, group.size if group.replicas else 1)
        if not is_declared(self._spec, self._scheduler):
            meshes[role] = self._ask(OneToAll(), meshes_of)
        return declared_replicas(mesh, [declared.get(mesh) for declared in meshes[role]])

    def row_sums(self, key: Key, option: str) -> np.ndarray:
        batch = self._column(key, option)
        if (sums := batch.row_sums(key)) is not None:
            return sums
        # Whoever stored these rows did not know that they would be summed, so workers do it now.
        summed = self._ask(Queue(math.ceil(batch.length / self.size)), _sum_rows, batch, key)
        if "error" in summed.meta_info:
            raise DataProtoError(summed.meta_info["error"])
        return summed.non_tensor_batch["sums"]

    def row_groups(self, key: Key) -> list[np.ndarray]:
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


def _places_of_futures(submitted: Submitted) -> tuple[ArgumentKey, ...]:
    arguments = submitted.arguments.items()
    return tuple(place for place, value in arguments if isinstance(value, FutureArgument))


def meshes_of(worker: Worker) -> Mapping[str, tuple[int, bool]]:
    return worker._meshes


def _sum_rows(worker: Worker, batch: DataProto, key: Key) -> DataProto:
    try:
        return DataProto(None, {"sums": transit.sum_rows(batch, key)})
    except DataProtoError as error:  # The caller's mistake, not this worker's failure.
        return DataProto(meta_info={"error": str(error)})
