"""The step on this library: futures, `balance` and `copy=False`."""

import numpy as np
import torch

from benchmarks.jobs import PASSES, WORKERS
from benchmarks.step import work
from controller import Dispatch, Worker, WorkerGroup, register
from dataproto import DataProto


class StepWorker(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO, copy=False)
    def generate(self, prompts: DataProto, shape: work.Shape) -> DataProto:
        shard = work.generate(shape, tuple(prompts.batch["prompt"].tolist()))
        return DataProto(shard.tensors(shape), {"text": np.array(shard.text, dtype=object)})

    @register(Dispatch.DP_COMPUTE_PROTO, balance="attention_mask", copy=False)
    def forward(self, data: DataProto, shape: work.Shape, key: str) -> DataProto:
        return DataProto({key: work.forward(_shard(data), key).tensor(shape)})

    @register(Dispatch.DP_COMPUTE_PROTO, balance="attention_mask", copy=False)
    def update(self, data: DataProto, update: work.Update) -> DataProto:
        return DataProto(metrics={"loss": update(_shard(data))})


def _shard(data: DataProto) -> work.Shard:
    return work.Shard.of_tensors(data.batch, data.non_tensor_batch["text"].tolist())


class Ours:
    def __init__(self) -> None:
        self._group = WorkerGroup(StepWorker, WORKERS)
        self.workers = self._group.workers

    def step(self, shape: work.Shape, update: work.Update) -> list[list[int]]:
        prompts = DataProto({"prompt": torch.arange(work.ROWS)})
        batch = rollout = self._group.generate.submit(prompts, shape)
        for key in PASSES:
            batch = batch.union(self._group.forward.submit(rollout, shape, key))
        updates = [self._group.update.submit(batch, update) for _ in range(2)]
        return [list(each.get_metrics()["loss"]) for each in updates]

    def close(self) -> None:
        self._group.close()
