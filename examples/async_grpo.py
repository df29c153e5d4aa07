"""Asynchronous GRPO in miniature: a slow generator, a flaky verifier, a filter and a learner.

The policy is one number, the logit of answering rightly.
"""

import asyncio
import random
import sys

import torch

from controller import Dispatch, Execute, Stream, Worker, WorkerGroup, register
from dataproto import DataProto, MetricAccumulator


class Generator(Worker):
    logit = torch.tensor(-1.0)

    @register(Dispatch.queue(rows=1, slots=16))
    async def generate(self, prompt):
        await asyncio.sleep(random.lognormvariate(-5, 1))  # A few answers take far longer.
        return DataProto({"answer": torch.rand(8) < self.logit.sigmoid()})  # a group of eight

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, logit):
        self.logit = logit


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

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def weights(self):
        return self.logit


def train(backend="ray", prompts=120):
    def prompt_at(i):
        return DataProto(None, {"prompt": [f"question {i}"]}) if i < prompts else None

    def rollout(prompt):
        answers = generator.generate.submit(prompt)
        return answers.union(verifier.score.submit(answers))

    def has_signal(group):
        return bool(group.select(["advantage"]).get().batch["advantage"].any())

    with (
        WorkerGroup(Generator, 2, backend=backend) as generator,
        WorkerGroup(Verifier, 2, backend=backend) as verifier,
        WorkerGroup(Learner, 1, backend=backend) as learner,
        Stream(prompt_at, rollout, 8, ahead=1, max_staleness=2, keep=has_signal) as stream,
    ):
        interval = MetricAccumulator()
        for batch in stream:  # a future: the rows go from worker to worker
            interval.add(batch.get_metrics().merge(learner.update.submit(batch).get_metrics()))
            generator.load.submit(learner.weights.submit())
            yield interval.flush()


if __name__ == "__main__":
    for step, metrics in enumerate(train(*sys.argv[1:2]), 1):
        print(step, {key: round(value, 2) for key, value in metrics.items()})
