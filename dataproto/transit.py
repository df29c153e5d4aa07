"""All that `controller` uses of this package beyond its public names. Users need none of it.

This is also the edge at which other spellings of a batch end. `take_apart` accepts a bare
`TensorDict` and verl's `meta_info["metrics"]`, and `put_together` gives them back, so the
controller sees only columns, settings and `Metrics`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase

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
from dataproto.meta import adopt_metrics
from dataproto.metrics.entries import Layer, recording_as, writer
from dataproto.metrics.record import Metrics
from dataproto.metrics.transport import Exported as ExportedMetrics
from dataproto.metrics.transport import export as export_metrics
from dataproto.metrics.transport import restore as restore_metrics
from dataproto.packing import ShardCosts
from dataproto.schema import Level, Path, Schema, joined_schema, unequal_in_union
from dataproto.shard import ShardInfo
from dataproto.shard import row_sums as sum_rows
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
    "fields_of", "join_fields", "ShardCosts", "ShardInfo",
    # Which rows and columns
    "Key", "Rows", "count", "even_slices", "positions", "resolve", "row_groups", "row_sums",
    "sum_rows", "Column", "Form", "Schema", "joined_schema", "key_of", "unequal_in_union",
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
    fields = fields_of(adopt_metrics(data.meta_info), data._metrics)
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
) -> Any:
    """The inverse of `take_apart`, from decoded columns. The batch takes over `fields`."""
    tensors = {c: decoded[c] for c in schema.forms if isinstance(c, tuple)}
    arrays = {c: decoded[c] for c in schema.forms if isinstance(c, str)}
    batch = _nest(tensors, (), schema.levels, length) if schema.levels else None
    mask = None if row_mask is None or row_mask.all() else torch.from_numpy(row_mask.copy())
    data = DataProto._of(batch, arrays, fields.meta_info, fields._metrics, mask)
    if info is not None:
        shard.attach(data, info)
    return data.to_tensordict() if schema.is_tensordict else data


def fields_of(meta_info: dict[str, Any], metrics: Metrics) -> DataProto:
    """A batch with no columns, which takes these over as they are."""
    return DataProto._of(None, {}, meta_info, metrics, None)


def join_fields(parts: Mapping[int, DataProto]) -> DataProto:
    """`concat` of batches with no columns, by the numbers that errors give them."""
    return DataProto._concat(parts, joining.How())


def row_sums(column: Column, encoded: Encoded) -> np.ndarray:
    """The sum of each row. It raises unless the column holds finite numbers."""
    key, values = key_of(column), wire.decode(encoded, borrow=True)
    alone = (
        DataProto(None, {column: values}) if isinstance(column, str) else DataProto({key: values})
    )
    return sum_rows(alone, key)


def row_groups(batch: DataProto, key: Key) -> list[np.ndarray]:
    """The positions of the rows that have each value of a column, in first-seen order."""
    numbered = batch.select().union(DataProto(None, {_POSITION: np.arange(len(batch))}))
    return [group.non_tensor_batch[_POSITION] for group in numbered.group_by(key).values()]


def record_as(rank: int) -> None:
    """Book the metrics that this process records to `rank`."""
    writer.rank = rank


def _flatten(
    batch: TensorDictBase, path: Path, found: dict[Column, Any], levels: dict[Path, Level]
) -> None:
    levels[path] = Level(tuple(batch.batch_size[1:]), batch.device is not None)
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
    row_shape, has_device = levels[path]
    return columns.assemble(children, (length, *row_shape), _CPU if has_device else None)
