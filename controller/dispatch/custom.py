"""A user's own `dispatch_fn` and `collect_fn`, and how `pad` and `balance` apply around them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from controller.control.caller import calling
from controller.control.order import Order
from controller.dispatch.lists import ByRank
from controller.dispatch.mode import Arguments, CallSpec, Mode, Planner, Returned, Split
from controller.dispatch.rows import common_length, is_padded
from controller.dispatch.shards import into_shards
from controller.errors import ResultError
from controller.transport.batch import StoredBatch
from controller.transport.values import Computed, Result, fetched
from dataproto import DataProtoError, transit


class _Notes(NamedTuple):
    group: Any
    order: Order
    arranged: int  # how many rows `dispatch_fn` was given, if it is not the input's own
    restore: np.ndarray | None  # which of those are the input's, in its order


@dataclass(frozen=True, repr=False)
class Custom(Mode):
    """With `pad` or `balance`, rows are arranged so that `chunk(world_size)` gives the shards."""

    name: str
    dispatch_fn: Callable[..., Any]
    collect_fn: Callable[..., Any]
    takes = frozenset({"pad", "balance", "replay"})
    deals_lists = True
    passes_arguments_on = False

    def __post_init__(self) -> None:
        if not (callable(self.dispatch_fn) and callable(self.collect_fn)):
            raise DataProtoError(
                "A custom dispatch mode needs two functions: dispatch_fn, collect_fn."
            )

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        batches = {p: v for p, v in arguments.items() if isinstance(v, StoredBatch)}
        pad, balance = is_padded(batches.values(), spec), spec.options.balance
        rows, restore = np.zeros(0), None
        if pad or balance is not None:
            costs = None if balance is None else planner.row_sums(balance, "balance")
            shards = into_shards(
                common_length(batches.values(), spec), planner.size, pad, costs
            ).shards
            shards.sort(key=lambda shard: -transit.count(shard.rows))  # as `chunk` cuts them
            rows = np.concatenate([transit.positions(shard.rows) for shard in shards])
            is_real = np.concatenate([np.arange(transit.count(s.rows)) < s.real for s in shards])
            restore = np.flatnonzero(is_real)[np.argsort(rows[is_real])]
            arguments = arguments | {
                place: _arranged(batch, rows, is_real)
                for place, batch in batches.items()
                if batch.has_columns
            }
        args = [fetched(value) for place, value in arguments.items() if isinstance(place, int)]
        kwargs = {key: fetched(value) for key, value in arguments.items() if isinstance(key, str)}
        match self.dispatch_fn(planner.group, *args, **kwargs):
            case [list() | tuple() as new_args, dict() as new_kwargs]:
                dealt = ByRank().split(dict(enumerate(new_args)) | new_kwargs, spec, planner)
                return dealt._replace(
                    notes=_Notes(planner.group, planner.order, len(rows), restore)
                )
        raise DataProtoError(f"The dispatch_fn of {spec.method} must return (args, kwargs).")

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        group, order, arranged, restore = split.notes

        def collected() -> Any:
            with calling(place=order):
                result = self.collect_fn(group, [r.result.fetch() for r in returned.values()])
            if restore is None or not transit.is_batch(result):
                return result
            if not transit.take_apart(result).columns:
                return result
            if len(result) != arranged:
                raise ResultError(
                    f"{spec.method} was given {arranged} rows and collected {len(result)}. "
                    "With pad or balance it must return the rows in the order received.",
                    method=spec.method,
                )
            return result[torch.from_numpy(restore)]

        return Computed(collected)


def _arranged(batch: StoredBatch, rows: np.ndarray, is_real: np.ndarray) -> StoredBatch:
    arranged = batch.take(rows)
    arranged.row_mask = arranged.real_rows() & is_real
    return arranged
