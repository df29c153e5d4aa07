"""One run of a worker's method, and what it records on its batches.

Each batch that the method is given, or makes from one, knows its `Scope`. When the method first
reaches for such a batch's `metrics` or `meta_info`, a `Watch` notes the entries that are there.
When it returns, whatever each watched batch has gained is added to the result. So `Metrics.add`
does no extra work, and a batch whose metrics are never used costs nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dataproto.filler import FillerCheck, running_check
from dataproto.meta import METRICS_KEY, adopt_metrics
from dataproto.metrics import entries, kinds
from dataproto.metrics.entries import Layer, lock, rank_override, writer
from dataproto.metrics.record import Metrics
from dataproto.shard import ShardInfo


class Scope:
    """It is open from when the arguments are read until the method's answer has been made."""

    is_open = True
    is_reading_arguments = True
    has_totals = False  # whether the method is registered with `totals`
    failed_tries = 0
    tensordict_info: ShardInfo | None = None  # for batches that are made of a bare `TensorDict`

    def __init__(self) -> None:
        self.filler = FillerCheck()
        self.watches: list[Watch] = []
        self._first_id = next(writer.ids)

    def enter(self) -> None:
        """Make this the scope of the current thread or task, and of the tasks that it starts."""
        _running.set(self)
        running_check.set(self.filler)

    def close(self) -> None:
        """A batch that the worker keeps is an ordinary one from now on."""
        self.is_open, self.watches = False, []
        self.filler.clear()

    def completed(
        self, metrics: Metrics, gains: Iterable[Change], losses: Iterable[Change]
    ) -> Metrics:
        """A result's `metrics` with the entries that they lack of `gains`, but none of `losses`.

        `metrics` is not changed, since the worker may return the same batch again.
        """
        held = layers_of(metrics)
        gained = [each for change in gains if (each := change.gained(but_for=held))]
        if not gained:
            return metrics
        # A layer that has bytes came with the call, and is not worth unpickling.
        unwanted = _ids(layer for layer in held if not layer.has_bytes)
        unwanted.update(*(change.lost() for change in losses))
        missing = Metrics(gained)
        declared, table = missing._contents()
        table = {key: self._in_order(run, unwanted) for key, run in table.items()}
        table = {key: run for key, run in table.items() if run}
        declared = {key: kinds.inherited(declared, key) for key in table}
        whole = metrics.copy().merge(Metrics._of(declared, table, missing._on_device))
        for key in table:
            if kinds.kind_in(whole._declared, key) == "last":
                run = self._in_order(whole._entries(key), set())
                whole._drop_entries(key)
                whole.merge(Metrics._of({key: None}, {key: run}))
        return whole

    def _in_order(self, run: Sequence[entries.Entry], unwanted: set[int]) -> list[entries.Entry]:
        """Entries from before the call, as they stand, and then its own as they were recorded."""
        own = range(self._first_id, next(writer.ids))
        kept = (entry for entry in run if entry[0] not in unwanted)
        return sorted(kept, key=lambda entry: entry[0] if entry[0] in own else 0)


class Change:
    """From the layers that some metrics had, to what they are now."""

    def __init__(self, before: dict[Layer, None], now: Metrics) -> None:
        self._before, self._now = before, now

    def gained(self, but_for: dict[Layer, None]) -> Metrics | None:
        """The new entries, other than those in the layers `but_for`."""
        layers = layers_of(self._now)
        new = [
            layer.table for layer in layers if layer not in self._before and layer not in but_for
        ]
        if not new:
            return None
        # Compacting layers, or dropping a key, puts old entries in a new layer.
        old = _ids(layer for layer in self._before if layer not in layers)
        table = {k: [e for e in run if e[0] not in old] for k, run in entries.flatten(new).items()}
        return Metrics._of(self._now._declared, table, self._now._on_device)

    def lost(self) -> set[int]:
        """The ids of the entries that were taken away."""
        layers = layers_of(self._now)
        gone = _ids(layer for layer in self._before if layer not in layers)
        return gone and gone - _ids(layer for layer in layers if layer not in self._before)


class Watch:
    """The `metrics` and `meta_info` of one batch, and their entries when it was first watched.

    It does not hold the batch, whose rows are freed as usual. `parent` is the watch of the nearest
    batch that this one was made from.
    """

    __slots__ = ("_before", "_verl_before", "meta_info", "metrics", "parent")

    def __init__(self, metrics: Metrics, meta_info: dict[str, Any], parent: Watch | None) -> None:
        self.metrics, self.meta_info, self.parent = metrics, meta_info, parent
        self._before = layers_of(metrics)
        self._verl_before = layers_of(meta_info.get(METRICS_KEY)) if meta_info else {}

    def change(self) -> Change:
        return Change(self._before, self.metrics)

    def verl_change(self) -> Change:
        """That of `meta_info["metrics"]`."""
        now = adopt_metrics(self.meta_info or {}, self.metrics._real).get(METRICS_KEY)
        return Change(self._verl_before, now if isinstance(now, Metrics) else Metrics())

    def with_ancestors(self) -> Iterator[Watch]:
        watch: Watch | None = self
        while watch is not None:
            yield watch
            watch = watch.parent


_running: ContextVar[Scope | None] = ContextVar("running_scope", default=None)


def running() -> Scope | None:
    """The scope of the method that this thread or task is running, if any."""
    scope = _running.get()
    return scope if scope is not None and scope.is_open else None


@contextmanager
def recording_as(rank: int) -> Iterator[None]:
    """For a worker that runs in its caller's thread: book what the block records to `rank`.

    However the block ends, the caller is then back in its own scope, if it has one.
    """
    tokens = rank_override.set(rank), _running.set(None), running_check.set(None)
    try:
        yield
    finally:
        rank_override.reset(tokens[0])
        _running.reset(tokens[1])
        running_check.reset(tokens[2])


def layers_of(metrics: object) -> dict[Layer, None]:
    if not isinstance(metrics, Metrics) or not metrics._declared:
        return {}
    with lock:
        return metrics._frozen().copy()


def _ids(layers: Iterable[Layer]) -> set[int]:
    return {entry[0] for layer in layers for run in layer.table.values() for entry in run}
