"""Where each row of some columns lies. Choosing rows changes this map, and moves no data."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from controller.transport.blocks import Block
from dataproto import transit
from dataproto.transit import Column, Form, Key, Rows

# What a `concat` does to a block's column: the form that it gets, and the `pad_values` for it.
Conversion = tuple[Column, Form, tuple[tuple[Key, Any], ...]]
# The rows `start:stop` of a block, and the conversions to apply when they are read.
Segment = tuple[Block, int, int, tuple[Conversion, ...]]


class Locations:
    """The rows of `columns` are those of `segments`, end to end.

    After a concat it holds the parts' `Locations`, and lists their segments on first use. Otherwise
    a chain of concats would copy all the segments at each step.
    """

    __slots__ = ("_ends", "_lookup", "_segments", "columns", "tokens")

    def __init__(
        self, columns: Iterable[Column], segments: list[Segment] | tuple[Locations, ...]
    ) -> None:
        self.columns, self._segments = tuple(columns), segments
        # A union may hold a column twice. Copies that a read has found equal get the same token.
        self.tokens: dict[Column, object] = {}
        self._ends: list[int] | None = None
        self._lookup: tuple[np.ndarray, ...] | None = None

    @property
    def segments(self) -> list[Segment]:
        if isinstance(self._segments, tuple):
            segments: list[Segment] = []
            pending = [self]  # No recursion: a chain may be of any length.
            while pending:
                if isinstance(found := pending.pop()._segments, tuple):
                    pending += reversed(found)
                else:
                    segments += found
            self._segments = segments
        return self._segments

    def of(self, columns: Iterable[Column]) -> Locations:
        """The same rows of these columns. The two share their `tokens`."""
        other = Locations(columns, self._segments)
        other.tokens = self.tokens
        return other

    def take(self, rows: Rows) -> Locations:
        if not transit.count(rows):
            return Locations(self.columns, [])
        if isinstance(rows, slice) and rows.step == 1:
            return Locations(self.columns, self._between(rows.start, rows.stop))
        return Locations(self.columns, self._at(transit.positions(rows)))

    def row_sums(self, column: Column) -> np.ndarray | None:
        """The sum of each row, or None unless all are known without fetching a row."""
        parts = []
        for block, start, stop, conversions in self.segments:
            is_padded = any(c == column and any(v for _, v in pads) for c, _, pads in conversions)
            if is_padded or (sums := block.row_sums(column)) is None:
                return None
            parts.append(sums[start:stop])
        return np.concatenate(parts) if parts else np.zeros(0, np.int64)

    def _segment_ends(self) -> list[int]:
        if self._ends is None:
            self._ends = list(itertools.accumulate([b - a for _, a, b, _ in self.segments]))
        return self._ends

    def _between(self, start: int, stop: int) -> list[Segment]:
        ends, whole, segments = self._segment_ends(), self.segments, []
        for index in range(bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop) + 1):
            block, first, last, conversions = whole[index]
            shift = last - ends[index]
            segments.append(
                (block, max(first, start + shift), min(last, stop + shift), conversions)
            )
        return segments

    def _at(self, positions: np.ndarray) -> list[Segment]:
        whole = self.segments
        if self._lookup is None:
            ends, numbers = np.array(self._segment_ends()), dict[Any, int]()
            sources = [numbers.setdefault((each[0], each[3]), len(numbers)) for each in whole]
            self._lookup = ends, np.array([each[2] for each in whole]) - ends, np.array(sources)
        ends, shifts, source_of = self._lookup
        segment_of = np.searchsorted(ends, positions, side="right")
        rows = positions + shifts[segment_of]
        goes_on = (np.diff(source_of[segment_of]) == 0) & (np.diff(rows) == 1)
        firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
        starts, lengths = rows[firsts], np.diff(firsts, append=len(rows))
        found = zip(segment_of[firsts].tolist(), starts.tolist(), (starts + lengths).tolist())
        return [(whole[at][0], start, stop, whole[at][3]) for at, start, stop in found]


def side_by_side(ours: Sequence[Locations], theirs: Sequence[Locations]) -> list[Locations]:
    """For a union. A column that both sides have is kept twice, until a read compares the two."""
    joined = list(ours)
    for added in theirs:
        same = next((n for n, known in enumerate(joined) if known.segments == added.segments), None)
        if same is None:
            joined.append(added)
        else:
            joined[same] = joined[same].of(dict.fromkeys(joined[same].columns + added.columns))
    return _without_equal_copies(joined)


def mark_equal(locations: Sequence[Locations]) -> None:
    """Note that all copies of each column have been compared, so that a union can drop some."""
    first: dict[Column, Locations] = {}
    for each in locations:
        for column in each.columns:
            if first.setdefault(column, each) is not each:
                each.tokens[column] = first[column].tokens.setdefault(column, object())


def end_to_end(parts: Sequence[Sequence[Locations]], columns: Iterable[Column]) -> list[Locations]:
    """For a concat. Columns share one `Locations` if they share one in every part."""
    together: dict[tuple[Locations, ...], list[Column]] = {}
    if all(len(part) == 1 for part in parts):
        together[tuple(part[0] for part in parts)] = list(columns)
    else:
        for column in columns:
            holders = [[each for each in part if column in each.columns] for part in parts]
            for copy in range(max(map(len, holders))):
                chosen = tuple(each[min(copy, len(each) - 1)] for each in holders)
                together.setdefault(chosen, []).append(column)
    return [Locations(names, chosen) for chosen, names in together.items()]


def _without_equal_copies(locations: Sequence[Locations]) -> list[Locations]:
    kept, seen = [], set[object]()
    for each in locations:
        tokens = {column: each.tokens.get(column) for column in each.columns}
        if columns := [column for column, token in tokens.items() if token not in seen]:
            kept.append(each.of(columns))
        seen.update(filter(None, tokens.values()))
    return kept
