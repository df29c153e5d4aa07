"""`Metrics`, the field of a batch that measurements are recorded in, and `reduce_metrics`."""

from __future__ import annotations

import itertools
import math
import numbers
import time
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from dataproto.errors import DataProtoError, MissingKeyError
from dataproto.filler import has_filler, running_check
from dataproto.metrics import distribution, entries, kinds, labels
from dataproto.metrics.device import OnDevice
from dataproto.metrics.entries import MAX_LAYERS, Entry, Layer, Table, lock, rank_override, writer
from dataproto.metrics.kinds import Reduction, is_ambiguous
from dataproto.metrics.measure import (
    cannot_sum,
    cannot_sum_dtensor,
    has_no_last,
    is_dtensor,
    is_repeated,
    measure,
    operand,
    rows_of,
)
from dataproto.metrics.series import Series
from dataproto.metrics.stats import Stats

MetricsLike = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_NO_DEFAULT: Any = object()


class Summary(NamedTuple):
    """One key, reduced, and what stands behind the number."""

    value: float | None
    """The reduced value, or None if nothing was measured."""
    entries: int
    """How many entries the key has."""
    weight: float
    """The total weight of the elements that are not NaN; with no weights, their number."""
    skipped: int
    """How many NaN elements were dropped."""


class Metrics(MutableMapping[str, list[float]]):
    """Measurements by key. It reads as a dict of lists, with one number for each entry.

    An *entry* is what one `add` recorded. It has an identity, so it counts once however often it
    is copied, sent or merged. `values` is a `Metrics`, a dict or a list of dicts, and each plain
    number in it becomes an entry. Several threads may use one `Metrics` at once.

    >>> metrics = Metrics({"lr": 0.1})
    >>> metrics.add("loss", 1.0, weight=9)
    >>> metrics.add("loss", 11.0, weight=1)
    >>> metrics["loss"], reduce_metrics(metrics)["loss"]
    ([1.0, 11.0], 2.0)

    `m[key] = 0.5` replaces the key's entries, and `m[key].append(0.5)` adds one. A nested dict
    gives keys such as `actor/loss`. Passed on whole, `m[key]` keeps its kind and weights, so keys
    can be renamed in a dict comprehension; `list(m[key])` forgets them. In a plain dict, `max` or
    `min` as any word of the last segment means that extreme, as in verl.

    In a worker, the entries that came with the input return only if the result carries them. A
    `Metrics` of the worker's own, or a batch that it has kept from an earlier call, stays its own.
    """

    # New entries go to `_recent`. A copy or a merge freezes them into a layer that both sides
    # share, so neither costs anything per entry; a read takes the set union of the layers.
    __slots__ = ("__weakref__", "_declared", "_layers", "_lists", "_on_device", "_real", "_recent")

    def __init__(self, values: MetricsLike | None = None) -> None:
        self._declared: dict[str, str | None] = {}  # every key, in first-seen order
        self._layers: dict[Layer, None] = {}  # an ordered set
        self._recent: Table = {}
        self._lists: dict[str, Series] | None = None  # handed out, and still up to date
        self._on_device = False
        self._real: Tensor | None = None  # the row mask of the batch that has these metrics
        if values is not None:
            self._record_all(values, "")
            self._frozen()  # so that the next `add` of each key checks it

    # Recording

    def add(
        self,
        key: str,
        value: Any,
        *,
        weight: Any = None,
        mask: Any = None,
        reduce: Reduction | None = None,
        skip_nan: bool = False,
        by: Any = None,
    ) -> None:
        """Record one entry: a number, or all the unmasked elements of an array or tensor.

        - `value`: None is left out, also in a list. A tensor on a device stays there, unread. A
          `DTensor` counts as its full tensor, which takes a collective unless it is replicated.
        - `weight`: of each element, for the kinds `mean` and `std`.
        - `mask`: nonzero keeps an element, and a tuple of masks keeps what all of them keep.
          Masks and weights line up with the value's leading dimensions.
        - `reduce`: the key's kind. If no entry names one, it is `max` or `min` if that is the
          key's last segment, and else `mean`. A key such as `hit_max_length` must name its kind.
        - `skip_nan`: drop the elements that are NaN.
        - `by`: a label for each row, or one for all, on the host. Each label's rows are also
          recorded under `key/by/LABEL`. A key may have 1,000 labels.

        On a batch that has filler, a value with one item for each row leaves the filler out.

        >>> metrics = Metrics()
        >>> metrics.add("solved", [1, 0, 1], by=["math", "math", "code"])
        >>> reduce_metrics(metrics)["solved/by/math"]
        0.5

        A new batch with as many rows as the method's shard is taken to have the shard's filler. If
        such a value is recorded anywhere else and returned, the method raises unless it read
        `row_mask`.

        Naming two kinds for a key raises. `std` is the population's. `last` is for one number that
        all ranks share, such as a learning rate. A distribution takes no weights, and must be named
        wherever its key is recorded. The labels `1`, `1.0` and `"1"` are the same.

        A single number with a mask stands for every unmasked element. In a sum that would multiply
        a total by the mask's size, so it raises. To count the elements, add the number 1. A sum of
        a sharded `DTensor` raises too, since each rank would count it whole: add its `to_local()`.

        On a device, values are reduced in float64 (float32 on MPS), with one such copy and at most
        30 operations. They reach the host together when first read or sent, on any CUDA stream.
        Under `torch.compile` an `add` breaks the graph, so with `fullgraph=True` record outside.
        """
        if is_dynamo_compiling():  # Recording is a side effect, and has no graph.
            return torch.compiler.disable(Metrics.add)(
                self, key, value, weight=weight, mask=mask, reduce=reduce, skip_nan=skip_nan, by=by
            )
        declared: str | None = None
        if reduce is not None or weight is not None:
            declared = _declaration(key, reduce, weighted=weight is not None)
        if (
            (type(value) is float or type(value) is int)
            and (mask is None and by is None and not skip_nan)
            and (weight is None or (type(weight) in (int, float) and 0 <= weight < math.inf))
        ):
            weight = 1.0 if weight is None else float(weight)
            entry = (next(writer.ids), float(value), weight, rank_override.get(writer.rank))
            # The lock would make this a third slower. If another thread freezes the run meanwhile,
            # the entry is recorded again below, and by its identity it still counts once.
            run = self._recent.get(key)
            if run is not None and (declared is None or declared == self._declared.get(key)):
                run.append(entry)
                if self._recent.get(key) is run:
                    return
            if is_ambiguous(key):
                self._require_kind(key, declared)
            self._append(key, declared, entry)
        elif type(value) is Series and weight is None and mask is None:
            self._add_series(key, value, declared, skip_nan, by)
        elif value is not None:
            self._add_elements(key, value, weight, mask, declared, skip_nan, by)

    @contextmanager
    def timer(self, key: str) -> Iterator[None]:
        """Record the seconds that a `with` block takes on the host.

        A timer reduces to the slowest rank's time: the sum within each rank, then the maximum.
        """
        with lock:
            self._declare(key, kinds.TIMER)
        start = time.perf_counter()
        try:
            yield
        finally:
            with lock:
                self._declare(key, kinds.TIMER)  # The block may have cleared the key.
                self.add(key, time.perf_counter() - start)

    def merge(self, other: MetricsLike, prefix: str = "") -> Metrics:
        """Take in the entries of `other` that are not here yet, and return these metrics.

        `prefix` goes before each of its keys, and changes no key's kind.
        """
        other = as_metrics(other, self._real)
        if not other._declared:
            return self
        with lock:
            if prefix:
                other = other._renamed({key: prefix + key for key in other})
            if other._declared != self._declared:
                self._declare_all(other._declared)
            if other._layers or other._recent:
                self._frozen().update(other._frozen())
                self._on_device |= other._on_device
                self._forget_lists(other._declared)
        return self

    def copy(self) -> Metrics:
        """The same entries, in a `Metrics` that is added to separately."""
        clone = Metrics()
        if self._declared:
            with lock:
                self._compact()
                clone._declared, clone._layers = self._declared.copy(), self._layers.copy()
                clone._on_device = self._on_device
        return clone

    # Reading

    def by_rank(self, key: str, skip_nan: bool = False) -> dict[int, float]:
        """The key reduced over each rank's own entries. Rank -1 is outside any worker."""
        found, kind = self._read(key)
        return entries.reduce_by_rank(key, found, kind, skip_nan)

    def summary(self, key: str, skip_nan: bool = False) -> Summary:
        """The key's reduced `value`, with its `entries`, their `weight`, and the NaNs `skipped`."""
        found, kind = self._read(key)
        stats = entries.pooled(key, found, skip_nan)
        value = entries.reduce(key, found, kind, skip_nan)
        return Summary(value, len(found), stats.weight, int(stats.skipped))

    def quantile(self, key: str, q: float, skip_nan: bool = False) -> float | None:
        """The `q` quantile of a distribution's elements, or None if it has none.

        It is within 1% of `np.quantile(elements, q, method="inverted_cdf")`, and the same however
        the elements were split into entries.

        >>> metrics = Metrics()
        >>> metrics.add("length", range(1, 101), reduce="distribution")
        >>> metrics.quantile("length", 0.75)
        75.0

        Elements are rounded to seven significant bits and counted, so whole numbers up to 128 are
        exact. Below float32's range a magnitude counts as zero, and above it as the key's extreme.
        Each of the 35,461 rounded values takes 10 bytes if it occurs. Until it is read, an entry on
        a device takes up to 284 kB, and as much for each label.
        """
        if not isinstance(q, numbers.Real) or not 0 <= float(q) <= 1:
            raise DataProtoError(f"A quantile of {key!r} must be from 0 to 1, not {q!r}.")
        return distribution.quantile(self._distribution(key, skip_nan), float(q))

    def histogram(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """A distribution's `(counts, edges)`, as `np.histogram` returns them, without its NaNs.

        A bin that has elements is under 1.6% of their size wide. An empty bin fills each gap.
        """
        return distribution.histogram(self._distribution(key, skip_nan=True))

    # The mapping

    def __getitem__(self, key: str) -> Series:
        # The list is kept, or `metrics[key].append` in a loop would build it again every time.
        with lock:
            if self._lists and key in self._lists:
                return self._lists[key]
        self._read(key)  # Wait for the device here, and not while the lock is held.
        with lock:
            self._frozen()  # The next add then takes the lock, and forgets this list.
            declared = {key: kinds.inherited(self._declared, key)}
            series = Series(key, Metrics._of(declared, {key: self._entries(key)}, True), self)
            self._lists = self._lists or {}
            return self._lists.setdefault(key, series)

    def __setitem__(self, key: str, value: Any) -> None:
        if type(value) is Series and value is (self._lists or {}).get(key):
            return  # the end of `metrics[key] += values`
        replacement = Metrics._of_rows({key: value}, self._real)
        with lock:
            for replaced in {key, *replacement} & self._declared.keys():
                self._drop_entries(replaced)
                if replaced in replacement:
                    self._declared[replaced] = None
                else:
                    del self._declared[replaced]
            self.merge(replacement)

    def __delitem__(self, key: str) -> None:
        with lock:
            self._require(key)
            self._drop_entries(key)
            del self._declared[key]

    def setdefault(self, key: str, default: Any = ()) -> list[float]:
        """The key's list, after recording `default` if the key is new."""
        if key not in self:
            first = Metrics._of_rows({key: () if default is None else default}, self._real)
            with lock:
                if key not in self:
                    self.merge(first)
        return self[key]

    def pop(self, key: str, default: Any = _NO_DEFAULT) -> Any:
        """Remove a key and return its list, or `default` if there is no such key."""
        with lock:
            if default is not _NO_DEFAULT and key not in self:
                return default
            taken = self.copy()
            del self[key]
        return taken[key]

    def update(self, other: Any = (), /, **more: Any) -> None:
        """Replace the entries of the given keys, as a dict does. To add to them, use `merge`."""
        # Made first, so that if a value is refused, nothing changes.
        replacement = Metrics._of_rows({**dict(other), **more}, self._real)
        with lock:
            for key in replacement.keys() & self.keys():
                del self[key]
            self.merge(replacement)

    def clear(self) -> None:
        """Remove every key."""
        with lock:
            self._declared, self._layers, self._recent, self._lists = {}, {}, {}, None

    def __contains__(self, key: object) -> bool:
        return key in self._declared

    def __iter__(self) -> Iterator[str]:
        with lock:
            return iter(list(self._declared))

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
        return Metrics._of, self._on_host()

    # Shared with the accumulator and the wire and file formats

    @staticmethod
    def _of(declared: dict[str, str | None], table: Table, on_device: bool = False) -> Metrics:
        metrics = Metrics()
        metrics._declared, metrics._on_device = dict(declared), on_device
        if table:
            metrics._layers = {Layer(table): None}
        return metrics

    @staticmethod
    def _of_rows(values: MetricsLike | None, real: Tensor | None) -> Metrics:
        """`Metrics(values)`, for a batch with this row mask."""
        metrics = Metrics()
        metrics._real = real
        if values is not None:
            metrics._record_all(values, "")
            metrics._frozen()
        return metrics

    def _contents(self) -> tuple[dict[str, str | None], Table]:
        """The declarations and the entries, as they are at one moment."""
        with lock:
            declared, layers = self._declared.copy(), list(self._frozen())
        return declared, entries.flatten([layer.table for layer in layers])

    def _on_host(self) -> tuple[dict[str, str | None], Table]:
        """`_contents`, with nothing left on a device."""
        declared, table = self._contents()
        return declared, entries.for_sending(table) if self._on_device else table

    def _read(self, key: str) -> tuple[list[Entry], str]:
        """A key's entries, fetched from their device, and its kind."""
        with lock:
            found, kind = self._entries(key), kinds.kind_in(self._declared, key)
        if any(isinstance(each[1], OnDevice) and each[1].fetched is None for each in found):
            entries.fetch_all([self._contents()[1]])
        return found, kind

    def _distribution(self, key: str, skip_nan: bool) -> Stats:
        found, kind = self._read(key)
        if kind != kinds.DISTRIBUTION:
            raise DataProtoError(
                f"Metric {key!r} is a {kind}, which keeps no quantiles. "
                'Record it with reduce="distribution".'
            )
        return entries.pooled(key, found, skip_nan, kind)

    def _add_series(
        self, key: str, series: Series, declared: str | None, skip_nan: bool, by: Any
    ) -> None:
        if by is not None:
            raise DataProtoError(
                f"Metric {key!r} was given another metric's entries, which have no rows for by= "
                "to label. Pass by= where they are first recorded."
            )
        given = Metrics._of({key: declared}, {}).merge({key: series})
        if skip_nan:
            kept = entries.without_nans(key, given._read(key)[0])
            given = Metrics._of(given._declared, {key: kept})
        self.merge(given)

    def _add_elements(
        self,
        key: str,
        value: Any,
        weight: Any,
        mask: Any,
        declared: str | None,
        skip_nan: bool,
        by: Any,
    ) -> None:
        if is_ambiguous(key):
            self._require_kind(key, declared)
        named = declared or self._declared.get(key)
        if named is not None and kinds.BY in named:
            named = kinds.split(kinds.inherited(self._declared, key))[0]
        if named == "last" and rows_of(value) is not None:
            raise has_no_last(key)
        if type(value) is not Tensor and named != kinds.DISTRIBUTION and is_dtensor(value):
            if named == "sum":
                raise cannot_sum_dtensor(key)
            declared = named or kinds.WEIGHTED  # so that it cannot be made a sum later
        parsed = None if by is None else labels.parse(_checked(key), by)
        if not getattr(value, "ndim", 0) and is_repeated(key, value, mask, parsed):
            if named == "sum":
                raise cannot_sum(key)
            declared = named or kinds.WEIGHTED  # so that it cannot be made a sum later
        if self._real is not None or has_filler():
            masks = mask if isinstance(mask, tuple) else (mask,)
            mask = (*masks, self._real_rows(key, value, weight, *masks, by))
        counted = named == kinds.DISTRIBUTION
        measured, weight = measure(key, value, weight, mask, skip_nan, counted, parsed)
        if isinstance(measured[0], OnDevice):
            self._on_device = True
        rank = rank_override.get(writer.rank)
        if parsed is None:
            self._append(key, declared, (next(writer.ids), measured[0], weight, rank))
            return
        suffixes = [kinds.BY + name for name in parsed.names]
        added = {key: declared} | {key + suffix: suffix for suffix in suffixes}
        with lock:
            self._declare_all(added)
            for name, each, id_ in zip(added, measured, writer.ids):
                self._recent.setdefault(name, []).append((id_, each, weight, rank))
            self._forget_lists(added)

    def _real_rows(self, key: str, *given: Any) -> np.ndarray | None:
        """The mask that leaves filler out of a value, if it has the rows of a batch with filler.

        The first array among `given` tells how many rows it has.
        """
        rows = next((found for found in map(rows_of, given) if found is not None), None)
        if self._real is not None and rows == len(self._real):
            return None if self._real.all() else self._real.numpy()
        if rows is not None and (check := running_check.get()) is not None:
            check.note_recorded(key, rows)
        return None

    def _require_kind(self, key: str, declared: str | None) -> None:
        """For an ambiguous key: this entry or an earlier one must name its kind."""
        if {declared, self._declared.get(key)} <= {None, kinds.WEIGHTED}:
            raise kinds.ambiguous(key)

    def _append(self, key: str, declared: str | None, entry: Entry) -> None:
        with lock:
            if declared is None and type(key) is str:  # as `_declare` does, without the call
                self._declared.setdefault(key)
            else:
                self._declare(key, declared)
            self._recent.setdefault(key, []).append(entry)
            if self._lists:
                self._lists.pop(key, None)

    # The caller of these holds the lock, or is the only one who has the metrics

    def _frozen(self) -> dict[Layer, None]:
        if self._recent:
            self._layers[Layer(self._recent)] = None
            self._recent = {}
        return self._layers

    def _compact(self) -> None:
        if len(self._frozen()) > MAX_LAYERS:
            self._layers = dict.fromkeys(entries.compacted(list(self._layers)))

    def _declare(self, key: str, declared: str | None) -> None:
        if key not in self._declared:
            self._declared[_checked(key)] = declared
        elif declared is not None and declared != self._declared[key]:
            self._declared[key] = kinds.agree(key, self._declared[key], declared)
            self._lists = None  # The kind decides the numbers, also those of the key's labels.

    def _declare_all(self, declared: kinds.Declared) -> None:
        """Declare all of them, or none if one is refused."""
        ours = self._declared
        changed = {
            key: kinds.agree(key, ours.get(key), theirs)
            for key, theirs in declared.items()
            if key not in ours or theirs != ours[key]
        }
        if changed:
            labels.check_count(ours, changed)
            if self._lists and any(ours.get(key, new) != new for key, new in changed.items()):
                self._lists = None
            ours.update(changed)

    def _forget_lists(self, keys: Iterable[str]) -> None:
        if self._lists:
            for key in keys:
                self._lists.pop(key, None)

    def _require(self, key: str) -> None:
        if key not in self._declared:
            raise MissingKeyError(f"There is no metric {key!r}. The keys are {list(self)}.")

    def _entries(self, key: str) -> list[Entry]:
        self._require(key)
        if len(self._layers) > MAX_LAYERS:
            self._compact()
        tables = [*(layer.table for layer in self._layers), self._recent]
        return entries.distinct(table.get(key, ()) for table in tables)

    def _drop_entries(self, key: str) -> None:
        for other, declared in self._declared.items():
            if declared is not None and kinds.parent_of(other, declared) == key:
                self._declared[other] = kinds.inherited(self._declared, other)
        self._forget_lists([key])
        self._recent.pop(key, None)
        self._layers = {
            Layer({k: run for k, run in layer.table.items() if k != key})
            if key in layer.table
            else layer: None
            for layer in self._layers
        }

    def _renamed(self, names: dict[str, str]) -> Metrics:
        before, table = self._contents()
        declared = {
            new: kinds.renamed(old, new, kinds.inherited(before, old)) for old, new in names.items()
        }
        table = {new: table[old] for old, new in names.items() if old in table}
        return Metrics._of(declared, table, self._on_device)

    def _record_all(self, values: Any, prefix: str) -> None:
        if isinstance(values, Metrics):
            self.merge(values, prefix)
        elif isinstance(values, Mapping):
            for key, value in values.items():
                self._record_rows(f"{prefix}{key}" if prefix else key, value)
        elif isinstance(values, list | tuple):
            for each in values:
                self._record_all(each, prefix)
        elif values is not None:
            raise DataProtoError(
                f"Metrics must be a Metrics, a dict or a list of dicts, not a "
                f"{type(values).__name__}. From a batch, pass batch.metrics."
            )

    def _record_rows(self, key: str, value: Any) -> None:
        """`_record`, without the filler if `value` has an item for each row."""
        if is_dynamo_compiling():
            torch.compiler.disable(Metrics._record_rows)(self, key, value)
        elif type(value) is float or _is_made_of_entries(value):
            self._record(key, value)
        else:
            self._record(key, value, self._real_rows(key, value))

    def _record(self, key: str, value: Any, real: np.ndarray | None = None) -> None:
        """Record one entry for each number in `value`, however it is nested."""
        if type(value) is float:
            self._record_entry(key, value, None)
        elif isinstance(value, Series):
            self.merge(value._snapshot._renamed({value._key: key}))
        elif isinstance(value, Mapping):
            self._record_all(value, f"{key}/")
        elif isinstance(value, list | tuple):
            if not value:
                self._declare(key, None)
            for each in value if real is None else itertools.compress(value, real):
                self._record(key, each)
        elif isinstance(value, np.ndarray) and value.ndim:
            self._record(key, value.tolist(), real)
        elif value is not None:
            given = operand(key, "value", value)
            if type(value) is not int and is_dtensor(value):
                self._declare(key, kinds.WEIGHTED)  # so that it cannot be made a sum
            if isinstance(given, np.ndarray):
                self._record(key, given, real)
            else:
                self._record_entry(key, given, real)

    def _record_entry(self, key: str, value: float | Tensor, real: np.ndarray | None) -> None:
        """As `add`, but an ambiguous key is accepted, since a plain dict cannot name a kind."""
        measured = (
            value if isinstance(value, float) else measure(key, value, None, real, False)[0][0]
        )
        self._on_device |= isinstance(measured, OnDevice)
        if (run := self._recent.get(key)) is None:
            self._declare(key, None)
            run = self._recent[key] = []
        run.append((next(writer.ids), measured, 1.0, rank_override.get(writer.rank)))


def as_metrics(values: MetricsLike, real: Tensor | None = None) -> Metrics:
    is_metrics = type(values) is Metrics or isinstance(values, Metrics)
    return values if is_metrics else Metrics._of_rows(values, real)  # type: ignore[return-value]


def reduce_metrics(metrics: MetricsLike, skip_nan: bool = False) -> dict[str, float]:
    """Reduce each key to one number, by its kind. A key that measured nothing is left out.

    A distribution gives `key/mean`, `std`, `min`, `max`, `p50`, `p90` and `p99` instead. A NaN
    element makes its key NaN, unless `skip_nan` is set. `metrics` is not changed.

    >>> reduce_metrics([{"acc": 1}, {"acc": 0, "length/max": [3, 7]}])
    {'acc': 0.5, 'length/max': 7.0}
    """
    declared, table = as_metrics(metrics)._on_host()
    distribution.check_names(declared)
    result: dict[str, float] = {}
    for key in declared:
        kind, found = kinds.kind_in(declared, key), table.get(key, ())
        if kind == kinds.DISTRIBUTION:
            result |= distribution.report(key, entries.pooled(key, found, skip_nan, kind))
        elif (value := entries.reduce(key, found, kind, skip_nan)) is not None:
            result[key] = value
    return result


def _is_made_of_entries(value: Any) -> bool:
    """Whether it is another metric's list, or has one, and so is no list of rows."""
    return isinstance(value, Series) or (type(value) is list and Series in map(type, value))


def _checked(key: Any) -> str:
    if not isinstance(key, str):
        raise DataProtoError(f"A metric's key must be a string, not {key!r}.")
    return key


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


def _same(ours: list[float], theirs: Any) -> bool:
    return (
        isinstance(theirs, list)
        and len(ours) == len(theirs)
        and all(a == b or (a != a and b != b) for a, b in zip(ours, theirs))
    )
