"""The driver's part: check that the ranks' manifests make one model, and join them."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from controller.errors import ResultError
from controller.transport.weights.geometry import Box, Shape
from controller.transport.weights.writer import Manifest, ManifestItem

ChunkKey = tuple[int, int]  # the rank that stored a chunk, and its number there


class StoredBox(NamedTuple):
    """Where one box of a family's tensors is stored."""

    box: Box
    chunk: ChunkKey
    stack: int
    positions: Sequence[int]  # in the stack, of each of the family's tensors


@dataclass(eq=False)
class Family:
    """Tensors that lie in the same stacks. Their boxes hold each element exactly once."""

    names: list[str]
    shape: Shape
    dtype: torch.dtype
    boxes: list[StoredBox]


class _Source(NamedTuple):
    rank: int
    item: ManifestItem
    positions: list[int]

    def fingerprints(self) -> np.ndarray:
        found = self.item.fingerprints
        return np.zeros(len(self.positions), np.uint64) if found is None else found[self.positions]


def families_of(manifests: Mapping[int, Manifest], method: str) -> list[Family]:
    """The model that the ranks have returned. Work is done once a family, and not once a name."""
    # Most ranks stack the same names, so these lists are few, however many ranks there are.
    listed: dict[tuple[tuple[str, ...], int], list[tuple[int, ManifestItem]]] = {}
    for rank, manifest in manifests.items():
        for item in manifest.items:
            listed.setdefault((item.names, item.first), []).append((rank, item))
    lists_of: dict[str, tuple[int, ...]] = {}
    for number, (names, _) in enumerate(listed):
        for name in names:
            lists_of[name] = (*lists_of.get(name, ()), number)
    alike: dict[tuple[int, ...], list[str]] = {}
    for name, numbers in lists_of.items():
        alike.setdefault(numbers, []).append(name)

    positions = [dict(zip(names, itertools.count(first))) for names, first in listed]
    holders, families = list(listed.values()), []
    for numbers, members in alike.items():
        sources = []
        for number in numbers:
            found = [positions[number][name] for name in members]
            sources += [_Source(rank, item, found) for rank, item in holders[number]]
        families.append(_family(members, sorted(sources, key=lambda each: each.rank), method))
    return families


def _family(names: list[str], sources: list[_Source], method: str) -> Family:
    def refuse(name: str, problem: str, *culprits: _Source) -> NoReturn:
        ranks = sorted({each.rank for each in culprits})
        raise ResultError(f"In the weights of {method}, {name!r} {problem}", ranks, method)

    first = sources[0]
    shape, dtype = first.item.shape, first.item.dtype
    stored: dict[Box, _Source] = {}
    for source in sources:
        rank, item, _ = source
        if (item.shape, item.dtype) != (shape, dtype):
            problem = (
                f"is {shape} of {dtype} on rank {first.rank}, but {item.shape} of {item.dtype} "
                f"on rank {rank}. {WRAP_SHARDS}"
            )
            refuse(names[0], problem, first, source)
        if item.chunk is not None and (kept := stored.setdefault(item.box, source)) is not source:
            differs = np.flatnonzero(kept.fingerprints() != source.fingerprints())
            if len(differs):
                problem = f"has other values on rank {rank} than on rank {kept.rank}. {WRAP_SHARDS}"
                refuse(names[differs[0]], problem, kept, source)
    if gap := not_held_once(shape, stored):
        element, count = gap
        problem = (
            f"is sharded in several ways: {count} shards hold element {element}. Shard it alike on "
            "all ranks, or return it from one mesh."
            if count
            else f"lacks a shard: no rank stored element {element} of {shape}. Every rank of a "
            "DTensor's mesh must return it."
        )
        refuse(names[0], problem)
    boxes = [
        StoredBox(box, (rank, item.chunk or 0), item.stack, positions)
        for box, (rank, item, positions) in stored.items()
    ]
    return Family(names, shape, dtype, boxes)


def not_held_once(shape: Shape, boxes: Iterable[Box]) -> tuple[list[int], int] | None:
    """An element that is not in exactly one box, and in how many it is."""
    boxes, edges = list(boxes), []
    for dim, size in enumerate(shape):
        ends = {end for box in boxes for end in (box[dim].start, box[dim].stop)}
        edges.append({end: cell for cell, end in enumerate(sorted({0, size, *ends}))})
    counts = np.zeros([len(each) - 1 for each in edges], int)  # of the grid that the edges make
    for box in boxes:
        counts[tuple(slice(at[side.start], at[side.stop]) for at, side in zip(edges, box))] += 1
    if (counts == 1).all():
        return None
    cell = np.argwhere(counts != 1)[0]
    return [list(at)[index] for at, index in zip(edges, cell)], int(counts[tuple(cell)])


WRAP_SHARDS = (
    "A plain tensor stands for the whole. If each rank has a shard, as in Megatron, wrap it with "
    "DTensor.from_local. If these are different tensors, give them different names."
)
