"""`StoredBatch`: a batch as the driver knows it, with the container's operations but no rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from controller.transport import blocks, sums
from controller.transport.blocks import Block
from controller.transport.fields import Fields
from controller.transport.locations import Locations, end_to_end, mark_equal, side_by_side
from controller.transport.reads import MAPPED_BYTES, ReadPlanner, decoded, gathered
from controller.transport.store import Store, StoredObject, get_all, unpickling
from dataproto import DataProto, DataProtoError, Metrics, transit
from dataproto.transit import Key, Rows, Schema


@dataclass(eq=False, slots=True)
class StoredBatch:
    """Each operation returns a new one, and does what the `DataProto` method of its name does."""

    schema: Schema
    length: int
    locations: Sequence[Locations]
    fields: Fields
    row_mask: np.ndarray | None = None

    @classmethod
    def of(cls, batch: Any, wanted: Iterable[Key] | None = None) -> StoredBatch:
        """A user's batch, or its `wanted` columns. It shares their memory until `snapshot`."""
        schema, length, columns, fields, row_mask = transit.take_apart(batch, wanted)
        groups = [columns]
        # Workers map a large block in place of copying it, which works only if it has no objects.
        if sum(map(transit.size_of, columns.values())) > MAPPED_BYTES:
            flat = {c: each for c, each in columns.items() if transit.is_flat(each)}
            groups = [flat, {c: each for c, each in columns.items() if c not in flat}]
        held = [Block.holding(length, group) for group in groups if group]
        return cls.in_blocks(schema, length, held, Fields(fields.select(), {}), row_mask)

    @classmethod
    def in_blocks(
        cls,
        schema: Schema,
        length: int,
        side_by_side: Iterable[Block],
        fields: Fields,
        row_mask: np.ndarray | None,
    ) -> StoredBatch:
        found = [Locations(b.sizes, [(b, 0, length, ())] if length else []) for b in side_by_side]
        return cls(schema, length, found, fields, row_mask)

    @classmethod
    def concat(cls, parts: Mapping[int, StoredBatch], pad_values: Mapping[Key, Any]) -> StoredBatch:
        """The keys of `parts` are the numbers by which errors name them."""
        fields = Fields.concat({number: part.fields for number, part in parts.items()})
        with_columns = {number: part for number, part in parts.items() if part.has_columns}
        if not with_columns:
            longest = max(parts.values(), key=lambda part: part.length, default=None)
            schema = Schema({}, {}) if longest is None else longest.schema
            return cls(schema, sum(part.length for part in parts.values()), [], fields)
        full = {number: part for number, part in with_columns.items() if part.length}
        if not full:
            fullest = max(with_columns.values(), key=lambda part: part.schema.dimensions())
            return replace(fullest, fields=fields)
        schema = transit.joined_schema({n: part.schema for n, part in full.items()}, pad_values)
        converted = [part._converted(schema, pad_values) for part in full.values()]
        row_mask = None
        if any(part.row_mask is not None for part in full.values()):
            row_mask = np.concatenate([part.real_rows() for part in full.values()])
        length = sum(part.length for part in full.values())
        return cls(schema, length, end_to_end(converted, schema.forms), fields, row_mask)

    @property
    def has_columns(self) -> bool:
        return bool(self.schema.forms)

    def real_rows(self) -> np.ndarray:
        return np.ones(self.length, bool) if self.row_mask is None else self.row_mask

    def blocks(self) -> Iterator[Block]:
        return iter({segment[0]: None for each in self.locations for segment in each.segments})

    def take(self, rows: Rows, real: int | None = None) -> StoredBatch:
        """Some rows, of which those after the first `real` are filler."""
        length = transit.count(rows)
        row_mask = None if self.row_mask is None else self.row_mask[rows]
        if real is not None and real < length:
            row_mask = (np.arange(length) < real) & (True if row_mask is None else row_mask)
        locations = [each.take(rows) for each in self.locations]
        return StoredBatch(self.schema, length, locations, self.fields, row_mask)

    def select(
        self,
        tensors: Iterable[Key] | None,
        arrays: Iterable[str] | None,
        settings: Iterable[str] | None = None,
    ) -> StoredBatch:
        return self._with(self.schema.select(tensors, arrays), self.fields.select(settings))

    def narrowed(self, keys: Iterable[Key]) -> StoredBatch:
        """Those of the named columns that it has."""
        return self._with(self.schema.narrowed(keys), self.fields)

    def rows_alone(self) -> StoredBatch:
        """Its columns, as a `DataProto` with no other field."""
        schema = self.schema._replace(is_tensordict=False)
        return StoredBatch(schema, self.length, self.locations, Fields(DataProto(), {}))

    def without_metrics(self) -> StoredBatch:
        return replace(self, fields=self.fields.without_metrics())

    def union(self, other: StoredBatch) -> StoredBatch:
        if self.has_columns and other.has_columns and self.length != other.length:
            raise DataProtoError(f"Cannot union batches of {self.length} and {other.length} rows.")
        length = other.length if other.has_columns else self.length
        masks = [b.row_mask for b in (self, other) if b.row_mask is not None and b.length == length]
        return StoredBatch(
            self.schema.union(other.schema),
            length,
            side_by_side(self.locations, other.locations),
            self.fields.union(other.fields),
            masks[0] & masks[-1] if masks else None,
        )

    def snapshot(self, store: Store) -> StoredBatch:
        """The batch with nothing left in the caller's memory, for a call that is sent later."""
        for block in self.blocks():
            if block.held is not None:
                block.sums |= blocks.sums_of(self.schema, block.held, sums.wanted)
                block.put(store)
                block.held = None
        row_mask = None if self.row_mask is None else self.row_mask.copy()
        return replace(self, fields=self.fields.snapshot(), row_mask=row_mask)

    def row_sums(self, key: Key) -> np.ndarray | None:
        """The sum of each row of a column, or None if its rows would have to be fetched."""
        if (column := self.schema.column(key)) is None:
            raise DataProtoError(f"{key!r} is a group of columns. Name one of them.")
        return next(each for each in self.locations if column in each.columns).row_sums(column)

    def metrics(self) -> Metrics:
        return self.fields.batch.metrics

    def fetch(self) -> Any:
        """The batch itself, on the driver."""
        planner = ReadPlanner()
        reads = [planner.read(each) for each in self.locations if each.segments]
        stored = [each for each in planner.objects if isinstance(each, StoredObject)]
        arrived = iter(get_all(stored))
        objects = [next(arrived) if isinstance(o, StoredObject) else o for o in planner.objects]
        with unpickling(stored):
            columns = decoded(self.schema, [gathered(read, objects) for read in reads], False)
        for column, values in columns.items():
            if isinstance(column, str):  # A future's `repeat` reads one object for several rows.
                transit.separate_repeats(values)
        for block in self.blocks():  # A worker may have written to it meanwhile.
            block.check()
        self.mark_read()
        fields = self.fields.fetch()
        return transit.put_together(self.schema, self.length, columns, fields, self.row_mask)

    def mark_read(self) -> None:
        """Note that every row has been read. So any column that a union holds twice is equal."""
        mark_equal(self.locations)

    def _with(self, schema: Schema, fields: Fields) -> StoredBatch:
        kept = [([c for c in each.columns if c in schema.forms], each) for each in self.locations]
        locations = [each.of(columns) for columns, each in kept if columns]
        length = self.length if schema.forms or schema.levels else 0
        return StoredBatch(schema, length, locations, fields, self.row_mask if length else None)

    def _converted(self, schema: Schema, pad_values: Mapping[Key, Any]) -> Sequence[Locations]:
        """Its locations, with a note of how a concat with this `schema` changes its columns."""
        if self.schema.forms == schema.forms:
            return self.locations
        added = tuple(
            (
                column,
                form,
                tuple((k, v) for k, v in pad_values.items() if k == transit.key_of(column)),
            )
            for column, form in schema.forms.items()
            if self.schema.forms[column] != form
        )
        return [
            Locations(
                each.columns, [(*segment[:3], segment[3] + added) for segment in each.segments]
            )
            for each in self.locations
        ]
