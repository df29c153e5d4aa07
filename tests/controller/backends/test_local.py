"""What is special to workers that run in the driver's process."""

import asyncio
import threading

import pytest

from controller import Dispatch, Worker, WorkerError, WorkerGroup, register
from dataproto import DataProto, Metrics
from tests.batches import assert_rows, make
from tests.controller.probe import echo

OTHERS = {}  # A group cannot be sent to a worker, but a local one shares the driver's globals.


class Delegate(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO)
    async def awaits(self, data):
        return await OTHERS["group"].queued.submit(echo, data)

    @register(Dispatch.DP_COMPUTE_PROTO)
    async def gathers(self, data):
        calls = [asyncio.to_thread(OTHERS["group"].rows, echo, part) for part in data.chunk(2)]
        return DataProto.concat(await asyncio.gather(*calls))

    @register(Dispatch.DP_COMPUTE_PROTO)
    def falls_back(self, data):
        group = OTHERS["group"]
        method = group.queued.options(fallback=lambda piece, error: group.rows(echo, piece))
        return method(lambda worker, piece: 1 / 0, data)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("method", ["awaits", "gathers", "falls_back"])
def test_a_worker_may_wait_for_another_local_group(probes, monkeypatch, method):
    monkeypatch.setitem(OTHERS, "group", probes("local", 2))
    with WorkerGroup(Delegate, 2, backend="local") as group:
        assert_rows(getattr(group, method)(make(range(5))), range(5))


def test_what_a_drivers_thread_records_while_a_worker_runs_is_the_drivers(probes, monkeypatch):
    metrics, is_running, has_recorded = Metrics(), threading.Event(), threading.Event()
    monkeypatch.setitem(OTHERS, "events", (is_running, has_recorded))

    def record():
        is_running.wait(30)
        metrics.add("during", 1.0)
        has_recorded.set()

    metrics.add("before", 1.0)
    threading.Thread(target=record).start()
    assert probes("local", 2).everywhere(pause_on_rank_one) == [None, True]
    assert metrics.by_rank("during") == metrics.by_rank("before")


def pause_on_rank_one(worker):
    if worker.rank == 1:
        is_running, has_recorded = OTHERS["events"]
        is_running.set()
        return has_recorded.wait(30)


def test_an_interrupted_worker_leaves_the_call_to_reach_the_other_ranks(probes):
    def interrupt(worker):
        worker.was_reached = True
        if worker.rank == 0:
            raise KeyboardInterrupt

    group = probes("local", 2)
    with pytest.raises(KeyboardInterrupt):
        group.everywhere(interrupt)
    assert group.everywhere(lambda worker: vars(worker).pop("was_reached")) == [True, True]


def test_timeouts_do_not_apply(probes):
    async def nap(worker, data):
        await asyncio.sleep(0.02)
        return data

    assert_rows(probes("local", 2).queued.options(timeout=0.001)(nap, make([0])), [0])


class Loader(Worker):
    def __init__(self):
        self.calls = []

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, version):
        self.calls.append(f"load {version}")

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def tune(self):
        if OTHERS.get("is_down"):
            raise OSError("down")
        self.calls.append("tune")


def test_a_restart_that_fails_forgets_no_replay(monkeypatch):
    with WorkerGroup(Loader, 1, backend="local") as group:
        group.load(1)
        group.tune()
        monkeypatch.setitem(OTHERS, "is_down", True)
        with pytest.raises(WorkerError, match="down"):
            group.restart()
        OTHERS["is_down"] = False
        group.restart()
        assert group.workers[0].calls == ["load 1", "tune"]
