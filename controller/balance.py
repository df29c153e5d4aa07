"""Shards of near-equal cost, whose row counts are within one of each other."""

import heapq
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataproto import DataProto, DataProtoError, columns
from dataproto.columns import Key

_PARTNERS = 8  # how many of the lightest shards the fullest tries to trade with


def row_costs(batch: DataProto, key: Key) -> np.ndarray:
    """The sum of each row of a column."""
    column: Any = batch._column(key)
    if isinstance(column, Tensor) and column.is_nested:
        costs = np.array([float(row.sum()) for row in column.detach().unbind()])
    elif isinstance(column, Tensor):
        dtype = torch.float64 if column.is_floating_point() else None
        costs = column.detach().unsqueeze(-1).flatten(1).sum(1, dtype=dtype).cpu().numpy()
    else:
        costs = np.array([_total(row) for row in column] if isinstance(column, np.ndarray) else "")
    if costs.dtype.kind not in "iuf" or not np.isfinite(costs).all():
        raise DataProtoError(f"Cannot balance by column {key!r}: it must hold finite numbers.")
    return costs.astype(np.float64)


def balanced(costs: np.ndarray, shards: int) -> list[np.ndarray]:
    """Each shard's rows, in input order."""
    rows = _greedy(costs, shards)
    loads = np.array([costs[each].sum() for each in rows])
    for _ in range(16 * shards):
        if not _relieve_fullest(costs, rows, loads):
            break
    return [np.sort(each) for each in rows]


def _total(row: Any) -> float:
    array = columns.as_array(row)
    return float(array.sum()) if array.dtype.kind in "biuf" else np.nan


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
