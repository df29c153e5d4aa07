"""Shards of near-equal cost."""

import functools
import heapq
from collections.abc import Sequence

import numpy as np

from dataproto.transit import even_slices

_PARTNERS = 8  # how many of the lightest shards the fullest tries to trade with


def balanced(costs: np.ndarray, shards: int) -> list[np.ndarray]:
    """Each shard's rows, in input order. Their counts are within one of each other."""
    return _balanced(costs.astype(np.float64).tobytes(), shards)


@functools.lru_cache(4)  # The calls of one step balance the same rows.
def _balanced(costs_as_bytes: bytes, shards: int) -> list[np.ndarray]:
    costs = np.frombuffer(costs_as_bytes)
    return _levelled(costs, _greedy(costs, shards))


def balanced_groups(
    groups: Sequence[np.ndarray], costs: np.ndarray | None, shards: int
) -> list[np.ndarray]:
    """Each shard's rows, in input order, with every group whole. With no `costs`, a row costs 1."""
    weights = np.array([len(g) if costs is None else costs[g].sum() for g in groups], np.float64)
    if len(set(weights.tolist())) <= 1:  # Neighbours stay together, so their rows need no copy.
        chosen = [np.arange(len(groups))[each] for each in even_slices(len(groups), shards)]
    else:
        chosen = _levelled(weights, _costliest_first(weights, shards))
    nothing = np.zeros(0, np.int64)
    return [np.sort(np.concatenate([nothing, *(groups[n] for n in each)])) for each in chosen]


def _levelled(costs: np.ndarray, rows: list[np.ndarray]) -> list[np.ndarray]:
    loads = np.array([costs[each].sum() for each in rows])
    for _ in range(16 * len(rows)):
        if not _relieve_fullest(costs, rows, loads):
            break
    return [np.sort(each) for each in rows]


def _costliest_first(costs: np.ndarray, shards: int) -> list[np.ndarray]:
    """Give each item, the costliest first, to the lightest shard, or else to the emptiest."""
    items: list[list[int]] = [[] for _ in range(shards)]
    heap = [(0.0, 0, shard) for shard in range(shards)]
    for item in np.argsort(-costs, kind="stable").tolist():
        load, count, shard = heap[0]
        items[shard].append(item)
        heapq.heapreplace(heap, (load + float(costs[item]), count + 1, shard))
    return [np.array(each, dtype=np.int64) for each in items]


def _greedy(costs: np.ndarray, shards: int) -> list[np.ndarray]:
    """Give each row, the costliest first, to the lightest shard that has room."""
    size, spare = divmod(len(costs), shards)
    rows: list[list[int]] = [[] for _ in range(shards)]
    heap = [(0.0, shard) for shard in range(shards)]
    for row in np.argsort(-costs, kind="stable").tolist():
        load, shard = heapq.heappop(heap)
        while len(rows[shard]) >= size + bool(spare):
            load, shard = heapq.heappop(heap)
        spare -= len(rows[shard]) == size
        rows[shard].append(row)
        heapq.heappush(heap, (load + float(costs[row]), shard))
    return [np.array(each, dtype=np.int64) for each in rows]


def _relieve_fullest(costs: np.ndarray, rows: list[np.ndarray], loads: np.ndarray) -> bool:
    """Swap the pair of rows that best levels the fullest shard with a light one, if any does."""
    full = int(loads.argmax())
    for light in np.argsort(loads, kind="stable")[:_PARTNERS]:
        gap = loads[full] - loads[light]
        if gap <= 0 or not len(rows[light]) or not len(rows[full]):
            continue
        rows[light] = rows[light][np.argsort(costs[rows[light]], kind="stable")]
        given, offered = costs[rows[full]], costs[rows[light]]
        above = np.searchsorted(offered, given - gap / 2)
        nearest = np.stack([above - 1, above]).clip(0, len(offered) - 1)
        moved = given - offered[nearest]
        side, ours = np.unravel_index(np.abs(moved - gap / 2).argmin(), moved.shape)
        if 0 < moved[side, ours] < gap:
            theirs = nearest[side, ours]
            rows[full][ours], rows[light][theirs] = rows[light][theirs], rows[full][ours]
            loads[full] -= moved[side, ours]
            loads[light] += moved[side, ours]
            return True
    return False
