"""From the ranks' replies to a call's result."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from controller.backend import Backend
from controller.crew import Flight
from controller.errors import ResultError
from controller.heads import Outgoing, restore_changed
from controller.packet import Packed, unpack
from controller.pieces import Keys, Read, read_rows, set_row_mask
from controller.plan import Plan
from controller.sources import Pieces, Source
from dataproto import DataProto, DataProtoError, Metrics, columns
from dataproto.joining import How


class Answers:
    """The replies of the ranks whose results count. Their bodies are still in the store."""

    def __init__(
        self, backend: Backend, flight: Flight, heads: Outgoing, plan: Plan | None
    ) -> None:
        self._backend, self._method, self._heads, self._plan = backend, flight.method, heads, plan
        self.ranks = list(flight.tickets if plan is None else plan.collected)
        self._replies = {rank: flight.replies[rank] for rank in self.ranks}
        self._bodies = {rank: flight.tickets[rank].body for rank in self.ranks}

    @property
    def are_batches(self) -> bool:
        return all(reply.head is not None for reply in self._replies.values())

    def each(self) -> list[Any]:
        """Every result by itself. Balanced rows are as if they had been dealt in order."""
        if self._plan and self._plan.order is not None and (ranks := self._with_columns()):
            with self._collecting():
                self._head(ranks)  # Rows change lists, so their settings must agree.
            parts = self._rows(ranks).chunk(len(ranks))
            return [self._finished(part, [rank]) for part, rank in zip(parts, ranks)]
        results = []
        for rank, body in zip(self.ranks, self._backend.get(list(self._bodies.values()))):
            reply = self._replies[rank]
            if reply.head is None:
                results.append(unpack(body))
            else:
                rows = self._real_rows(rank) if self._keeps_rows and reply.has_columns else None
                batch = read_rows([Read({rank: (0, rows)})], [body])
                set_row_mask(batch, self._row_mask([rank], None))
                results.append(self._finished(batch, [rank]))
        return results

    def metrics(self) -> Metrics:
        if self.are_batches:
            heads = (self._heads.receive(r.head)[0] for r in self._replies.values() if r.head)
            return Metrics([head.metrics for head in heads])
        return metrics_of(self.each())

    def joined(self) -> Any:
        """The results as one batch, or None if there are none."""
        if not self._can_join():
            return None
        batch = self._rows(self._with_columns() or self.ranks)
        with self._collecting():
            return self._finished(batch, self.ranks)

    def stored(self) -> Source | None:
        """`joined`, with the rows left where they are."""
        if not self._can_join():
            return None
        ranks = self._with_columns()
        templates: dict[Packed, int] = {}  # each with the first rank that has it; usually just one
        for rank in ranks:
            templates.setdefault(self._replies[rank].template or b"", rank)
        is_bare = self._replies[self.ranks[0]].is_bare
        with self._collecting():
            head, packed_meta = self._head(self.ranks)
            if not ranks:
                return Source(head, 0, packed_meta=packed_meta, is_bare=is_bare)
            parts = {rank: (n, None) for n, rank in enumerate(templates.values())}
            outline = read_rows([Read(parts)], list(templates))
        sizes = [self._real_rows(rank).stop for rank in ranks]
        order = self._plan.order if self._plan else None
        handles = [self._bodies[rank] for rank in ranks]
        lengths = [self._replies[rank].length for rank in ranks]
        pieces = Pieces(self._backend, handles, lengths, np.cumsum([0, *sizes]), order)
        stored, mask = {pieces: Keys.of(outline)}, self._row_mask(ranks, order)
        return Source(outline.union(head), sum(sizes), (), stored, packed_meta, is_bare, mask)

    def _rows(self, ranks: Sequence[int]) -> DataProto:
        """The ranks' rows as one batch, without filler and in the order of the input."""
        strip = self._keeps_rows and self._replies[ranks[0]].has_columns
        parts = {r: (n, self._real_rows(r) if strip else None) for n, r in enumerate(ranks)}
        order = self._plan.order if self._plan and strip else None
        bodies = self._backend.get([self._bodies[rank] for rank in ranks])
        with self._collecting():
            batch = read_rows([Read(parts, order)], bodies)
        set_row_mask(batch, self._row_mask(ranks, order))
        return batch

    @contextmanager
    def _collecting(self) -> Iterator[None]:
        try:
            yield
        except DataProtoError as error:
            advice = "Pad it to one width in the method, or make it jagged."
            problem = re.sub("Pass pad_values.*", advice, str(error))
            raise DataProtoError(
                f"In the results of {self._method}, one part a rank: {problem}"
            ) from None

    def _row_mask(self, ranks: Sequence[int], order: np.ndarray | None) -> np.ndarray | None:
        replies = {r: self._replies[r] for r in ranks if self._replies[r].has_columns}
        if all(reply.row_mask is None for reply in replies.values()):
            return None
        masks = {
            r: np.ones(x.length, bool) if x.row_mask is None else x.row_mask
            for r, x in replies.items()
        }
        mask = np.concatenate([mask[self._real_rows(rank)] for rank, mask in masks.items()])
        return mask if order is None else mask[order]

    @property
    def _keeps_rows(self) -> bool:
        return self._plan is not None and self._plan.keeps_rows

    def _can_join(self) -> bool:
        if all(reply.type_name == "NoneType" for reply in self._replies.values()):
            return False
        for rank, reply in self._replies.items():
            if reply.head is None:
                raise ResultError(
                    f"{self._method} returned a {reply.type_name} on rank {rank}, but its results "
                    "are concatenated. Return a DataProto (for numbers alone, DataProto(metrics="
                    "...)), or a TensorDict with one batch dimension.",
                    [rank],
                    self._method,
                )
        return True

    def _with_columns(self) -> list[int]:
        ranks = [rank for rank, reply in self._replies.items() if reply.has_columns]
        if ranks and self._keeps_rows:
            for rank in self.ranks:
                self._real_rows(rank)
        return ranks

    def _real_rows(self, rank: int) -> slice:
        reply = self._replies[rank]
        if self._plan is None or not self._plan.keeps_rows:
            return slice(0, reply.length, 1)
        shard, returned = self._plan.collected[rank], reply.length * reply.has_columns
        if returned != columns.count(shard.rows):
            raise ResultError(
                f"{self._method} got {columns.count(shard.rows)} rows on rank {rank} and returned "
                f"{returned}. With pad, balance or a batch's auto_padding it must return its "
                "shard's rows in the order received, or only metrics. To filter rows, drop those.",
                [rank],
                self._method,
            )
        return slice(0, shard.real, 1)

    def _head(self, ranks: Sequence[int]) -> tuple[DataProto, dict[str, Packed]]:
        heads, packed_meta = {}, {}
        for rank in sorted(ranks):
            if (sent := self._replies[rank].head) is not None:
                heads[rank], packed = self._heads.receive(sent)
                packed_meta.update(packed)
        return DataProto._concat(heads, How()), packed_meta

    def _finished(self, batch: DataProto, ranks: Sequence[int]) -> Any:
        head, packed_meta = self._head(ranks)
        if self._heads.may_be_stale:
            restore_changed(head.meta_info, packed_meta)
        batch.meta_info, batch._metrics = head.meta_info, head.metrics
        return batch.to_tensordict() if self._replies[ranks[0]].is_bare else batch


class Value:
    """A future's result that is not one batch in the store."""

    def __init__(
        self, fetch: Callable[[], Any], metrics: Callable[[], Metrics] | None = None
    ) -> None:
        self.fetch = fetch
        # Once only, as numbers in a plain dict get their identity when they are read.
        self.metrics = functools.cache(metrics or (lambda: metrics_of(fetch())))


def metrics_of(result: Any) -> Metrics:
    results = result if isinstance(result, list) else [result]
    return Metrics([each.metrics if isinstance(each, DataProto) else each for each in results])
