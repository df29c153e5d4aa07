"""400 MB of weights, from two ranks that shard them by rows to two that do by rows and columns.

The model has 60 tensors, and the receivers shard every other one by columns. All contenders use the
same processes and the same `DTensor`s, and a sync ends when both receivers have answered.

- *gather*: `full_tensor()` of each over gloo, which rank 0 returns, and each receiver slices.
- *checkpoint*: `torch.distributed.checkpoint` saves to /dev/shm, and loads from there.
- *by hand*: each rank returns its local tensors, and a `copy=False` method slices them.

The weights change for every sync, and every element is checked after each contender's first. Times
are medians with a warm store, as for the step. The same bytes are then sent in 10,000 tensors.
Private memory is each process's `RssAnon`, sampled every millisecond over the first two syncs.

Bytes are counted as in `benchmarks.hosts`. Each host has one rank of each group, and a store of
200 MB, which is half the model. The least is the size of the elements that a rank needs from the
other host. Then all four processes read the same half of a smaller model, which should cross once.
"""

import io
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import hosts
from benchmarks.cluster import fresh_ray, warm_the_store
from benchmarks.measuring import missed, race, show, target
from controller import Dispatch, Weights, Worker, WorkerGroup, register

MODELS = {"dense": (60, 1292), "experts": (10_000, 100)}  # how many square tensors, and how wide
DENSE_BYTES = 60 * 1292**2 * 4


def values(number: int, width: int, version: int) -> Tensor:
    whole = torch.arange(float(width * width)).view(width, width) + number
    whole[-1, -1] += version
    return whole


class Rank(Worker):
    def __init__(self, meeting_place: str, is_receiver: bool, models: Sequence[str]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        dist.init_process_group("gloo", meeting_place, rank=self.rank, world_size=2)
        mesh, self.version = init_device_mesh("cpu", (2,)), 0
        self.models: dict[str, dict[str, Any]] = {model: {} for model in models}
        for model, state in self.models.items():
            count, width = MODELS[model]
            for number in range(count):
                dim = number % 2 if is_receiver else 0
                local = values(number, width, 0).chunk(2, dim)[self.rank] * (not is_receiver)
                state[f"layers.{number}.weight"] = DTensor.from_local(local, mesh, [Shard(dim)])

    def changed(self, model: str) -> dict[str, Any]:
        self.version += 1
        if self.rank == 1:
            for number, tensor in zip(range(60), self.models[model].values()):
                tensor.to_local()[-1, -1] = MODELS[model][1] ** 2 - 1 + number + self.version
        return self.models[model]

    @register(Dispatch.WEIGHTS)
    def weights(self, model: str) -> dict[str, Any]:
        return self.changed(model)

    @register(Dispatch.ONE_TO_ALL)
    def load(self, model: str, weights: Weights) -> None:
        weights.load_into(self.models[model])

    @register(Dispatch.ONE_TO_ALL)
    def gathered(self) -> dict[str, Tensor]:
        wholes = ((name, each.full_tensor()) for name, each in self.changed("dense").items())
        return {name: whole for name, whole in wholes if self.rank == 0}

    @register(Dispatch.ONE_TO_ALL, copy=False)
    def load_gathered(self, by_rank: list[dict[str, Tensor]]) -> None:
        for name, tensor in self.models["dense"].items():
            tensor.to_local().copy_(by_rank[0][name].chunk(2, tensor.placements[0].dim)[self.rank])

    @register(Dispatch.ONE_TO_ALL)
    def shards(self) -> dict[str, Tensor]:
        return {name: tensor.to_local() for name, tensor in self.changed("dense").items()}

    @register(Dispatch.ONE_TO_ALL, copy=False)
    def load_shards(self, by_rank: list[dict[str, Tensor]]) -> None:
        for name, tensor in self.models["dense"].items():
            if tensor.placements[0].dim == 0:
                tensor.to_local().copy_(by_rank[self.rank][name])
            else:
                for rows, shards in zip(tensor.to_local().chunk(2), by_rank):
                    rows.copy_(shards[name].chunk(2, 1)[self.rank])

    @register(Dispatch.ONE_TO_ALL)
    def checkpoint(self, verb: str, folder: str) -> None:
        import torch.distributed.checkpoint as dcp

        state = self.changed("dense") if verb == "save" else self.models["dense"]
        getattr(dcp, verb)(state, checkpoint_id=folder)

    @register(Dispatch.ONE_TO_ALL)
    def facts(self) -> tuple[int, str, int]:
        return os.getpid(), hosts.host(), self.version

    @register(Dispatch.ONE_TO_ALL)
    def check(self, model: str, version: int) -> None:
        for number, tensor in enumerate(self.models[model].values()):
            whole = values(number, MODELS[model][1], version * (number < 60))
            if not tensor.to_local().equal(whole.chunk(2, number % 2)[self.rank]):
                raise AssertionError(f"Tensor {number} is not the learner's")

    @register(Dispatch.WEIGHTS)
    def unsharded(self) -> dict[str, Tensor]:
        return {str(n): values(n, 1000, 0) for n in range(10) if self.rank == 0}

    @register(Dispatch.ONE_TO_ALL)
    def load_half(self, weights: Weights) -> None:
        for name in weights:
            if not weights.get_slice(name)[:, :500].equal(values(int(name), 1000, 0)[:, :500]):
                raise AssertionError(f"Tensor {name} is not the learner's")


@contextmanager
def two_groups(*models: str) -> Iterator[tuple[WorkerGroup, WorkerGroup]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        WorkerGroup(Rank, 2, args=(f"file://{folder}/learner", False, models)) as learner,
        WorkerGroup(Rank, 2, args=(f"file://{folder}/receiver", True, models)) as receiver,
    ):
        yield learner, receiver


def private_growth(pids: Sequence[int], job: Callable[[], object]) -> int:
    """The most that any of the processes grows by, at any time during the job."""
    processes, is_done = [psutil.Process(pid) for pid in pids], threading.Event()

    def sizes() -> list[int]:
        return [(memory := each.memory_info()).rss - memory.shared for each in processes]

    def watch() -> None:
        while not is_done.wait(0.001):
            growths.append(max(now - then for now, then in zip(sizes(), before)))

    before, growths, watcher = sizes(), [0], threading.Thread(target=watch)
    watcher.start()
    try:
        job()
    finally:
        is_done.set()
        watcher.join()
    return max(growths)


def on_one_host(learner: WorkerGroup, receiver: WorkerGroup, folder: str) -> None:
    def ours(model: str) -> Callable[[], object]:
        return lambda: receiver.load(model, learner.weights.submit(model))

    syncs = {
        "dataproto": ours("dense"),
        "experts": ours("experts"),
        "by hand": lambda: receiver.load_shards(learner.shards.submit()),
        "gather": lambda: receiver.load_gathered(learner.gathered.submit()),
        "checkpoint": lambda: (
            learner.checkpoint("save", folder),
            receiver.checkpoint("load", folder),
        ),
    }
    pids = [os.getpid(), *(pid for pid, *_ in learner.facts() + receiver.facts())]
    grown = {}
    for name, sync in syncs.items():
        grown[name] = private_growth(pids, lambda sync=sync: (sync(), sync())) / 1e6
        receiver.check("experts" if name == "experts" else "dense", learner.facts()[0][2])
    warm_the_store([learner, receiver])
    times = race(syncs, 15)
    show("sharded weights", times)
    ratios = {name: seconds / times["dataproto"] for name, seconds in times.items()}
    target("a gather's time over ours", ratios["gather"], least=2)
    target("a checkpoint's time over ours", ratios["checkpoint"], least=2)
    target("our time over that of slicing by hand", 1 / ratios["by hand"], most=1.25)
    target("10,000 tensors' time over that of 60", ratios["experts"], most=2)
    print("private memory grows by: " + ", ".join(f"{n} {mb:.0f} MB" for n, mb in grown.items()))
    target("MB that a process grows by", max(grown["dataproto"], grown["experts"]), most=100)


def on_two_hosts() -> None:
    def compare(job: str, sync: Callable[[], object], least: float) -> None:
        before = hosts.link_bytes()
        sync()
        found = hosts.link_bytes() - before
        print(f"{job}: {found / 1e6:.1f} MB cross, and the least is {least / 1e6:.1f} MB")
        target(f"{job}, bytes over the least", found / least, most=1.1)

    with two_groups("dense") as (learner, receiver):
        places = [[host for _, host, _ in group.facts()] for group in (learner, receiver)]
        if places[0] != places[1] or len(set(places[0])) != 2:
            raise AssertionError(f"Each rank should have a host of its own, but they are {places}")
        # A rank has its own rows at hand. Of the tensors that it shards by columns it lacks half.
        sync = lambda: receiver.load("dense", learner.weights.submit("dense"))  # noqa: E731
        compare("resharded weights", sync, DENSE_BYTES / 4)
        receiver.check("dense", version=1)

        def read_twice() -> None:
            weights = learner.unsharded.submit()
            for group in (learner, receiver):
                group.load_half(weights)

        compare("one slice for two readers", read_twice, 20e6)


def between_hosts() -> None:
    if not hosts.can_make_hosts():
        missed.append("the weights between hosts were not measured, which takes root and iproute2")
        return
    alone = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with tempfile.TemporaryDirectory() as home:
        report = Path(home, "report.json")
        driver = [sys.executable, "-m", "benchmarks.sharded_weights", report]
        command = [*alone, "bash", hosts.ROOT / "tests/trainers/two_hosts.sh", *driver]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "HOME": home}
        done = subprocess.run(command, cwd=hosts.ROOT, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The run on two hosts failed:\n{done.stdout}{done.stderr}")
        printed, missed_there = json.loads(report.read_text())
    print(printed, end="", flush=True)
    missed.extend(missed_there)


def run() -> None:
    with (
        fresh_ray(),
        two_groups(*MODELS) as groups,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        on_one_host(*groups, folder)
    between_hosts()


if __name__ == "__main__":  # the driver, on the first host
    with redirect_stdout(io.StringIO()) as output:
        on_two_hosts()
    Path(sys.argv[1]).write_text(json.dumps([output.getvalue(), missed]))
