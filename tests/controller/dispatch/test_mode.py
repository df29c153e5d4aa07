"""A new dispatch mode is one class, and nothing else has to change."""

import numpy as np
import torch

from controller import Worker, WorkerGroup, register
from controller.dispatch.mode import Mode, Split, each_rank
from controller.transport.batch import StoredBatch
from dataproto import DataProto


class Dealt(Mode):
    """Rows are dealt out like cards, and the results come back in input order."""

    name = "DEALT"

    def split(self, arguments, spec, planner):
        batch = arguments[0]
        hands = [np.arange(rank, batch.length, planner.size) for rank in range(planner.size)]
        return Split(
            [{**arguments, 0: batch.take(rows)} for rows in hands], each_rank(planner.size)
        )

    def collect(self, split, returned, spec):
        joined = StoredBatch.concat({task: each.result for task, each in returned.items()}, {})
        dealt = np.argsort(np.arange(joined.length) % len(returned), kind="stable")
        return joined.take(np.argsort(dealt))


class Player(Worker):
    @register(Dealt())
    def sign(self, data):
        return data.union(DataProto.from_dict({"rank": torch.full([len(data)], self.rank)}))


def test_a_mode_of_ones_own_takes_batches_and_futures():
    with WorkerGroup(Player, 3, backend="local") as group:
        future = group.sign.submit(DataProto.from_dict({"id": torch.arange(7)}))
        first, again = future.get().batch, group.sign(future.select(["id"])[1:]).batch
    assert (first["id"].tolist(), first["rank"].tolist()) == ([*range(7)], [0, 1, 2, 0, 1, 2, 0])
    assert (again["id"].tolist(), again["rank"].tolist()) == ([*range(1, 7)], [0, 1, 2, 0, 1, 2])
