"""Which rank writes which tensor. The driver decides it from facts, and sees no tensor."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from controller.checkpoints.entries import Key, name_of
from controller.transport.weights.geometry import Box, Shape, volume, whole
from controller.transport.weights.index import WRAP_SHARDS, not_held_once
from dataproto import DataProtoError


class Held(NamedTuple):
    """What a rank tells the driver of one tensor."""

    shape: Shape
    dtype: torch.dtype
    box: Box
    checksum: str | None  # None if no other rank can hold the same elements
    is_parameter: bool


class Task(NamedTuple):
    """What one rank writes."""

    shards: list[Key]  # as its part of the whole tensor
    own: list[Key]  # under its own name, since an earlier rank has other values for them


class Contents(NamedTuple):
    """What a part's folder holds, by the names of entries and of tensors."""

    ranks: int
    versions: dict[str, list[int]]  # of each entry: the first rank to have each distinct pickle
    own: dict[str, list[int]]  # the ranks that wrote their own copy of a tensor, if any did


def own_key(rank: int, key: Key) -> Key:
    return f"rank-{rank}", *key


def tasks_for(held: Sequence[Mapping[Key, Held]]) -> list[Task]:
    """Elements that several ranks hold alike go to the one that has the least to write."""
    holders: dict[Key, dict[int, Held]] = {}
    for rank, tensors in enumerate(held):
        for key, each in tensors.items():
            holders.setdefault(key, {})[rank] = each
    _check_names(list(holders))
    tasks, sizes = [Task([], []) for _ in held], [0] * len(held)
    for key, by_rank in holders.items():
        shards, differing = _sorted_out(key, by_rank)
        for box, ranks in shards.items():
            writer = min(ranks, key=sizes.__getitem__)
            tasks[writer].shards.append(key)
            sizes[writer] += volume(box) * by_rank[writer].dtype.itemsize
        for rank in differing:
            tasks[rank].own.append(key)
    return tasks


def contents_of(tasks: Sequence[Task], pickles: Sequence[Mapping[Key, str]]) -> Contents:
    """`pickles` has each rank's checksums of its entries."""
    versions: dict[str, dict[str, int]] = {}
    own: dict[str, list[int]] = {}
    for rank, task in enumerate(tasks):
        for key, checksum in pickles[rank].items():
            versions.setdefault(name_of(key), {}).setdefault(checksum, rank)
        for key in task.own:
            own.setdefault(name_of(key), []).append(rank)
    return Contents(len(tasks), {name: [*each.values()] for name, each in versions.items()}, own)


def _sorted_out(key: Key, by_rank: dict[int, Held]) -> tuple[dict[Box, list[int]], list[int]]:
    """The ranks that hold each box as its first holder does, and those that differ from it."""
    first_rank, first = next(iter(by_rank.items()))
    shards: dict[Box, list[int]] = {}
    differing = []
    if not volume(whole(first.shape)):  # torch's tools still expect to find it.
        shards[whole(first.shape)] = [first_rank]
    for rank, each in by_rank.items():
        earlier = first_rank
        if (each.shape, each.dtype) == (first.shape, first.dtype):
            if not volume(each.box):
                continue
            earlier = shards.get(each.box, [rank])[0]
            if each.checksum == by_rank[earlier].checksum:
                shards.setdefault(each.box, []).append(rank)
                continue
        if each.is_parameter:
            raise DataProtoError(
                f"The parameter {name_of(key)!r} differs between rank {earlier} and rank {rank}. "
                f"Copies of a model need one seed and the same gradients. {WRAP_SHARDS}"
            )
        differing.append(rank)
    if list(shards) != [whole(first.shape)] and (gap := not_held_once(first.shape, shards)):
        raise DataProtoError(
            f"The shards of {name_of(key)!r} make no whole: {gap[1]} of them hold element "
            f"{gap[0]}. Return it from every rank of its mesh, and shard it alike on all."
        )
    return shards, differing


def _check_names(keys: Sequence[Key]) -> None:
    by_name: dict[str, Key] = {}
    for key in keys:
        if by_name.setdefault(name_of(key), key) != key:
            raise DataProtoError(f"Two tensors have the name {name_of(key)!r}. Rename one.")
