"""Who gets which rows, and how the results go back together: plain data, for both backends."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from controller.balance import balanced
from controller.errors import name_ranks
from dataproto import DataProtoError
from dataproto.columns import Rows, count, even_slices


class Mesh(NamedTuple):
    shard_of: Sequence[int]  # by rank
    collector_of: Sequence[int]  # by shard

    @classmethod
    def flat(cls, size: int) -> "Mesh":
        return cls(range(size), range(size))

    @classmethod
    def declared(cls, name: str, places: Sequence[tuple[int, bool] | None]) -> "Mesh":
        """The mesh that the ranks' `(dp_rank, is_collect)` make."""
        shard_of, collectors = [], defaultdict(list)
        for rank, place in enumerate(places):
            if place is None:
                raise DataProtoError(
                    f"Mesh {name!r} is not declared on rank {rank}. Every worker must call "
                    f"self.register_mesh({name!r}, dp_rank=..., is_collect=...)."
                )
            shard_of.append(place[0])
            if place[1]:
                collectors[place[0]].append(rank)
        for shard in range(max(shard_of) + 1):
            if len(collectors[shard]) != 1:
                found = name_ranks(collectors[shard]) or "no rank"
                raise DataProtoError(
                    f"Shard {shard} of mesh {name!r} is collected by {found}. Each dp_rank, "
                    "counted from 0, needs exactly one collector (is_collect=True)."
                )
        return cls(shard_of, [collectors[shard][0] for shard in range(max(shard_of) + 1)])


class Shard(NamedTuple):
    rows: Rows
    real: int  # The rows after these are filler.


@dataclass(frozen=True)
class Plan:
    shards: list[Shard]
    shard_of: Sequence[int]  # by rank
    collected: dict[int, Shard]  # the ranks whose results count, in the order of their shards
    keeps_rows: bool  # whether a result must have its shard's rows
    order: np.ndarray | None  # Input row i is row order[i] of the shards' real rows, end to end.


def split(length: int, mesh: Mesh, pad: bool = False, costs: np.ndarray | None = None) -> Plan:
    """Plan a call on `length` rows, balanced by their `costs` if there are any."""
    parts: Sequence[Rows] = even_slices(length, len(mesh.collector_of))
    order = None
    if costs is not None:
        parts = balanced(costs, len(parts))
        order = np.argsort(np.concatenate(parts))
    size = -(-length // len(parts))
    shards = [Shard(_filled(rows, size) if pad else rows, count(rows)) for rows in parts]
    collected = {
        r: shard for r, shard in zip(mesh.collector_of, shards) if shard.real or not length
    }
    return Plan(shards, mesh.shard_of, collected, pad or costs is not None, order)


def positions(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def locate(
    rows: Rows, bounds: np.ndarray, order: np.ndarray | None
) -> tuple[dict[int, Rows], np.ndarray | None]:
    """Find a batch's `rows` in the pieces that hold it; piece `i` starts at `bounds[i]`.

    Returns the rows to take from each piece that has any, and the order to put them in.
    """
    if order is None and isinstance(rows, slice):
        first, last = np.searchsorted(bounds, [rows.start, rows.stop - 1], side="right") - 1
        found: dict[int, Rows] = {}
        for piece in range(first, last + 1):
            start, stop = int(bounds[piece]), int(bounds[piece + 1])
            if min(stop, rows.stop) > max(start, rows.start):
                found[piece] = slice(max(rows.start - start, 0), min(rows.stop, stop) - start, 1)
        return found, None
    wanted = positions(rows) if order is None else order[rows]
    ascending = np.argsort(wanted, kind="stable")
    wanted = wanted[ascending]
    pieces, starts = np.unique(np.searchsorted(bounds, wanted, side="right") - 1, return_index=True)
    runs = zip(pieces.tolist(), np.split(wanted, starts[1:]))
    return {piece: _simplest(run - bounds[piece]) for piece, run in runs}, np.argsort(ascending)


def _filled(rows: Rows, size: int) -> Rows:
    if count(rows) == size:
        return rows
    real = positions(rows)
    # A shard repeats a row of its own if it can, so that padding fetches nothing more.
    return np.concatenate([real, np.full(size - len(real), real[0] if len(real) else 0)])


def _simplest(rows: np.ndarray) -> Rows:
    """A run of consecutive rows as a slice, which is taken without a copy."""
    return slice(int(rows[0]), int(rows[-1]) + 1, 1) if (np.diff(rows) == 1).all() else rows
