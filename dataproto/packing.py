"""Rows into few bins of near-equal cost, none over a budget."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

Bins = list[list[int]]  # the rows of each bin

_LEVELLING_ROUNDS = 8  # Each halves the gap between a light bin and a heavy one, where it can.
_BUDGET_HALVINGS = 12  # of the range in which the lowest budget for a number of padded bins lies
# Packing shards side by side in NumPy beats taking them in turn, if they are many and bins few.
_MANY_SHARDS, _FEW_BINS = 16, 200
ROUNDING = 1 + 1e-9  # Two sums of the same floats may differ slightly.


class ShardCosts:
    """The row costs of all the shards of a call, from which each rank finds the same bin count.

    Every rank gets this whole. So it is a few arrays however many shards there are, and it
    comes with what the driver can work out once, without knowing the budget.
    """

    def __init__(self, shards: Sequence[np.ndarray]) -> None:
        self.lengths = np.array([len(costs) for costs in shards])
        flat = np.concatenate(shards)
        self.least, self.most = flat.min(initial=0), flat.max(initial=0)
        is_small = flat.dtype.kind == "i" and max(-self.least, self.most) < 2**15
        self._table = np.zeros((len(shards), self.lengths.max()), "i2" if is_small else flat.dtype)
        self._table[np.arange(self._table.shape[1]) < self.lengths[:, None]] = flat
        # For `_at_most`: each row's cost, and the cost of the rows that are packed before it. A
        # row is of no interest if a costlier one, in any shard, has as much before it.
        costs = self._costliest_first = np.sort(self._table)[:, ::-1].copy()
        before = (costs.cumsum(1, dtype=np.float64) - costs).ravel()
        order = np.argsort(costs, axis=None)[::-1]
        peaks, first = np.unique(np.maximum.accumulate(before[order]), return_index=True)
        self._peaks = costs.ravel()[order[first]].astype(np.float64), peaks

    def __getitem__(self, shard: int) -> np.ndarray:
        costs = self._table[shard, : self.lengths[shard]]
        return costs.astype(np.int64 if costs.dtype.kind == "i" else np.float64)

    def most_bins(self, budget: float, known: int) -> int:
        """The most bins that `first_fit_decreasing` makes of a shard. One of them takes `known`."""
        limit, shards = self._at_most(budget), len(self.lengths)
        if known >= limit:
            return known
        if shards >= _MANY_SHARDS and known <= _FEW_BINS:
            return self._side_by_side(budget, known)
        for shard in range(shards):
            if (known := max(known, len(first_fit_decreasing(self[shard], budget)))) >= limit:
                break
        return known

    def most_padded_bins(self, budget: float) -> int:
        """The most bins that `padded_bins` needs for a shard."""
        costs, bins = self._costliest_first, 0
        shards = np.flatnonzero(self.lengths)
        starts = np.zeros_like(shards)
        while len(shards):
            widths = costs[shards, starts].astype(np.float64)
            with np.errstate(all="ignore"):  # Rows that cost nothing all fit, as inf or NaN.
                stops = starts + budget // widths
            goes_on = stops < self.lengths[shards]
            shards, starts, bins = shards[goes_on], stops[goes_on].astype(int), bins + 1
        return bins

    def _at_most(self, budget: float) -> float:
        """A row opens a bin only if each earlier bin holds more than the budget less that row."""
        costs, before = self._peaks
        if self.most >= budget:
            return math.inf
        return math.floor((before / (budget - costs)).max(initial=0) * ROUNDING) + 1

    def _side_by_side(self, budget: float, bins: int) -> int:
        shards = np.arange(len(self.lengths))
        rooms = np.full((len(shards), bins + 1), budget)  # The last bin is always an empty one.
        for costs in self._costliest_first.T.astype(np.float64, order="C"):
            first = (rooms >= costs[:, None]).argmax(1)
            rooms[shards, first] -= costs
            if first.max() == bins:
                rooms, bins = np.pad(rooms, [(0, 0), (0, 1)], constant_values=budget), bins + 1
        return bins


def first_fit_decreasing(costs: np.ndarray, budget: float) -> Bins:
    """Fill one bin after another, each time with the costliest row that still fits.

    That gives the same bins as putting each row, the costliest first, in the first bin with room.
    """
    order = np.argsort(costs, kind="stable")
    rows, sizes = order.tolist(), costs[order].tolist()
    bins: Bins = []
    while rows:
        bins.append([rows.pop()])
        room = budget - sizes.pop()
        while fitting := bisect_right(sizes, room):
            bins[-1].append(rows.pop(fitting - 1))
            room -= sizes.pop(fitting - 1)
    return bins


def spread(costs: np.ndarray, packed: Bins, count: int, budget: float) -> Bins:
    """The rows of `packed`, which fits the budget, spread evenly over `count` bins."""
    sizes = costs.tolist()
    loads, bins = dealt(sizes, list(range(len(sizes))), count)
    if max(loads, default=0) > budget:
        bins = packed + [[] for _ in range(count - len(packed))]
        loads = [sum(sizes[row] for row in rows) for rows in bins]
    for turn in range(_LEVELLING_ROUNDS):
        if count < 2 or min(loads) >= 0.99 * max(loads):
            break
        _level(sizes, loads, bins, turn)
    return bins


def padded_bins(costs: np.ndarray, budget: float, count: int | None = None) -> Bins:
    """Bins that cost their number of rows times their costliest row: `count`, or the fewest."""
    order = np.argsort(-costs, kind="stable")
    sizes = costs[order].tolist()
    cuts = _padded_cuts(sizes, budget)
    count = len(cuts) if count is None else count
    # The lowest budget that needs no more bins makes them the most even.
    low, high = max(sizes, default=0), min(budget, max(sizes, default=0) * len(sizes))
    for _ in range(_BUDGET_HALVINGS):
        middle = (low + high) / 2
        if len(tried := _padded_cuts(sizes, middle)) <= count:
            cuts, high = tried, middle
        else:
            low = middle
    while len(cuts) < min(count, len(sizes)):  # Halve the costliest bin, rather than add filler.
        widest = max(cuts, key=lambda cut: (len(cut) > 1, len(cut) * sizes[cut.start]))
        cuts.remove(widest)
        cuts += [widest[: len(widest) // 2], widest[len(widest) // 2 :]]
    return [order[cut].tolist() for cut in cuts] + [[] for _ in range(count - len(cuts))]


def _padded_cuts(sizes: list[float], budget: float) -> list[range]:
    """Fill each bin with the costliest rows that are left. No other way takes fewer bins."""
    cuts, start = [], 0
    while left := len(sizes) - start:
        fitting = budget // sizes[start] if sizes[start] and budget < math.inf else left
        cuts.append(range(start, start := start + int(min(fitting, left))))
    return cuts


def dealt(sizes: list[float], rows: list[int], count: int) -> tuple[list[float], Bins]:
    """Give each row, the costliest first, to the lightest bin; on a tie, to the emptiest.

    Returns each bin's load and its rows.
    """
    bins: Bins = [[] for _ in range(count)]
    heap: list[tuple[float, int, int]] = [(0, 0, number) for number in range(count)]
    for row in sorted(rows, key=sizes.__getitem__, reverse=True):
        load, held, number = heap[0]
        bins[number].append(row)
        heapq.heapreplace(heap, (load + sizes[row], held + 1, number))
    return [load for load, _, _ in sorted(heap, key=lambda each: each[2])], bins


def _level(sizes: list[float], loads: list[float], bins: Bins, turn: int) -> None:
    """Pair light bins with heavy ones, others at each turn, and deal each pair's rows again."""
    order, pairs = sorted(range(len(bins)), key=loads.__getitem__), len(bins) // 2
    for place, light in enumerate(order[:pairs]):
        heavy = order[-1 - (place + turn) % pairs]
        new_loads, new_bins = dealt(sizes, bins[light] + bins[heavy], 2)
        if max(new_loads) < loads[heavy]:
            (loads[light], loads[heavy]), (bins[light], bins[heavy]) = new_loads, new_bins
