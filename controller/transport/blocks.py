"""A block: the rows that one worker returned, or that the driver was given, as one object."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from controller.transport.packet import Packed, pack, size_of, unpack
from controller.transport.store import Lendable, Store, StoredObject
from dataproto import DataProtoError, transit
from dataproto.transit import Column, Encoded, Key, Schema

Columns = dict[Column, Encoded]
Ranges = Sequence[tuple[int, int]]  # of rows: each a start and a stop

_BUNDLE_ROWS = 64  # Objects are pickled in bundles, so that reading a row unpickles few others.
_CUTS_KEPT = 1024


@dataclass(eq=False)
class Block(Lendable):
    """Its columns are `held` in the driver's memory, or `stored`."""

    length: int
    sizes: dict[Column, int]  # in bytes
    held: Columns | None = None
    stored: StoredObject | None = None
    sums: dict[Column, np.ndarray] = field(default_factory=dict)  # of each row
    _cuts: dict[tuple[Ranges, Column], StoredObject] = field(default_factory=dict)

    @classmethod
    def holding(cls, length: int, columns: Columns) -> Block:
        return cls(length, {c: transit.size_of(each) for c, each in columns.items()}, columns)

    def put(self, store: Store) -> None:
        """Store what is held."""
        assert self.held is not None
        packed, self.sizes = pack_block(self.held)
        self.stored = StoredObject.put(store, packed)

    def open(self, columns: Sequence[Column], ranges: Ranges) -> Columns:
        """Some columns, on the driver. Only the rows in `ranges` are sure to be there."""
        if self.held is not None:
            return self.held
        assert self.stored is not None
        return open_block(self.stored.get(), columns, ranges)

    def row_sums(self, column: Column) -> np.ndarray | None:
        """The sum of each row, or None if the driver would have to fetch the rows for that."""
        is_small = self.stored is not None and isinstance(self.stored.handle, bytes)
        if column not in self.sums and (self.held is not None or is_small):
            rows = self.open([column], [(0, self.length)])[column]
            self.sums[column] = transit.row_sums(column, rows)
        return self.sums.get(column)

    def cut_on_its_node(self, columns: Sequence[Column], ranges: Ranges) -> list[StoredObject]:
        """Objects that hold just these rows and columns, made on the block's own node.

        They are kept, so that for later calls with the same plan no row crosses a link again.
        """
        whole, ranges = self.stored, tuple(ranges)
        assert whole is not None
        cuts = self._cuts if len(self._cuts) < _CUTS_KEPT else {}
        if new := [column for column in columns if (ranges, column) not in cuts]:
            cut = functools.partial(_cut_packed, columns=new, ranges=ranges)
            part = replace(whole, handle=whole.store.derive(whole.handle, whole.node, cut))
            cuts.update({(ranges, column): part for column in new})
        self._cuts = cuts
        return list(dict.fromkeys(cuts[ranges, column] for column in columns))


def pack_block(columns: Columns) -> tuple[Packed, dict[Column, int]]:
    """The block, and each column's size. Objects are packed apart, and unpickled only if read."""
    packed, sizes, is_plain = {}, {}, True
    for column, encoded in columns.items():
        if transit.is_flat(encoded):
            packed[column], sizes[column] = encoded, transit.size_of(encoded)
            continue
        if encoded[0] == "objects":
            _, shape, cells = encoded
            step = _BUNDLE_ROWS * math.prod(shape[1:]) or 1
            bundles = [pack(cells[start : start + step]) for start in range(0, len(cells), step)]
            packed[column] = "bundles", shape, bundles
        else:
            bundles = [pack(encoded)]
            packed[column] = "packed", bundles[0]
        sizes[column] = sum(map(size_of, bundles))
        is_plain &= all(isinstance(bundle, bytes) for bundle in bundles)
    return pack(packed, is_plain=is_plain), sizes


def open_block(packed: Packed, columns: Iterable[Column], ranges: Ranges) -> Columns:
    """Those of `columns` that the block has. Objects outside `ranges` may be left as None."""
    found, opened = unpack(packed, borrow=True), {}
    for column in columns:
        match found.get(column):
            case "bundles", shape, bundles:
                opened[column] = "objects", shape, _unbundled(shape, bundles, ranges)
            case "packed", whole:
                opened[column] = unpack(whole)
            case tuple() as flat:
                opened[column] = flat
    return opened


def cut(opened: Columns, columns: Iterable[Column], ranges: Ranges) -> Columns:
    spans = [(0, start, stop) for start, stop in ranges]
    return {column: transit.gather(column, [opened[column]], spans) for column in columns}


def sums_of(
    schema: Schema, columns: Mapping[Column, Encoded], keys: Iterable[Key]
) -> dict[Column, np.ndarray]:
    """The row sums of those of the named columns that are there, and hold numbers."""
    sums = {}
    for column in map(schema.column, keys):
        if column is not None and column in columns:
            with contextlib.suppress(DataProtoError):  # A call that needs these sums will say so.
                sums[column] = transit.row_sums(column, columns[column])
    return sums


def _cut_packed(packed: Packed, columns: Sequence[Column], ranges: Ranges) -> Packed:
    return pack_block(cut(open_block(packed, columns, ranges), columns, ranges))[0]


def _unbundled(shape: tuple[int, ...], bundles: list[Packed], ranges: Ranges) -> list[object]:
    if len(bundles) <= 1:
        return unpack(bundles[0]) if bundles else []
    cells: list[object] = [None] * math.prod(shape)
    step = _BUNDLE_ROWS * math.prod(shape[1:])
    needed = {n for a, b in ranges for n in range(a // _BUNDLE_ROWS, (b - 1) // _BUNDLE_ROWS + 1)}
    for number in needed:
        cells[number * step : (number + 1) * step] = unpack(bundles[number])
    return cells
