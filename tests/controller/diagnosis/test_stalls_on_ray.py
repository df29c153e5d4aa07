"""Hangs that need processes. The log names the cause, and a timeout shows the user's frame."""

import asyncio
import atexit
import ctypes
import os
import re
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from controller import WorkerGroup, WorkerTimeoutError, status, trace
from tests.controller.diagnosis.stuck import Generator, Learner, meanwhile
from tests.controller.probe import wait_for
from tests.controller.test_tracing import read

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def started():
    with WorkerGroup(Generator, 4) as group:
        yield group


@pytest.fixture
def group(started, stalls):
    if status(started).groups[0].condition:  # A timeout has broken it.
        started.restart()
    started.update(import_this_module)  # That takes long enough to be reported as a stall.
    stalls.after(0.5)
    return started


@pytest.fixture
def go(tmp_path):
    return tmp_path / "go"


def import_this_module(worker):
    pass


def next_batch(go):
    wait_for(go)


def sleep(worker):
    time.sleep(60)


async def lost_reply(worker):
    worker.reply = asyncio.Event()
    await worker.reply.wait()


def test_one_rank_in_a_data_loader_while_three_wait_in_a_collective(group, stalls, go):
    def join(worker):
        dist.init_process_group("gloo", f"file://{go}.store", rank=worker.rank, world_size=4)

    def step(worker):
        if worker.rank == 2:
            next_batch(go)
        dist.all_reduce(torch.ones(1))

    group.update(join)
    pid = group.update(lambda worker: os.getpid())[2]
    with meanwhile(group.update, step, release=go.touch):
        _, text = stalls.next("Generator.update is on ranks 0-3", showing="ranks 0-1, 3:")
    assert re.search(rf"2 +127.0.0.1 +{pid} .* update\n", text)
    assert text.index("in next_batch") < text.index("ranks 0-1, 3:") < text.index("in all_reduce")

    group.update(lambda worker: dist.destroy_process_group())


def test_a_rank_that_holds_the_gil(group, stalls):
    def hold_the_gil(worker):
        return ctypes.PyDLL(None).sleep(4) if worker.rank == 1 else 0

    assert group.update(hold_the_gil) == [0] * 4  # A signal would have cut the sleep short.
    stalls.next("is on rank 1", showing="in hold_the_gil")


def test_a_stopped_process(group, stalls):
    process = psutil.Process(group.update(lambda worker: os.getpid())[3])
    process.suspend()

    async def train():
        await group.load.submit(1)

    with meanwhile(asyncio.run, train(), release=process.resume):
        _, text = stalls.next("is on rank 3")
        assert "rank 3: Its process is stopped" in str(status(stacks=True))
    assert "rank 3: Its process is stopped, by SIGSTOP or a debugger." in text


def test_an_async_piece_that_awaits_for_ever(group, stalls):
    piece = group.generate.submit(lost_reply)
    with meanwhile(pytest.raises, Exception, piece.get, release=lambda: piece.cancel(running=True)):
        stalls.next("Generator.generate is on rank", showing="await worker.reply.wait()")


def test_an_async_pieces_timeout_shows_the_users_frame(group):
    with pytest.raises(WorkerTimeoutError, match="in lost_reply"):
        group.generate.options(timeout=0.2)(lost_reply)


def test_a_plain_pieces_timeout_shows_the_users_frame_and_so_does_a_slow_exit(
    group, stalls, go, tmp_path
):
    def save_checkpoint():
        wait_for(go)

    group.update(lambda worker: bool(atexit.register(save_checkpoint)))
    with trace(tmp_path / "t.json"), pytest.raises(WorkerTimeoutError, match="in next_batch"):
        group.score.options(timeout=1)(lambda worker: next_batch(go))
    [piece], _ = read(tmp_path / "t.json")
    assert piece["args"]["unfinished"] and piece["dur"] >= 1e6
    with meanwhile(group.close, release=go.touch):
        stalls.next("Generator is waiting for its workers to exit", showing="in save_checkpoint")


def test_a_wait_for_resources_then_a_constructor_then_a_groups_timeout(started, stalls, go):
    """One group goes through all three, since each group takes seconds to start."""
    import ray

    taken = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert taken.wait(30)
    made = []

    def start():
        options = {"args": [lambda worker: worker.rank and next_batch(go)], "timeout": 2}
        made.append(WorkerGroup(Learner, 2, cpus=0.5, **options))

    stalls.after(0.5)
    with meanwhile(start, release=go.touch):
        try:
            first, _ = stalls.next("Learner is waiting for the cluster to hold 2 workers")
            assert "with 0 CPU free" in first
        finally:
            ray.util.remove_placement_group(taken)
        _, text = stalls.next("Learner is starting", showing="in next_batch")
        assert "rank 1:\n" in text
    with made[0] as group, pytest.raises(WorkerTimeoutError) as raised:
        group.update(sleep)
    assert "ranks 0-1:\n" in str(raised.value) and str(raised.value).count("time.sleep(60)") == 1
