"""Row operations on columns in the wire format, where a column is flat memory and its shape.

Rows are moved as bytes, and jagged rows as values and offsets, so no tensor is built until the
rows have reached the process that reads them.
"""

import math
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dataproto import columns, jagged, joining, wire
from dataproto.wire import Encoded

# A tensor column's path in `batch`, or a non-tensor column's name.
Column = tuple[str, ...] | str
# All that is known of a column without its rows: the wire format's tag, a dtype and a row's shape.
Form = tuple[Any, ...]
# The rows `start:stop` of the part with this number.
Span = tuple[int, int, int]
PadValues = Mapping[columns.Key, Any]

_BYTES_A_SPAN = 1024  # Copying this much takes about as long as setting a copy up.
_SMALL_BYTES = 1 << 20  # Below this, a join is quicker than NumPy, which has larger pages above it.


def encode(column: Any) -> Encoded:
    """`wire.encode`, but objects stay as they are, so the result can be used without pickling."""
    if type(column) is np.ndarray and column.dtype == object:
        return "objects", column.shape, column.ravel().tolist()
    return wire.encode(column)


def is_flat(encoded: Encoded) -> bool:
    """Whether the column is memory alone, so that reading it runs no code of its objects'."""
    return encoded[0] in ("dense", "array", "jagged")


def size_of(encoded: Encoded) -> int:
    """The bytes of a flat column, and 0 for any other."""
    if encoded[0] == "jagged":
        return size_of(encoded[1]) + size_of(encoded[2])
    return memoryview(encoded[3]).nbytes if is_flat(encoded) else 0


def form_of(encoded: Encoded) -> Form:
    match encoded:
        case "dense" | "array" as tag, dtype, shape, _:
            return tag, dtype, shape[1:]
        case "objects" as tag, shape, _:
            return tag, shape[1:]
        case "jagged" as tag, (_, dtype, shape, _), offsets, axis:
            # Rows of one length could as well be ragged on another axis, which a join must know.
            lengths = set(np.diff(_offsets(offsets)).tolist()) if len(shape) > 1 else ()
            return tag, dtype, shape[1:], axis, min(lengths) if len(lengths) == 1 else None
        case "nested" as tag, dtype, rows:
            return tag, dtype, len(rows[0][2]) if rows else 1
        case "tensordict" as tag, _, size, *_:
            return tag, size[1:]
    return "other", pickle.dumps(encoded[1][:0].copy() if _is_array(encoded) else encoded[1][:0])


def with_no_rows(form: Form) -> Encoded:
    return encode(columns.take(_stand_in(form), slice(0, 0, 1)))


def joined_form(column: Column, forms: Mapping[int, Form], pad_values: PadValues) -> Form:
    """The form that `concat` gives to parts of these forms. It raises what `concat` would."""
    parts = {number: _stand_in(form) for number, form in forms.items()}
    return form_of(encode(_joined(column, parts, pad_values)))


def converted(column: Column, encoded: Encoded, form: Form, pad_values: PadValues) -> Encoded:
    """A part as it is after a `concat` that has a result of this form: padded, or promoted."""
    part = wire.decode(encoded, borrow=True)
    joined = _joined(column, {0: part, 1: _stand_in(form)}, pad_values)
    return encode(columns.take(joined, slice(0, _length(part), 1)))


def gather(column: Column, parts: Sequence[Encoded], spans: Sequence[Span]) -> Encoded:
    """The spans' rows, end to end. One span gives a view, and several give one copy."""
    first = parts[0]
    if len(spans) == len(parts) == 1 and first[0] in ("dense", "array"):  # The usual case, quickly.
        (tag, dtype, shape, buffer), (_, start, stop) = first, spans[0]
        if stop - start == shape[0]:  # Wrapped anew, as Ray's own buffers cannot be pickled.
            return tag, dtype, shape, pickle.PickleBuffer(buffer)
        memory = pickle.PickleBuffer(buffer).raw()
        width = len(memory) // shape[0]
        rows = pickle.PickleBuffer(memory[start * width : stop * width])
        return tag, dtype, (stop - start, *shape[1:]), rows
    if len(parts) == 1 or len({form_of(part)[:4] for part in parts}) == 1:
        match first[0]:
            case "dense" | "array":
                return _gather_flat(parts, spans)
            case "jagged":
                return _gather_jagged(parts, spans)
            case "objects":
                return _gather_objects(parts, spans)
    decoded = [wire.decode(part, borrow=True) for part in parts]
    taken = [columns.take(decoded[part], slice(start, stop, 1)) for part, start, stop in spans]
    return encode(_joined(column, dict(enumerate(taken)), {}))


def key_of(column: Column) -> columns.Key:
    """A column's name as users spell it."""
    return column[0] if isinstance(column, tuple) and len(column) == 1 else column


def _gather_flat(parts: Sequence[Encoded], spans: Sequence[Span]) -> Encoded:
    tag, dtype, shape, _ = parts[0]
    rows = sum([stop - start for _, start, stop in spans])
    memory = [pickle.PickleBuffer(part[3]).raw() for part in parts]
    width = max([len(flat) // (part[2][0] or 1) for flat, part in zip(memory, parts)])
    gathered: Any
    if len(spans) == 1:
        ((part, start, stop),) = spans
        gathered = memory[part][start * width : stop * width]
    elif rows * width < _SMALL_BYTES and len(spans) <= len(parts):
        gathered = bytearray().join([memory[part][a * width : b * width] for part, a, b in spans])
    elif width and sum(map(len, memory)) < _BYTES_A_SPAN * len(spans):
        firsts = np.cumsum([0, *(part[2][0] for part in parts)])
        numbers, starts, stops = np.array(spans).T
        wanted = columns.positions_in(starts + firsts[numbers], stops - starts)
        gathered = np.concatenate(memory).reshape(-1, width).take(wanted, axis=0).reshape(-1)
    else:
        gathered = np.concatenate([memory[part][a * width : b * width] for part, a, b in spans])
    return tag, dtype, (rows, *shape[1:]), pickle.PickleBuffer(gathered)


def _gather_jagged(parts: Sequence[Encoded], spans: Sequence[Span]) -> Encoded:
    offsets = [_offsets(part[2]) for part in parts]
    bounds = [offsets[part][start : stop + 1] for part, start, stop in spans]
    value_spans = [(span[0], int(each[0]), int(each[-1])) for span, each in zip(spans, bounds)]
    values = _gather_flat([part[1] for part in parts], value_spans)
    ends = np.concatenate([each[1:] for each in bounds])
    starts = np.concatenate([each[:-1] for each in bounds])
    joined = np.concatenate([[0], np.cumsum(ends - starts, dtype=np.int64)])
    return (
        "jagged",
        values,
        ("dense", "int64", joined.shape, pickle.PickleBuffer(joined.data)),
        parts[0][3],
    )


def _gather_objects(parts: Sequence[Encoded], spans: Sequence[Span]) -> Encoded:
    row_shape = parts[0][1][1:]
    width, rows = math.prod(row_shape), sum([stop - start for _, start, stop in spans])
    cells = [cell for part, a, b in spans for cell in parts[part][2][a * width : b * width]]
    return "objects", (rows, *row_shape), cells


def _offsets(encoded: Encoded) -> np.ndarray:
    return np.frombuffer(encoded[3], encoded[1])


def _is_array(encoded: Encoded) -> bool:
    return isinstance(encoded[1], np.ndarray)


def _length(column: Any) -> int:
    return column.size(0) if isinstance(column, torch.Tensor) else len(column)


def _joined(column: Column, parts: Mapping[int, Any], pad_values: PadValues) -> Any:
    *path, name = column if isinstance(column, tuple) else [column]
    tables = {number: {name: part} for number, part in parts.items()}
    return joining.concat_tables(tables, "batch", joining.How(pad_values), tuple(path))[name]


def _stand_in(form: Form) -> Any:
    """A row or two of zeros, which a join treats as it would any column of this form."""
    match form:
        case "dense", dtype, row_shape:
            return torch.zeros((1, *row_shape), dtype=getattr(torch, dtype), device="cpu")
        case "array", dtype, row_shape:
            return np.zeros((1, *row_shape), dtype)
        case "objects", row_shape:
            return np.zeros((1, *row_shape), object)
        case "jagged", dtype, inner_shape, axis, length:
            offsets = torch.tensor([0, 1, 3] if length is None else [0, length], device="cpu")
            values = offsets.new_zeros(
                (int(offsets[-1]), *inner_shape), dtype=getattr(torch, dtype)
            )
            return jagged.build(jagged.Flat(values, offsets, axis))
        case "nested", dtype, dimensions:
            row = torch.zeros((1,) * dimensions, dtype=getattr(torch, dtype), device="cpu")
            return jagged.from_rows([row], row)
        case "tensordict", row_shape:
            return columns.assemble({}, (1, *row_shape))
    empty = pickle.loads(form[1])
    shape = (1, *empty.shape[1:])
    is_array = isinstance(empty, np.ndarray)
    return np.zeros_like(empty, shape=shape) if is_array else empty.new_zeros(shape)
