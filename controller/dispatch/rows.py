"""The modes that give each replica one shard of the rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from controller.dispatch.mode import Arguments, CallSpec, Mode, Planner, Returned, Split
from controller.dispatch.shards import Shard, Sharding, into_shards
from controller.errors import ResultError
from controller.scheduling.records import Replica
from controller.transport.batch import StoredBatch
from controller.transport.values import Computed, Result, StoredValue, ValueHeader, ValueList
from dataproto import DataProtoError, transit
from dataproto.transit import Key, ShardCosts, ShardInfo


@dataclass(frozen=True, repr=False)
class Sharded(Mode):
    """What `RowsToBatch` and `RowsToList` share: how rows are split."""

    name: str
    mesh: str | None = None
    takes = frozenset({"pad", "balance", "together", "totals", "replay"})

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        options, batches = spec.options, batches_to_split(arguments, spec)
        if not batches and (types := _batch_like_types(arguments)):
            raise DataProtoError(
                f"{spec.method} splits batches by row, but its {types[0]} is no DataProto or "
                "TensorDict, so every rank would get all of it. Put the rows in a DataProto, or "
                "register the method with Dispatch.ONE_TO_ALL."
            )
        replicas, length = planner.replicas(self.mesh), common_length(batches, spec)
        costs = None if options.balance is None else planner.row_sums(options.balance, "balance")
        groups = None if options.together is None else planner.row_groups(options.together)
        pad = is_padded(batches, spec)
        sharding = into_shards(length, len(replicas), pad, costs, groups)
        # A rank with no rows is still called, as the method may hold a collective. Its result is
        # not collected.
        counted = [
            replica if shard.real or not length else Replica(replica.ranks, None)
            for replica, shard in zip(replicas, sharding.shards)
        ]
        table = None if costs is None else ShardCosts([costs[s.rows] for s in sharding.shards])
        adds_filler = pad and any(shard.has_filler for shard in sharding.shards)
        group = filler_group(batches, spec, adds_filler)
        info = ShardInfo(totals(batches, spec, planner), options.balance, table or (), 0, group)
        return Split(shard_arguments(arguments, sharding), counted, (), sharding, info)

    def part(
        self, split: Split, task: int, returned: Returned, spec: CallSpec
    ) -> tuple[np.ndarray, Result]:
        return shard_and_result(split, task, returned, spec)


@dataclass(frozen=True, repr=False)
class RowsToBatch(Sharded):
    """The results are joined into one batch."""

    takes = Sharded.takes | {"pad_values"}
    joins_rows = True

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        return joined(split, returned, {task: each.rank for task, each in returned.items()}, spec)


@dataclass(frozen=True, repr=False)
class RowsToList(Sharded):
    """The results are a list. Their rows, end to end, are in input order."""

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        sharding = split.sharding
        assert sharding is not None
        is_shuffled = sharding.order is not None and bool((np.diff(sharding.order) != 1).any())
        for task, (result, rank) in returned.items():
            shard = sharding.shards[task]
            if (is_shuffled or shard.has_filler) and _is_per_row(result, shard):
                raise _refusal(spec, rank, "a value for each row, but not as a batch")
        results = [without_filler(split, task, each, spec) for task, each in returned.items()]
        batches = [each for each in results if isinstance(each, StoredBatch) and each.has_columns]
        if not is_shuffled or not batches:
            return ValueList(results)
        for batch, (_, rank) in zip(batches, returned.values()):
            if not batch.fields.has_metrics_of(batches[0].fields):
                raise _refusal(spec, rank, "both rows and metrics of its own")
        whole = joined(split, returned, {task: each.rank for task, each in returned.items()}, spec)
        assert isinstance(whole, StoredBatch)
        return ValueList(
            [whole.take(rows) for rows in transit.even_slices(whole.length, len(results))]
        )


def batches_to_split(arguments: Arguments, spec: CallSpec) -> list[StoredBatch]:
    """The batches among the arguments. It raises for a `TensorDict` that cannot be split by row."""
    batches = [value for value in arguments.values() if isinstance(value, StoredBatch)]
    for value in arguments.values():
        is_stored = isinstance(value, StoredValue)
        size = value.header.tensordict_size if is_stored else transit.tensordict_size(value)
        if size is not None and (size or not batches):
            raise DataProtoError(
                f"{spec.method} splits its batches by row, but was given a TensorDict of "
                f"batch_size {size}. Build it with batch_size=[number_of_rows]."
            )
    return batches


def common_length(batches: Iterable[StoredBatch], spec: CallSpec) -> int:
    lengths = {batch.length for batch in batches if batch.has_columns}
    if len(lengths) > 1:
        raise DataProtoError(
            f"The batches given to {spec.method} have {sorted(lengths)} rows, so their "
            "shards would not line up. Give them one length, or pass what is not split in "
            "meta_info."
        )
    return lengths.pop() if lengths else 0


def is_padded(batches: Iterable[StoredBatch], spec: CallSpec) -> bool:
    return any(spec.options.pad or batch.fields.batch.is_padding_enabled() for batch in batches)


def totals(batches: list[StoredBatch], spec: CallSpec, planner: Planner) -> dict[Key, int | float]:
    found: dict[Key, int | float] = {}
    for key in spec.options.totals:
        sums = planner.row_sums(key, "totals")
        masks = [b.row_mask for b in batches if b.row_mask is not None and b.length == len(sums)]
        real = sums[np.logical_and.reduce(masks)] if masks else sums
        found[key] = transit.total_of(real)
    return found


def filler_group(
    batches: list[StoredBatch], spec: CallSpec, adds_filler: bool = False
) -> tuple[Key, Any] | None:
    """The `together` column and a value for filler in it, if the method may meet any filler."""
    if (key := spec.options.together) is None:
        return None
    has_filler = adds_filler or any(batch.row_mask is not None for batch in batches)
    holder = next((batch for batch in batches if batch.schema.has(key)), None)
    # With `balance`, a worker's `micro_batches` may make filler.
    if holder is None or not holder.length or not (has_filler or spec.options.balance):
        return None
    value = transit.unused_value(holder.narrowed([key]).rows_alone().fetch(), key)
    if value is None and has_filler:
        raise DataProtoError(
            f"{spec.method} keeps rows together by {key!r}, and its filler needs a value of its "
            "own there, but the rows use every value of that dtype. Give the column a wider one."
        )
    return None if value is None else (key, value)


def shard_arguments(arguments: Arguments, sharding: Sharding) -> list[Arguments]:
    batches = {p: v for p, v in arguments.items() if isinstance(v, StoredBatch) and v.has_columns}
    return [
        arguments | {key: batch.take(rows, real) for key, batch in batches.items()}
        for rows, real in sharding.shards
    ]


def without_filler(
    split: Split, task: int, returned: Returned, spec: CallSpec
) -> StoredBatch | StoredValue:
    """A task's result. If it must have its shard's rows, that is checked and the filler dropped."""
    result, sharding = returned.result, split.sharding
    assert sharding is not None
    if not (sharding.keeps_rows and isinstance(result, StoredBatch) and result.has_columns):
        return result
    rows, real = sharding.shards[task]
    _check_rows(transit.count(rows), result.length, returned.rank, spec)
    return result if real == result.length else result.take(slice(0, real, 1))


def shard_and_result(
    split: Split, task: int, returned: Returned, spec: CallSpec
) -> tuple[np.ndarray, Result]:
    assert split.sharding is not None
    return split.sharding.shards[task].real_positions(), without_filler(split, task, returned, spec)


def joined(
    split: Split,
    returned: Mapping[int, Returned],
    numbers: Mapping[int, int | None],
    spec: CallSpec,
    unit: str = "rank",
) -> Result:
    """The results as one batch in input order, or None if every task returned None.

    An error names a task by its `unit`, such as "rank", and its number in `numbers`.
    """
    sharding, method = split.sharding, spec.method
    assert sharding is not None
    if all(_header(each.result).type_name == "NoneType" for each in returned.values()):
        return Computed(None)
    parts = {}
    for task, each in returned.items():
        part = without_filler(split, task, each, spec)
        if not isinstance(part, StoredBatch):
            raise ResultError(
                f"{method} returned a {part.header.type_name} {_where(each.rank)}, but its "
                "results are concatenated. Return a DataProto (for numbers alone, "
                "DataProto(metrics=...)), or a TensorDict with one batch dimension.",
                _ranks(each.rank),
                method,
            )
        parts[numbers[task] or 0] = part
    if sharding.keeps_rows and any(part.has_columns for part in parts.values()):
        for (task, each), part in zip(returned.items(), parts.values()):
            if not part.has_columns:
                _check_rows(transit.count(sharding.shards[task].rows), 0, each.rank, spec)
    try:
        whole = StoredBatch.concat(parts, spec.options.pad_values)
    except DataProtoError as error:
        problem = re.sub("Pass (pad_values)", r"Register the method with \1", str(error))
        raise DataProtoError(f"In the results of {method}, one part a {unit}: {problem}") from None
    return whole.take(sharding.order) if sharding.order is not None and whole.has_columns else whole


def _check_rows(given: int, returned: int, rank: int | None, spec: CallSpec) -> None:
    if returned != given:
        raise ResultError(
            f"{spec.method} got {given} rows {_where(rank)} and returned {returned}. With "
            "pad, balance, together or a batch's auto_padding it must return its shard's rows in "
            "the order received, or only metrics. To filter rows, drop those options.",
            _ranks(rank),
            spec.method,
        )


def _refusal(spec: CallSpec, rank: int | None, returned: str) -> ResultError:
    return ResultError(
        f"{spec.method} returned {returned} {_where(rank)}. After pad, balance or together, "
        "a list of such results cannot be put back as the input was. Return a DataProto, with "
        "Dispatch.DP_COMPUTE_PROTO.",
        _ranks(rank),
        spec.method,
    )


def _is_per_row(result: StoredBatch | StoredValue, shard: Shard) -> bool:
    header = _header(result)
    return header.sequence is not tuple and header.length == transit.count(shard.rows)


def _batch_like_types(arguments: Arguments) -> list[str]:
    headers = map(_header, arguments.values())
    return [header.type_name for header in headers if header.is_collection]


def _header(value: object) -> ValueHeader:
    return value.header if isinstance(value, StoredValue) else ValueHeader.of(value)


def _where(rank: int | None) -> str:
    return "in its fallback" if rank is None else f"on rank {rank}"


def _ranks(rank: int | None) -> list[int]:
    return [] if rank is None else [rank]
