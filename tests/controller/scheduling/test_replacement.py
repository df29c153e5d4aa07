"""Workers that die or hang on Ray, and the calls that new ones repeat."""

import asyncio
import os
import random
import signal
import time

import pytest
import torch

from controller import (
    Dispatch,
    Execute,
    Worker,
    WorkerDiedError,
    WorkerError,
    WorkerGroup,
    WorkerTimeoutError,
    register,
    wait,
)
from dataproto import DataProto, reduce_metrics
from tests.controller.probe import wait_for
from tests.controller.scheduling.tries import count_a_try


class Sturdy(Worker):
    def __init__(self):
        self.calls = []

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, weights):
        self.calls.append(f"load {weights}")

    @register(Dispatch.DP_COMPUTE, replay=True)
    def seed(self, value):
        self.calls.append(f"seed {value}")

    @register(Dispatch.ONE_TO_ALL, replay=False)
    def everywhere(self, function):
        return function(self)

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def weights(self, version):
        return version

    @register(Dispatch.queue(retries=1))
    def run(self, data, function):
        function(self, int(data.batch["id"]))
        return stamped(self, data)


class Overlapping(Sturdy):
    def __init__(self):
        super().__init__()
        self.under_way = set()

    @register(Dispatch.queue(slots=3))
    async def run(self, data, function):
        self.under_way.add(i := int(data.batch["id"]))
        try:
            await function(self, i)
        finally:
            self.under_way.remove(i)
        return stamped(self, data)


def stamped(worker, data):
    data.metrics.add("ids", data.batch["id"], reduce="sum")
    data.batch["pid"] = torch.tensor([os.getpid()])
    return data


def rows(count):
    return DataProto.from_dict({"id": torch.arange(count)})


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def pids(group):
    return group.everywhere(lambda worker: os.getpid())


def calls(group):
    return group.everywhere(lambda worker: worker.calls)


def mark_as_lost(piece, error):
    piece.batch["pid"] = torch.tensor([-1])
    piece.metrics.add(type(error).__name__, piece.batch["id"], reduce="sum")
    return piece


@pytest.fixture(scope="module")
def three():
    with WorkerGroup(Sturdy, 3) as group:
        yield group


@pytest.fixture(scope="module")
def overlapping():
    with WorkerGroup(Overlapping, 1) as group:
        yield group


def test_a_restart_repeats_each_methods_last_call_in_order(backend):
    with WorkerGroup(Sturdy, 1, backend=backend) as group:
        group.load(1)
        group.seed([7])
        group.load(group.weights.submit(2))
        group.everywhere(lambda worker: worker.calls.append("not replayed"))
        with pytest.raises(WorkerError):
            group.load(type("Unprintable", (), {"__format__": None})())
        for _ in range(1 if backend == "ray" else 2):
            group.restart()
            assert calls(group) == [["seed 7", "load 2"]]


@pytest.mark.ray
def test_kills_hangs_and_exceptions_lose_no_row_and_count_none_twice_on_ray(three, tmp_path):
    kill, other_kill, hang, *raising = random.Random(0).sample(range(2000), 103)

    def misbehave(worker, i):
        assert worker.calls[-1] == "load 1"
        if i in (kill, other_kill, hang, *raising) and count_a_try(tmp_path, i) == 1:
            if i in raising:
                raise KeyError(i)
            time.sleep(1000) if i == hang else die()

    three.load(1)
    out = three.run.options(timeout=5, retries=3)(rows(2000), misbehave)
    assert out.batch["id"].tolist() == list(range(2000))
    assert len(out.metrics["ids"]) == 2000
    assert reduce_metrics(out.metrics) == {"ids": 1999 * 1000, "queue/retries": 103}


@pytest.mark.ray
def test_the_others_go_on_while_one_is_replaced_on_ray(three, tmp_path):
    class Gate:
        """Its replay holds up the new worker, whose process has not seen it yet."""

        def __format__(self, spec):
            if os.getpid() not in before:
                wait_for(tmp_path / "go")
            return "gate"

    def kill_once(worker, i):
        if i == 0 and count_a_try(tmp_path, i) == 1:
            die()

    before = pids(three)
    three.seed([10, 11, 12])
    three.load(Gate())
    out = three.run(rows(30), kill_once)
    assert out.batch["id"].tolist() == list(range(30)) and len(set(out.batch["pid"].tolist())) == 2
    three.load(2), three.load(3)  # Nobody waits for the newcomer, which skips to the newest.
    later = three.everywhere.submit(lambda worker: 0)
    assert wait([later], timeout=0.2) == ([], [later])
    assert len(three.run(rows(4), kill_once)) == 4
    (tmp_path / "go").touch()
    [rank] = [rank for rank, pid in enumerate(pids(three)) if pid != before[rank]]
    assert calls(three)[rank] in (
        [f"seed {10 + rank}", *gate, "load 3"] for gate in ([], ["load gate"])
    )


@pytest.mark.ray
def test_a_death_with_neither_retries_nor_a_fallback_breaks_the_group_on_ray(three):
    with pytest.raises(WorkerDiedError, match="restart"):
        three.run.options(retries=0)(rows(1), lambda worker, i: die())
    with pytest.raises(WorkerDiedError, match="until restart"):
        pids(three)


@pytest.mark.ray
def test_a_worker_fills_its_slots_and_no_more_on_ray(overlapping):
    async def meet(worker, i):
        while len(worker.under_way) < 3 and not hasattr(worker, "was_full"):
            await asyncio.sleep(0.001)
        worker.was_full = True
        await asyncio.sleep(0.01)
        assert len(worker.under_way) <= 3

    assert overlapping.run(rows(20), meet).batch["id"].tolist() == list(range(20))


@pytest.mark.ray
def test_an_async_piece_is_cancelled_at_its_timeout_and_its_worker_kept_on_ray(overlapping):
    async def sleep_on_one(worker, i):
        await asyncio.sleep(1000 * (i == 1))

    before = pids(overlapping)
    with pytest.raises(WorkerTimeoutError, match="cancelled after 0.3 s") as caught:
        overlapping.run.options(timeout=0.3, retries=1)(rows(3), sleep_on_one)
    assert caught.value.rows == [1]
    assert pids(overlapping) == before
    assert overlapping.everywhere(lambda worker: worker.under_way) == [set()]


@pytest.mark.ray
def test_an_async_piece_that_blocks_the_loop_has_its_worker_replaced_on_ray(overlapping):
    async def block(worker, i):
        time.sleep(1000)

    before = pids(overlapping)
    blocked = overlapping.run.options(timeout=0.3, fallback=mark_as_lost).submit(rows(1), block)
    overlapping.load(3)  # It stands behind the piece.
    reduced = reduce_metrics(blocked.get_metrics())
    assert reduced == {"WorkerTimeoutError": 0, "queue/fallbacks": 1}
    assert pids(overlapping) != before and calls(overlapping) == [["load 3"]]


@pytest.mark.ray
def test_after_a_death_with_several_pieces_only_the_culprit_is_charged_on_ray(
    overlapping, tmp_path
):
    async def kill_on_one(worker, i):
        if count_a_try(tmp_path, i) > 1:
            await asyncio.sleep(0.05)
            assert worker.under_way == {i}
        elif i != 1:
            await asyncio.sleep(1000)
        else:
            while len(worker.under_way) < 3:
                await asyncio.sleep(0.001)
        if i == 1:
            die()

    out = overlapping.run.options(fallback=mark_as_lost)(rows(3), kill_on_one)
    assert (out.batch["pid"] == -1).tolist() == [False, True, False]
    counts = {"queue/retries": 3, "queue/fallbacks": 1}
    assert reduce_metrics(out.metrics) == {"ids": 2, "WorkerDiedError": 1, **counts}
