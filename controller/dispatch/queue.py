"""`Dispatch.queue`: small pieces, each to whichever worker is free."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from controller.dispatch import rows as sharded
from controller.dispatch.mode import (
    Arguments,
    CallSpec,
    Execute,
    Mode,
    Options,
    Planner,
    Returned,
    Split,
)
from controller.dispatch.shards import into_pieces
from controller.errors import WorkerError
from controller.transport.values import Result
from dataproto import DataProto, DataProtoError
from dataproto.transit import ShardInfo, whole_number

Fallback = Callable[[DataProto, WorkerError], DataProto]


@dataclass(frozen=True, repr=False)
class Queue(Mode):
    rows: int = 1
    slots: int = 1
    retries: int = 0
    timeout: float | None = None
    fallback: Fallback | None = None
    mesh: str | None = None
    name: str = "queue(...)"
    takes = frozenset({"balance", "together", "totals", "pad_values"})
    joins_rows = True

    def __post_init__(self) -> None:
        for name, least in (("rows", 1), ("slots", 1), ("retries", 0)):
            whole_number(name, getattr(self, name), least)
        if self.timeout is not None and not _is_time(self.timeout):
            raise DataProtoError(f"timeout must be more than 0 seconds, not {self.timeout!r}.")
        if self.fallback is not None and not _is_fallback(self.fallback):
            raise DataProtoError(
                "fallback must be a function of (piece, error), and not be async; "
                f"it is {self.fallback!r}."
            )
        if not isinstance(self.mesh, str | None):
            raise DataProtoError(f"mesh must be the name of a declared mesh, not {self.mesh!r}.")

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        options, batches = spec.options, sharded.batches_to_split(arguments, spec)
        if not batches:
            return Split([arguments], planner.replicas(self.mesh), [0])
        groups = None if options.together is None else planner.row_groups(options.together)
        sharding = into_pieces(sharded.common_length(batches, spec), self.rows, groups)
        pieces = list(range(len(sharding.shards)))
        if options.balance is not None:
            costs = planner.row_sums(options.balance, "balance")
            pieces.sort(key=lambda piece: -costs[sharding.shards[piece].rows].sum())
        totals = sharded.totals(batches, spec, planner)
        info = ShardInfo(totals, None, (), 0, sharded.filler_group(batches, spec))
        tasks = sharded.shard_arguments(arguments, sharding)
        return Split(tasks, planner.replicas(self.mesh), pieces, sharding, info)

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        if split.sharding is None:  # With no batch it is one piece, whose result is the call's.
            return returned[0].result
        return sharded.joined(split, returned, {task: task for task in returned}, spec, "piece")

    def part(
        self, split: Split, task: int, returned: Returned, spec: CallSpec
    ) -> tuple[np.ndarray, Result]:
        if split.sharding is None:
            return super().part(split, task, returned, spec)
        return sharded.shard_and_result(split, task, returned, spec)

    def with_options(self, options: Mapping[str, Any]) -> Mode:
        own = {field.name for field in dataclasses.fields(self)} - {"name"}
        if unknown := {name: value for name, value in options.items() if name not in own}:
            return super().with_options(unknown)
        return dataclasses.replace(self, **options)

    def check(self, options: Options, is_async: bool | None) -> None:
        super().check(options, is_async)
        if options.execute_mode is not Execute.ALL:
            raise DataProtoError(
                "Execute.RANK_ZERO has no meaning with a queue, which chooses the rank itself."
            )
        if options.overlap:
            raise DataProtoError("overlap has no meaning with a queue, whose pieces have slots.")
        if self.slots > 1 and is_async is False:
            raise DataProtoError(
                f"slots={self.slots} needs an `async def` method. Others run one at a time."
            )


def _is_time(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 < value < math.inf


def _is_fallback(function: Any) -> bool:
    """A mistake here would otherwise show only when a piece fails, perhaps hours into a run."""
    try:
        inspect.signature(function).bind("piece", "error")
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return not inspect.iscoroutinefunction(function)
