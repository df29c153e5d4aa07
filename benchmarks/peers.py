"""The other contenders: verl in its two settings, and Ray with nothing on top."""

import os
from typing import Any

import numpy as np
import ray
import torch
from verl import DataProto
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from benchmarks import jobs

ROWS = Dispatch.DP_COMPUTE_PROTO
SETTING = "VERL_DATAPROTO_SERIALIZATION_METHOD"
Arrays = dict[str, np.ndarray]


class VerlWorker(Worker):
    @register(ROWS)
    def echo(self, data: DataProto) -> DataProto:
        return data

    @register(ROWS)
    def row_sums(self, data: DataProto) -> DataProto:
        return DataProto.from_dict({"sums": torch.from_numpy(jobs.row_sums(data.batch))})

    @register(ROWS)
    def generate(self, data: DataProto) -> DataProto:
        arrays = jobs.generate(data.batch["prompts"])
        return DataProto.from_dict({key: torch.from_numpy(array) for key, array in arrays.items()})

    @register(ROWS)
    def forward(self, data: DataProto) -> DataProto:
        return DataProto.from_dict({"out": torch.from_numpy(jobs.forward(data.batch))})

    @register(ROWS)
    def update(self, data: DataProto) -> DataProto:
        return DataProto(meta_info={"metrics": {"loss": jobs.update(data.batch)}})


class Verl:
    def __init__(self, serialization: str) -> None:
        self._environment = {SETTING: serialization}
        pool = RayResourcePool([jobs.WORKERS], False, serialization, max_colocate_count=1)
        cls = RayClassWithInitArgs(ray.remote(VerlWorker))
        self._group = RayWorkerGroup(pool, cls, device_name="cpu", worker_env=self._environment)
        self.workers = self._group.workers

    @property
    def group(self) -> Any:
        os.environ.update(self._environment)  # verl reads it at every call.
        return self._group

    def wrap(self, columns: dict[str, torch.Tensor]) -> DataProto:
        return DataProto.from_dict(columns)

    def echo(self, data: DataProto) -> Any:
        return self.group.echo(data).batch

    def one_column(self, data: DataProto) -> Any:
        return self.group.row_sums(data).batch

    def ppo_step(self, prompts: DataProto) -> Any:
        batch = self.group.generate(prompts)
        for key in jobs.PASSES:
            batch.union(self.group.forward(batch).rename("out", key))
        batch.batch["advantages"] = torch.from_numpy(jobs.advantages(batch.batch))
        losses = [self.group.update(batch).meta_info["metrics"]["loss"] for _ in range(2)]
        return {"advantages": batch.batch["advantages"], "loss": losses}

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker)


@ray.remote(num_cpus=0)
class BareWorker:
    def run(self, job: str, copy: bool, *parts: Arrays) -> Any:
        batch = {key: a.copy() if copy else a for part in parts for key, a in part.items()}
        match job:
            case "echo":
                return batch
            case "row_sums":
                return {"sums": jobs.row_sums(batch)}
            case "generate":
                return jobs.generate(batch["prompts"])
            case "update":
                return jobs.update(batch)
        return {job: jobs.forward(batch)}


class BareRay:
    """Dicts of NumPy arrays, copied once on arrival, and passed on by reference where it can."""

    def __init__(self, copy: bool = True) -> None:
        self._copy = copy
        self.workers = [BareWorker.remote() for _ in range(jobs.WORKERS)]

    def wrap(self, columns: dict[str, torch.Tensor]) -> Arrays:
        return {key: column.numpy() for key, column in columns.items()}

    def echo(self, data: Arrays) -> Any:
        return _joined(self._run("echo", _split(data)))

    def one_column(self, data: Arrays) -> Any:
        return _joined(self._run("row_sums", _split({"values": data["values"]})))

    def ppo_step(self, prompts: Arrays) -> Any:
        rollout = self._run("generate", _split(prompts))
        passes = {key: self._run(key, rollout) for key in jobs.PASSES}
        advantages = jobs.advantages(_joined(passes["values"]) | _joined(passes["old_log_probs"]))
        stored = [ray.put(part) for part in _split({"advantages": advantages})]
        updates = [self._run("update", rollout, *passes.values(), stored) for _ in range(2)]
        return {"advantages": advantages, "loss": [ray.get(update) for update in updates]}

    def close(self) -> None:
        for worker in self.workers:
            ray.kill(worker)

    def _run(self, job: str, *by_rank: list[Any]) -> list[Any]:
        return [
            worker.run.remote(job, self._copy, *parts)
            for worker, *parts in zip(self.workers, *by_rank)
        ]


def _split(data: Arrays) -> list[Arrays]:
    size = len(next(iter(data.values()))) // jobs.WORKERS
    return [{k: v[n * size : (n + 1) * size] for k, v in data.items()} for n in range(jobs.WORKERS)]


def _joined(refs: list[Any]) -> Arrays:
    parts = ray.get(refs)
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
