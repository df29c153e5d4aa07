"""An FSDP2 learner keeps tensor-parallel generators of another size up to date.

    python examples/sharded_weights.py --learners 3 --generators 2          # gloo, on the CPU
    python examples/sharded_weights.py --learners 2 --generators 2 --gpus   # a GPU for each worker

No rank gathers the model, and the two groups share no process group. Halfway, the learner writes a
sharded checkpoint, and a new group of any size resumes from it.
"""

import argparse
import tempfile

import torch
from fsdp import VOCABULARY, Learner, join_mesh, make_batch, make_model, start
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from controller import Checkpoints, Dispatch, Worker, register

TOKENS = torch.arange(VOCABULARY)


class SharingLearner(Learner):
    def __init__(self, meeting_place, use_gpus):
        super().__init__(meeting_place, use_gpus)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)

    @register(Dispatch.WEIGHTS)
    def weights(self):
        return self.model.state_dict()  # of DTensors, so each rank gives its own shards

    @register(Dispatch.ONE_TO_ALL)
    @torch.no_grad()
    def logits(self, tokens):
        return self.model(tokens.to(self.device))

    @register(Dispatch.STATE)
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}


class Generator(Worker):
    def __init__(self, meeting_place, use_gpus):
        self.device, mesh = join_mesh(self, meeting_place, use_gpus)
        plan = {"1.0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
        self.model = parallelize_module(make_model().to(self.device), mesh, plan)

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, weights):
        weights.load_into(self.model)

    @register(Dispatch.ONE_TO_ALL)
    @torch.no_grad()
    def logits(self, tokens):
        return self.model(tokens.to(self.device)).clone()  # The clone waits for the all-reduce.


def train(learner, generator, steps):
    """Yields the generators' logits after each step, which must be the learner's."""
    for step in steps:
        learner.update(make_batch(13), max_tokens=24)
        generator.load.submit(learner.weights.submit())
        ours, theirs = learner.logits(TOKENS)[0], generator.logits(TOKENS)[0]
        torch.testing.assert_close(theirs, ours)
        print(f"step {step}: the logits differ by {(ours - theirs).abs().max():.1e}")
        yield theirs


def main(learners, generators, resumed_learners, use_gpus=False):
    with tempfile.TemporaryDirectory() as folder, start(Generator, generators, use_gpus) as group:
        with start(SharingLearner, learners, use_gpus) as learner:
            logits = list(train(learner, group, steps=(1, 2, 3)))
            Checkpoints(folder, learner=learner.state).save(3)
        with start(SharingLearner, resumed_learners, use_gpus) as learner:
            Checkpoints(folder, learner=learner.state).resume()
            return logits + list(train(learner, group, steps=(4, 5, 6)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--learners", type=int, default=3)
    parser.add_argument("--generators", type=int, default=2)
    parser.add_argument("--resumed-learners", type=int, default=2)
    parser.add_argument("--gpus", action="store_true")
    options = parser.parse_args()
    main(options.learners, options.generators, options.resumed_learners, options.gpus)
