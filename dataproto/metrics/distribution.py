"""What the kind `distribution` reports: quantiles and histograms of `Stats` that have buckets."""

import math
from collections.abc import Sequence

import numpy as np

from dataproto.errors import DataProtoError
from dataproto.metrics import buckets, kinds, stats
from dataproto.metrics.buckets import Buckets
from dataproto.metrics.stats import Stats

MEDIAN = "p50"
_QUANTILES = {MEDIAN: 0.5, "p90": 0.9, "p99": 0.99}
_EVEN_BINS = 64
_EXACT_UP_TO = 128  # Each whole number up to this has a bucket of its own.


class Median(float):
    """A distribution's `p50`, which carries the whole distribution to the loggers.

    It rides on a value and not on the dict, because users join, filter and rename such dicts.
    """

    distribution: Stats


def pool(key: str, parts: Sequence[Stats]) -> Stats:
    """`stats.pool`, with buckets. A part may lack its own only if its elements are all equal."""
    counted = [part.buckets for part in parts if part.buckets is not None]
    others = [part for part in parts if part.buckets is None and part.weight]
    if any(part.low != part.high for part in others):
        raise not_counted(key)
    values, counts = np.array([(part.low, part.weight) for part in others]).reshape(-1, 2).T
    merged = buckets.merge([*counted, Buckets(buckets.ids_of(values), counts)])
    return stats.pool(parts)._replace(buckets=merged)


def not_counted(key: str) -> DataProtoError:
    return DataProtoError(
        f"Metric {key!r} is a distribution, but some of its values were pooled before that was "
        'known. Pass reduce="distribution" wherever the key is recorded.'
    )


def quantile(pooled: Stats, q: float) -> float | None:
    if pooled.nans:
        return math.nan
    values, counts = points(pooled)
    if not len(values):
        return None
    up_to = counts.cumsum()
    rank = math.ceil(q * int(up_to[-1]))
    value = values[up_to.searchsorted(rank)]
    value = pooled.low if rank <= 1 else pooled.high if rank == up_to[-1] else value
    return float(value) + 0.0  # Whether the least of two zeros is -0.0 depends on their order.


def points(pooled: Stats) -> tuple[np.ndarray, np.ndarray]:
    """The value that stands for each bucket, and its count."""
    ids, counts = _buckets(pooled)
    return buckets.values_of(ids).clip(pooled.low, pooled.high), counts


def histogram(pooled: Stats) -> tuple[np.ndarray, np.ndarray]:
    """As `np.histogram` returns it: a bin for each bucket, and an empty one for each gap."""
    ids, counts = _buckets(pooled)
    if not len(ids):
        return counts.copy(), np.zeros(1)
    bounds = np.union1d(ids, ids + 1)
    binned = np.zeros(len(bounds) - 1, np.int64)
    binned[bounds.searchsorted(ids)] = counts
    edges = buckets.lower_edges(bounds)
    edges[0], edges[-1] = pooled.low, pooled.high
    return binned, edges + 0.0


def even_histogram(pooled: Stats) -> tuple[list[int], list[float]]:
    """The counts and edges of the finite elements, in bins of one width as the viewers draw.

    Bins finer than the data would be empty in turn, like a comb. So no bin is narrower than a
    bucket, or than 1 for whole numbers, and a bucket's count is shared among the bins it covers.
    """
    values, counts = points(pooled)
    finite = np.isfinite(values)
    ids, values, counts = _buckets(pooled).ids[finite].astype(int), values[finite], counts[finite]
    if not len(values):
        return [], []
    low = pooled.low if math.isfinite(pooled.low) else values[0]
    high = pooled.high if math.isfinite(pooled.high) else values[-1]
    if low == high:
        return [int(counts.sum())], [float(low), float(high)]
    are_whole = max(-low, high) <= _EXACT_UP_TO and not (np.append(values, [low, high]) % 1).any()
    if are_whole and high - low < _EVEN_BINS:
        edges = np.arange(low - 0.5, high + 1)
        return np.histogram(values, edges, weights=counts)[0].tolist(), edges.tolist()
    bounds = buckets.lower_edges(np.stack([ids, ids + 1], axis=1))
    bins = np.clip((high - low) // np.diff(bounds).max(), 1, _EVEN_BINS)
    edges, up_to = np.linspace(low, high, int(bins) + 1), counts.cumsum()
    below = np.interp(edges[1:-1], bounds.ravel(), np.stack([up_to - counts, up_to], 1).ravel())
    return np.diff([0, *below.round(), up_to[-1]]).astype(int).tolist(), edges.tolist()


def report(key: str, pooled: Stats) -> dict[str, float]:
    """The numbers that a distribution reduces to; none if it measured nothing."""
    values = {kind: kinds.value_of(pooled, kind) for kind in ("mean", "std", "min", "max")}
    values |= {name: quantile(pooled, q) for name, q in _QUANTILES.items()}
    if (median := values[MEDIAN]) is not None:
        values[MEDIAN] = carrier = Median(median)
        carrier.distribution = pooled
    return {f"{key}/{name}": value for name, value in values.items() if value is not None}


def check_names(declared: kinds.Declared) -> None:
    """Refuse a key that a distribution's own numbers would overwrite."""
    for key in declared:
        parent, _, name = key.rpartition("/")
        if name not in ("mean", "std", "min", "max", *_QUANTILES) or parent not in declared:
            continue
        if kinds.kind_in(declared, parent) == kinds.DISTRIBUTION != kinds.kind_in(declared, key):
            raise DataProtoError(
                f"Metric {key!r} has a name that the distribution {parent!r} also reports. "
                "Drop or rename one of the two."
            )


def _buckets(pooled: Stats) -> Buckets:
    assert pooled.buckets is not None, "these stats did not come from `pool`"
    return pooled.buckets
