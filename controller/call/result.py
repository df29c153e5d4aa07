"""Turning a call's answers into its result, on whichever thread first reads it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from controller.call.plan import Plan
from controller.dispatch.mode import Returned
from controller.errors import WorkerError
from controller.scheduling.faults import Fault
from controller.scheduling.records import Answer
from controller.transport.batch import StoredBatch
from controller.transport.packet import unpack
from controller.transport.values import Result
from dataproto import DataProto, Metrics


class Finished(NamedTuple):
    """A task that has its result."""

    task: int
    answer: Answer
    retries: int


class ResultReader:
    """Turns answers into results, each once: that unpickles, and gives metrics their identity."""

    __slots__ = ("_error", "_lock", "_result", "_returned")

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The control thread never takes it.
        self._returned: dict[int, Returned] = {}
        self._result: Result | None = None
        self._error: BaseException | None = None

    def result(self, plan: Plan, finished: Sequence[Finished]) -> Result:
        """The call's result, joined by its mode. No row is fetched."""
        with self._lock:
            if self._result is None:
                returned = {each.task: self._read(plan, each) for each in finished}
                spec, in_order = plan.spec, dict(sorted(returned.items()))
                self._result = plan.split.result or spec.mode.collect(plan.split, in_order, spec)
            return self._result

    def part(self, plan: Plan, finished: Finished) -> tuple[np.ndarray, Result]:
        with self._lock:
            returned = self._read(plan, finished)
        return plan.spec.mode.part(plan.split, finished.task, returned, plan.spec)

    def metrics(self, plan: Plan, finished: Sequence[Finished]) -> list[Metrics]:
        """Those of the batches that the tasks returned, whatever the mode makes of them."""
        found = []
        with self._lock:
            for each in sorted(finished, key=lambda each: each.task):
                if isinstance(result := self._read(plan, each).result, StoredBatch):
                    found.append(result.metrics())
                elif (counts := _queue_counts(each)) is not None:
                    found.append(counts)
        return found

    def error(self, plan: Plan | None, fault: Fault) -> BaseException:
        with self._lock:
            if self._error is None:
                self._error = explained(plan, fault)
            return self._error

    def _read(self, plan: Plan, finished: Finished) -> Returned:
        if (returned := self._returned.get(finished.task)) is None:
            reply, body = finished.answer
            result = plan.outbox.result(reply, body)
            if isinstance(result, StoredBatch) and (counts := _queue_counts(finished)) is not None:
                result = result.union(StoredBatch.of(DataProto(metrics=counts)))
            returned = self._returned[finished.task] = Returned(result, body.rank)
        return returned


def explained(plan: Plan | None, fault: Fault) -> BaseException:
    """The error, with the worker's own exception as its cause, and the rows of its piece."""
    error, failure, piece = fault
    if failure is not None:
        error.__cause__ = RuntimeError(failure.summary)
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            error.__cause__ = unpack(failure.exception or b"")
    sharding = plan and plan.split.sharding
    if piece is not None and isinstance(error, WorkerError) and sharding:
        error.rows = sharding.shards[piece].real_positions().tolist()
        more = ", ..." * (len(error.rows) > 8)
        error.args = (f"On rows [{', '.join(map(str, error.rows[:8]))}{more}]: {error}",)
    return error


def _queue_counts(finished: Finished) -> Metrics | None:
    fell_back = finished.answer.body.rank is None
    if not (finished.retries or fell_back):
        return None
    metrics = Metrics()
    metrics.add("queue/retries", finished.retries or None, reduce="sum")
    metrics.add("queue/fallbacks", int(fell_back) or None, reduce="sum")
    return metrics
