"""Reading rows from blocks: the driver works out what a process needs, which then gathers it."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from controller.transport.blocks import Block, Columns, Ranges, cut, open_block
from controller.transport.locations import Conversion, Locations
from controller.transport.packet import Packed
from controller.transport.store import Node, Store, StoredObject
from dataproto import transit
from dataproto.transit import Column, Schema, Span

MAPPED_BYTES = 1 << 20  # A share this large is cheaper to map from one object than to store apart.
_NEARLY_ALL = 0.9  # of a block's bytes: cutting off the rest would save too little
_TINY_BYTES = 4 << 10  # A block this small costs less to send whole than to cut.


class Read(NamedTuple):
    """How to gather some columns. A span names one of `parts`, and a range of its rows."""

    columns: tuple[Column, ...]
    parts: list[tuple[list[int], tuple[Conversion, ...]]]  # each block's objects, by number
    spans: list[Span]
    # The serial numbers of the stored objects, by which `LastGathered` knows the same read again.
    # None if the rows need no copy, or if some are not in the store.
    origin: tuple[int, ...] | None


class ReadPlanner:
    """Lists the objects that one process must be given. Reads refer to them by number.

    The reader is on one of `nodes`, and uses `store`; with no store, it is the driver itself.
    """

    def __init__(self, store: Store | None = None, nodes: Set[Node] = frozenset()) -> None:
        self.objects: list[StoredObject | Columns] = []
        self._store, self._nodes = store, nodes

    def add(self, source: StoredObject | Columns) -> int:
        self.objects.append(source)
        return len(self.objects) - 1

    def read(self, locations: Locations) -> Read:
        wanted: dict[tuple[Block, tuple[Conversion, ...]], list[tuple[int, int]]] = {}
        for block, start, stop, conversions in locations.segments:
            wanted.setdefault((block, conversions), []).append((start, stop))
        parts: list[tuple[list[int], tuple[Conversion, ...]]] = []
        found, used = {}, list[StoredObject | Columns]()
        for (block, conversions), ranges in wanted.items():
            block.check()
            sources, kept = self._sources(block, locations.columns, ranges)
            found[block, conversions] = len(parts), None if kept is None else _Renumbering(kept)
            used += sources
            parts.append(([self.add(source) for source in sources], conversions))
        spans = []
        for block, start, stop, conversions in locations.segments:
            part, renumbering = found[block, conversions]
            rows = (start, stop) if renumbering is None else renumbering.of(start, stop)
            spans.append((part, *rows))
        is_copied = len(spans) > 1 and not any(conversions for _, conversions in parts)
        serials = tuple([each.serial for each in used if isinstance(each, StoredObject)])
        origin = serials if is_copied and len(serials) == len(used) else None
        return Read(locations.columns, parts, spans, origin)

    def _sources(
        self, block: Block, columns: Sequence[Column], ranges: Ranges
    ) -> tuple[Sequence[StoredObject | Columns], Ranges | None]:
        """The objects to read these rows from, and which of the block's rows those hold.

        That is None for the whole block, which is used if it is near or nearly all needed.
        """
        store, kept = self._store, _merged(ranges)
        share = sum([stop - start for start, stop in kept]) / block.length
        size, total = sum([block.sizes[c] for c in columns]), sum(block.sizes.values())
        is_nearly_all = share == 1 and size >= _NEARLY_ALL * total

        if block.held is not None:
            if store is None:
                return [block.held], None
            is_flat = all(map(transit.is_flat, block.held.values()))
            if not (is_flat and share * size > MAPPED_BYTES and self._nodes <= {store.node}):
                return [cut(block.held, columns, kept)], kept
            if block.stored is None or block.stored.store is not store:
                block.put(store)

        stored = block.stored
        assert stored is not None
        is_inline = isinstance(stored.handle, bytes)
        if store is None:
            is_near = is_inline or stored.node == stored.store.node
        elif is_inline and (is_nearly_all or total < _TINY_BYTES):
            is_near = True
        elif is_inline or stored.store is not store:
            return [cut(block.open(columns, kept), columns, kept)], kept
        else:
            is_near = self._nodes <= {stored.node}
        # On its own node an object is mapped, so what is not read costs nothing.
        if is_near or is_nearly_all:
            return [stored], None
        return block.cut_on_its_node(columns, kept), kept


def gathered(read: Read, objects: Sequence[Packed | Columns]) -> Columns:
    """The read's columns. Rows are copied once, or not at all if they already lie in order."""
    ranges: list[list[tuple[int, int]]] = [[] for _ in read.parts]
    for part, start, stop in read.spans:
        ranges[part].append((start, stop))
    parts = []
    for (holders, _), wanted in zip(read.parts, ranges):
        opened: Columns = {}
        for holder in map(objects.__getitem__, holders):
            opened |= (
                holder if isinstance(holder, dict) else open_block(holder, read.columns, wanted)
            )
        parts.append(opened)
    return {column: _gathered_column(read, column, parts, ranges) for column in read.columns}


class LastGathered:
    """The rows that a worker gathered for its last call, if that only read them (`copy=False`).

    A step's forward passes and updates read one balanced shard again and again, so it is copied
    once. The next message that does not read it frees it.
    """

    def __init__(self) -> None:
        self._kept: dict[Any, Columns] = {}

    def keep_only(self, reads: Iterable[Read]) -> None:
        if self._kept:
            self._kept = {key: self._kept[key] for key in map(_key, reads) if key in self._kept}

    def gathered(self, read: Read, objects: Sequence[Packed]) -> Columns:
        if read.origin is None:
            return gathered(read, objects)
        kept = self._kept.setdefault(_key(read), {})
        missing = tuple(column for column in read.columns if column not in kept)
        fresh = gathered(read._replace(columns=missing), objects) if missing else {}
        kept |= {column: each for column, each in fresh.items() if transit.is_flat(each)}
        return {column: fresh.get(column) or kept[column] for column in read.columns}


def decoded(schema: Schema, reads: Sequence[Columns], borrow: bool) -> dict[Column, Any]:
    """The columns of one batch. One that was read from two places must be the same in both."""
    columns: dict[Column, transit.Encoded] = {}
    for read in reads:
        for column in read.keys() & columns.keys():
            ours, theirs = (
                transit.decode({column: each[column]}, True) for each in (columns, read)
            )
            if not transit.equal(ours, theirs):
                raise transit.unequal_in_union(column)
        columns = read | columns
    return transit.decode(columns if reads else _no_rows(schema.forms), borrow)


def _gathered_column(
    read: Read, column: Column, parts: Sequence[Columns], ranges: Sequence[Ranges]
) -> transit.Encoded:
    """A part is cut before it is converted, so that reading one row does not pad a whole block."""
    sources, renumberings = [part[column] for part in parts], {}
    for number, (_, conversions) in enumerate(read.parts):
        if steps := [(form, dict(pads)) for name, form, pads in conversions if name == column]:
            kept = _merged(ranges[number])
            rows = cut(parts[number], [column], kept)[column]
            for form, pad_values in steps:
                rows = transit.converted(column, rows, form, pad_values)
            sources[number], renumberings[number] = rows, _Renumbering(kept)
    spans = read.spans
    if renumberings:
        spans = [
            (n, *renumberings[n].of(a, b)) if n in renumberings else (n, a, b) for n, a, b in spans
        ]
    return transit.gather(column, sources, spans)


def _key(read: Read) -> Any:
    return read.origin, tuple(read.spans)


def _no_rows(forms: Mapping[Column, transit.Form]) -> Columns:
    return {column: transit.with_no_rows(form) for column, form in forms.items()}


def _merged(ranges: Ranges) -> Ranges:
    """The same rows, each once and in order."""
    if len(ranges) == 1:
        return ranges
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return merged


class _Renumbering:
    """Where a block's rows are in a cut of it."""

    def __init__(self, kept: Ranges) -> None:
        self._starts = [start for start, _ in kept]
        self._firsts = [0, *itertools.accumulate([stop - start for start, stop in kept])]

    def of(self, start: int, stop: int) -> tuple[int, int]:
        index = bisect.bisect_right(self._starts, start) - 1
        shift = self._firsts[index] - self._starts[index]
        return start + shift, stop + shift
