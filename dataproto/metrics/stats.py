"""The few numbers that stand for any set of elements, and how they pool on the host."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataproto.metrics.buckets import Buckets


class Stats(NamedTuple):
    """Enough to give every kind of reduction exactly, with NaN elements or without.

    The first six fields describe the elements that are not NaN. An element of zero weight is
    in no field.
    """

    total: float = 0.0  # sum of value * weight
    weight: float = 0.0
    spread: float = 0.0  # sum of weight * (value - mean)^2; raw squares would cancel
    low: float = math.inf
    high: float = -math.inf
    last: float = 0.0
    nans: float = 0.0
    ends_in_nan: float = 0.0
    skipped: float = 0.0  # NaN elements that were dropped on request
    buckets: Buckets | None = None  # of a distribution; `distribution.pool` merges them

    @property
    def mean(self) -> float:
        # The clamp keeps rounding from moving the mean of equal values.
        return min(max(self.total / self.weight, self.low), self.high)

    def without_nans(self) -> "Stats":
        return self._replace(nans=0.0, ends_in_nan=0.0, skipped=self.skipped + self.nans)


NUMBERS = len(Stats._fields) - 1  # all the fields but `buckets`


def to_plain(stats: Stats) -> list[Any]:
    """As JSON data: the numbers, and then the buckets' ids and counts if there are any."""
    return [*stats[:NUMBERS], *(array.tolist() for array in stats.buckets or ())]


def from_plain(fields: Sequence[Any]) -> Stats:
    numbers: list[Any] = [float(field) for field in fields[:NUMBERS]]
    if len(fields) <= NUMBERS:
        return Stats(*numbers)
    ids, counts = np.array(fields[NUMBERS:], np.int64)
    return Stats(*numbers)._replace(buckets=Buckets(ids.astype(np.int16), counts))


def of_number(value: float, weight: float) -> Stats:
    if not weight:
        return Stats()
    if value != value:
        return Stats(nans=1.0, ends_in_nan=1.0)
    return Stats(value * weight, weight, 0.0, value, value, value)


def of_array(values: np.ndarray, weights: np.ndarray | float) -> Stats:
    """Measure a flat array. `weights` is positive: one an element, or one for all."""
    if not values.size:
        return Stats()
    low = float(np.minimum.reduce(values))  # A microsecond less than the method, as below.
    if low != low:
        real = ~np.isnan(values)
        rest = of_array(values[real], weights[real] if isinstance(weights, np.ndarray) else weights)
        return rest._replace(nans=float((~real).sum()), ends_in_nan=float(not real[-1]))
    high, last = float(np.maximum.reduce(values)), float(values[-1])
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        # einsum, as np.dot would wake a pool of BLAS threads.
        if isinstance(weights, np.ndarray):
            total, weight = np.einsum("i,i", values, weights), weights.sum()
            values -= total / weight
            spread = np.einsum("i,i,i", values, values, weights)
        else:
            total, weight = float(np.add.reduce(values)) * weights, values.size * weights
            values -= total / weight
            spread = np.einsum("i,i", values, values) * weights
    return Stats(float(total), float(weight), float(spread), low, high, last)


def of_runs(values: np.ndarray, weights: np.ndarray | float, sizes: np.ndarray) -> list[Stats]:
    """`of_array` for consecutive runs of the given sizes, all at once."""
    if np.count_nonzero(sizes) < len(sizes):
        filled = iter(of_runs(values, weights, sizes[sizes > 0]) if values.size else ())
        return [next(filled) if size else Stats() for size in sizes.tolist()]
    stops = sizes.cumsum()
    starts, values = stops - sizes, values.astype(np.float64)
    low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    if np.count_nonzero(np.isnan(low)):
        each = np.broadcast_to(weights, values.shape)
        return [of_array(values[a:b], each[a:b]) for a, b in zip(starts, stops)]
    last = values[stops - 1]

    def weighted_sums(terms: np.ndarray) -> np.ndarray:
        if isinstance(weights, np.ndarray):
            return np.add.reduceat(terms * weights, starts)
        return np.add.reduceat(terms, starts) * weights

    is_even = not isinstance(weights, np.ndarray)
    weight = sizes * weights if is_even else np.add.reduceat(weights, starts)
    with np.errstate(all="ignore"):
        total = weighted_sums(values)
        values -= (total / weight).repeat(sizes)
        spread = weighted_sums(np.square(values, out=values))
    fields = total, weight, spread, low, high, last
    return list(map(Stats, *map(np.ndarray.tolist, fields)))


def pool(parts: Sequence[Stats]) -> Stats:
    """The stats of all the parts' elements, taken in order."""
    if len(parts) == 1:
        return parts[0]
    real = [part for part in parts if part.weight]
    pooled = Stats(
        nans=sum(part.nans for part in parts),
        ends_in_nan=next((p.ends_in_nan for p in reversed(parts) if p.weight or p.nans), 0.0),
        skipped=sum(part.skipped for part in parts),
    )
    if not real:
        return pooled
    total, weight = _sum(part.total for part in real), _sum(part.weight for part in real)
    gaps = [part.mean - total / weight for part in real]
    return pooled._replace(
        total=total,
        weight=weight,
        spread=sum(part.spread + part.weight * gap * gap for part, gap in zip(real, gaps)),
        low=min(part.low for part in real),
        high=max(part.high for part in real),
        last=real[-1].last,
    )


def _sum(numbers: Iterable[float]) -> float:
    terms = list(numbers)
    try:
        return math.fsum(terms)
    except (OverflowError, ValueError):  # fsum refuses what should come out as inf or NaN
        return sum(terms)
