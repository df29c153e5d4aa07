"""Joining columns: by row (`concat`) and side by side (`union`)."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from dataproto import arrays, columns, jagged
from dataproto.columns import Key, children
from dataproto.equality import equal
from dataproto.errors import DataProtoError


class How(NamedTuple):
    """The options of a concat."""

    pad_values: Mapping[Key, Any] = {}
    order: np.ndarray | None = None  # Row i of the result is row order[i] of the plain join.
    # torch's threads spin for a while after a copy, which takes cores from workers on the node.
    one_thread: bool = False


def concat_tables(
    tables: Mapping[int, Mapping[str, Any]],
    field: str,
    how: How,
    path: tuple[str, ...] = (),
) -> dict[str, Any]:
    """Join by row. `tables` is keyed by each part's number, which errors name."""
    first, names = next(iter(tables.items()))
    for part, table in tables.items():
        if table.keys() != names.keys():
            name = next(n for n in (*names, *table) if n not in names or n not in table)
            has, lacks = (first, part) if name in names else (part, first)
            raise DataProtoError(
                f"Cannot concat column {_key(path, name)!r} of {field}: part {has} has it and "
                f"part {lacks} does not. Give every part the same columns, or select() them."
            )
    joined = {}
    for name in names:
        if (quick := _quick([table[name] for table in tables.values()], how)) is not None:
            joined[name] = quick
            continue
        parts = {part: table[name] for part, table in tables.items()}
        if all(isinstance(each, TensorDictBase) for each in parts.values()):
            below = {part: children(each) for part, each in parts.items()}
            nested = concat_tables(below, field, how, (*path, name))
            rows = sum(each.batch_size[0] for each in parts.values())
            sizes = {each.batch_size[1:] for each in parts.values()}
            like = names[name] if len(sizes) == 1 else columns.assemble({}, (0,))
            joined[name] = columns.rebuild(nested, rows, like)
        else:
            joined[name] = _concat(_matched(_key(path, name), parts, how.pad_values), how)
    return joined


def union_tables(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Join side by side, into a new dict. A shared column must be equal."""
    joined, may_be_jagged = dict(ours), False
    for name, column in theirs.items():
        nested = type(column) is not Tensor and isinstance(column, TensorDictBase)
        if name not in ours:
            joined[name] = columns.shallow_copy(column) if nested else column
            may_be_jagged |= type(column) is not Tensor
        elif nested and isinstance(ours[name], TensorDictBase):
            below = union_tables(children(ours[name]), children(column), (*path, name))
            same = ours[name].batch_size == column.batch_size
            kept, names = None if same else 1, columns.names_of(ours[name])
            joined[name] = columns.assemble(
                below, column.batch_size[:kept], names=names and names[:kept]
            )
        elif not equal(ours[name], column):
            raise DataProtoError(
                f"Cannot union: column {_key(path, name)!r} is in both batches, with different "
                "values or dtypes. Rename or pop one of the two."
            )
    if may_be_jagged:
        jagged.share_offsets(joined)
    return joined


def _quick(parts: list[Any], how: How) -> Any:
    """The join of plain tensors or arrays that are all alike, as most are; otherwise None."""
    kind = type(parts[0])
    if kind is not Tensor and kind is not np.ndarray:
        return None
    dtype = parts[0].dtype
    for part in parts:
        if type(part) is not kind or part.dtype != dtype or (kind is Tensor and part.is_nested):
            return None
    try:
        if how.order is None and parts[0].nbytes * len(parts) < columns.HUGE_PAGE_BYTES:
            return torch.cat(parts) if kind is Tensor else np.concatenate(parts, dtype=dtype)
        return _concat(parts, how)
    except (RuntimeError, ValueError):  # The slow path finds what differs, and says so.
        return None


def _key(path: tuple[str, ...], name: str) -> Key:
    return (*path, name) if path else name


def _form(column: Any) -> tuple[Any, Any, Any]:
    """A column's type, the shape of a row, and its device: parts must agree in all three."""
    if isinstance(column, Tensor):
        if not column.is_nested:
            return column.dtype, column.shape[1:], column.device
        if jagged.is_jagged(column):
            return f"jagged {column.dtype}", jagged.row_shape(column), column.device
        return f"nested {column.dtype}", (), column.device
    if isinstance(column, np.ndarray):
        # Text of any length joins without loss, so its length is no part of its type.
        text = {"U": "text", "S": "bytes"}.get(column.dtype.kind)
        return (
            text or (str(column.dtype) if column.dtype.names else column.dtype.name),
            column.shape[1:],
            None,
        )
    return type(column).__name__, (), None


def _reconciled(parts: list[Any], will_be_padded: bool) -> Sequence[Any]:
    """The parts, without the differences that NumPy or torch inferred from each one's own rows."""
    if all(map(jagged.is_jagged, parts)):
        return jagged.on_one_axis(parts)
    if all(isinstance(part, np.ndarray) for part in parts):
        parts = arrays.of_one_dtype(parts)
        return parts if will_be_padded else arrays.of_one_depth(parts)
    return parts


def _matched(name: Key, parts: dict[int, Any], pad_values: Mapping[Key, Any]) -> list[Any]:
    """The parts of one column, checked to be alike, and padded if that was asked for."""
    parts = dict(zip(parts, _reconciled(list(parts.values()), name in pad_values)))
    forms = {part: _form(column) for part, column in parts.items()}
    first, (dtype, shape, device) = next(iter(forms.items()))
    uneven = False
    for part, form in forms.items():
        if form == forms[first]:
            continue
        if form[0] != dtype:
            ours, theirs, fix = dtype, form[0], "Convert them to one type."
        elif form[2] != device:
            ours, theirs, fix = f"on {device}", f"on {form[2]}", "Move them to one device."
        elif len(form[1]) != len(shape) or "*" in shape:
            ours, theirs, fix = _width(shape), _width(form[1]), "Give their rows one shape."
        elif name not in pad_values:
            ours, theirs = _width(shape), _width(form[1])
            fix = f"Pass pad_values={{{name!r}: ...}} to pad to the widest."
        else:
            uneven = True
            continue
        raise DataProtoError(
            f"Cannot concat column {name!r}: part {first} is {ours}, part {part} is {theirs}. {fix}"
        )
    if not uneven:
        return list(parts.values())
    widest = [max(sizes) for sizes in zip(*(form[1] for form in forms.values()))]
    return [_padded(name, column, widest, pad_values[name]) for column in parts.values()]


def _width(shape: Sequence[Any]) -> str:
    return f"{shape[0]} wide" if len(shape) == 1 else f"of row shape {tuple(shape)}"


def _padded(name: Key, column: Any, widest: list[int], value: Any) -> Any:
    shape = (len(column), *widest)
    try:
        if isinstance(column, Tensor):
            inexact = column.is_floating_point() or column.is_complex()
            fits = inexact or torch.full((), value, dtype=column.dtype).item() == value
            padded: Any = column.new_full(shape, value)
        else:
            padded = np.full(shape, value, dtype=column.dtype)
            fits = column.dtype.kind in "fcO" or bool((padded == value).all())
    except (TypeError, ValueError, OverflowError, RuntimeError):
        fits = False
    if not fits:
        raise DataProtoError(
            f"Cannot pad column {name!r} with {value!r}, which {column.dtype} cannot hold."
        )
    padded[tuple(slice(size) for size in column.shape)] = column
    return padded


def _concat(parts: list[Any], how: How) -> Any:
    first, order = parts[0], how.order
    joined: Any
    if isinstance(first, np.ndarray):
        is_masked = np.ma.MaskedArray in map(type, parts)
        joined = np.ma.concatenate(parts) if is_masked else np.concatenate(parts)
        if all(part.dtype == first.dtype for part in parts):  # NumPy joins in native byte order.
            joined = joined.astype(first.dtype, copy=False)
    elif first.is_nested:
        joined = jagged.concat(parts)
    else:
        is_large = columns.is_large(first, first.size(0) * len(parts))  # near enough
        if not is_large or any(
            p.requires_grad or not p.is_cpu or p.shape[1:] != first.shape[1:] for p in parts
        ):
            joined = torch.cat(parts)
        elif order is None and not how.one_thread:
            return torch.cat(parts, out=columns.allocate(first, sum(map(len, parts))))
        else:
            return _written_in_place(parts, order)
    return joined if order is None else columns.take(joined, order)


def _written_in_place(parts: list[Tensor], order: np.ndarray | None) -> Tensor:
    """Write each row straight to its place, so that a large column is never held twice."""
    joined, start = columns.allocate(parts[0], sum(map(len, parts))), 0
    places = None if order is None else np.argsort(order)
    for part in parts:
        rows = slice(start, start := start + len(part))
        _row_bytes(joined)[rows if places is None else places[rows]] = _row_bytes(part.contiguous())
    return joined


def _row_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.resolve_conj().resolve_neg().unsqueeze(-1).flatten(1).view(torch.uint8).numpy()
