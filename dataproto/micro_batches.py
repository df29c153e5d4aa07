"""A shard cut into micro-batches, as many on every rank, with no collective to agree on that."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
import torch
from torch import Tensor

from dataproto import joining, packing
from dataproto.columns import Key
from dataproto.errors import DataProtoError
from dataproto.shard import row_sums

if TYPE_CHECKING:
    from dataproto.container import DataProto

_ROUNDING = 1 + 1e-9  # Two devices may sum a row of floats to slightly different costs.


class MicroBatches(Sequence["DataProto"]):
    """What `DataProto.micro_batches` returns: a sequence of batches, and the way to rejoin them."""

    def __init__(self, data: DataProto, max_tokens: float, by: Key) -> None:
        costs, bins = _plan(data, max_tokens, by)
        # Rows keep their order within a part, and parts that are only filler come last.
        self._rows = sorted(sorted(rows) for rows in bins if rows)
        self._row_mask, self._type = data._row_mask, type(data)
        self._parts = [data._take(np.array(rows)) for rows in self._rows]
        for _ in range(len(bins) - len(self._rows)):
            filler = data._take(np.array([costs.argmin()]))
            filler._row_mask = torch.zeros(1, dtype=torch.bool, device="cpu")
            self._parts.append(filler)
        # With no parts to carry them, `join` would lose the batch's metrics and settings.
        self._empty = None if self._parts else data[:0]

    @overload
    def __getitem__(self, index: int) -> DataProto: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[DataProto]: ...
    def __getitem__(self, index: int | slice) -> DataProto | Sequence[DataProto]:
        return self._parts[index]

    def __len__(self) -> int:
        return len(self._parts)

    @overload
    def join(
        self, results: Iterable[DataProto], pad_values: Mapping[Key, Any] | None = None
    ) -> DataProto: ...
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
            return self._empty.select()
        if all(isinstance(result, Tensor) for result in results):
            return self.join([self._type({"result": each}) for each in results]).batch["result"]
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
            joined._row_mask = joined._real_rows() & self._row_mask
        return joined


def _plan(data: DataProto, max_tokens: Any, by: Key) -> tuple[np.ndarray, packing.Bins]:
    """The rows' costs, and the rows of each micro-batch; an empty one is to be filler."""
    is_number = isinstance(max_tokens, numbers.Real) and not isinstance(max_tokens, bool)
    if not is_number or not max_tokens > 0:
        raise DataProtoError(f"max_tokens must be a number above 0, not {max_tokens!r}.")
    shards, own = _costs(data, by)
    # Every rank checks every shard, so that all raise or none does.
    for number, costs in enumerate(shards):
        _check(costs, max_tokens, by, f" of shard {number}" if len(shards) > 1 else "")
    packed = [packing.first_fit_decreasing(costs, max_tokens) for costs in shards]
    count = max(map(len, packed))
    if count and not all(packed):
        raise DataProtoError(
            f"Shard {packed.index([])} has no rows, so it cannot make the {count} micro-batches "
            "that the others need. Register the method with pad=True."
        )
    bins = packing.spread(shards[own], packed[own], count, max_tokens)
    if _is_balanced(data, by):
        _check_unchanged(data, by, shards[own], bins, max_tokens)
    return shards[own], bins


def _is_balanced(data: DataProto, by: Key) -> bool:
    return data._shard is not None and data._shard.balanced_by == by


def _costs(data: DataProto, by: Key) -> tuple[Sequence[np.ndarray], int]:
    """The row costs of all the shards that must keep in step, and which of them is this one."""
    if data._shard is None or not _is_balanced(data, by):
        return [row_sums(data, by)], 0
    if not len(data._shard.costs):
        raise DataProtoError(
            f"In a call with balance={by!r}, micro_batches needs the whole shard as it arrived, "
            "since the ranks could not agree on the number for a part of it. For several "
            "optimizer steps, make one call for each mini-batch."
        )
    return data._shard.costs, data._shard.shard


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
    data: DataProto, by: Key, planned: np.ndarray, bins: packing.Bins, max_tokens: float
) -> None:
    """The plan is of the rows as they were sent, and the method may have changed them since."""
    is_there = data._has_tensor(by) or by in data.non_tensor_batch
    costs = row_sums(data, by) if is_there else planned
    if data._length() == len(planned) and (
        np.array_equal(costs, planned)
        or all(costs[rows].sum() <= max_tokens * _ROUNDING for rows in bins)
    ):
        return
    raise DataProtoError(
        f"Column {by!r} has changed since the call was balanced by it, so the planned "
        "micro-batches no longer fit. Change it on the driver, before the call."
    )
