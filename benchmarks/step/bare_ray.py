"""The step on Ray alone, with NumPy arrays that are passed by reference and read in place.

The driver fetches one cost a row and plans the balance once. At each call a worker gathers its
rows from the four generated shards, in one copy. A forward call's result is already cut as the
updates need it, so it is not copied.
"""

import numpy as np
import ray

from benchmarks.jobs import PASSES, SEQUENCE, WORKERS
from benchmarks.step import work


@ray.remote(num_cpus=0)
class BareWorker:
    @ray.method(num_returns=2)
    def generate(self, shape: work.Shape, prompts: list[int]) -> tuple[work.Shard, np.ndarray]:
        shard = work.generate(shape, tuple(prompts))
        return shard, work.costs(shard)

    def forward(self, key: str, rows: list[int], *rollout: work.Shard) -> work.Column:
        return work.forward(_gather(rows, rollout), key)

    def update(
        self, update: work.Update, rows: list[int], *rollout: work.Shard, **passes: work.Column
    ) -> int:
        columns, text = _gather(rows, rollout)
        return update(work.Shard(columns | passes, text))


def _gather(rows: list[int], rollout: tuple[work.Shard, ...]) -> work.Shard:
    size = work.ROWS // WORKERS
    places = [(rollout[row // size], row % size) for row in rows]
    columns = {
        key: work.Column.of_rows([shard.columns[key].row(index) for shard, index in places])
        for key in SEQUENCE
    }
    return work.Shard(columns, [shard.text[index] for shard, index in places])


class BareRay:
    def __init__(self) -> None:
        self.workers = [BareWorker.remote() for _ in range(WORKERS)]

    def step(self, shape: work.Shape, update: work.Update) -> list[list[int]]:
        shards = zip(self.workers, work.even_shards())
        rollout, costs = zip(*(worker.generate.remote(shape, rows) for worker, rows in shards))
        by_rank = []
        for worker, rows in zip(self.workers, work.balance(np.concatenate(ray.get(list(costs))))):
            passes = {key: worker.forward.remote(key, rows, *rollout) for key in PASSES}
            updates = [worker.update.remote(update, rows, *rollout, **passes) for _ in range(2)]
            by_rank.append(updates)
        return [ray.get(list(each)) for each in zip(*by_rank)]

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker)
