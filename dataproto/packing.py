"""Rows into few bins of near-equal cost, none over a budget."""

import heapq
from bisect import bisect_right

import numpy as np

Bins = list[list[int]]  # the rows of each bin

_LEVELLING_ROUNDS = 8  # Each halves the gap between a light bin and a heavy one, where it can.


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
    loads, bins = _dealt(sizes, list(range(len(sizes))), count)
    if max(loads, default=0) > budget:
        bins = packed + [[] for _ in range(count - len(packed))]
        loads = [sum(sizes[row] for row in rows) for rows in bins]
    for turn in range(_LEVELLING_ROUNDS):
        if count < 2 or min(loads) >= 0.99 * max(loads):
            break
        _level(sizes, loads, bins, turn)
    return bins


def _dealt(sizes: list[float], rows: list[int], count: int) -> tuple[list[float], Bins]:
    """Give each row, the costliest first, to the lightest bin; on a tie, to the emptiest."""
    bins: Bins = [[] for _ in range(count)]
    heap: list[tuple[float, int, int]] = [(0, 0, number) for number in range(count)]
    for row in sorted(rows, key=sizes.__getitem__, reverse=True):
        load, held, number = heap[0]
        bins[number].append(row)
        heapq.heapreplace(heap, (load + sizes[row], held + 1, number))
    return [load for load, _, _ in heap], [bins[number] for _, _, number in heap]


def _level(sizes: list[float], loads: list[float], bins: Bins, turn: int) -> None:
    """Pair light bins with heavy ones, others at each turn, and deal each pair's rows again."""
    order, pairs = sorted(range(len(bins)), key=loads.__getitem__), len(bins) // 2
    for place, light in enumerate(order[:pairs]):
        heavy = order[-1 - (place + turn) % pairs]
        new_loads, new_bins = _dealt(sizes, bins[light] + bins[heavy], 2)
        if max(new_loads) < loads[heavy]:
            (loads[light], loads[heavy]), (bins[light], bins[heavy]) = new_loads, new_bins
