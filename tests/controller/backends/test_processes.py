"""What a worker finds in its process."""

import os
import random

import numpy as np
import torch

from tests.dataproto.test_container import tensors


def test_workers_have_their_true_environment(on_ray, four, two):
    def environment(worker):
        return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "HOME")]

    assert four.everywhere(environment) == [[r, r, "4", os.environ["HOME"]] for r in "0123"]
    ports = [set(g.everywhere(lambda worker: os.environ["MASTER_PORT"])) for g in (four, two)]
    assert len(ports[0]) == len(ports[1]) == 1 and ports[0] != ports[1]


def test_a_worker_does_not_inherit_the_callers_torch_modes(two):
    def modes(worker, data):
        return tensors(grad=[torch.is_grad_enabled()], dtype=torch.ones(1, 1) @ torch.ones(1, 1))

    with torch.inference_mode(), torch.autocast("cpu"):
        out = two.rows_borrowed(modes, tensors(x=[1, 2])).batch
    assert out["grad"].all() and out["dtype"].dtype == torch.float32


def test_each_worker_has_its_own_generators_and_grad_mode(two):
    def prepare(worker):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(worker.rank)
        torch.set_grad_enabled(False)

    def draw(worker):
        had_grad = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        return random.random(), np.random.rand(), torch.rand(()).item(), had_grad

    def expected(rank):
        torchs = torch.rand((), generator=torch.Generator().manual_seed(rank)).item()
        return random.Random(rank).random(), np.random.RandomState(rank).rand(), torchs, False

    ours = torch.get_rng_state()
    two.everywhere(prepare)
    assert torch.is_grad_enabled() and torch.get_rng_state().equal(ours)
    assert two.everywhere(draw) == [expected(0), expected(1)]
