import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from controller import (
    Dispatch,
    Worker,
    WorkerDiedError,
    WorkerError,
    WorkerGroup,
    WorkerTimeoutError,
    register,
)
from dataproto import DataProtoError
from tests.batches import make
from tests.controller.probe import Probe
from tests.controller.scheduling.test_scheduler import interrupt_repeatedly


class Collective(Probe):
    def __init__(self):
        dist.init_process_group(
            "gloo",
            f"file:///tmp/test-{os.environ['DATAPROTO_GROUP_ID']}",
            rank=self.rank,
            world_size=self.world_size,
        )


def all_reduce(worker, value=1, failing=None):
    if worker.rank == failing:
        raise ValueError("before the collective")
    total = torch.tensor(value)
    dist.all_reduce(total)
    return int(total)


@pytest.fixture(scope="module")
def group():
    with WorkerGroup(Collective, 2, timeout=3) as group:
        yield group


def check_broken_until_restart(group, error):
    with pytest.raises(error, match="restart"):
        group.everywhere(all_reduce)
    group.restart()
    assert group.everywhere(all_reduce) == [2, 2]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.ray
@pytest.mark.usefixtures("heeds_ctrl_c")
def test_after_ctrl_c_a_call_has_reached_every_rank_or_none(group):
    for _ in interrupt_repeatedly(lambda: group.everywhere(all_reduce, 1), 100):
        assert group.everywhere(all_reduce, 100) == [200, 200]


@pytest.mark.ray
def test_a_worker_in_a_process_group_is_not_replaced(group):
    method = group.queued.options(retries=2)
    with pytest.raises(WorkerDiedError, match="restart"):
        method(lambda worker, data: os.kill(os.getpid(), signal.SIGKILL), make([0]))
    check_broken_until_restart(group, WorkerDiedError)


@pytest.mark.ray
def test_a_worker_killed_while_its_peer_waits(group):
    def die(worker):
        return os.kill(os.getpid(), signal.SIGKILL) if worker.rank == 1 else all_reduce(worker)

    with pytest.raises(WorkerDiedError, match="rank 1") as caught:
        group.everywhere(die)
    assert (caught.value.ranks, caught.value.method) == ([1], "everywhere")
    check_broken_until_restart(group, WorkerDiedError)


@pytest.mark.ray
def test_a_hung_rank_is_named(group):
    hung = group.everywhere.submit(lambda worker: time.sleep(1000 * worker.rank))
    with pytest.raises(WorkerTimeoutError, match="rank 1") as caught:
        hung.get()
    assert caught.value.ranks == [1]
    check_broken_until_restart(group, WorkerTimeoutError)


@pytest.mark.ray
def test_time_spent_queued_is_not_a_calls_own(group):
    naps = [group.everywhere.submit(lambda worker: time.sleep(1.2)) for _ in range(3)]
    assert naps[-1].get() == [None, None]


@pytest.mark.ray
def test_nor_is_time_spent_behind_a_failed_call():
    with WorkerGroup(Probe, 2, timeout=3) as group:
        failed = group.everywhere.submit(lambda worker: time.sleep(2.5) if worker.rank else 1 / 0)
        assert group.everywhere.submit(lambda worker: time.sleep(1.5)).get() == [None, None]
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            failed.get()


@pytest.mark.ray
def test_an_error_while_peers_wait_in_a_collective_pairs_nothing_wrongly(group):
    def late_failure(worker):
        time.sleep(0.2)
        return all_reduce(worker, 1, failing=0)

    first, second = group.everywhere.submit(late_failure), group.everywhere.submit(all_reduce, 100)
    with pytest.raises(WorkerError, match="before the collective"):
        first.get()
    with pytest.raises(WorkerTimeoutError, match="That call has failed"):
        second.get()
    check_broken_until_restart(group, WorkerTimeoutError)


@pytest.mark.ray
def test_an_exception_that_leaves_the_block_kills_unfinished_calls_at_once(group):
    with pytest.raises(KeyError), group:
        unfinished = group.everywhere.submit(lambda worker: time.sleep(1000))
        raise KeyError
    for call in (unfinished.get, lambda: group.everywhere(all_reduce)):
        with pytest.raises(WorkerError, match="closed"):
            call()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: WorkerGroup(Probe, 0),
        lambda: WorkerGroup(object, 1),
        lambda: WorkerGroup(Probe, 1, backend="threads"),
        lambda: WorkerGroup(Probe, 1, gpus=-1),
        lambda: WorkerGroup(type("W", (Worker,), {"close": register()(lambda self: 0)}), 1),
        lambda: register(Dispatch.ONE_TO_ALL, pad=True),
        lambda: register({"dispatch_fn": print}),
    ],
)
def test_misuse_raises_before_anything_starts(misuse):
    with pytest.raises(DataProtoError):
        misuse()
