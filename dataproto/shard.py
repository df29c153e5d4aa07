"""What the driver knows of a whole call, and sends along with each shard of its rows."""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dataproto import columns, jagged
from dataproto.columns import Key
from dataproto.errors import DataProtoError
from dataproto.packing import ShardCosts


class ShardInfo(NamedTuple):
    """One shard's view of the call that it belongs to."""

    totals: Mapping[Key, int | float]  # over the real rows of the whole call
    balanced_by: Key | None
    costs: ShardCosts | tuple[()]  # filler included; empty without balance, or for a shard's part
    shard: int  # which of them this is
    filler_group: tuple[Key, Any] | None = None  # the `together` column, and filler's value in it

    def total(self, key: Key) -> int | float:
        if not isinstance(key, str | tuple) or key not in self.totals:
            raise DataProtoError(
                f"These rows are part of a call, whose total of {key!r} did not come with them; "
                f"they have {list(self.totals)}. Register the method with totals=[{key!r}]."
            )
        return self.totals[key]


def for_part(info: ShardInfo | None) -> ShardInfo | None:
    """What holds for rows taken from a shard: its totals, but not the costs of its rows."""
    return info._replace(costs=()) if info is not None and info.costs else info


def for_join(infos: Iterable[ShardInfo]) -> ShardInfo:
    """What holds for rows joined from these shards' parts: the totals on which they agree."""
    first, *others = infos
    totals = {
        key: value
        for key, value in first.totals.items()
        if all(other.totals.get(key) == value for other in others)
    }
    return first._replace(totals=totals, costs=())


def total_of(sums: np.ndarray) -> int | float:
    return math.fsum(sums) if sums.dtype.kind == "f" else int(sums.sum())


def unused_value(column: Tensor | np.ndarray) -> Any:
    """A value that the column can hold and no row has, or None if there is no such value.

    It is of the first row's type, so that the values can still be sorted. A number is the lowest
    from 0 on, which suits `bincount` and `scatter`.
    """
    used = set(values := column.tolist())
    for number in range(len(used) + 1):
        try:
            if isinstance(column, Tensor):
                value = torch.tensor(number, device="cpu").to(column.dtype).item()
            elif column.dtype == object:
                value = _numbered_like(values[0], number)
            else:
                value = np.array(number).astype(column.dtype).item()
        except (TypeError, ValueError, OverflowError):
            return None
        if value not in used:
            return value
    return None


def with_value(column: Tensor | np.ndarray, rows: Tensor, value: Any) -> Tensor | np.ndarray:
    """A copy of the column that has `value` in the rows where the mask `rows` is True."""
    if isinstance(column, Tensor):
        return column.masked_fill(rows.to(column.device), value)
    column = column.copy()
    for row in itertools.compress(itertools.count(), rows.tolist()):
        column[row] = value  # One at a time, or NumPy would spread a tuple over the rows.
    return column


def row_sums(column: Any, key: Key) -> np.ndarray:
    """The sum of each row of the column `key`: int64 for integers and booleans, else float64."""
    sums = None
    if isinstance(column, Tensor) and not column.is_complex():
        sums = _nested_sums(column) if column.is_nested else _dense_sums(column.detach()).copy()
    elif isinstance(column, np.ndarray):
        sums = _array_sums(column)
    if sums is None or not np.isfinite(sums).all():
        raise DataProtoError(
            f"Cannot balance by column {key!r}, or total it: it must hold finite numbers."
        )
    return sums


def _numbered_like(example: Any, number: int) -> Any:
    if isinstance(example, tuple) and example:
        return _numbered_like(example[0], number), *example[1:]
    if isinstance(example, numbers.Real):
        return number
    return f"filler {number}".encode() if isinstance(example, bytes) else f"filler {number}"


def _dense_sums(column: Tensor) -> np.ndarray:
    dtype = torch.float64 if column.is_floating_point() else torch.int64
    column = column.cpu() if column.is_mps else column  # MPS has no float64.
    if column.dim() == 1:
        return column.to("cpu", dtype).numpy()
    if column.is_cpu and dtype is torch.int64:  # torch would first convert the whole column.
        return column.flatten(1).numpy().sum(1, dtype=np.int64)
    return column.flatten(1).sum(1, dtype=dtype).cpu().numpy()


def _nested_sums(column: Tensor) -> np.ndarray:
    flat = jagged.flatten(jagged.detach(column), detached=True)
    values, offsets = _dense_sums(flat.values), flat.offsets.cpu().numpy()
    sums = np.zeros(len(offsets) - 1, values.dtype)
    filled = np.diff(offsets) > 0  # For an empty row, reduceat would give the next row's first.
    sums[filled] = np.add.reduceat(values[: offsets[-1]], offsets[:-1][filled])
    return sums


def _array_sums(column: np.ndarray) -> np.ndarray | None:
    if not len(column):
        return np.zeros(0, np.float64 if column.dtype.kind == "f" else np.int64)
    if column.dtype == object:
        column = np.array([_object_sum(row) for row in column])
    if column.dtype.kind not in "biuf":
        return None
    dtype = np.float64 if column.dtype.kind == "f" else np.int64
    return np.ma.filled(column, 0).reshape(len(column), -1).sum(1, dtype=dtype)


def _object_sum(row: Any) -> int | float:
    array = columns.as_array(row)
    if array.dtype.kind not in "biuf":
        return np.nan
    # NumPy takes an empty list for floats, which must not make floats of the whole column.
    is_float = array.dtype.kind == "f" and array.size
    return array.sum(dtype=np.float64 if is_float else np.int64).item()
