"""Episodes of many turns, beside hand-written asyncio on bare Ray and their schedule on paper.

A turn is a generation, which returns one row of 64 tokens with their log-probabilities and a text,
and then a tool's call on that text. An episode has a session with one of two generators and one of
two sandboxes, and joins its turns' rows.

- The cost of a turn: nothing sleeps, every episode has four turns, and 128 or 4,096 are under way
  at once. The figure is the CPU time of the driver's process. Bare Ray's episodes pick their actors
  by number, pass dicts of NumPy arrays, and have no slots, order, retries or metrics. The
  contenders take turns in random order, and each figure is a median.
- The latency of a turn: one such episode of 100 turns runs alone, and the figure is the wall time.
- The schedule: an episode has 1 to 8 turns. Generations and tools sleep for log-normal times, with
  a median of 60 ms and a sigma of 1, capped at 1.2 s. A batch has 16 episodes, one batch runs
  ahead, every episode has a slot, the learner takes 0.5 s and a load 50 ms. On paper, each load
  waits for the earlier sessions, or with `priority=1` for none. Each setting runs once, for 12
  steps on the same times.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Iterator

import numpy as np
import ray
import torch
from ray.actor import ActorHandle

from benchmarks import paper
from benchmarks.cluster import fresh_ray
from benchmarks.measuring import race, show, target
from controller import Dispatch, Stream, Worker, WorkerGroup, register, session
from dataproto import DataProto

WORKERS, TOKENS, TURNS = 2, 64, 4
STEPS, BATCH_SIZE, LEARNING, LOADING = 12, 16, 0.5, 0.05
Turns = list[tuple[float, float]]  # the seconds of each generation, and of its tool


class Generator(Worker):
    @register(Dispatch.queue(slots=64))
    async def generate(self, tokens: list[int], seconds: float) -> DataProto:
        await asyncio.sleep(seconds)
        tensors = {
            "tokens": torch.full((1, TOKENS), tokens[0]),
            "log_probs": torch.zeros(1, TOKENS),
        }
        return DataProto(tensors, {"text": [str(tokens[0])]})

    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self) -> None:
        await asyncio.sleep(LOADING)


class Sandbox(Worker):
    @register(Dispatch.queue(slots=64))
    async def step(self, text: str, seconds: float) -> list[int]:
        await asyncio.sleep(seconds)
        return [int(text) + 1] * TOKENS


@ray.remote(num_cpus=0, max_concurrency=4096)
class BareWorker:
    async def generate(self, tokens: list[int], seconds: float) -> dict:
        await asyncio.sleep(seconds)
        return {
            "tokens": np.full((1, TOKENS), tokens[0]),
            "log_probs": np.zeros((1, TOKENS), np.float32),
            "text": np.array([str(tokens[0])], object),
        }

    async def step(self, text: str, seconds: float) -> list[int]:
        await asyncio.sleep(seconds)
        return [int(text) + 1] * TOKENS


async def episode(generators: WorkerGroup, sandboxes: WorkerGroup, turns: Turns) -> DataProto:
    tokens, rows = [0] * TOKENS, []
    with session(generators, stateful=False) as generator, session(sandboxes) as sandbox:
        for generating, tool in turns:
            rows.append(await generator.generate.submit(tokens, generating))
            tokens = await sandbox.step.submit(rows[-1].non_tensor_batch["text"][0], tool)
    return DataProto.concat(rows)


async def bare_episode(generator: ActorHandle, sandbox: ActorHandle, turns: int) -> dict:
    tokens, rows = [0] * TOKENS, []
    for _ in range(turns):
        rows.append(await generator.generate.remote(tokens, 0))
        tokens = await sandbox.step.remote(rows[-1]["text"][0], 0)
    return {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}


def check(tokens: np.ndarray, count: int, turns: int) -> None:
    if tokens[:, 0].tolist() != list(range(turns)) * count:
        raise AssertionError("An episode's turns are wrong")


def ours(produce: functools.partial, count: int, turns: int) -> None:
    with Stream(lambda i: [(0, 0)] * turns, produce, count, ahead=0) as stream:
        check(next(stream).get().batch["tokens"].numpy(), count, turns)


def bare(actors: list, count: int, turns: int) -> None:
    async def all_episodes() -> list[dict]:
        pairs = ((actors[i % WORKERS], actors[WORKERS + i % WORKERS]) for i in range(count))
        return await asyncio.gather(*(bare_episode(*pair, turns) for pair in pairs))

    found = asyncio.run(all_episodes())
    joined = {key: np.concatenate([each[key] for each in found]) for key in found[0]}
    check(joined["tokens"], count, turns)


def cost_of_a_turn(produce: functools.partial) -> None:
    actors = [BareWorker.remote() for _ in range(2 * WORKERS)]

    def each_turn(count: int, turns: int, rounds: int, clock: Callable[[], float]) -> dict:
        jobs = {
            "bare Ray": functools.partial(bare, actors, count, turns),
            "dataproto": functools.partial(ours, produce, count, turns),
        }
        return {name: t / (count * turns) for name, t in race(jobs, rounds, clock=clock).items()}

    for count, rounds in (128, 11), (4096, 1):
        turn = each_turn(count, TURNS, rounds, time.process_time)
        show(f"a turn with {count:,} episodes under way, CPU", turn)
        ratio = turn["dataproto"] / turn["bare Ray"]
        target(f"{count:,} episodes, CPU over bare Ray's", ratio, most=0.8)
    show("a lone turn", turn := each_turn(1, 100, 11, time.perf_counter))
    target("a lone turn, time over bare Ray's", turn["dataproto"] / turn["bare Ray"], most=1.45)


def timed_episodes() -> Iterator[Turns]:
    count = (STEPS + 1) * BATCH_SIZE
    seconds = iter(paper.long_tail(16 * count))
    for turns in np.random.default_rng(0).integers(1, 9, count):
        yield [(next(seconds), next(seconds)) for _ in range(turns)]


def streamed(generators: WorkerGroup, produce: functools.partial, priority: int) -> float:
    units, load = list(timed_episodes()), generators.load.options(priority=priority)
    began, delivered = time.perf_counter(), []
    with Stream(units.__getitem__, produce, BATCH_SIZE) as stream:
        for _ in range(STEPS):
            delivered += next(stream).select(["unit"], []).get().batch["unit"].tolist()
            time.sleep(LEARNING)
            loaded = load.submit()
        seconds = time.perf_counter() - began
    loaded.get()
    if delivered != [i for i, turns in enumerate(units[:-BATCH_SIZE]) for _ in turns]:
        raise AssertionError("The stream gave a wrong episode")
    return seconds


def schedule(generators: WorkerGroup, produce: functools.partial) -> None:
    lengths = [sum(map(sum, turns)) for turns in timed_episodes()]
    measured = {}
    for priority in 0, 1:
        least = paper.episodes(lengths, BATCH_SIZE, LEARNING, LOADING, loads_wait=not priority)
        measured[priority] = streamed(generators, produce, priority)
        show(f"loads with priority={priority}", {"measured": measured[priority], "on paper": least})
        if not priority:
            target("episodes, time over the paper's", measured[0] / least, most=1.15)
    print(f"priority=1 makes {measured[0] / measured[1]:.2f} times the steps a second")


def run() -> None:
    with (
        fresh_ray(),
        WorkerGroup(Generator, WORKERS) as generators,
        WorkerGroup(Sandbox, WORKERS) as sandboxes,
    ):
        produce = functools.partial(episode, generators, sandboxes)
        cost_of_a_turn(produce)
        schedule(generators, produce)
