"""Steps a second of a `Stream`, beside synchronous even shards and the same schedules on paper.

Four generators have four slots each. A unit is one row that sleeps for a log-normal time, with a
median of 60 ms and a sigma of 1, capped at 1.2 s. A batch has 16 units, and the learner sleeps for
0.2 s on each. With even shards, every unit of a batch has a slot, and generation and learning take
turns. Each setting runs once, for 30 steps on the same times, and is timed from its first unit to
the end of its last step. Afterwards, its batches must hold no unit twice and none past the bound.
"""

import asyncio
import time

import torch

from benchmarks import paper
from benchmarks.cluster import fresh_ray
from benchmarks.jobs import WORKERS
from benchmarks.measuring import target
from controller import Dispatch, Stream, Worker, WorkerGroup, register
from dataproto import DataProto

STEPS, BATCH_SIZE, SLOTS, LEARNING = 30, 16, 16, 0.2
SETTINGS = ((0, 0), (1, 1), (2, 2), (2, 4))  # ahead and max_staleness
SECONDS = paper.long_tail((STEPS + 2) * BATCH_SIZE)
SYNCHRONOUS = "synchronous even shards"


class Generator(Worker):
    def __init__(self) -> None:
        self._running = 0

    @register(Dispatch.queue(rows=1, slots=SLOTS // WORKERS))
    async def generate(self, data: DataProto) -> DataProto:
        self._running += 1
        await asyncio.gather(*map(asyncio.sleep, data.batch["seconds"].tolist()))
        self._running -= 1
        return data

    @register(Dispatch.DP_COMPUTE_PROTO)
    async def generate_in_shards(self, data: DataProto) -> DataProto:
        return await self.generate(data)

    @register(Dispatch.ONE_TO_ALL)
    async def drain(self) -> None:
        while self._running:
            await asyncio.sleep(0.01)


class Learner(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO)
    def update(self, data: DataProto) -> DataProto:
        time.sleep(LEARNING)
        return DataProto(metrics={"rows": len(data)})


def units(first: int, count: int = 1) -> DataProto:
    return DataProto({"seconds": torch.tensor(SECONDS[first : first + count])})


def synchronous(generator: WorkerGroup, learner: WorkerGroup, steps: int = STEPS) -> float:
    began = time.perf_counter()
    for step in range(steps):
        batch = generator.generate_in_shards.submit(units(step * BATCH_SIZE, BATCH_SIZE))
        learner.update.submit(batch).get_metrics()
    return time.perf_counter() - began


def streamed(generator: WorkerGroup, learner: WorkerGroup, ahead: int, bound: int) -> float:
    began, batches = time.perf_counter(), []
    produce = generator.generate.submit
    with Stream(units, produce, BATCH_SIZE, ahead=ahead, max_staleness=bound) as stream:
        for _ in range(STEPS):
            batches.append(next(stream))
            learner.update.submit(batches[-1]).get_metrics()
        seconds = time.perf_counter() - began
    generator.drain()
    rows = DataProto.concat([batch.get() for batch in batches]).batch
    if (
        len(rows["unit"].unique()) != STEPS * BATCH_SIZE
        or not rows["seconds"].equal(torch.tensor(SECONDS)[rows["unit"]])
        or rows["staleness"].max() > bound
    ):
        raise AssertionError(f"The stream with ahead={ahead} gave a wrong or too stale unit")
    return seconds


def streamed_on_paper(ahead: int, bound: int) -> float:
    return paper.stream(
        iter(SECONDS),
        steps=STEPS,
        batch_size=BATCH_SIZE,
        slots=SLOTS,
        learning=LEARNING,
        ahead=ahead,
        max_staleness=bound,
    )


def run() -> dict[str, dict[str, float]]:
    settings = {"ahead={}, max_staleness={}".format(*each): each for each in SETTINGS}
    least = paper.synchronous(SECONDS[: STEPS * BATCH_SIZE], BATCH_SIZE, LEARNING)
    on_paper = {SYNCHRONOUS: STEPS / least}
    with (
        fresh_ray(),
        WorkerGroup(Generator, WORKERS) as generator,
        WorkerGroup(Learner, 1) as learner,
    ):
        synchronous(generator, learner, steps=1)  # The first call of a process imports more.
        measured = {SYNCHRONOUS: STEPS / synchronous(generator, learner)}
        for name, setting in settings.items():
            measured[name] = STEPS / streamed(generator, learner, *setting)
            on_paper[name] = STEPS / streamed_on_paper(*setting)
    for name in measured:
        print(f"{name}: {measured[name]:.2f} steps a second, and {on_paper[name]:.2f} on paper")
        if name in settings:
            target(f"{name}, time over the paper's", on_paper[name] / measured[name], most=1.1)
    gain = measured["ahead=2, max_staleness=4"] / measured[SYNCHRONOUS]
    target("ahead=2, max_staleness=4, speed over synchronous even shards", gain, least=2.3)
    return {"measured": measured, "on paper": on_paper}
