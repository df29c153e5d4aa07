"""A run with dropout, a schedule and episodes under way, and a script that keeps killing it.

    python -m tests.controller.checkpoints.run FOLDER KILLS

The script forks a new driver for each life, so that torch is imported only once.
"""

import gc
import itertools
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from controller import Checkpoints, Dispatch, Stream, Worker, WorkerGroup, register, session
from dataproto import DataProto, JsonlLogger, MetricAccumulator

STEPS = 6


def make_model(dropout):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 7), nn.Dropout(dropout), nn.Tanh(), nn.Linear(7, 3))


class Learner(Worker):
    def __init__(self, meeting_place=None):
        self.mesh = None
        if self.world_size > 1:
            store = f"{meeting_place}-{os.environ['DATAPROTO_GROUP_ID']}"  # new after a restart
            dist.init_process_group("gloo", store, rank=self.rank, world_size=self.world_size)
            self.mesh = dist.init_device_mesh("cpu", (self.world_size,))

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def build(self, noise):
        self.model, self.noise = make_model(dropout=noise), noise
        if self.mesh:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model, mesh=self.mesh)
            self.model.set_force_sum_reduction_for_comms(True)  # for gloo in torch 2.8
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        random.seed(self.rank), np.random.seed(self.rank), torch.manual_seed(self.rank)

    @register(Dispatch.STATE)
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    @register(Dispatch.DP_COMPUTE_PROTO, totals=["count"])
    def update(self, data, target):
        inputs = data.batch["x"] + self.noise * (random.random() + np.random.rand())
        losses = (self.model(inputs) - target).square().sum(1)
        (losses.sum() / data.total("count") * self.world_size).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        data.metrics.add("loss", losses)
        return DataProto(metrics=data.metrics)

    @register(Dispatch.WEIGHTS)
    def weights(self):
        return self.model.state_dict()

    @register(Dispatch.ONE_TO_ALL, replay=False)
    def run(self, function, *args):
        return function(self, *args)


class Generator(Worker):
    def __init__(self):
        self.model = make_model(dropout=0)

    @register(Dispatch.queue())
    @torch.no_grad()
    def generate(self, x):
        return self.model(x)

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, weights):
        weights.load_into(self.model)


def train(folder, learner, noise=0.2, steps=STEPS, recovers_from=(), before_save=bool):
    """Returns the log. After an error that it `recovers_from`, it restarts the learner."""

    async def episode(unit):
        turns = [torch.arange(3.0).add(unit).sin()]
        with session(generators, stateful=False) as generator:
            for _ in range(1 + unit % 3):
                turns.append(await generator.generate.submit(turns[-1]))
        return DataProto({"x": torch.stack(turns), "count": torch.ones(len(turns))})

    def sync():
        return generators.load.submit(learner.weights.submit())

    learner.build(noise)
    interval = MetricAccumulator()
    with (
        WorkerGroup(Generator, 2, backend="local") as generators,
        Stream(lambda unit: unit, episode, 3, sync=sync) as stream,
        JsonlLogger(folder / "log.jsonl") as log,
    ):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        parts = {"stream": stream, "interval": interval, "log": log}
        checkpoints = Checkpoints(folder, learner=learner.state, **parts)
        while True:
            try:
                for step in range(checkpoints.resume() + 1, steps + 1):
                    target = random.random() + np.random.rand() + torch.rand(1).item()
                    interval.add(learner.update(next(stream), target).metrics)
                    if step != 3:  # So one checkpoint has an open interval.
                        log.log({"loss": interval.flush()["loss"]}, step)
                    before_save(step)
                    checkpoints.save(step, tag="early" if step <= 2 else None)
                    if step == 4:
                        checkpoints.save(step)
                assert {2, steps - 1, steps} <= set(checkpoints.steps)
                return [*map(json.loads, (folder / "log.jsonl").read_text().splitlines())]
            except recovers_from:
                learner.restart()


def die_at_a_change(folder, number):
    """Kill this process just before it opens, makes, moves or removes its `number`th file."""
    count = itertools.count()

    def hook(event, args):
        is_of_a_file = event in ("open", "os.mkdir", "os.rename") and str(folder) in str(args[0])
        if (is_of_a_file or event in ("os.remove", "os.rmdir")) and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def live(folder, prepare):
    """One driver. Returns whether it came to the end."""
    if not (child := os.fork()):
        try:
            prepare()
            train(folder, WorkerGroup(Learner, 1, backend="local"))
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"The run in {folder} failed."
    return not status


def main(root, kills):
    """Prints what each kill has left in its folder. Every run is brought to its end."""
    import torch._dynamo  # An optimizer would import it, in each life.
    import torch.distributed.checkpoint

    torch.set_num_threads(1)
    gc.freeze()
    draws = random.Random(0)

    def doom(folder, number, seconds):
        if seconds is None:
            die_at_a_change(folder, number)
        else:
            threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()

    for folder in (root / f"run-{number}" for number in itertools.count()):
        while kills:
            moment = draws.randrange(150), draws.choice([None, None, draws.uniform(0.02, 0.2)])
            if live(folder, lambda: doom(folder, *moment)):  # noqa: B023
                break
            kills -= 1
            print(json.dumps(sorted(path.name for path in folder.glob("*"))), flush=True)
        else:
            live(folder, bool)
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
