"""A stream's rate while one replica is replaced, and after the group has grown.

A replica has two ranks and four slots. A unit is one row, which sleeps for 0.2 s. A batch has 48
units, one batch runs ahead, and the stream sends a load of 20 ms before each.

- A loss: one rank of four replicas is killed, and the constructors of their successors sleep for
  ten seconds. The peer is a group that was started with three replicas.
- Growth: a group of two replicas is resized to four from another thread, while its stream runs. Its
  rate is taken from when `resize` returns. The peer is a group that was started with four.

A rate is taken over the whole batches of about ten seconds. Each is measured once.
"""

import asyncio
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.cluster import fresh_ray
from benchmarks.measuring import target
from controller import Dispatch, Stream, Worker, WorkerGroup, register
from dataproto import DataProto

RANKS, BATCH_SIZE, GENERATING, LOADING, SECONDS = 2, 48, 0.2, 0.02, 10


class Engine(Worker):
    def __init__(self, slow_if_exists: Path) -> None:
        time.sleep(SECONDS * slow_if_exists.exists())

    @register(Dispatch.queue(slots=4, retries=1))
    async def generate(self, prompt: DataProto) -> DataProto:
        await asyncio.sleep(GENERATING)
        return prompt

    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self) -> None:
        await asyncio.sleep(LOADING)

    @register(Dispatch.ONE_TO_ALL)
    def pid(self) -> int:
        return os.getpid()


def stream_of(group: WorkerGroup) -> Stream:
    def prompt(number: int) -> DataProto:
        return DataProto({"id": torch.tensor([number])})

    return Stream(prompt, group.generate.submit, BATCH_SIZE, sync=group.load.submit)


def take(stream: Stream) -> None:
    batch = next(stream).get().batch
    if not batch["id"].equal(batch["unit"]) or batch["unit"].diff().ne(1).any():
        raise AssertionError("A unit was lost, or came twice")


def rate(stream: Stream) -> float:
    """Units a second."""
    began, batches = time.perf_counter(), 0
    while time.perf_counter() < began + SECONDS:
        take(stream)
        batches += 1
    return batches * BATCH_SIZE / (time.perf_counter() - began)


def run() -> None:
    with fresh_ray(), tempfile.TemporaryDirectory() as folder:
        slow, rates = Path(folder, "slow"), {}

        def group_of(replicas: int) -> WorkerGroup:
            return WorkerGroup(Engine, RANKS, args=[slow], replicas=replicas)

        with group_of(3) as group, stream_of(group) as stream:
            take(stream)
            rates["three"] = rate(stream)
        with group_of(2) as group, stream_of(group) as stream, ThreadPoolExecutor(1) as thread:
            take(stream)
            rates["two"] = rate(stream)
            resizing = thread.submit(group.resize, 4)
            while not resizing.done():
                take(stream)
            resizing.result()
            rates["two, grown to four"] = rate(stream)
        with group_of(4) as group:
            victim = group.pid()[-1]
            with stream_of(group) as stream:
                take(stream)
                rates["four"] = rate(stream)
                slow.touch()
                os.kill(victim, signal.SIGKILL)
                rates["four, of which one is lost"] = rate(stream)
    print("units a second, by replicas:", "; ".join(f"{k} {v:.1f}" for k, v in rates.items()))
    target("one lost, rate over three's", rates["four, of which one is lost"] / rates["three"], 0.9)
    target("grown, rate over four's", rates["two, grown to four"] / rates["four"], 0.9)
