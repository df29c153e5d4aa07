"""Nested tensors as flat values and offsets, the form in which their rows can be moved."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Flat(NamedTuple):
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`, with its first axis moved to `axis - 1`."""

    values: Tensor
    offsets: Tensor
    axis: int  # the column's ragged dimension


def is_jagged(column: object) -> bool:
    return isinstance(column, Tensor) and column.layout == torch.jagged


def ragged_axis(column: Tensor) -> int:
    """The axis that the offsets cut. verl sets it after building, so the shape may name another."""
    declared: int = column._ragged_idx  # type: ignore[attr-defined]
    by_shape = next(axis for axis, size in enumerate(column.shape) if not isinstance(size, int))
    if declared == by_shape:
        return declared
    # verl also sets it on equally long rows, which torch has already joined along another axis.
    fits = column.offsets()[-1] == _values(column).size(declared - 1)  # type: ignore[attr-defined]
    return declared if fits else by_shape


def row_shape(column: Tensor) -> tuple[int | str, ...]:
    """The shape of a jagged column's rows, with "*" for the ragged size."""
    axis, sizes = ragged_axis(column), _values(column).shape
    return (*sizes[: axis - 1], "*", *sizes[axis:])


def flatten(column: Tensor, detached: bool = False) -> Flat:
    """The rows of a nested tensor, end to end. One of strided layout loses its rows' shapes.

    With `detached`, autograd does not know the values for a view, which is many times as quick.
    """
    if not is_jagged(column):
        rows = [row.reshape(-1) for row in column.unbind()]
        values = torch.cat(rows) if rows else torch.empty(0, dtype=column.dtype)
        return Flat(values, _offsets(torch.tensor([len(row) for row in rows])), 1)
    axis = ragged_axis(column)
    offsets, lengths = column.offsets(), column.lengths()  # type: ignore[attr-defined]
    values = _values(column, detached).movedim(axis - 1, 0)
    if lengths is not None:  # made by `narrow`: there are gaps between the rows
        return _gather(values, offsets[:-1], lengths, axis)
    if offsets.is_cpu and (offsets[0] != 0 or offsets[-1] != len(values)):
        return Flat(values[offsets[0] : offsets[-1]], offsets - offsets[0], axis)
    return Flat(values, offsets, axis)


def build(flat: Flat, detached: bool = False) -> Tensor:
    """The inverse of `flatten`, and `detached` means the same."""
    values = flat.values.movedim(0, flat.axis - 1).contiguous()
    # Without the longest length at hand, torch pads a jagged tensor to the sum of them all.
    lengths = flat.offsets.diff().tolist() or [0]
    extremes = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
    is_inference = values.is_inference() or torch.is_inference_mode_enabled()
    if not detached and not is_inference:
        return torch.nested.nested_tensor_from_jagged(
            values, flat.offsets, jagged_dim=flat.axis, **extremes
        )
    from torch.nested._internal.nested_tensor import NestedTensor  # Its import is not free.

    cache = {name: torch.zeros(length, 0) for name, length in extremes.items()}  # as torch does
    # torch can view inference values only through a jagged tensor that is one of inference too.
    with torch.inference_mode() if is_inference else nullcontext():
        return NestedTensor(values, flat.offsets, _ragged_idx=flat.axis, _metadata_cache=cache)


def detach(tensor: Tensor) -> Tensor:
    """`tensor.detach()`. A jagged tensor stays as it is, since inference mode may refuse that."""
    return tensor if is_jagged(tensor) else tensor.detach()


def from_rows(rows: Sequence[Tensor], like: Tensor) -> Tensor:
    """A nested tensor of strided layout, which has no flat form that keeps its shapes."""
    return torch.nested.as_nested_tensor(list(rows), dtype=like.dtype, device=like.device)


def take(column: Tensor, rows: slice | np.ndarray) -> Tensor:
    if not is_jagged(column):
        each = column.unbind()
        return from_rows(each[rows] if isinstance(rows, slice) else [each[i] for i in rows], column)
    values, offsets, axis = flatten(column)
    if isinstance(rows, slice) and rows.step == 1:
        kept = offsets[rows.start : rows.stop + 1]
        return build(Flat(values[kept[0] : kept[-1]], kept - kept[0], axis))
    index = rows if isinstance(rows, slice) else torch.from_numpy(rows)
    return build(_gather(values, offsets[:-1][index], offsets.diff()[index], axis))


def concat(columns: Sequence[Tensor]) -> Tensor:
    if not is_jagged(columns[0]):
        return from_rows([row for column in columns for row in column.unbind()], columns[0])
    flats = [flatten(column) for column in columns]
    offsets = _offsets(torch.cat([flat.offsets.diff() for flat in flats]))
    return build(Flat(torch.cat([flat.values for flat in flats]), offsets, flats[0].axis))


def on_one_axis(columns: Sequence[Tensor]) -> Sequence[Tensor]:
    """Jagged columns, made ragged on the one axis in which their rows differ, if there is one.

    torch finds the ragged axis by comparing rows, and so guesses when they are equally long.
    """
    if len(set(map(row_shape, columns))) == 1 or len({column.dim() for column in columns}) > 1:
        return columns
    flats = [flatten(column) for column in columns]
    shapes = {shape for flat in flats for shape in _row_shapes(flat)}
    uneven = [axis for axis, sizes in enumerate(zip(*shapes), 1) if len(set(sizes)) > 1]
    if len(uneven) > 1 or not all(column.size(0) for column in columns):
        return columns
    axis = uneven[0] if uneven else max(flat.axis for flat in flats)  # A guess is always 1.
    return [build(flat if flat.axis == axis else _recut(flat, axis)) for flat in flats]


def share_offsets(columns: dict[str, Tensor]) -> None:
    """Give jagged columns of equal lengths one offsets tensor, which torch needs for `a * b`."""
    known: list[Tensor] = []
    for name, column in columns.items():
        if is_jagged(column) and not column.is_meta:
            flat = flatten(column)
            same = (o for o in known if o.device == column.device and torch.equal(o, flat.offsets))
            offsets = next(same, None)
            if offsets is None:
                known.append(flat.offsets)
            elif offsets is not flat.offsets:
                columns[name] = build(flat._replace(offsets=offsets))


def _values(column: Any, detached: bool = False) -> Tensor:
    # In inference mode, torch cannot make a view of a jagged tensor that was made outside it.
    is_plain = detached or torch.is_inference_mode_enabled() or column.is_inference()
    return column._values.detach() if is_plain else column.values()


def _row_shapes(flat: Flat) -> set[tuple[int, ...]]:
    before, after = flat.values.shape[1 : flat.axis], flat.values.shape[flat.axis :]
    return {(*before, length, *after) for length in flat.offsets.diff().tolist()}


def _recut(flat: Flat, axis: int) -> Flat:
    """Rows of one shape, as ragged on another axis."""
    rows = len(flat.offsets) - 1
    dense = flat.values.unflatten(0, (rows, len(flat.values) // rows)).movedim(1, flat.axis)
    offsets = torch.arange(rows + 1, device=flat.offsets.device) * dense.size(axis)
    return Flat(dense.movedim(axis, 1).flatten(0, 1), offsets, axis)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.long().cumsum(0), (1, 0))


def _gather(values: Tensor, starts: Tensor, lengths: Tensor, axis: int) -> Flat:
    offsets = _offsets(lengths)
    shifts = (starts - offsets[:-1]).repeat_interleave(lengths)
    return Flat(values[shifts + torch.arange(len(shifts), device=shifts.device)], offsets, axis)
