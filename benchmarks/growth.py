"""What ten times the rows, or the ranks, costs on the local backend.

A balanced call has 256 rows a rank, with the costs of `balance.py`. They differ in each round, as
in each step of a run, so the time includes making the plan.
"""

import itertools
import tracemalloc
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.balance import ROWS_A_RANK, log_normal
from benchmarks.measuring import columns, race, show, target
from benchmarks.ours import OurWorker
from controller import DataProtoFuture, Stream, WorkerGroup
from dataproto import DataProto, reduce_metrics

ROUNDS = 7


def two_calls(ranks: int, rows: int) -> Callable[[], Any]:
    """Every rank records 50 keys, and the second call carries all that the first recorded."""
    group = WorkerGroup(OurWorker, ranks, backend="local")
    data = DataProto(columns(rows, 16), {"text": [f"row {n}" for n in range(rows)]})
    return lambda: reduce_metrics(group.echo_with_metrics(group.echo_with_metrics(data)).metrics)


def balanced_calls(ranks: int, calls: int) -> Callable[[], Any]:
    """A chain of balanced calls, on a future whose rows lie in the even shards."""
    group = WorkerGroup(OurWorker, ranks, backend="local")
    balanced = group.echo.options(balance="cost")
    costs = (log_normal(ranks * ROWS_A_RANK, False, seed) for seed in range(ROUNDS + 1))
    inputs = [group.echo.submit(DataProto({"cost": torch.from_numpy(each)})) for each in costs]
    turns = itertools.cycle(inputs)

    def job() -> Any:
        future = next(turns)
        for _ in range(calls):
            future = balanced.submit(future)
        return future.get()

    return job


def batches_out_of_order(batch_size: int) -> Callable[[], Any]:
    """Three batches of finished units, so that the time is the stream's own."""
    unit = DataProtoFuture.concat([DataProto({"x": torch.zeros(1)})])

    def job() -> Any:
        with Stream(lambda i: i, lambda i: unit, batch_size, ahead=2, max_staleness=4) as stream:
            return [next(stream) for _ in range(3)]

    return job


def peak_bytes(job: Callable[[], Any]) -> int:
    """Of Python's and NumPy's allocations, which hold the serialized rows and the metrics."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run() -> None:
    sizes = {"ranks": ((100, 100), (1000, 1000)), "rows": ((4, 2_000), (4, 20_000))}
    for what, (few, many) in sizes.items():
        jobs = {"few": two_calls(*few), "ten times": two_calls(*many)}
        show(what, times := race(jobs, ROUNDS))
        target(f"ten times the {what}, time", times["ten times"] / times["few"], most=13)
        memory = peak_bytes(jobs["ten times"]) / peak_bytes(jobs["few"])
        target(f"ten times the {what}, memory", memory, most=13)
    for what, calls in {"a balanced call": 1, "two chained balanced calls": 2}.items():
        jobs = {"100 ranks": balanced_calls(100, calls), "1,000": balanced_calls(1000, calls)}
        show(what, times := race(jobs, ROUNDS))
        target(f"ten times the ranks, {what}", times["1,000"] / times["100 ranks"], most=13)
    jobs = {"100 units": batches_out_of_order(100), "1,000": batches_out_of_order(1000)}
    show("a stream with max_staleness above ahead", times := race(jobs, ROUNDS))
    target("ten times the units a batch", times["1,000"] / times["100 units"], most=13)
