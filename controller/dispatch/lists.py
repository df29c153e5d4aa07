"""The modes that pass arguments whole: to every rank, by rank, or to rank 0."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from controller.dispatch.mode import Arguments, CallSpec, Mode, Planner, Returned, Split, each_rank
from controller.scheduling.records import Replica
from controller.transport.values import Result, StoredValue, ValueHeader, ValueList
from dataproto import DataProtoError


@dataclass(frozen=True, repr=False)
class OneToAll(Mode):
    """Every rank gets every argument."""

    name: str = "ONE_TO_ALL"

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        return Split([arguments] * planner.size, each_rank(planner.size), is_for_all=True)


@dataclass(frozen=True, repr=False)
class ByRank(Mode):
    """Every argument is a list, and each rank gets its item."""

    name: str = "DP_COMPUTE"
    deals_lists = True

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        for key, value in arguments.items():
            if not _is_by_rank(value, planner.size, (list, tuple)):
                raise DataProtoError(
                    f"Argument {key!r} of {spec.method} must be a list of {planner.size}, one "
                    "a rank. To send all ranks the same, use Dispatch.ONE_TO_ALL."
                )
        lists = {key: _items(value) for key, value in arguments.items()}
        tasks = [{key: items[rank] for key, items in lists.items()} for rank in range(planner.size)]
        return Split(tasks, each_rank(planner.size))


@dataclass(frozen=True, repr=False)
class AllToAll(Mode):
    """`ByRank` if every argument is a list with an item for each rank, and else `OneToAll`."""

    name: str = "ALL_TO_ALL"
    deals_lists = True

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        are_by_rank = all(_is_by_rank(value, planner.size, (list,)) for value in arguments.values())
        return (ByRank() if are_by_rank else OneToAll()).split(arguments, spec, planner)


@dataclass(frozen=True, repr=False)
class Unnamed(AllToAll):
    """The mode of a bare `@register()`: `OneToAll`, unless verl would deal the arguments out."""

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        values = arguments.values()
        if values and all(_is_by_rank(value, planner.size, (list,)) for value in values):
            raise DataProtoError(
                f"{spec.method} names no dispatch mode, and was given as many items as it has "
                "ranks. Register it with Dispatch.ONE_TO_ALL to give every rank the whole list, or "
                "with Dispatch.ALL_TO_ALL to give each rank one item."
            )
        return OneToAll().split(arguments, spec, planner)

    def __repr__(self) -> str:
        return "no dispatch mode"


@dataclass(frozen=True, repr=False)
class RankZero(Mode):
    """Rank 0 alone gets every argument, and its result is the call's."""

    name: str = "RANK_ZERO"

    def split(self, arguments: Arguments, spec: CallSpec, planner: Planner) -> Split:
        return Split([arguments], [Replica((0,), 0)])

    def collect(self, split: Split, returned: Mapping[int, Returned], spec: CallSpec) -> Result:
        return returned[0].result

    def __repr__(self) -> str:
        return "Execute.RANK_ZERO"


def _is_by_rank(value: Any, size: int, sequences: tuple[type, ...]) -> bool:
    if isinstance(value, ValueList):
        return value.sequence in sequences and len(value.items) == size
    header = value.header if isinstance(value, StoredValue) else ValueHeader.of(value)
    return header.sequence in sequences and header.length == size


def _items(value: Any) -> Sequence[Any]:
    if isinstance(value, ValueList):
        return value.items
    return value.fetch() if isinstance(value, StoredValue) else value
