"""A checkpoint of 400 MB on two ranks, beside bare `torch.distributed.checkpoint`.

The state is an FSDP2 model of 20 square layers with Adam's two moments, so 60 large tensors. Both
contenders use the same processes and tensors, over gloo. The bare one calls `dcp.save` and
`dcp.load` on the `state_dict()` of each, which syncs its files and checks none. It skips the
`set_state_dict` that a real program needs. Each keeps two checkpoints, and removes older ones.

Times are medians, on the disk of the temporary folder and in /dev/shm, where storage costs least.
A resume reads from the page cache. Every element is checked after a resume into zeros.

A rank's growth is that of its private memory, sampled every millisecond, and the driver's is that
of its peak. Both are for the first save, the first resume, and a resume into a new optimizer.
"""

import ctypes
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.cluster import fresh_ray
from benchmarks.measuring import process_bytes, race, reset_peak, show, target
from benchmarks.sharded_weights import private_growth
from controller import Checkpoints, Dispatch, Worker, WorkerGroup, register

LAYERS, WIDTH = 20, 1292
SHARD_BYTES = 3 * LAYERS * WIDTH**2 * 4 // 2


class Learner(Worker):
    def __init__(self, meeting_place: str) -> None:
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo", meeting_place, rank=self.rank, world_size=2)
        layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
        self.model = fully_shard(
            torch.nn.Sequential(*layers), mesh=dist.init_device_mesh("cpu", (2,))
        )
        self.optimizer = torch.optim.Adam(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for number, shard in enumerate(self.shards()):
            shard.copy_(self.values(number))

    def shards(self) -> list[torch.Tensor]:
        moments = [
            each[key] for each in self.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")
        ]
        return [each.detach().to_local() for each in (*self.model.parameters(), *moments)]

    def values(self, number: int) -> torch.Tensor:
        return torch.rand(
            WIDTH // 2, WIDTH, generator=torch.Generator().manual_seed(2 * number + self.rank)
        )

    @register(Dispatch.STATE)
    def state(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

    @register(Dispatch.ONE_TO_ALL)
    def bare(self, verb: str, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        state = {name: each.state_dict() for name, each in self.state().items()}
        getattr(dcp, verb)(state, checkpoint_id=folder)

    @register(Dispatch.ONE_TO_ALL)
    def forget(self, drops_the_moments: bool) -> None:
        for shard in self.shards():
            shard.zero_()
        if drops_the_moments:
            self.optimizer.state.clear()
            ctypes.CDLL(None).malloc_trim(0)  # Otherwise the process would still own their memory.

    @register(Dispatch.ONE_TO_ALL)
    def check(self) -> None:
        shards = self.shards()
        if len(shards) != 3 * LAYERS or not all(
            each.equal(self.values(n)) for n, each in enumerate(shards)
        ):
            raise AssertionError("The state is not the saved one")

    @register(Dispatch.ONE_TO_ALL)
    def pid(self) -> int:
        return os.getpid()


def measure_memory(learner: WorkerGroup, folder: Path) -> None:
    checkpoints, ranks, grown = Checkpoints(folder, learner=learner.state), learner.pid(), {}

    def measure(name: str, job: Callable[[], object]) -> None:
        before = reset_peak()
        grown[name] = private_growth(ranks, job), process_bytes("VmHWM") - before
        learner.check()

    measure("a save", lambda: checkpoints.save(1))
    for name, drops_the_moments in ("a resume", False), ("a resume into a new optimizer", True):
        learner.forget(drops_the_moments)
        measure(name, checkpoints.resume)
    for name, (rank, driver) in grown.items():
        print(f"{name}: a rank grows by {rank / 1e6:.0f} MB, the driver by {driver / 1e6:.1f} MB")
    of_ranks, of_the_driver = map(max, zip(*grown.values()))
    target("a rank's growth over its shards", of_ranks / SHARD_BYTES, most=1)
    target("the driver's growth over one tensor", of_the_driver / (WIDTH**2 * 4), most=1)


def measure_time(learner: WorkerGroup, folder: Path, place: str) -> None:
    checkpoints = Checkpoints(folder / "ours", learner=learner.state)
    steps, bare = itertools.count(1), list[Path]()

    def save_bare() -> None:
        bare.append(folder / f"bare-{len(bare)}")
        learner.bare("save", bare[-1])
        for old in bare[-3:-2]:
            shutil.rmtree(old)

    jobs = {
        "save": {"bare": save_bare, "dataproto": lambda: checkpoints.save(next(steps))},
        "resume": {"bare": lambda: learner.bare("load", bare[-1]), "dataproto": checkpoints.resume},
    }
    for job, contenders in jobs.items():
        show(f"{job} {place}", times := race(contenders, 15))
        target(
            f"our time to {job} {place} over the bare one",
            times["dataproto"] / times["bare"],
            most=1.3,
        )
    learner.check()


def run() -> None:
    with (
        fresh_ray(),
        tempfile.TemporaryDirectory() as disk,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        WorkerGroup(Learner, 2, args=[f"file://{disk}/store"]) as learner,
    ):
        measure_memory(learner, Path(disk, "first"))
        measure_time(learner, Path(disk), "on disk")
        measure_time(learner, Path(memory), "in /dev/shm")
