"""Asynchronous GRPO for a policy of one logit: `python examples/async_grpo.py [ray|local]`."""

import asyncio
import json
import random
import sys

import torch

from controller import Dispatch, Stream, Worker, WorkerGroup, register
from dataproto import DataProto, reduce_metrics


class Generator(Worker):
    logit = torch.tensor(-1.0)

    @register(Dispatch.queue(rows=1, slots=16))
    async def generate(self, prompt):
        await asyncio.sleep(random.lognormvariate(-5, 1))  # A few answers take far longer.
        return DataProto({"answer": torch.rand(8) < self.logit.sigmoid()})  # a group of eight

    # A replacement worker repeats only the last call, so all the weights go in one.
    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, weights):
        self.logit = weights["logit"]


class Verifier(Worker):
    @register(Dispatch.queue(rows=8, retries=10, timeout=60))
    def score(self, group):
        if random.random() < 0.2:
            raise ConnectionError("The sandbox is down.")
        reward = group.batch["answer"].float()
        return DataProto({"advantage": reward - reward.mean()}, metrics={"reward": reward.tolist()})


class Learner(Worker):
    logit = Generator.logit

    @register(Dispatch.DP_COMPUTE_PROTO)
    def update(self, data):
        slope = data.batch["answer"].float() - self.logit.sigmoid()  # of the log-probability
        self.logit = self.logit + 2 * (data.batch["advantage"] * slope).mean()
        return DataProto(metrics={"max_staleness": data.batch["staleness"].max()})

    @register(Dispatch.WEIGHTS)
    def weights(self):
        return {"logit": self.logit}


def rollout(prompt):
    answers = generator.generate.submit(prompt)
    return answers.union(verifier.score.submit(answers))


def has_signal(group):
    return bool(group.select(["advantage"]).get().batch["advantage"].any())


prompts = {i: DataProto(None, {"prompt": [f"question {i}"]}) for i in range(120)}
backend = sys.argv[1] if sys.argv[1:] else "ray"
with (
    WorkerGroup(Generator, 2, backend=backend) as generator,
    WorkerGroup(Verifier, 2, backend=backend) as verifier,
    WorkerGroup(Learner, 1, backend=backend) as learner,
    Stream(prompts.get, rollout, 8, ahead=1, max_staleness=2, keep=has_signal) as stream,
):
    for batch in stream:  # a future: the rows go from worker to worker
        metrics = batch.get_metrics().merge(learner.update.submit(batch).get_metrics())
        loaded = generator.load.submit(learner.weights.submit())
        print(json.dumps(reduce_metrics(metrics)))
    loaded.get()  # before the groups close
