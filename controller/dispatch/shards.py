"""Which rows each task gets, and how the results go back together. Plain data."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from controller.dispatch.balance import balanced, balanced_groups
from controller.errors import name_ranks
from controller.scheduling.records import Replica
from dataproto import DataProtoError
from dataproto.transit import Rows, count, even_slices, positions


class Shard(NamedTuple):
    """The rows of the input that one task gets."""

    rows: Rows
    real: int  # how many of them are real; the rest, at the end, are filler

    @property
    def has_filler(self) -> bool:
        return self.real < count(self.rows)

    def real_positions(self) -> np.ndarray:
        return positions(self.rows)[: self.real].copy()


class Sharding(NamedTuple):
    shards: list[Shard]
    keeps_rows: bool  # whether a result must have its shard's rows
    order: np.ndarray | None  # Input row i is row order[i] of the shards' real rows, end to end.


def into_shards(
    length: int,
    shards: int,
    pad: bool = False,
    costs: np.ndarray | None = None,
    groups: Sequence[np.ndarray] | None = None,
) -> Sharding:
    """A shard for each replica, balanced by the rows' `costs`. Each of `groups` stays in one."""
    parts: Sequence[Rows]
    if groups is not None:
        parts = balanced_groups(groups, costs, shards, pad)
    else:
        parts = even_slices(length, shards) if costs is None else balanced(costs, shards)
    size = max(map(count, parts))
    found = [Shard(_filled(rows, size) if pad else rows, count(rows)) for rows in parts]
    is_in_order = costs is None and groups is None
    return Sharding(found, pad or not is_in_order, None if is_in_order else _order(parts))


def into_pieces(length: int, rows: int, groups: Sequence[np.ndarray] | None = None) -> Sharding:
    """Pieces of `rows` rows. With `groups`, a piece has as many as fit, and at least one."""
    if not groups:
        starts = range(0, max(length, 1), rows)
        slices = [slice(start, min(start + rows, length), 1) for start in starts]
        return Sharding([Shard(each, count(each)) for each in slices], False, None)
    pieces: list[list[np.ndarray]] = []
    room = 0
    for group in groups:
        if len(group) > room:
            pieces.append([])
            room = rows
        pieces[-1].append(group)
        room -= len(group)
    parts = [np.sort(np.concatenate(piece)) for piece in pieces]
    return Sharding([Shard(part, len(part)) for part in parts], True, _order(parts))


def declared_replicas(name: str, declared: Sequence[tuple[int, bool] | None]) -> list[Replica]:
    """The replicas that the ranks' `(dp_rank, is_collect)` make, by shard."""
    ranks, collectors = defaultdict(list), defaultdict(list)
    for rank, declaration in enumerate(declared):
        if declaration is None:
            raise DataProtoError(
                f"Mesh {name!r} is not declared on rank {rank}. Every worker must call "
                f"self.register_mesh({name!r}, dp_rank=..., is_collect=...)."
            )
        dp_rank, is_collect = declaration
        ranks[dp_rank].append(rank)
        if is_collect:
            collectors[dp_rank].append(rank)
    for shard in range(max(ranks) + 1):
        if len(collectors[shard]) != 1:
            found = name_ranks(collectors[shard]) or "no rank"
            raise DataProtoError(
                f"Shard {shard} of mesh {name!r} is collected by {found}. Each dp_rank, "
                "counted from 0, needs exactly one collector (is_collect=True)."
            )
    return [Replica(ranks[shard], collectors[shard][0]) for shard in sorted(ranks)]


def _order(parts: Sequence[Rows]) -> np.ndarray:
    return np.argsort(np.concatenate([positions(rows) for rows in parts]))


def _filled(rows: Rows, size: int) -> Rows:
    if count(rows) == size:
        return rows
    real = positions(rows)
    # A shard repeats a row of its own if it can, so that padding fetches nothing more.
    return np.concatenate([real, np.full(size - len(real), real[0] if len(real) else 0)])
