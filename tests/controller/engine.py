"""A worker that behaves as an inference engine does: async, slow to load, and able to half fail."""

import asyncio
import os
import random
import signal

import torch

from controller import Dispatch, Worker, register
from dataproto import DataProto


class Engine(Worker):
    def __init__(self):
        self.version, self.is_dead, self.running, self.notes = 0, False, 0, []

    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self, version, seconds=0.0, failing=()):
        await asyncio.sleep(seconds)
        if self.rank in failing:
            raise OSError(f"cannot load {version}")
        self.version = version

    @register(Dispatch.queue(slots=4, retries=1))
    async def generate(self, prompt, seconds=0.0):
        """Stamps its rows with the version when it begins, and when it ends."""
        if self.is_dead:
            raise RuntimeError("EngineDeadError")
        first = self.version
        await asyncio.sleep(seconds)
        stamps = {"version": first, "last": self.version, "rank": self.rank, "pid": os.getpid()}
        out = prompt.union(DataProto({k: torch.full([len(prompt)], v) for k, v in stamps.items()}))
        out.metrics.add("generated", len(prompt), reduce="sum")
        return out

    @register(Dispatch.queue(slots=4))
    async def run(self, function, *args):
        result = function(self, *args)
        return await result if asyncio.iscoroutine(result) else result

    @register(Dispatch.ONE_TO_ALL, replay=False)
    async def everywhere(self, function, *args):
        return await self.run(function, *args)

    @register(Dispatch.DP_COMPUTE_PROTO)
    async def in_shards(self, data):
        return await self.generate(data)


def prompt_at(i):
    return DataProto({"id": torch.tensor([i])})


def prompts(count):
    return lambda i: prompt_at(i) if i < count else None


def rows(count):
    return DataProto({"id": torch.arange(count)})


def column(batch, name):
    return (batch if isinstance(batch, DataProto) else batch.get()).batch[name].tolist()


def pids(group):
    return group.everywhere(lambda worker: os.getpid())


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def nap_of(*seed):
    return random.Random(str(seed)).choice([0, 0, 0.005, 0.02])
