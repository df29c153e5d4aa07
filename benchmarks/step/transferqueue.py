"""The step on TransferQueue, by the key-value interface that verl's trainer uses.

As there, generation puts each row under a key, the driver balances the keys by length, each call
gets its rows and puts its new column, and the keys are cleared when the step ends. It is spared
what verl adds: the workers are bare Ray actors, lengths return with the call, and no call waits
for another rank. The storage is its default, SimpleStorage; the other kinds were not run.
One storage unit is used, since on two cores two were no faster and four were slower. Its low-level
client, with the rows looked up once a step, was as fast within the noise.
"""

import numpy as np
import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

from benchmarks.jobs import PASSES, SEQUENCE, WORKERS
from benchmarks.step import work

STORAGE_UNITS = 1
PARTITION = "train"


@ray.remote(num_cpus=0)
class QueueWorker:
    def __init__(self) -> None:
        tq.init()

    def generate(self, shape: work.Shape, prompts: list[int]) -> np.ndarray:
        shard = work.generate(shape, tuple(prompts))
        _put(prompts, {**shard.tensors(shape), "text": NonTensorStack(*shard.text)})
        return work.costs(shard)

    def forward(self, shape: work.Shape, key: str, rows: list[int]) -> None:
        _put(rows, {key: work.forward(_get(rows, SEQUENCE), key).tensor(shape)})

    def update(self, update: work.Update, rows: list[int]) -> int:
        return update(_get(rows, SEQUENCE + PASSES))


def _keys(rows: list[int]) -> list[str]:
    return [str(row) for row in rows]


def _put(rows: list[int], fields: dict) -> None:
    tq.kv_batch_put(_keys(rows), PARTITION, TensorDict(fields, batch_size=len(rows)))


def _get(rows: list[int], columns: tuple[str, ...]) -> work.Shard:
    data = tq.kv_batch_get(_keys(rows), PARTITION, [*columns, "text"])
    return work.Shard.of_tensors({key: data[key] for key in columns}, data.get("text").tolist())


class TransferQueue:
    def __init__(self) -> None:
        storage = {"SimpleStorage": {"num_data_storage_units": STORAGE_UNITS}}
        tq.init(OmegaConf.create({"backend": storage}))
        self.workers = [QueueWorker.remote() for _ in range(WORKERS)]

    def step(self, shape: work.Shape, update: work.Update) -> list[list[int]]:
        shards = zip(self.workers, work.even_shards())
        costs = ray.get([worker.generate.remote(shape, rows) for worker, rows in shards])
        shards = list(zip(self.workers, work.balance(np.concatenate(costs))))
        passes = [w.forward.remote(shape, key, rows) for key in PASSES for w, rows in shards]
        updates = [[w.update.remote(update, rows) for w, rows in shards] for _ in range(2)]
        ray.get(passes)
        losses = [ray.get(each) for each in updates]
        tq.kv_clear(_keys(list(range(work.ROWS))), PARTITION)
        return losses

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker)
        tq.close()
