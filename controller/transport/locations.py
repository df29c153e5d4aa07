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
Run = tuple[Block, int, int, tuple[Conversion, ...]]


class Locations:
    """The rows of `columns` are those of `runs`, end to end.

    A concat gives its parts in place of the runs. These are listed only when they are needed, since
    a chain of concats would otherwise copy all of them at each step.
    """

    __slots__ = ("_ends", "_lookup", "_runs", "columns", "marks")

    def __init__(self, columns: Iterable[Column], runs: list[Run] | tuple[Locations, ...]) -> None:
        self.columns, self._runs = tuple(columns), runs
        self.marks: dict[Column, object] = {}  # Copies of a column with the same mark are equal.
        self._ends: list[int] | None = None
        self._lookup: tuple[np.ndarray, ...] | None = None

    @property
    def runs(self) -> list[Run]:
        if isinstance(self._runs, tuple):
            runs: list[Run] = []
            pending = [self]  # No recursion: a chain may be of any length.
            while pending:
                if isinstance(found := pending.pop()._runs, tuple):
                    pending += reversed(found)
                else:
                    runs += found
            self._runs = runs
        return self._runs

    def of(self, columns: Iterable[Column]) -> Locations:
        """The same rows of these columns. What is found out about either holds for both."""
        other = Locations(columns, self._runs)
        other.marks = self.marks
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
        for block, start, stop, conversions in self.runs:
            is_padded = any(c == column and any(v for _, v in pads) for c, _, pads in conversions)
            if is_padded or (sums := block.row_sums(column)) is None:
                return None
            parts.append(sums[start:stop])
        return np.concatenate(parts) if parts else np.zeros(0, np.int64)

    def _run_ends(self) -> list[int]:
        if self._ends is None:
            self._ends = list(itertools.accumulate([run[2] - run[1] for run in self.runs]))
        return self._ends

    def _between(self, start: int, stop: int) -> list[Run]:
        ends, whole, runs = self._run_ends(), self.runs, []
        for index in range(bisect.bisect_right(ends, start), bisect.bisect_left(ends, stop) + 1):
            block, first, last, conversions = whole[index]
            shift = last - ends[index]
            runs.append((block, max(first, start + shift), min(last, stop + shift), conversions))
        return runs

    def _at(self, positions: np.ndarray) -> list[Run]:
        if self._lookup is None:
            ends, numbers = np.array(self._run_ends()), dict[Any, int]()
            sources = [numbers.setdefault((run[0], run[3]), len(numbers)) for run in self.runs]
            self._lookup = ends, np.array([run[2] for run in self.runs]) - ends, np.array(sources)
        ends, shifts, source_of = self._lookup
        run_of = np.searchsorted(ends, positions, side="right")
        rows = positions + shifts[run_of]
        goes_on = (np.diff(source_of[run_of]) == 0) & (np.diff(rows) == 1)
        firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
        starts, lengths = rows[firsts], np.diff(firsts, append=len(rows))
        found = zip(run_of[firsts].tolist(), starts.tolist(), (starts + lengths).tolist())
        runs = self.runs
        return [(runs[run][0], start, stop, runs[run][3]) for run, start, stop in found]


def side_by_side(ours: Sequence[Locations], theirs: Sequence[Locations]) -> list[Locations]:
    """For a union. A column that lies in two places keeps both, until a read has compared them."""
    joined = list(ours)
    for added in theirs:
        same = next((n for n, known in enumerate(joined) if known.runs == added.runs), None)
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
                each.marks[column] = first[column].marks.setdefault(column, object())


def end_to_end(parts: Sequence[Sequence[Locations]], columns: Iterable[Column]) -> list[Locations]:
    """For a concat. Columns stay together if they lie together in every part."""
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
        marks = {column: each.marks.get(column) for column in each.columns}
        if columns := [column for column, mark in marks.items() if mark not in seen]:
            kept.append(each.of(columns))
        seen.update(filter(None, marks.values()))
    return kept
