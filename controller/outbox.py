"""From a call's arguments to each rank's message."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from controller import heads
from controller.backend import Backend, Handle
from controller.crew import packed_argument
from controller.messages import Assignment, Place, Request
from controller.packet import pack
from controller.plan import Plan, Shard
from controller.sources import Source


class Kept(NamedTuple):
    """An argument that is already serialized."""

    handle: Handle


class ByRank(NamedTuple):
    """An argument that differs by rank."""

    items: Sequence[Any]


class Outbox:
    """Everything is serialized and stored before anything is sent, so no call is half made."""

    def __init__(
        self,
        backend: Backend,
        name: str,
        arguments: Mapping[Place, Any],
        ranks: Sequence[int],
        plan: Plan | None,
    ) -> None:
        self._backend, self._name, self._arguments = backend, name, arguments
        self.ranks, self.plan = ranks, plan
        self.heads = heads.Outgoing()
        self.sources = {p: v.mapped(backend) for p, v in arguments.items() if isinstance(v, Source)}

    def messages(
        self,
        role: str,
        method: str | Callable[..., Any],
        *,
        borrow: bool = False,
        wants_template: bool = False,
        as_futures: Collection[Place] = (),
    ) -> dict[int, list[Handle]]:
        sent = {p: (self._packed(s, self._head), s.is_bare) for p, s in self.sources.items()}
        places, common = list(self._arguments), self.heads.common
        request = Request(
            role, method, places, sent, common, list(as_futures), borrow, wants_template
        )
        shared = self._keep(request)
        by_rank = {p: v.items for p, v in self._arguments.items() if isinstance(v, ByRank)}
        same = {
            place: self._keep(value)
            for place, value in self._arguments.items()
            if place not in by_rank and place not in self.sources
        }
        dealt: dict[int | None, tuple[dict[Place, Any], list[Handle]]] = {}  # once a shard
        messages = {}
        for rank in self.ranks:
            shard = None if self.plan is None else self.plan.shard_of[rank]
            if shard not in dealt:
                dealt[shard] = self._packed(shard, self._deal)
            batches, pieces = dealt[shard]
            values = same | {place: self._keep(items[rank]) for place, items in by_rank.items()}
            numbers = {place: len(pieces) + index for index, place in enumerate(values)}
            is_collected = self.plan is None or rank in self.plan.collected
            assignment = self._keep(Assignment(numbers, batches, is_collected))
            messages[rank] = [shared, assignment, *pieces, *values.values()]
        return messages

    def _head(self, source: Source) -> heads.Sent:
        return self.heads.send(source.outline, source.packed_meta)

    def _deal(self, shard: int | None) -> tuple[dict[Place, Any], list[Handle]]:
        batches: dict[Place, Any] = {}
        pieces: list[Handle] = []
        for place, source in self.sources.items():
            dealt = Shard(slice(0, source.length, 1), source.length)
            if self.plan is not None and shard is not None and source.has_columns:
                dealt = self.plan.shards[shard]
            batches[place] = source.deal(dealt.rows, self._backend, pieces), source.mask_of(dealt)
        return batches, pieces

    def _keep(self, value: Any) -> Handle:
        if isinstance(value, Kept):
            return value.handle
        return self._backend.put(self._packed(value, pack))

    def _packed(self, value: Any, serialize: Callable[[Any], Any]) -> Any:
        return packed_argument(self._name, value, serialize)
