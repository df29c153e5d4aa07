"""What a column can be, and the one function that takes rows from it.

A column is a dense tensor, a nested tensor, a NumPy array, or a `TensorDict` of further columns.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from dataproto import jagged
from dataproto.errors import DataProtoError, RowIndexError

Key = str | tuple[str, ...]
Rows = slice | np.ndarray  # a slice with all its bounds and a positive step, or int64 positions
Names = tuple[str | None, ...] | None  # of a `TensorDict`'s dimensions, if it has any

HUGE_PAGE_BYTES = 4 << 20


def children(batch: Any) -> Mapping[str, Any]:
    """The columns at the top of `batch`. Do not change the result."""
    if type(batch) is TensorDict:
        return batch._tensordict
    return {} if batch is None else dict(batch.items())


def are_dense(columns: Mapping[Any, Any]) -> bool:
    """The usual case, told apart quickly: nothing but plain tensors."""
    for column in columns.values():  # noqa: SIM110 (a generator takes twice as long)
        if type(column) is not Tensor or column.is_nested:
            return False
    return True


def leaves(batch: TensorDictBase | None, path: tuple[str, ...] = ()) -> Iterator[tuple[Key, Any]]:
    for name, column in children(batch).items():
        if isinstance(column, TensorDictBase):
            yield from leaves(column, (*path, name))
        else:
            yield (*path, name) if path else name, column


def names_of(batch: TensorDictBase) -> Names:
    has_names = batch._td_dim_names if type(batch) is TensorDict else batch._has_names()
    return tuple(batch.names) if has_names else None


def assemble(
    columns: dict[str, Any], size: Sequence[int], device: Any = None, names: Names = None
) -> TensorDict:
    """A `TensorDict` of columns that are known to fit; checking would cost more than slicing."""
    size = size if type(size) is torch.Size else torch.Size(size)
    return TensorDict._new_unsafe(columns, size, device, names and list(names), nested=False)


def rebuild(columns: dict[str, Any], rows: int, like: TensorDictBase) -> TensorDict:
    """`assemble`, for columns that were made by moving the rows of `like`."""
    if not are_dense(columns):
        jagged.share_offsets(columns)
    size = like.batch_size
    return assemble(
        columns, (rows, *size[1:]) if len(size) > 1 else (rows,), like.device, names_of(like)
    )


def shallow_copy(batch: TensorDictBase, keys: Sequence[Key] | None = None) -> TensorDict:
    """An unlocked `TensorDict` of the same tensors: all of them, or those under `keys`."""
    found = children(batch)
    if keys is not None and tuple in map(type, keys):
        # tensordict would take a leaf of a group in place of the group, if both are named.
        paths = dict.fromkeys(key if isinstance(key, tuple) else (key,) for key in keys)
        tops = [path for path in paths if not any(path[:n] in paths for n in range(1, len(path)))]
        return shallow_copy(batch).select(*tops)
    columns: Any = dict(found) if keys is None else {key: found[key] for key in keys}  # type: ignore[index]
    if not are_dense(columns):
        columns = {k: c if isinstance(c, Tensor) else shallow_copy(c) for k, c in columns.items()}
    return assemble(columns, batch.batch_size, batch.device, names_of(batch))


def without(batch: TensorDictBase, keys: Sequence[Key]) -> TensorDict:
    """A shallow copy that lacks `keys`, and any nested `TensorDict` that this leaves empty."""
    rest = shallow_copy(batch).exclude(*keys)
    for key in keys:
        while isinstance(key, tuple) and (key := key[:-1]) and not children(rest.get(key, None)):
            rest = rest.exclude(key)
    return rest


def object_column(rows: Sequence[Any]) -> np.ndarray:
    """One object a row, whatever the objects are."""
    return np.fromiter(rows, dtype=object, count=len(rows))


def is_large(tensor: Tensor, rows: int) -> bool:
    """Whether `rows` rows like this tensor's are best put in memory from `allocate`."""
    if tensor.layout != torch.strided or tensor.nbytes * rows <= HUGE_PAGE_BYTES * tensor.size(0):
        return False
    return type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad


def allocate(like: Tensor, rows: int) -> Tensor:
    # NumPy asks the kernel for huge pages and torch does not, which makes the first write to a
    # large block about three times as fast.
    shape = (rows, *like.shape[1:])
    memory = np.empty(math.prod(shape) * like.element_size(), dtype=np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(shape)


def count(rows: Rows) -> int:
    return len(range(rows.start, rows.stop, rows.step)) if isinstance(rows, slice) else len(rows)


def positions(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, slice) else rows


def positions_in(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Every position in the ranges that begin at `starts`, in order."""
    ends = np.cumsum(lengths)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())


def take(column: Any, rows: Rows, index: Tensor | None = None) -> Any:
    """Some rows of a column: a view for a slice, a copy for positions (`index`, as a tensor)."""
    if isinstance(column, Tensor):
        if column.is_nested:
            return jagged.take(column, rows)
        if isinstance(rows, slice):
            return column[rows]
        index = torch.from_numpy(rows) if index is None else index
        if is_large(column, len(rows)):
            return torch.index_select(column, 0, index, out=allocate(column, len(rows)))
        if column.is_cpu and column.dim() > 1:
            return column.index_select(0, index)  # faster, but not for every dtype and device
        return column[index]
    if isinstance(column, np.ndarray):
        return column[rows]
    index = None if isinstance(rows, slice) else torch.from_numpy(rows)
    taken = {name: take(child, rows, index) for name, child in children(column).items()}
    return rebuild(taken, count(rows), column)


def cut(batch: TensorDictBase, slices: list[slice]) -> list[TensorDict]:
    """`take` for consecutive slices that cover the batch, which torch can do in one step."""
    found, sizes = children(batch), [rows.stop - rows.start for rows in slices]
    if not found or not are_dense(found) or any(each.requires_grad for each in found.values()):
        return [take(batch, rows) for rows in slices]
    parts = zip(*[each.split_with_sizes(sizes) for each in found.values()])
    device, names = batch.device, names_of(batch)
    return [assemble(dict(zip(found, part)), (n,), device, names) for part, n in zip(parts, sizes)]


def moved(batch: TensorDictBase, device: torch.device) -> TensorDict:
    columns = {
        name: column.to(device) if isinstance(column, Tensor) else moved(column, device)
        for name, column in children(batch).items()
    }
    jagged.share_offsets(columns)
    # "cuda" must become "cuda:0" here too, or tensordict would take the two for different.
    return assemble(
        columns, batch.batch_size, torch.empty(0, device=device).device, names_of(batch)
    )


def resolve(index: Any, length: int) -> Rows:
    """Check an index by NumPy's rules, and put it in the form that `take` needs."""
    if isinstance(index, slice):
        try:
            start, stop, step = index.indices(length)
        except (TypeError, ValueError) as error:
            raise DataProtoError(f"Cannot take the rows {index}: {error}.") from error
        return slice(start, max(start, stop), step) if step > 0 else np.arange(start, stop, step)
    if isinstance(index, Tensor) and index.dtype == torch.uint8:
        raise DataProtoError(
            "A uint8 tensor is a mask to torch and positions to NumPy, so it cannot choose rows. "
            "Call .bool() on a mask, or .long() on positions."
        )
    array = as_array(index)
    if isinstance(index, tuple):  # To NumPy it is one index for each dimension.
        raise DataProtoError("A batch takes one index, of rows. To choose several, use a list.")
    if array.ndim != 1 or (array.dtype.kind not in "biu" and array.size):
        hint = " For a column, use .batch[name]." if isinstance(index, str) else ""
        raise DataProtoError(
            "Rows are chosen by an integer, a slice, or a flat list, array or tensor of integers "
            f"or of booleans, not by {type(index).__name__} ({array.dtype}, shape {array.shape})."
            + hint
        )
    if array.dtype.kind == "b":
        if len(array) != length:
            raise RowIndexError(f"The mask has {len(array)} values, but there are {length} rows.")
        return np.flatnonzero(array)
    low, high = (int(array.min()), int(array.max())) if array.size else (0, -1)
    if low < -length or high >= length:
        wrong = high if high >= length else low
        raise RowIndexError(f"There is no row {wrong} in a batch of {length} rows.")
    positions = array.astype(np.int64)
    return positions % length if low < 0 else positions


def as_array(given: Any) -> np.ndarray:
    """Row numbers or counts as an array; anything unfit comes back with dtype object."""
    try:
        array = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
        return np.asarray(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError):
        return np.empty((), dtype=object)


def even_slices(length: int, parts: int) -> list[slice]:
    """Consecutive slices whose sizes differ by at most one, the larger first."""
    size, larger = divmod(length, parts)
    bounds = [part * size + min(part, larger) for part in range(parts + 1)]
    return [slice(bounds[part], bounds[part + 1], 1) for part in range(parts)]
