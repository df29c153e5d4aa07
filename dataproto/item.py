"""One row of a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from dataproto import columns, jagged, wire
from dataproto.columns import Key, children
from dataproto.equality import equal
from dataproto.metrics.record import Metrics
from dataproto.scope import Scope, Watch
from dataproto.shard import ShardInfo


@dataclass(eq=False)
class DataProtoItem:
    """One row, as `data[i]` gives it. `collate_fn` puts rows back together.

    It has the four fields of a `DataProto`, without the batch dimension.
    """

    batch: Any = None  # a TensorDict with no batch dimension, or None
    non_tensor_batch: dict[str, Any] = field(default_factory=dict)
    meta_info: dict[str, Any] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=Metrics)

    def __post_init__(self) -> None:
        # What a row alone does not tell of its columns, and `collate_fn` must restore.
        self._ragged: dict[Key, int | None] = {}  # the ragged axis; None for the strided layout
        self._arrays: dict[str, tuple[np.dtype, int]] = {}  # dtype and number of dimensions
        self._is_real = True
        self._shard: ShardInfo | None = None
        self._origin: tuple[Scope, Watch | None] | None = None  # in a worker's method

    if not TYPE_CHECKING:  # A checker would accept any attribute.

        def __getattr__(self, name: str) -> Metrics:
            """In a worker's method, a row is watched from the first use of its `metrics`."""
            if name != "metrics" or "_unwatched" not in vars(self):
                raise AttributeError(f"'DataProtoItem' object has no attribute {name!r}")
            self.metrics, (scope, parent) = self._unwatched, self._origin
            if scope.is_open and self._is_real:
                scope.watches.append(Watch(self.metrics, self.meta_info, parent))
            return self.metrics

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DataProtoItem) and equal(self._fields(), other._fields())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        batch = None if self.batch is None else wire.encode(self.batch, int(protocol))
        state = {**vars(self), "batch": None, "meta_info": dict(self.meta_info)}
        state["metrics"] = self.metrics
        for name in ("_shard", "_origin", "_unwatched"):
            state.pop(name, None)
        return _rebuild, (batch, wire.compact(state))

    def _fields(self) -> tuple[Any, ...]:
        return self.batch, self.non_tensor_batch, self.meta_info, self.metrics

    def _descend(self, scope: Scope, watch: Watch | None) -> None:
        self._origin, self._unwatched = (scope, watch), vars(self).pop("metrics")

    def _read_row(self, batch: TensorDictBase | None, arrays: dict[str, Any], row: int) -> None:
        self.batch = None if batch is None else self._row_of(batch, row, ())
        for name, array in arrays.items():
            self.non_tensor_batch[name], self._arrays[name] = array[row], (array.dtype, array.ndim)

    def _row_of(self, batch: TensorDictBase, row: int, path: tuple[str, ...]) -> TensorDictBase:
        values = {}
        for name, column in children(batch).items():
            if type(column) is Tensor and not column.is_nested:
                values[name] = column[row]
            elif not isinstance(column, Tensor):
                values[name] = self._row_of(column, row, (*path, name))
            elif column.is_nested:
                values[name] = jagged.take(column, slice(row, row + 1, 1)).unbind()[0]
                axis = jagged.ragged_axis(column) if jagged.is_jagged(column) else None
                self._ragged[*path, name] = axis
            else:
                values[name] = column[row]
        return columns.assemble(values, batch.batch_size[1:], batch.device)

    def _as_columns(self) -> tuple[TensorDictBase | None, dict[str, np.ndarray]]:
        """The row as columns of length one."""
        arrays = {name: self._array(name, value) for name, value in self.non_tensor_batch.items()}
        return None if self.batch is None else self._batch_of(self.batch, ()), arrays

    def _batch_of(self, row: TensorDictBase, path: Sequence[str]) -> TensorDictBase:
        values = {}
        for name, value in children(row).items():
            key = (*path, name)
            if not isinstance(value, Tensor):
                values[name] = self._batch_of(value, key)
            elif key not in self._ragged:
                values[name] = value.unsqueeze(0)
            elif (axis := self._ragged[key]) is None:
                values[name] = jagged.from_rows([value], value)
            else:
                flat = value.movedim(axis - 1, 0)
                offsets = torch.tensor([0, len(flat)], device=flat.device)
                values[name] = jagged.build(jagged.Flat(flat, offsets, axis))
        return columns.assemble(values, (1, *row.batch_size), row.device)

    def _array(self, name: str, value: Any) -> np.ndarray:
        dtype, dimensions = self._arrays.get(name, (np.dtype(object), 1))
        if dtype.kind == "O" and dimensions == 1:
            return columns.object_column([value])
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.array(value, dtype)[np.newaxis]
        return np.asarray(value, dtype if dtype.kind == "T" else None)[np.newaxis]


def _rebuild(batch: wire.Encoded | None, state: dict[str, Any]) -> DataProtoItem:
    item = DataProtoItem()
    vars(item).update(state, batch=None if batch is None else wire.decode(batch))
    return item
