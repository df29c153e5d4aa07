"""A worker that holds whatever objects it is told to make."""

import random

import numpy as np
import torch
from torch import nn

from controller import Dispatch, Worker, WorkerGroup, register


class Holder(Worker):
    def __init__(self, make=None):
        self.objects = make(self) if make else {}

    @register(Dispatch.STATE)
    def state(self):
        return self.objects

    @register(Dispatch.ONE_TO_ALL, replay=False)
    def run(self, function, *args):
        return function(self, *args)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def echo(self, data):
        return data

    @register(Dispatch.queue())
    async def piece(self, function):
        await function(self)


class Box:
    """Any object with the two methods."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, state):
        self.value = state


def holders(size, make):
    return WorkerGroup(Holder, size, args=[make], backend="local")


def mlp(seed=0, width=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, width), nn.Linear(width, 3), nn.LayerNorm(3))


def objects_of(model, optimizer):
    made = optimizer(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.StepLR(made, 1, gamma=0.5)
    return {"model": model, "optimizer": made, "schedule": schedule}


def learner(seed=0, width=6, optimizer=torch.optim.AdamW):
    return lambda worker: objects_of(mlp(seed, width), optimizer)


def train(worker, steps=1):
    """Every rank takes the same steps. Returns the losses, and leaves the last gradients."""
    model, optimizer, losses = worker.objects["model"], worker.objects["optimizer"], []
    inputs = torch.arange(10.0).view(2, 5).cos().to(next(model.parameters()).device)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(inputs).sin().cumsum(1).square().mean()).backward()
        optimizer.step()
        worker.objects["schedule"].step()
        losses.append(loss.item())
    return losses


def draw(worker=None):
    return random.random(), np.random.normal(), torch.rand(1).item()


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def converted(folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, folder.parents[1] / "converted.pt")
    return torch.load(folder.parents[1] / "converted.pt")
