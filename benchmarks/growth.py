"""What ten times the rows, or the ranks, costs on the local backend."""

import tracemalloc
from collections.abc import Callable
from typing import Any

from benchmarks.measuring import columns, race, show, target
from benchmarks.ours import OurWorker
from controller import WorkerGroup
from dataproto import DataProto, reduce_metrics


def two_calls(ranks: int, rows: int) -> Callable[[], Any]:
    """Every rank records 50 keys, and the second call carries all that the first recorded."""
    group = WorkerGroup(OurWorker, ranks, backend="local")
    data = DataProto(columns(rows, 16), {"text": [f"row {n}" for n in range(rows)]})
    return lambda: reduce_metrics(group.echo_with_metrics(group.echo_with_metrics(data)).metrics)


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
        show(what, times := race(jobs, 7))
        target(f"ten times the {what}, time", times["ten times"] / times["few"], most=13)
        memory = peak_bytes(jobs["ten times"]) / peak_bytes(jobs["few"])
        target(f"ten times the {what}, memory", memory, most=13)
