"""Asynchronous GRPO for a policy of one logit.

python examples/async_grpo.py [ray|local] [FOLDER]  # With a folder, a stopped run resumes.
"""

import asyncio
import json
import random
import sys
import tempfile

import torch

from controller import Checkpoints, Dispatch, Stream, Worker, WorkerGroup, register
from dataproto import DataProto, reduce_metrics


class Generator(Worker):
    logit = torch.tensor(-1.0)

    @register(Dispatch.queue(rows=1, slots=16))
    async def generate(self, prompt):
        await asyncio.sleep(random.lognormvariate(-5, 1))  # A few answers take far longer.
        return DataProto({"answer": torch.rand(8) < self.logit.sigmoid()})  # a group of eight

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
    def __init__(self):
        self.logit = torch.tensor(-1.0)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def update(self, data):
        slope = data.batch["answer"].float() - self.logit.sigmoid()  # of the log-probability
        self.logit += 2 * (data.batch["advantage"] * slope).mean()
        return DataProto(metrics={"max_staleness": data.batch["staleness"].max()})

    @register(Dispatch.WEIGHTS)
    def weights(self):
        return {"logit": self.logit}

    @register(Dispatch.STATE)
    def state(self):
        return {"logit": self.logit}


def rollout(prompt):
    answers = generator.generate.submit(prompt)
    return answers.union(verifier.score.submit(answers))


def sync():
    return generator.load.submit(learner.weights.submit())


def has_signal(group):
    return bool(group.select(["advantage"]).get().batch["advantage"].any())


prompts = {i: DataProto(None, {"prompt": [f"question {i}"]}) for i in range(120)}
backend = sys.argv[1] if sys.argv[1:] else "ray"
with (
    WorkerGroup(Generator, 2, backend=backend) as generator,
    WorkerGroup(Verifier, 2, backend=backend) as verifier,
    WorkerGroup(Learner, 1, backend=backend) as learner,
    Stream(prompts.get, rollout, 8, max_staleness=2, sync=sync, keep=has_signal) as stream,
    tempfile.TemporaryDirectory() as scratch,
):
    folder = sys.argv[2] if sys.argv[2:] else scratch
    checkpoints = Checkpoints(folder, learner=learner.state, stream=stream)
    for step, batch in enumerate(stream, start=checkpoints.resume() + 1):
        # A batch is a future: its rows go from worker to worker.
        metrics = batch.get_metrics().merge(learner.update.submit(batch).get_metrics())
        print(json.dumps({"step": step, **reduce_metrics(metrics)}))
        if step % 5 == 0:
            checkpoints.save(step)
