"""Queue dispatch on four workers that sleep, beside even shards and `ray.util.ActorPool`.

- A long tail: 64 rows sleep for log-normal times. The list schedule on paper gives each row, in
  order, to the first worker that is free. `ActorPool` runs `map_unordered`, since its `map` leaves
  a worker idle until every earlier result has come.
- The cost of a piece: one row of 8 kB goes to a method that returns it. `ActorPool` carries the
  same row as a dict of NumPy arrays, and its time too includes cutting the batch and joining it.
- A death: pieces sleep for 50 ms and note when they began and ended, and one worker is killed
  a second into the call, which lasts about 12 s. A pause is a gap between two pieces of one of the
  other three that is longer than a piece.

Every contender must return each row once and in order. They take turns in random order on one Ray,
and each time is a median.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray
import torch
from ray.util import ActorPool

from benchmarks import paper
from benchmarks.cluster import fresh_ray
from benchmarks.jobs import WORKERS
from benchmarks.measuring import columns, race, show, target
from controller import Dispatch, Worker, WorkerGroup, register
from dataproto import DataProto

Arrays = dict[str, np.ndarray]
PIECE_SECONDS = 0.05


class Sleeper(Worker):
    @register(Dispatch.queue(rows=1))
    def sleep(self, data: DataProto) -> DataProto:
        time.sleep(float(data.batch["seconds"].sum()))
        return data

    @register(Dispatch.DP_COMPUTE_PROTO)
    def sleep_in_shards(self, data: DataProto) -> DataProto:
        return self.sleep(data)

    @register(Dispatch.queue(rows=1))
    def echo(self, data: DataProto) -> DataProto:
        return data

    @register(Dispatch.DP_COMPUTE_PROTO)
    def echo_in_shards(self, data: DataProto) -> DataProto:
        return data

    @register(Dispatch.queue(rows=1, retries=1))
    def note_times(self, data: DataProto) -> DataProto:
        began = time.monotonic()
        time.sleep(PIECE_SECONDS)
        span = torch.tensor([[began, time.monotonic()]], dtype=torch.float64)
        return DataProto({"id": data.batch["id"], "pid": torch.tensor([os.getpid()]), "span": span})

    @register(Dispatch.ONE_TO_ALL)
    def pid(self) -> int:
        return os.getpid()


@ray.remote(num_cpus=0)
class BareSleeper:
    def sleep(self, row: Arrays) -> Arrays:
        time.sleep(float(row["seconds"].sum()))
        return row

    def echo(self, row: Arrays) -> Arrays:
        return row


def on_pool(map_rows: Callable[..., Iterator[Arrays]], method: str, data: DataProto) -> Arrays:
    arrays = {key: column.numpy() for key, column in data.batch.items()}
    rows = ({key: array[n : n + 1] for key, array in arrays.items()} for n in range(len(data)))
    parts = map_rows(lambda actor, row: getattr(actor, method).remote(row), rows)
    parts = sorted(parts, key=lambda part: part["id"][0])
    return {key: np.concatenate([part[key] for part in parts]) for key in arrays}


def numbered(tensors: dict[str, torch.Tensor]) -> DataProto:
    data = DataProto(tensors)
    return data.union(DataProto({"id": torch.arange(len(data))}))


def checked(data: DataProto, calls: dict[str, Callable[[], Any]]) -> dict[str, Callable[[], Any]]:
    for name, call in calls.items():
        found = call()
        if not all(np.array_equal(found[key], column) for key, column in data.batch.items()):
            raise AssertionError(f"{name} returns other rows than it was given")
    return calls


def long_tail(group: WorkerGroup, pool: ActorPool) -> None:
    seconds = paper.long_tail(64)
    data = numbered({"seconds": torch.tensor(seconds)})
    calls = {
        "even shards": lambda: group.sleep_in_shards(data).batch,
        "ActorPool": lambda: on_pool(pool.map_unordered, "sleep", data),
        "dataproto": lambda: group.sleep(data).batch,
    }
    times = race(checked(data, calls), 3) | {"on paper": paper.list_schedule(seconds, WORKERS)}
    show("a long-tailed call", times)
    target("long tail, time over the paper's", times["dataproto"] / times["on paper"], most=1.1)


def cost_of_a_piece(group: WorkerGroup, pool: ActorPool) -> None:
    few, many = numbered(columns(1_000, 256)), numbered(columns(10_000, 256))
    calls = {
        "ActorPool": lambda: on_pool(pool.map_unordered, "echo", few),
        "ActorPool, in order": lambda: on_pool(pool.map, "echo", few),
        "dataproto": lambda: group.echo(few).batch,
    }
    show("1,000 pieces that do nothing", times := race(checked(few, calls), 5))
    *pools, own = times.values()
    target("pieces a second, over ActorPool's best", min(pools) / own, least=1.5)
    sizes = {"1,000": lambda: group.echo(few), "10,000": lambda: group.echo(many)}
    show("pieces", times := race(sizes, 2))
    target("ten times the pieces, time", times["10,000"] / times["1,000"], most=12)


def one_death(group: WorkerGroup) -> None:
    victim, *others = group.pid()
    ids = torch.arange(800)
    threading.Timer(1, os.kill, (victim, signal.SIGKILL)).start()
    out = group.note_times(DataProto({"id": ids})).batch
    now_running = group.pid()
    if not out["id"].equal(ids) or now_running[0] == victim or now_running[1:] != others:
        raise AssertionError("A row was lost, or the killed worker was not replaced alone")
    last_start, gaps = float(out["span"][:, 0].max()), []
    for pid in others:
        starts, ends = np.sort(out["span"][out["pid"] == pid].numpy(), axis=0).T
        # A worker that stops early, while pieces still start elsewhere, has paused too.
        gaps += [*(starts[1:] - ends[:-1]), last_start - ends[-1]]
    show("the others' gaps when one is killed", {"median": np.median(gaps), "longest": max(gaps)})
    target("the longest gap, over a piece's time", max(gaps) / PIECE_SECONDS, most=1)


def run() -> None:
    with fresh_ray(), WorkerGroup(Sleeper, WORKERS) as group:
        pool = ActorPool([BareSleeper.remote() for _ in range(WORKERS)])
        long_tail(group, pool)
        cost_of_a_piece(group, pool)
        one_death(group)
