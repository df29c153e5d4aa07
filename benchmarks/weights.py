"""A 200 MB `state_dict`, from rank 0 of one group to the four workers of another.

Each receiver copies it into a model of its own, and a sync ends when all four have answered. This
library passes on the future of an `Execute.RANK_ZERO` method. Bare Ray passes on the reference to a
dict of NumPy arrays. Both read the object store in place. The weights change for every sync, and
the receivers' sums must match them. Times are medians, cold and warm as for the step. The driver's
growth is the peak of its resident memory over the first syncs, before it has mapped any of the
store, so that pages which it only reads count too.
"""

from typing import Any

import numpy as np
import ray
import torch

from benchmarks.cluster import fresh_ray, warm_the_store
from benchmarks.jobs import WORKERS
from benchmarks.measuring import process_bytes, race, reset_peak, show, target
from controller import Dispatch, Execute, Worker, WorkerGroup, register

LAYERS, WIDTH = 50, 1000
BYTES = LAYERS * WIDTH * WIDTH * 4


class Model(Worker):
    def __init__(self) -> None:
        self._state = {f"layer{n}.weight": torch.ones(WIDTH, WIDTH) for n in range(LAYERS)}

    @register(Dispatch.ONE_TO_ALL, execute_mode=Execute.RANK_ZERO)
    def weights(self) -> dict[str, torch.Tensor]:
        for weight in self._state.values():
            weight[-1, -1] += 1
        return self._state

    @register(Dispatch.ONE_TO_ALL, copy=False)
    def load(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in weights.items():
            self._state[name].copy_(weight)

    @register(Dispatch.ONE_TO_ALL)
    def total(self) -> float:
        return sum(float(weight.sum()) for weight in self._state.values())


@ray.remote(num_cpus=0)
class BareModel:
    def __init__(self) -> None:
        self._state = {f"layer{n}.weight": np.ones((WIDTH, WIDTH), "f4") for n in range(LAYERS)}

    def weights(self) -> dict[str, np.ndarray]:
        for weight in self._state.values():
            weight[-1, -1] += 1
        return self._state

    def load(self, weights: dict[str, np.ndarray]) -> None:
        for name, weight in weights.items():
            np.copyto(self._state[name], weight)

    def total(self) -> float:
        return sum(float(weight.sum()) for weight in self._state.values())


class Ours:
    def __init__(self) -> None:
        self._learner, self._receivers = WorkerGroup(Model, 1), WorkerGroup(Model, WORKERS)
        self.workers = self._learner.workers + self._receivers.workers

    def sync(self) -> None:
        self._receivers.load(self._learner.weights.submit())

    def totals(self) -> list[float]:
        return self._learner.total() + self._receivers.total()


class BareRay:
    def __init__(self) -> None:
        self.workers = [BareModel.remote() for _ in range(1 + WORKERS)]

    def sync(self) -> None:
        learner, *receivers = self.workers
        weights = learner.weights.remote()
        ray.get([receiver.load.remote(weights) for receiver in receivers])

    def totals(self) -> list[float]:
        return ray.get([worker.total.remote() for worker in self.workers])


def growth(name: str, contender: Any, syncs: int = 2) -> int:
    before = reset_peak()
    for _ in range(syncs):
        contender.sync()
    grown = process_bytes("VmHWM") - before
    if contender.totals() != [LAYERS * (WIDTH * WIDTH + syncs)] * (1 + WORKERS):
        raise AssertionError(f"The receivers of {name} hold other weights than the learner")
    return grown


def run() -> None:
    with fresh_ray():
        contenders: dict[str, Any] = {"bare Ray": BareRay(), "dataproto": Ours()}
        grown = {name: growth(name, contender) for name, contender in contenders.items()}
        syncs = {name: contender.sync for name, contender in contenders.items()}
        cold = race(syncs, 5)
        warm_the_store(contenders.values())
        warm = race(syncs, 21)
    show("weight sync", warm, cold)
    target("weight sync, time over bare Ray's", warm["dataproto"] / warm["bare Ray"], most=1.2)
    print("the driver grows by: " + ", ".join(f"{n} {b / 1e6:.1f} MB" for n, b in grown.items()))
    target("the driver's growth, over the weights", grown["dataproto"] / BYTES, most=0.1)
