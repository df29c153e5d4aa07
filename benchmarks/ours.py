"""This library as a contender."""

from typing import Any

import torch

from benchmarks import jobs
from controller import Dispatch, Worker, WorkerGroup, register
from dataproto import DataProto

ROWS = Dispatch.DP_COMPUTE_PROTO


class OurWorker(Worker):
    @register(ROWS)
    def echo(self, data: DataProto) -> DataProto:
        return data

    @register(ROWS)
    def echo_with_metrics(self, data: DataProto) -> DataProto:
        for key in jobs.KEYS:
            data.metrics.add(key, 0.5)
        return data

    @register(ROWS, columns=["values"])
    def row_sums(self, data: DataProto) -> DataProto:
        return DataProto({"sums": torch.from_numpy(jobs.row_sums(data.batch))})

    @register(ROWS, copy=False)
    def generate(self, data: DataProto) -> DataProto:
        arrays = jobs.generate(data.batch["prompts"])
        return DataProto({key: torch.from_numpy(array) for key, array in arrays.items()})

    @register(ROWS, copy=False, columns=jobs.SEQUENCE)
    def forward(self, data: DataProto, key: str) -> DataProto:
        return DataProto({key: torch.from_numpy(jobs.forward(data.batch))})

    @register(ROWS, copy=False)
    def update(self, data: DataProto) -> DataProto:
        return DataProto(metrics={"loss": jobs.update(data.batch)})


class Ours:
    def __init__(self) -> None:
        self.group = WorkerGroup(OurWorker, jobs.WORKERS)
        self.workers = self.group.workers

    def wrap(self, columns: dict[str, torch.Tensor]) -> DataProto:
        return DataProto.from_dict(columns)

    def echo(self, data: DataProto) -> Any:
        return self.group.echo(data).batch

    def one_column(self, data: DataProto) -> Any:
        return self.group.row_sums(data).batch

    def ppo_step(self, prompts: DataProto) -> Any:
        rollout = self.group.generate.submit(prompts)
        old, values, reference = (self.group.forward.submit(rollout, key) for key in jobs.PASSES)
        needed = old.union(values)
        advantages = torch.from_numpy(jobs.advantages(needed.get().batch))
        batch = rollout.union(needed).union(reference).union(DataProto({"advantages": advantages}))
        updates = [self.group.update.submit(batch) for _ in range(2)]
        return {"advantages": advantages, "loss": [u.get_metrics()["loss"] for u in updates]}

    def close(self) -> None:
        self.group.close()
