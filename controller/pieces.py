"""The rows of a batch in transit: packed as pieces, and read back from any number of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from controller.packet import Packed, pack, unpack
from dataproto import DataProto, Metrics, columns, wire
from dataproto.columns import Key, Rows
from dataproto.joining import How


class Keys(NamedTuple):
    """The names of some columns; a nested tensor column's is its whole path."""

    tensors: Collection[Key]
    arrays: Collection[str]

    @classmethod
    def of(cls, batch: DataProto) -> "Keys":
        return cls([key for key, _ in columns.leaves(batch.batch)], list(batch.non_tensor_batch))


class Read(NamedTuple):
    """Some rows of some columns. `parts` has, by the number that errors give it, (piece, rows)."""

    parts: Mapping[int, tuple[int, Rows | None]]
    order: np.ndarray | None = None
    keys: Keys | None = None


def pack_rows(batch: DataProto) -> Packed:
    """The columns of a checked batch. Objects are packed apart, to be unpickled only if read."""
    arrays = {}
    for name, array in batch.non_tensor_batch.items():
        plain = type(array) is np.ndarray and array.dtype.kind not in "OV"
        arrays[name] = wire.encode(array) if plain else pack(array)
    tensors = None if batch.batch is None else wire.encode(batch.batch)
    return pack((tensors, arrays))


def read_rows(reads: Sequence[Read], pieces: Sequence[Packed], borrow: bool = False) -> DataProto:
    """The reads, side by side. Rows are copied once, or with `borrow` maybe not at all."""
    batch = _read(reads[0], pieces, borrow)
    for read in reads[1:]:
        batch.union(_read(read, pieces, borrow))
    return batch


def row_mask_of(batch: DataProto) -> np.ndarray | None:
    """None unless some row is filler. It travels with the head, as it belongs to no one column."""
    return None if batch._row_mask is None or batch._row_mask.all() else batch._row_mask.numpy()


def set_row_mask(batch: DataProto, mask: np.ndarray | None) -> None:
    batch._row_mask = None if mask is None or mask.all() else torch.from_numpy(mask.copy())


def unshare_objects(batch: DataProto) -> None:
    """Give each row its own objects, which `repeat` and padding leave shared.

    Otherwise a change to one row would reach just those copies that are in the same shard.
    """
    for array in batch.non_tensor_batch.values():
        if array.dtype == object and not set(map(type, array.flat)) <= wire.ATOMS:
            seen = set()
            for index, value in enumerate(array.flat):
                if id(value) in seen and type(value) not in wire.ATOMS:
                    array[np.unravel_index(index, array.shape)] = unpack(pack(value))
                seen.add(id(value))


def _read(read: Read, pieces: Sequence[Packed], borrow: bool) -> DataProto:
    if len(read.parts) == 1 and read.order is None:
        ((piece, rows),) = read.parts.values()
        if rows is None:
            return _open(pieces[piece], read.keys, borrow)
        if borrow:
            return _open(pieces[piece], read.keys, borrow)._take(rows)
    parts = {}
    for number, (piece, rows) in read.parts.items():
        whole = _open(pieces[piece], read.keys, borrow=True)
        parts[number] = whole if rows is None else whole._take(rows)
    return DataProto._concat(parts, How(order=read.order, one_thread=True))


def _open(piece: Packed, keys: Keys | None, borrow: bool) -> DataProto:
    tensors, arrays = unpack(piece, borrow=True)
    if keys is not None:
        tensors = _only(tensors, keys.tensors, ()) if keys.tensors and tensors else None
        arrays = {name: arrays[name] for name in keys.arrays if name in arrays}
    decoded = {
        name: wire.decode(array, borrow) if isinstance(array, tuple) else unpack(array)
        for name, array in arrays.items()
    }
    batch = None if tensors is None else wire.decode(tensors, borrow)
    return DataProto._of(batch, decoded, {}, Metrics(), None)


def _only(encoded: Any, keys: Collection[Key], path: tuple[str, ...]) -> Any:
    tag, below, *rest = encoded
    kept = {}
    for name, column in below.items():
        if column[0] != tag:
            if ((*path, name) if path else name) in keys:
                kept[name] = column
        elif (nested := _only(column, keys, (*path, name)))[1]:
            kept[name] = nested
    return tag, kept, *rest
