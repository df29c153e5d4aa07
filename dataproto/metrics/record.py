"""`Metrics`, the field of a batch that measurements are recorded in, and `reduce_metrics`."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dataproto.errors import DataProtoError, MissingKeyError
from dataproto.metrics import entries, kinds
from dataproto.metrics.device import OnDevice
from dataproto.metrics.entries import Entry, Layer, Table, rank_override, writer
from dataproto.metrics.measure import check_summable, measure, operand
from dataproto.metrics.series import Series

MetricsLike = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_MAX_LAYERS = 32


class Summary(NamedTuple):
    """One key, reduced, and what stands behind the number."""

    value: float | None  # None if nothing was measured
    entries: int
    weight: float  # of the elements that are not NaN
    skipped: int  # NaN elements that were dropped


class Metrics(MutableMapping[str, list[float]]):
    """Measurements by key. Reads as a dict of lists, with one number an entry.

    >>> metrics = Metrics({"lr": 0.1})
    >>> metrics.add("loss", 1.0, weight=9)
    >>> metrics.add("loss", 11.0, weight=1)
    >>> metrics["loss"], reduce_metrics(metrics)["loss"]
    ([1.0, 11.0], 2.0)
    """

    # New entries go to `_recent`. A copy or a merge freezes them into a layer that both sides
    # share, so neither costs anything per entry; a read takes the set union of the layers.
    __slots__ = ("_declared", "_layers", "_on_device", "_recent")

    def __init__(self, values: MetricsLike | None = None) -> None:
        self._declared: dict[str, str | None] = {}  # every key, in first-seen order
        self._layers: dict[Layer, None] = {}  # an ordered set
        self._recent: Table = {}
        self._on_device = False
        if values is not None:
            self._record_all(values, "")

    # Recording

    def add(
        self,
        key: str,
        value: Any,
        *,
        weight: Any = None,
        mask: Any = None,
        reduce: str | None = None,
        skip_nan: bool = False,
    ) -> None:
        """Record one entry: a number, or all the unmasked elements of an array or tensor.

        `mask` (nonzero keeps; a tuple is ANDed) and `weight` (per element) align with the
        value's leading dimensions. `reduce` is one of mean, sum, min, max, last and std.
        None records nothing. A tensor on a device is not read.
        """
        if reduce is not None or weight is not None:
            reduce = _declaration(key, reduce, weighted=weight is not None)
        if value is None:
            return
        if type(value) is Series and weight is None and mask is None:
            given = Metrics._of({key: reduce}, {}).merge({key: value})
            if skip_nan:
                kept = entries.without_nans(key, given._read(key))
                given = Metrics._of(given._declared, {key: kept})
            self.merge(given)
            return
        if mask is not None and (reduce or self._declared.get(key)) == "sum":
            check_summable(key, value, mask)
        plain = type(value) is float or type(value) is int
        if plain and mask is None and not skip_nan and _is_plain_weight(weight):
            measured, weight = float(value), 1.0 if weight is None else float(weight)
        else:
            measured, weight = measure(key, value, weight, mask, skip_nan)  # type: ignore[assignment]
            self._on_device |= isinstance(measured, OnDevice)
        self._declare(key, reduce)
        rank = rank_override.get(writer.rank)
        self._recent.setdefault(key, []).append((next(writer.ids), measured, weight, rank))

    @contextmanager
    def timer(self, key: str) -> Iterator[None]:
        """Record the block's host seconds: summed within a rank, then the max over ranks."""
        self._declare(key, kinds.TIMER)
        start = time.perf_counter()
        try:
            yield
        finally:
            self._declare(key, kinds.TIMER)  # The block may have cleared the key.
            self.add(key, time.perf_counter() - start)

    def merge(self, other: MetricsLike, prefix: str = "") -> Metrics:
        """Take in the entries of `other` that are not here yet. A prefix changes no kind."""
        other = as_metrics(other)
        if not other._declared:
            return self
        if prefix:
            other = other._renamed({key: prefix + key for key in other})
        if other._declared != self._declared:
            self._declared.update(
                {
                    key: kinds.agree(key, self._declared.get(key), declared)
                    for key, declared in other._declared.items()
                }
            )
        if other._layers or other._recent:
            self._frozen().update(other._frozen())
            self._on_device |= other._on_device
        return self

    def copy(self) -> Metrics:
        clone = Metrics()
        if self._declared:
            self._compact()
            clone._declared, clone._layers = self._declared.copy(), self._layers.copy()
            clone._on_device = self._on_device
        return clone

    # Reading

    def by_rank(self, key: str, skip_nan: bool = False) -> dict[int, float]:
        """The key reduced over each rank's own entries. Rank -1 is outside any worker."""
        return entries.reduce_by_rank(key, self._read(key), self._kind(key), skip_nan)

    def summary(self, key: str, skip_nan: bool = False) -> Summary:
        found = self._read(key)
        stats = entries.pooled(key, found, skip_nan)
        value = entries.reduce(key, found, self._kind(key), skip_nan)
        return Summary(value, len(found), stats.weight, int(stats.skipped))

    # The mapping

    def __getitem__(self, key: str) -> Series:
        found = self._read(key)
        return Series(key, Metrics._of({key: self._declared[key]}, {key: found}, True), self)

    def __setitem__(self, key: str, value: Any) -> None:
        replacement = Metrics()
        replacement._record(key, value)
        for replaced in {key, *replacement} & self._declared.keys():
            self._drop_entries(replaced)
            if replaced in replacement:
                self._declared[replaced] = None
            else:
                del self._declared[replaced]
        self.merge(replacement)

    def __delitem__(self, key: str) -> None:
        self._require(key)
        self._drop_entries(key)
        del self._declared[key]

    def setdefault(self, key: str, default: Any = ()) -> list[float]:
        if key not in self:
            self[key] = () if default is None else default
        return self[key]

    def update(self, other: Any = (), /, **more: Any) -> None:
        replacement = Metrics({**dict(other), **more})  # If a value is refused, nothing changes.
        for key in replacement.keys() & self.keys():
            del self[key]
        self.merge(replacement)

    def clear(self) -> None:
        self._declared, self._layers, self._recent = {}, {}, {}

    def __contains__(self, key: object) -> bool:
        return key in self._declared

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.keys() == other.keys() and all(_same(self[key], other[key]) for key in self)

    def __repr__(self) -> str:
        return f"Metrics({dict(self)})"

    def __copy__(self) -> Metrics:
        return self.copy()

    def __deepcopy__(self, memo: dict) -> Metrics:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return Metrics._of, (self._declared, self._for_sending(self._table()))

    # Shared with the accumulator and the wire and file formats

    @staticmethod
    def _of(declared: dict[str, str | None], table: Table, on_device: bool = False) -> Metrics:
        metrics = Metrics()
        metrics._declared, metrics._layers = dict(declared), {Layer(table): None}
        metrics._on_device = on_device
        return metrics

    def _frozen(self) -> dict[Layer, None]:
        if self._recent:
            self._layers[Layer(self._recent)] = None
            self._recent = {}
        return self._layers

    def _compact(self) -> None:
        if len(self._frozen()) > _MAX_LAYERS:
            self._layers = {Layer(self._table()): None}

    def _table(self) -> Table:
        return entries.flatten([layer.table for layer in self._frozen()])

    def _for_sending(self, table: Table) -> Table:
        """`table`, which holds entries of these metrics, with nothing left on a device."""
        if not self._on_device:
            return table
        entries.fetch_all([table])
        return {
            key: [(id_, entries.on_host(key, value), w, rank) for id_, value, w, rank in run]
            for key, run in table.items()
        }

    def _kind(self, key: str) -> str:
        return kinds.kind_of(key, self._declared[key])

    def _declare(self, key: str, declared: str | None) -> None:
        if key not in self._declared:
            if not isinstance(key, str):
                raise DataProtoError(f"A metric's key must be a string, not {key!r}.")
            self._declared[key] = declared
        elif declared is not None:
            self._declared[key] = kinds.agree(key, self._declared[key], declared)

    def _require(self, key: str) -> None:
        if key not in self._declared:
            raise MissingKeyError(f"There is no metric {key!r}. The keys are {list(self)}.")

    def _read(self, key: str) -> list[Entry]:
        self._require(key)
        tables = [*(layer.table for layer in self._layers), self._recent]
        found = entries.distinct(table.get(key, ()) for table in tables)
        if any(isinstance(each[1], OnDevice) and each[1].fetched is None for each in found):
            entries.fetch_all(tables)
        return found

    def _numbers(self, key: str) -> list[float]:
        """One number for each entry, but for those that measured nothing."""
        kind = self._kind(key)
        measured = (entries.on_host(key, entry[1]) for entry in self._read(key))
        values = (m if isinstance(m, float) else kinds.value_of(m, kind) for m in measured)
        return [value for value in values if value is not None]

    def _drop_entries(self, key: str) -> None:
        self._recent.pop(key, None)
        self._layers = {
            Layer({k: run for k, run in layer.table.items() if k != key})
            if key in layer.table
            else layer: None
            for layer in self._layers
        }

    def _renamed(self, names: dict[str, str]) -> Metrics:
        declared = {new: kinds.renamed(old, new, self._declared[old]) for old, new in names.items()}
        table = {names[key]: run for key, run in self._table().items()}
        return Metrics._of(declared, table, self._on_device)

    def _record_all(self, values: Any, prefix: str) -> None:
        if isinstance(values, Metrics):
            self.merge(values, prefix)
        elif isinstance(values, Mapping):
            for key, value in values.items():
                self._record(f"{prefix}{key}" if prefix else key, value)
        elif isinstance(values, list | tuple):
            for each in values:
                self._record_all(each, prefix)
        elif values is not None:
            raise DataProtoError(
                f"Metrics must be a Metrics, a dict or a list of dicts, not a "
                f"{type(values).__name__}. From a batch, pass batch.metrics."
            )

    def _record(self, key: str, value: Any) -> None:
        """Record one entry for each number in `value`, however it is nested."""
        if value is None or type(value) is float:
            self.add(key, value)
        elif isinstance(value, Series):
            self.merge(value._snapshot._renamed({value._key: key}))
        elif isinstance(value, Mapping):
            self._record_all(value, f"{key}/")
        elif isinstance(value, list | tuple):
            if not value:
                self._declare(key, None)
            for each in value:
                self._record(key, each)
        elif isinstance(value, np.ndarray) and value.ndim:
            self._record(key, value.tolist())
        elif isinstance(numbers := operand(key, "value", value), np.ndarray):
            self._record(key, numbers)
        else:
            self.add(key, numbers)


def as_metrics(values: MetricsLike) -> Metrics:
    return values if type(values) is Metrics or isinstance(values, Metrics) else Metrics(values)


def reduce_metrics(metrics: MetricsLike, skip_nan: bool = False) -> dict[str, float]:
    """Reduce each key to one number, by its kind. A key that measured nothing is left out.

    >>> reduce_metrics([{"acc": 1}, {"acc": 0, "length/max": [3, 7]}])
    {'acc': 0.5, 'length/max': 7.0}
    """
    metrics = as_metrics(metrics)
    table = metrics._for_sending(metrics._table())
    values = {k: entries.reduce(k, table.get(k, ()), metrics._kind(k), skip_nan) for k in metrics}
    return {key: value for key, value in values.items() if value is not None}


def _declaration(key: str, reduce: str | None, weighted: bool) -> str:
    if reduce is None:
        return kinds.WEIGHTED
    if not isinstance(reduce, str) or reduce not in kinds.REDUCTIONS:
        raise DataProtoError(
            f"Metric {key!r} has reduce={reduce!r}. Choose one of {list(kinds.REDUCTIONS)}."
        )
    if weighted and reduce not in kinds.TAKES_WEIGHT:
        raise DataProtoError(
            f"Metric {key!r} has a weight and reduce={reduce!r}, but a weight is for 'mean' and "
            "'std' only. To leave elements out, use mask=."
        )
    return reduce


def _is_plain_weight(weight: Any) -> bool:
    return weight is None or (type(weight) in (int, float) and 0 <= weight < math.inf)


def _same(ours: list[float], theirs: Any) -> bool:
    return (
        isinstance(theirs, list)
        and len(ours) == len(theirs)
        and all(a == b or (a != a and b != b) for a, b in zip(ours, theirs))
    )
