"""Shards of near-equal cost, made by moving few rows out of the even shards.

A call's input usually lies in the even shards of the call that made it, so a row that stays in its
even shard does not travel. The plan still depends on the costs alone, and so repeats exactly.

An *item* is a row, or a group of rows that must stay together. A shard's *load* is its items' cost.
"""

import functools
import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np

from dataproto.transit import dealt, even_slices

ItemsByShard = list[np.ndarray]

_TOLERANCE = 0.01  # how far the heaviest shard may be above the mean
_TRIES_A_SHARD = 16  # This bounds the work where the tolerance is out of reach.
_PARTNERS = 8  # how many of the lightest shards the heaviest tries to swap with, after a deal


def balanced(costs: np.ndarray, shards: int) -> ItemsByShard:
    """Each shard's rows, in input order. Their counts are within one of each other."""
    return _balanced(costs.astype(np.float64).tobytes(), shards)


@functools.lru_cache(4)  # The calls of one step balance the same rows.
def _balanced(costs_as_bytes: bytes, shards: int) -> ItemsByShard:
    costs = np.frombuffer(costs_as_bytes)
    exchanged = _exchanged(costs, _even(len(costs), shards), keeps_counts=True)
    return [np.sort(rows) for rows in _better_of(costs, exchanged, _dealt_evenly)]


def balanced_groups(
    groups: Sequence[np.ndarray], costs: np.ndarray | None, shards: int, pad: bool
) -> ItemsByShard:
    """Each shard's rows, in input order, with every group whole. With no `costs`, a row costs 1.

    With `pad`, groups are only swapped. A shard that gained one would force filler on all others.
    """
    sizes = np.array([len(group) for group in groups], np.float64)
    weights = sizes if costs is None else np.array([costs[g].sum() for g in groups], np.float64)
    if len(set(weights.tolist())) <= 1:  # Neighbours stay together, so their rows need no copy.
        chosen = _even(len(groups), shards)
    else:
        exchanged = _exchanged(weights, _even_by_rows(sizes, shards), keeps_counts=pad)
        chosen = _better_of(weights, exchanged, _dealt)
    nothing = np.zeros(0, np.int64)
    return [np.sort(np.concatenate([nothing, *(groups[n] for n in each)])) for each in chosen]


# Exchanging few items


def _even(items: int, shards: int) -> ItemsByShard:
    return [np.arange(each.start, each.stop) for each in even_slices(items, shards)]


def _even_by_rows(sizes: np.ndarray, shards: int) -> ItemsByShard:
    """Each group in the even shard that has its middle row, unless that leaves a shard empty."""
    middles = sizes.cumsum() - sizes / 2
    starts = [each.start for each in even_slices(int(sizes.sum()), shards)]
    found = np.split(np.arange(len(sizes)), np.searchsorted(middles, starts[1:]))
    return found if all(map(len, found)) else _even(len(sizes), shards)


def _exchanged(costs: np.ndarray, shards: ItemsByShard, keeps_counts: bool) -> ItemsByShard:
    """Have the heaviest shard trade with the others, the lightest first, while that helps."""
    loads, tries = _loads(costs, shards), _TRIES_A_SHARD * len(shards)
    goal = _goal(loads)
    while (before := loads.max()) > goal and tries > 0:
        heavy = int(loads.argmax())
        for light in np.argsort(loads, kind="stable")[:-1]:
            tries -= 1
            ours, theirs = shards[heavy], shards[light]
            may_give = len(ours) > (len(theirs) if keeps_counts else 1)
            if traded := _trade(costs, ours, theirs, loads[heavy] - loads[light], may_give):
                shards[heavy], shards[light] = traded
                loads[[heavy, light]] = _loads(costs, traded)
                if loads[heavy] <= goal or loads[heavy] < loads.max():
                    break
        if loads[heavy] >= before:
            break
    return shards


def _trade(
    costs: np.ndarray, heavy: np.ndarray, light: np.ndarray, gap: float, may_give: bool
) -> ItemsByShard | None:
    """The two shards after the few swaps that best close the gap, or None if no swap narrows it.

    With `may_give`, the heavy shard may also give one item and take none.
    """
    heavy = heavy[np.argsort(-costs[heavy], kind="stable")]
    light = light[np.argsort(costs[light], kind="stable")]
    given, offered = costs[heavy], costs[light]
    if may_give:  # Giving is a swap for an imaginary item, numbered -1, that costs nothing.
        position = np.searchsorted(offered, 0)
        light, offered = np.insert(light, position, -1), np.insert(offered, position, 0)

    # Swap the costliest items for the cheapest until one more such swap would overshoot. Then
    # choose the last swap to fit what is left of the gap.
    pairs = min(len(heavy), len(light))
    steps = given[:pairs] - offered[:pairs]
    whole = int(np.searchsorted(steps[steps > 0].cumsum(), gap / 2))
    ours, theirs = list(range(whole)), list(range(whole))
    if last := _best_swap(given[whole:], offered[whole:], gap - 2 * steps[:whole].sum()):
        ours.append(whole + last[0])
        theirs.append(whole + last[1])
    if not ours:
        return None
    heavy[ours], light[theirs] = light[theirs], heavy[ours]
    return [heavy[heavy >= 0], light[light >= 0]]


def _best_swap(given: np.ndarray, offered: np.ndarray, gap: float) -> tuple[int, int] | None:
    """The positions of the two costs whose swap best closes the gap. `offered` is sorted."""
    if gap <= 0 or not len(given) or not len(offered):
        return None
    above = np.searchsorted(offered, given - gap / 2)
    nearest = np.stack([above - 1, above]).clip(0, len(offered) - 1)
    moved = given - offered[nearest]
    side, ours = divmod(int(np.abs(moved - gap / 2).argmin()), len(given))
    return (ours, int(nearest[side, ours])) if 0 < moved[side, ours] < gap else None


def _loads(costs: np.ndarray, shards: ItemsByShard) -> np.ndarray:
    return np.array([costs[items].sum() for items in shards])


def _goal(loads: np.ndarray) -> float:
    return float(loads.mean() + _TOLERANCE * abs(loads.mean()))


# Dealing all items afresh, which does better where a shard has few


def _better_of(
    costs: np.ndarray, exchanged: ItemsByShard, deal: Callable[[np.ndarray, int], ItemsByShard]
) -> ItemsByShard:
    """`exchanged`, unless it misses the tolerance and a fresh deal has a lighter heaviest shard."""
    if (loads := _loads(costs, exchanged)).max() <= _goal(loads):
        return exchanged
    afresh = _levelled(costs, deal(costs, len(exchanged)))
    # Sums are exact here, so that the order of a shard's items cannot break a tie.
    return min(exchanged, afresh, key=lambda shards: max(math.fsum(costs[each]) for each in shards))


def _dealt(costs: np.ndarray, shards: int) -> ItemsByShard:
    _, items = dealt(costs.tolist(), list(range(len(costs))), shards)
    return [np.array(each, dtype=np.int64) for each in items]


def _dealt_evenly(costs: np.ndarray, shards: int) -> ItemsByShard:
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


def _levelled(costs: np.ndarray, shards: ItemsByShard) -> ItemsByShard:
    """Swap single items between the heaviest shard and a light one, while that helps."""
    loads = _loads(costs, shards)
    for _ in range(_TRIES_A_SHARD * len(shards)):
        heavy = int(loads.argmax())
        for light in np.argsort(loads, kind="stable")[:_PARTNERS]:
            if (gap := loads[heavy] - loads[light]) <= 0:
                continue
            ours = shards[heavy]
            theirs = shards[light] = shards[light][np.argsort(costs[shards[light]], kind="stable")]
            if swap := _best_swap(costs[ours], costs[theirs], gap):
                given, taken = ours[swap[0]], theirs[swap[1]]
                ours[swap[0]], theirs[swap[1]] = taken, given
                loads[heavy] -= costs[given] - costs[taken]
                loads[light] += costs[given] - costs[taken]
                break
        else:
            break
    return shards
