"""All that `controller` uses of this package beyond its public names. Users need none of it.

This is also the edge at which other spellings of a batch end. `take_apart` accepts a bare
`TensorDict` and verl's `meta_info["metrics"]`, and `put_together` gives them back, so the
controller sees only columns, settings and `Metrics`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDictBase

from dataproto import columns, jagged, joining, shard, wire
from dataproto.atomic import remove, replacing
from dataproto.columns import Key, Rows, count, even_slices, positions, resolve
from dataproto.container import DataProto
from dataproto.encoded import (
    Column,
    Form,
    Span,
    converted,
    encode,
    form_of,
    gather,
    is_flat,
    key_of,
    size_of,
    with_no_rows,
)
from dataproto.equality import equal
from dataproto.item import DataProtoItem
from dataproto.meta import MetaInfo
from dataproto.metrics.entries import Layer, writer
from dataproto.metrics.record import Metrics
from dataproto.metrics.transport import Exported as ExportedMetrics
from dataproto.metrics.transport import export as export_metrics
from dataproto.metrics.transport import restore as restore_metrics
from dataproto.packing import ShardCosts, dealt
from dataproto.schema import Level, Path, Schema, joined_schema, unequal_in_union
from dataproto.scope import recording_as
from dataproto.serving import Invocation
from dataproto.shard import ShardInfo, total_of
from dataproto.sharing import Copier, separate_repeats
from dataproto.validation import key_list, whole_number
from dataproto.wire import (
    ATOMS,
    Encoded,
    private_copy,
    rebuild_tensor,
    reduce_tensor,
    reduce_tensordict,
)

__all__ = [  # noqa: RUF022 (by purpose)
    # Batches, taken apart and put together
    "is_batch", "tensordict_size", "as_result", "take_apart", "decode", "put_together",
    "fields_of", "join_fields", "ShardCosts", "ShardInfo", "Invocation",
    # Copies with their own lists, dicts and sets
    "separate_repeats", "unshared",
    # Which rows and columns
    "Key", "Rows", "count", "even_slices", "positions", "resolve", "row_groups", "row_sums",
    "sum_rows", "Column", "Form", "Schema", "joined_schema", "key_of", "unequal_in_union",
    "dealt", "total_of", "unused_value",
    # Columns in the wire format
    "Encoded", "Span", "converted", "gather", "is_flat", "size_of", "with_no_rows",
    "ATOMS", "private_copy", "rebuild_tensor", "reduce_tensor", "reduce_tensordict",
    # Metrics
    "ExportedMetrics", "Layer", "export_metrics", "restore_metrics", "record_as", "recording_as",
    # Checks
    "equal", "key_list", "whole_number",
    # Files
    "remove", "replacing",
]  # fmt: skip

_POSITION = "_dataproto_position"
_CPU = torch.device("cpu")


class Parts(NamedTuple):
    """A batch, taken apart. Everything here may share memory with it."""

    schema: Schema
    length: int
    columns: dict[Column, Encoded]
    fields: DataProto  # its `meta_info` and `metrics`, as a batch with no columns
    row_mask: np.ndarray | None  # None unless some row is filler


def is_batch(value: object) -> bool:
    return isinstance(value, DataProto) or tensordict_size(value, dimensions=1) is not None


def tensordict_size(value: object, dimensions: int | None = None) -> list[int] | None:
    """The `batch_size` of a `TensorDict` with that many dimensions. None for anything else."""
    if isinstance(value, TensorDictBase) and dimensions in (None, value.batch_dims):
        return list(value.batch_size)
    return None


def as_result(value: Any) -> Any:
    """verl's engines return metrics alone in a `TensorDict` with no batch dimension."""
    if tensordict_size(value, dimensions=0) is None or "metrics" not in value:
        return value
    entries = {key: value.get_non_tensor(key) for key in columns.children(value)}
    if isinstance(entries["metrics"], TensorDictBase):
        entries["metrics"] = entries["metrics"].to_dict()
    if any(isinstance(entry, torch.Tensor | TensorDictBase) for entry in entries.values()):
        return value
    return DataProto(meta_info=entries).to_tensordict()


def take_apart(value: Any, wanted: Iterable[Key] | None = None) -> Parts:
    """The parts of a batch, with all its columns or those of the `wanted` that it has."""
    is_tensordict = not isinstance(value, DataProto)
    data = DataProto.from_tensordict(value) if is_tensordict else value
    length = data._length()
    found: dict[Column, Any] = {}
    levels: dict[Path, Level] = {}
    if data.batch is not None:
        _flatten(data.batch, (), found, levels)
    found.update(data.non_tensor_batch.items())
    if wanted is not None:  # Before encoding, which may copy a column off its device.
        kept = Schema(found, levels).narrowed(wanted)
        found, levels = kept.forms, kept.levels
    encoded = {column: encode(values) for column, values in found.items()}
    schema = Schema({c: form_of(each) for c, each in encoded.items()}, levels, is_tensordict)
    fields = fields_of(data._settings(), data._metrics)
    real = data._row_mask
    row_mask = None if real is None or real.all() else real.numpy()
    return Parts(schema, length, encoded, fields, row_mask)


def decode(encoded: Mapping[Column, Encoded], borrow: bool = False) -> dict[Column, Any]:
    """The columns as tensors and arrays. With `borrow` they may lie in read-only memory."""
    decoded = {}
    shared: dict[bytes, torch.Tensor] = {}  # torch needs one offsets tensor for `a * b`.
    for column, each in encoded.items():
        if each[0] != "jagged":
            decoded[column] = wire.decode(each, borrow)
            continue
        _, values, offsets, axis = each
        if (key := bytes(offsets[3])) not in shared:
            shared[key] = wire.decode(offsets)
        flat = jagged.Flat(wire.decode(values, borrow), shared[key], axis)
        decoded[column] = jagged.build(flat, detached=True)
    return decoded


def put_together(
    schema: Schema,
    length: int,
    decoded: Mapping[Column, Any],
    fields: DataProto,
    row_mask: np.ndarray | None,
    info: ShardInfo | None = None,
    invocation: Invocation | None = None,
) -> Any:
    """The inverse of `take_apart`, from decoded columns. The batch takes over `fields`.

    On a worker, it is an argument of `invocation`, and with `info` a whole shard of its call.
    """
    tensors = {c: decoded[c] for c in schema.forms if isinstance(c, tuple)}
    arrays = {c: decoded[c] for c in schema.forms if isinstance(c, str)}
    batch = _nest(tensors, (), schema.levels, length) if schema.levels else None
    mask = None if row_mask is None or row_mask.all() else torch.from_numpy(row_mask.copy())
    data = DataProto._of(batch, arrays, fields._meta_info, fields._metrics, mask)
    if info is not None:
        data._shard = info
        data._group_filler()
    if invocation is not None:
        return invocation.given(data, schema.is_tensordict)
    return data.to_tensordict() if schema.is_tensordict else data


def fields_of(meta_info: dict[str, Any], metrics: Metrics) -> DataProto:
    """A batch with no columns, which takes these over as they are."""
    return DataProto._of(None, {}, meta_info, metrics, None)


def join_fields(parts: Mapping[int, DataProto]) -> DataProto:
    """`concat` of batches with no columns, by the numbers that errors give them."""
    return DataProto._concat(parts, joining.How())


def row_sums(column: Column, encoded: Encoded) -> np.ndarray:
    """The sum of each row. It raises unless the column holds finite numbers."""
    return shard.row_sums(wire.decode(encoded, borrow=True), key_of(column))


def sum_rows(batch: DataProto, key: Key) -> np.ndarray:
    """`row_sums`, of a batch's column."""
    return batch._row_sums(key)


def unused_value(batch: DataProto, key: Key) -> Any:
    """A value that the column can hold and no row has, or None if there is no such value."""
    return shard.unused_value(batch._column(key))


def unshared(value: Any) -> Any:
    """A copy with its own lists, dicts and sets, also inside a batch or a row.

    Tensors, and all other objects, stay shared.
    """
    return Copier(_unshared_batch)(value)


def row_groups(batch: DataProto, key: Key) -> list[np.ndarray]:
    """The positions of the rows that have each value of a column, in first-seen order."""
    numbered = batch.select().union(DataProto(None, {_POSITION: np.arange(len(batch))}))
    return [group.non_tensor_batch[_POSITION] for group in numbered.group_by(key).values()]


def record_as(rank: int) -> None:
    """Book the metrics that this process records to `rank`."""
    writer.rank = rank


def _unshared_batch(value: Any, copier: Copier) -> Any:
    if isinstance(value, Metrics):
        return value.copy()
    if isinstance(value, DataProto):
        data = value._shallow_copy()
        data.non_tensor_batch = copier(value.non_tensor_batch)
        data._meta_info = MetaInfo(copier(value._meta_info))
        data._set_mask(data._row_mask)
        return data
    if isinstance(value, DataProtoItem):
        item = DataProtoItem()
        vars(item).update(vars(value))
        item.batch, item.non_tensor_batch, item.meta_info, item.metrics = map(
            copier, value._fields()
        )
        return item
    if isinstance(value, NonTensorStack):
        return NonTensorStack(*map(copier, value.tensordicts), stack_dim=value.stack_dim)
    if isinstance(value, NonTensorData):
        return NonTensorData(copier(value.data), batch_size=value.batch_size)
    if isinstance(value, TensorDictBase):
        own = {name: copier(column) for name, column in columns.children(value).items()}
        return columns.assemble(own, value.batch_size, value.device, columns.names_of(value))
    return value


def _flatten(
    batch: TensorDictBase, path: Path, found: dict[Column, Any], levels: dict[Path, Level]
) -> None:
    levels[path] = Level(
        tuple(batch.batch_size[1:]), batch.device is not None, columns.names_of(batch)
    )
    for name, column in columns.children(batch).items():
        if isinstance(column, torch.Tensor) or not columns.children(column):
            found[*path, name] = column
        else:
            _flatten(column, (*path, name), found, levels)


def _nest(
    tensors: Mapping[Path, Any], path: Path, levels: Mapping[Path, Level], length: int
) -> TensorDictBase:
    children: dict[str, Any] = {}
    for column, values in tensors.items():
        name = column[len(path)]
        if len(column) == len(path) + 1:
            children[name] = values
        elif name not in children:
            below = {c: v for c, v in tensors.items() if c[len(path)] == name}
            children[name] = _nest(below, (*path, name), levels, length)
    row_shape, has_device, names = levels[path]
    return columns.assemble(children, (length, *row_shape), _CPU if has_device else None, names)
