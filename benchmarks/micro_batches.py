"""Cutting 10,000 rows into micro-batches, beside verl's `rearrange_micro_batches`."""

import pickle
from collections.abc import Callable

import numpy as np
import torch
from verl.utils.seqlen_balancing import rearrange_micro_batches

from benchmarks.measuring import race, show, target
from controller.dispatch.balance import balanced
from dataproto import DataProto
from dataproto.packing import ShardCosts
from dataproto.shard import ShardInfo

ROWS, WIDTH = 10_000, 512


def first_fit_decreasing(costs: np.ndarray, budget: int) -> int:
    """How many bins the textbook method needs."""
    loads = np.zeros(len(costs), np.int64)
    for cost in np.sort(costs)[::-1]:
        loads[np.argmax(loads + cost <= budget)] += cost
    return int(np.count_nonzero(loads))


def batch(lengths: np.ndarray) -> DataProto:
    mask = (torch.arange(WIDTH) < torch.from_numpy(lengths)[:, None]).long()
    return DataProto({"input_ids": mask.clone(), "attention_mask": mask})


def speed(lengths: np.ndarray, budget: int) -> None:
    data = batch(lengths)
    contenders = {
        "verl": lambda: rearrange_micro_batches(data.batch, budget)[0],
        "dataproto": lambda: [part.batch for part in data.micro_batches(budget)],
    }
    job = f"{ROWS:,} rows into micro-batches of {budget:,} tokens"
    for name, cut in contenders.items():
        loads = [int(part["attention_mask"].sum()) for part in cut()]
        if sum(loads) != lengths.sum() or max(loads) > budget:
            raise AssertionError(f"{name} lost rows or passed the budget")
        print(f"{job}: {name} makes {len(loads)}, of {min(loads):,} to {max(loads):,} tokens")
    show(job, times := race(contenders, 3))
    target(f"{job}, speed over verl", times["verl"] / times["dataproto"], least=1)


def count(lengths: np.ndarray, budget: int, ranks: int = 8) -> None:
    costs, counts = np.array_split(lengths, ranks), set()
    for rank, own in enumerate(costs):
        shard = batch(own)
        shard._shard = ShardInfo({}, "attention_mask", ShardCosts(costs), rank)
        counts.add(len(shard.micro_batches(budget)))
    (ours,) = counts  # The ranks must agree.
    worst = max(first_fit_decreasing(own, budget) for own in costs)
    job = f"micro-batches of {budget:,} tokens on {ranks} ranks"
    target(f"{job}, number over first-fit-decreasing's", ours / worst, most=1)


def growth(budget: int, padded: bool, rows: int = 256) -> None:
    """The driver's table, and every rank's reading of it and cutting of its own shard."""
    random = np.random.default_rng(0)

    def call(ranks: int) -> Callable[[], None]:
        lengths = random.lognormal(5, 0.7, ranks * rows).clip(1, WIDTH).astype(np.int64)
        costs = [lengths[each] for each in balanced(lengths, ranks)]
        shards = [DataProto({"n": torch.from_numpy(own)}) for own in costs]

        def job() -> None:
            sent = pickle.dumps(ShardCosts(costs), protocol=5)
            for rank, shard in enumerate(shards):
                shard._shard = ShardInfo({}, "n", pickle.loads(sent), rank)
                shard.micro_batches(budget, by="n", padded=padded)

        return job

    job = f"balanced micro-batches of {budget:,} {'padded ' * padded}tokens"
    show(job, times := race({"30 ranks": call(30), "300 ranks": call(300)}, 3))
    target(f"{job}, time at ten times the ranks", times["300 ranks"] / times["30 ranks"], most=13)


def run() -> None:
    lengths = np.random.default_rng(0).lognormal(5, 0.7, ROWS).clip(1, WIDTH).astype(np.int64)
    for budget in (8192, 65_536):
        speed(lengths, budget)
    for budget in (WIDTH, 8192):
        count(lengths, budget)
    for budget, padded in ((2048, False), (8192, False), (8192, True)):
        growth(budget, padded)
