"""The driver's CPU time, which limits how many workers one driver can serve, beside bare Ray's.

It is the time of the driver's whole process, with Ray's own threads in it, and not the workers'.
A call sends four rows of 8 kB to each rank and joins what comes back; bare Ray does that with dicts
of NumPy arrays. It is measured on two ranks and on six, and the difference gives the cost of a
rank. A piece is one such row, beside `ray.util.ActorPool`. The contenders take turns in random
order on one Ray, and each figure is a median.
"""

import time

import numpy as np
import ray
from ray.util import ActorPool

from benchmarks.cluster import fresh_ray
from benchmarks.measuring import columns, race, show, target
from benchmarks.queue import Arrays, BareSleeper, Sleeper, checked, numbered, on_pool
from controller import WorkerGroup

ROWS_A_RANK, PIECES = 4, 500


def bare_echo(workers: list, arrays: Arrays) -> Arrays:
    starts = range(0, ROWS_A_RANK * len(workers), ROWS_A_RANK)
    shards = ({key: a[n : n + ROWS_A_RANK] for key, a in arrays.items()} for n in starts)
    parts = ray.get([worker.echo.remote(shard) for worker, shard in zip(workers, shards)])
    return {key: np.concatenate([part[key] for part in parts]) for key in arrays}


def a_call(group: WorkerGroup, workers: list) -> dict[str, float]:
    data = numbered(columns(ROWS_A_RANK * len(workers), 256))
    arrays = {key: column.numpy() for key, column in data.batch.items()}
    calls = {
        "bare Ray": lambda: bare_echo(workers, arrays),
        "dataproto": lambda: group.echo_in_shards(data).batch,
    }
    times = race(checked(data, calls), 30, inner=20, clock=time.process_time)
    show(f"a call on {len(workers)} ranks, CPU", times)
    return times


def run() -> None:
    with fresh_ray(), WorkerGroup(Sleeper, 2) as two, WorkerGroup(Sleeper, 6) as six:
        workers = [BareSleeper.remote() for _ in range(6)]
        few, many = a_call(two, workers[:2]), a_call(six, workers)
        for name, times in ("two", few), ("six", many):
            ratio = times["dataproto"] / times["bare Ray"]
            target(f"{name} ranks, CPU over bare Ray's", ratio, most=1.5)
        show("a further rank, CPU", {name: (many[name] - few[name]) / 4 for name in few})

        data, pool = numbered(columns(PIECES, 256)), ActorPool(workers)
        calls = {
            "ActorPool": lambda: on_pool(pool.map_unordered, "echo", data),
            "dataproto": lambda: six.echo(data).batch,
        }
        times = race(checked(data, calls), 5, clock=time.process_time)
        show("a piece, CPU", {name: seconds / PIECES for name, seconds in times.items()})
