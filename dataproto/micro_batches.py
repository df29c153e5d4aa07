"""A shard cut into micro-batches, as many on every rank, with no collective to agree on that."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, TypeVar, overload

import numpy as np
from torch import Tensor

from dataproto import joining, packing
from dataproto.columns import Key, Rows
from dataproto.errors import DataProtoError
from dataproto.filler import FillerCheck
from dataproto.shard import ShardInfo


class Cuttable(Protocol):
    """What this module uses of `DataProto`, which is built on it."""

    _row_mask: Tensor | None
    _shard: ShardInfo | None

    def __init__(self, batch: Mapping[str, Tensor]) -> None: ...
    @classmethod
    def _concat(cls, parts: Mapping[int, Any], how: joining.How) -> Self: ...
    def _column(self, key: Key) -> Any: ...
    def _filler_check(self) -> FillerCheck | None: ...
    def _filler_from(self, row: int) -> Self: ...
    def _has_column(self, key: Key) -> bool: ...
    def _length(self) -> int: ...
    def _real_rows(self) -> Tensor: ...
    def _row_sums(self, key: Key) -> np.ndarray: ...
    def _set_mask(self, row_mask: Tensor | None) -> None: ...
    def _take(self, rows: Rows) -> Self: ...


Batch = TypeVar("Batch", bound=Cuttable)

_NO_ROWS = slice(0, 0, 1)


class MicroBatches(Sequence[Batch]):
    """What `DataProto.micro_batches` returns: a sequence of batches, and the way to rejoin them."""

    def __init__(self, data: Batch, max_tokens: float, by: Key, padded: bool = False) -> None:
        costs, bins = _plan(data, max_tokens, by, padded)
        # Rows keep their order within a part, and parts that are only filler come last.
        self._rows = sorted(sorted(rows) for rows in bins if rows)
        self._row_mask, self._type, self._check = data._row_mask, type(data), data._filler_check()
        self._parts = [data._take(np.array(rows)) for rows in self._rows]
        self._token = object()  # stands for these parts, without keeping their rows alive
        if fillers := len(bins) - len(self._rows):
            for part in self._parts:  # A mask tells its metrics which values have its rows.
                part._set_mask(part._real_rows())
            self._parts += [data._filler_from(int(costs.argmin())) for _ in range(fillers)]
            if self._check is not None:
                self._check.note_filler_parts(self._token)
        # With no parts to carry them, `join` would lose the batch's metrics and settings.
        self._empty = None if self._parts else data._take(_NO_ROWS)

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | Sequence[Batch]:
        return self._parts[index]

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def join(
        self, results: Iterable[Batch], pad_values: Mapping[Key, Any] | None = None
    ) -> Batch: ...
    @overload
    def join(self, results: Iterable[Tensor]) -> Tensor: ...
    def join(self, results: Iterable[Any], pad_values: Mapping[Key, Any] | None = None) -> Any:
        """Put one result for each part back into the order of the batch that was cut.

        A result is a batch or a tensor with its part's rows, or a batch of metrics alone. The
        filler that `micro_batches` added is dropped. `pad_values` is as for `DataProto.concat`.
        """
        results = list(results)
        if len(results) != len(self):
            raise DataProtoError(
                f"join takes one result for each of the {len(self)} micro-batches, in their order, "
                f"but it got {len(results)}."
            )
        if self._empty is not None:
            return self._empty._take(_NO_ROWS)
        if all(isinstance(result, Tensor) for result in results):
            return self.join([self._type({"result": each}) for each in results])._column("result")
        for number, result in enumerate(results):
            if not hasattr(result, "non_tensor_batch"):
                raise DataProtoError(
                    f"join takes batches or tensors, but result {number} is a "
                    f"{type(result).__name__}."
                )
        real, filler = results[: len(self._rows)], results[len(self._rows) :]
        has_rows = any(result._has_columns() for result in real)
        for number, (result, rows) in enumerate(zip(real, self._rows)):
            if has_rows and (returned := len(result) * result._has_columns()) != len(rows):
                raise DataProtoError(
                    f"Micro-batch {number} has {len(rows)} rows, but its result has {returned}. "
                    "Return each part's rows in the order received, or only metrics."
                )
        order = np.argsort(np.concatenate(self._rows)) if has_rows else None
        parts = dict(enumerate([*real, *(each.select([], [])[:0] for each in filler)]))
        joined = self._type._concat(parts, joining.How(pad_values or {}, order))
        if has_rows and self._row_mask is not None:
            joined._set_mask(joined._real_rows() & self._row_mask)
        if self._check is not None:
            self._check.note_joined(self._token)
        return joined


def _plan(
    data: Cuttable, max_tokens: Any, by: Key, padded: bool
) -> tuple[np.ndarray, packing.Bins]:
    """The rows' costs, and the rows of each micro-batch; an empty one is to be filler."""
    is_number = isinstance(max_tokens, numbers.Real) and not isinstance(max_tokens, bool)
    if not is_number or not max_tokens > 0:
        raise DataProtoError(f"max_tokens must be a number above 0, not {max_tokens!r}.")
    budget, info = float(max_tokens), data._shard
    if info is None or info.balanced_by != by:
        _check(costs := data._row_sums(by), max_tokens, by, "")
        return costs, _bins(costs, budget, padded, None)
    if not (shards := info.costs):
        raise DataProtoError(
            f"In a call with balance={by!r}, micro_batches needs the whole shard as it arrived, "
            "since the ranks could not agree on the number for a part of it. For several "
            "optimizer steps, make one call for each mini-batch."
        )
    _check_all(shards, max_tokens, by)
    bins = _bins(costs := shards[info.shard], budget, padded, shards)
    _check_unchanged(data, by, costs, bins, budget, padded)
    return costs, bins


def _bins(
    costs: np.ndarray, budget: float, padded: bool, shards: packing.ShardCosts | None
) -> packing.Bins:
    """As many bins as the neediest of the `shards` takes."""
    if padded:
        count = None if shards is None else shards.most_padded_bins(budget)
        return packing.padded_bins(costs, budget, count)
    packed = packing.first_fit_decreasing(costs, budget)
    count = shards.most_bins(budget, len(packed)) if shards and packed else len(packed)
    return packing.spread(costs, packed, count, budget)


def _check_all(shards: packing.ShardCosts, max_tokens: float, by: Key) -> None:
    """Every rank checks every shard, so that all raise or none does."""
    if shards.most > max_tokens or shards.least < 0:
        for number in range(count := len(shards.lengths)):
            _check(shards[number], max_tokens, by, f" of shard {number}" if count > 1 else "")
    if shards.lengths.any() and not shards.lengths.all():
        raise DataProtoError(
            f"Shard {shards.lengths.argmin()} has no rows, so it cannot make the micro-batches "
            "that the others need. Register the method with pad=True."
        )


def _check(costs: np.ndarray, max_tokens: float, by: Key, where: str) -> None:
    if len(costs) and costs.max() > max_tokens:
        raise DataProtoError(
            f"Row {costs.argmax()}{where} costs {costs.max():.15g} by {by!r}, which is over "
            f"max_tokens={max_tokens}. Raise max_tokens, or shorten the row."
        )
    if len(costs) and costs.min() < 0:
        raise DataProtoError(
            f"Row {costs.argmin()}{where} costs {costs.min():.15g} by {by!r}, but a cost cannot "
            "be negative. Name a column of masks or lengths."
        )


def _check_unchanged(
    data: Cuttable, by: Key, planned: np.ndarray, bins: packing.Bins, budget: float, padded: bool
) -> None:
    """The plan is of the rows as they were sent, and the method may have changed them since."""
    costs = data._row_sums(by) if data._has_column(by) else planned

    def cost_of(rows: list[int]) -> float:
        return len(rows) * costs[rows].max(initial=0) if padded else costs[rows].sum()

    if data._length() == len(planned) and (
        np.array_equal(costs, planned)
        or all(cost_of(rows) <= budget * packing.ROUNDING for rows in bins)
    ):
        return
    raise DataProtoError(
        f"Column {by!r} has changed since the call was balanced by it, so the planned "
        "micro-batches no longer fit. Change it on the driver, before the call."
    )
