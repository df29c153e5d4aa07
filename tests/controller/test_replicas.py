"""Groups of replicas: each fails alone, and their number changes while they work."""

import asyncio
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from controller import (
    Dispatch,
    Stream,
    Worker,
    WorkerDiedError,
    WorkerError,
    WorkerGroup,
    register,
    session,
    status,
)
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.backends.watching import eventually, is_gone, ranks_of
from tests.controller.engine import Engine, column, prompts, rows

BROKEN = set()  # Local workers share this with the test.


class Copy(Engine):
    def __init__(self):
        super().__init__()
        assert self.replica not in BROKEN, "no room"

    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self, version):
        assert not self.is_dead, "EngineDeadError"
        self.version = version

    @register(Dispatch.DP_COMPUTE_PROTO)
    def where(self, data):
        self.notes += data.batch["id"].tolist()
        data.metrics.add("rows", len(data), reduce="sum")
        return data.union(DataProto({"replica": torch.full([len(data)], self.replica)}))


@pytest.fixture
def copies():
    with WorkerGroup(Copy, 2, replicas=3, backend="local") as group:
        yield group
    BROKEN.clear()


def versions(group):
    return group.everywhere(lambda worker: worker.version)


def states(group):
    return [rank.state for rank in ranks_of(group)[::2]]


def test_a_replica_is_one_worker_to_the_driver_and_a_whole_group_to_itself(copies):
    assert (copies.replicas, copies.world_size) == (3, 6)
    places = copies.everywhere(lambda worker: (worker.replica, worker.rank, worker.world_size))
    assert places == [(replica, rank, 2) for replica in range(3) for rank in range(2)]
    for method in copies.where, copies.where.options(dispatch_mode=Dispatch.queue(rows=2)):
        copies.everywhere(lambda worker: worker.notes.clear())
        out = method(rows(6))
        assert column(out, "replica") == [0, 0, 1, 1, 2, 2] and reduce_metrics(out.metrics) == {
            "rows": 6
        }
        assert copies.everywhere(lambda w: w.notes) == [[n, n + 1] for n in (0, 0, 2, 2, 4, 4)]
    assert "replicas 0-2: serving" in str(status(copies))
    with pytest.raises(DataProtoError, match="Drop the mesh"):
        copies.where.options(dispatch_mode=Dispatch.mesh("pairs"))


def test_a_load_that_a_dead_engine_fails_succeeds_on_its_successor(copies, caplog):
    copies.everywhere(lambda worker: worker.notes.append("old"))
    copies.everywhere(lambda w: setattr(w, "is_dead", (w.replica, w.rank) == (1, 1)))
    copies.load(5)
    assert versions(copies) == [5] * 6
    assert copies.everywhere(lambda w: w.notes) == [["old"]] * 2 + [[]] * 2 + [["old"]] * 2
    assert "Rank 3 of Copy failed load, and is being replaced" in caplog.text


def test_a_load_that_fails_on_every_replica_replaces_none(copies):
    copies.everywhere(setattr, "is_dead", True)
    with pytest.raises(WorkerError, match="EngineDeadError"):
        copies.load(5)
    assert copies.everywhere(lambda worker: worker.is_dead) == [True] * 6


def test_new_replicas_have_the_newest_state_and_take_work(copies):
    copies.load(1), copies.load(2)
    copies.resize(5)
    assert (copies.replicas, versions(copies)) == (5, [2] * 10)
    assert column(copies.where(rows(5)), "replica") == list(range(5))
    copies.resize(1)
    assert (copies.world_size, len(copies.workers), versions(copies)) == (2, 2, [2, 2])


def test_a_group_that_cannot_grow_is_as_it_was(copies):
    copies.load(1)
    BROKEN.add(4)
    with pytest.raises(WorkerError, match="no room"):
        copies.resize(5)
    assert (copies.replicas, states(copies), versions(copies)) == (3, ["serving"] * 3, [1] * 6)
    copies.resize(4)
    assert versions(copies) == [1] * 8


def test_a_replica_that_leaves_first_finishes_its_sessions(copies):
    with ThreadPoolExecutor(1) as thread:
        with session(copies), session(copies), session(copies) as last:
            assert last.rank == 4
            with pytest.raises(DataProtoError, match="after the session"):
                copies.resize(1)
            resizing = thread.submit(copies.resize, 1)
            eventually(lambda: states(copies) == ["serving", "draining", "draining"])
            assert last.run(lambda worker: worker.replica) == 2 and not resizing.done()
            assert {copies.run(lambda worker: worker.replica) for _ in range(4)} == {0}
        resizing.result()
    assert states(copies) == ["serving"]


@pytest.mark.parametrize(
    ("sets_state", "reason"),
    [
        (lambda g: g.everywhere.options(replay="never")(print), "never"),
        (
            lambda g: g.load.options(dispatch_mode=Dispatch.DP_COMPUTE)(list(range(6))),
            "its own state",
        ),
        (lambda g: g.everywhere(lambda w: torch.optim.SGD([torch.ones(1)]).step()), "optimizer"),
    ],
)
def test_a_group_whose_state_no_newcomer_could_have_does_not_grow(copies, sets_state, reason):
    sets_state(copies)
    with pytest.raises(DataProtoError, match=f"cannot grow: .*{reason}"):
        copies.resize(4)
    assert copies.replicas == 3


@pytest.mark.usefixtures("heeds_ctrl_c")
def test_ctrl_c_in_a_resize_that_waits_for_another_threads_call_changes_nothing(copies):
    is_planning = threading.Event()

    class SlowToPickle:
        def __reduce__(self):
            is_planning.set()
            eventually(lambda: copies.replicas == 1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            eventually(lambda: copies.replicas == 3)
            return int, (7,)

    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(copies.load, SlowToPickle())
        is_planning.wait()
        with pytest.raises(KeyboardInterrupt):
            copies.resize(1)
        loading.result()
    assert (states(copies), versions(copies)) == (["serving"] * 3, [7] * 6)


def test_only_a_group_with_replicas_is_resized():
    with (
        WorkerGroup(Copy, 2, backend="local") as group,
        pytest.raises(DataProtoError, match="replicas="),
    ):
        group.resize(2)


def logged_by_a_run(group, meanwhile):
    async def episode(prompt):
        with session(group, stateful=False) as one:
            return DataProto.concat([await one.generate.submit(prompt) for _ in range(2)])

    log, ended = [], threading.Event()
    with ThreadPoolExecutor(1) as thread:
        disturbing = thread.submit(meanwhile, ended)
        try:
            with Stream(
                prompts(120), episode, 4, sync=lambda: group.load.submit(len(log))
            ) as stream:
                for batch in stream:
                    log.append(
                        [column(batch, name) for name in ("unit", "staleness", "version", "last")]
                    )
        finally:
            ended.set()
    return log, disturbing.result()


def test_a_run_that_is_resized_logs_what_one_that_is_not_does(copies):
    def resize_at_random(ended):
        rng, count = random.Random(0), 0
        while not ended.wait(0.002):
            copies.resize(rng.randint(1, 5))
            count += 1
        return count

    plain, _ = logged_by_a_run(copies, bool)
    resized, count = logged_by_a_run(copies, resize_at_random)
    assert resized == plain and count > 3


# On Ray, with collectives


class Sharded(Worker):
    """Each rank holds half of a weight, and a piece needs both."""

    def __init__(self):
        # Through a file: torch's TCP store would listen beyond loopback.
        meeting = f"file:///tmp/test-{os.environ['DATAPROTO_GROUP_ID']}"
        dist.init_process_group("gloo", meeting, rank=self.rank, world_size=self.world_size)
        self.weight = distribute_tensor(torch.zeros(2), init_device_mesh("cpu", (2,)), [Shard(0)])

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, weights):
        weights.load_into({"weight": self.weight})

    @register(Dispatch.queue(retries=5, timeout=2))
    def generate(self, prompt):
        time.sleep(0.005)
        total = self.weight.to_local().clone()
        dist.all_reduce(total)
        return prompt.union(DataProto({"sum": total}))

    @register(Dispatch.ONE_TO_ALL)
    def environment(self):
        return [os.environ[name] for name in ("RANK", "WORLD_SIZE", "MASTER_PORT")]


class Learner(Worker):
    @register(Dispatch.WEIGHTS)
    def weights(self, step):
        return {"weight": torch.tensor([step, 1000.0 * step])}


def pids_of(group):
    return [rank.pid for rank in ranks_of(group) if rank.pid and rank.state == "serving"]


@pytest.mark.ray
def test_chaos_delivers_every_unit_once_with_true_staleness_and_leaves_nothing(probes):
    """Under a stream of episodes, ranks are killed or hung, and the group resized and restarted."""
    import ray

    async def episode(prompt):
        with session(group, stateful=False) as one:
            turns = [await one.generate.submit(prompt) for _ in range(2)]
            await asyncio.sleep(0.05)
        return DataProto.concat(turns)

    def sync():
        return group.load.submit(as_weights.submit(Learner.weights, step))

    def disturb():
        rng = random.Random(0)
        for action in rng.sample([signal.SIGKILL, signal.SIGSTOP, "resize"], 3):
            seen.update(serving := pids_of(group))
            if action == "resize":
                group.resize(3), seen.update(pids_of(group)), group.resize(2)
            else:
                os.kill(victim := rng.choice(serving), action)
                eventually(lambda: len(set(pids_of(group)) - {victim}) == 4, 90)
                assert len(set(serving) & set(pids_of(group))) == 2  # Just its replica has gone.
        seen.update(pids_of(group))

    as_weights = probes("ray", 2).everywhere.options(dispatch_mode=Dispatch.WEIGHTS)
    seen, delivered, step, last = set(), [], 0, None
    with (
        WorkerGroup(Sharded, 2, replicas=2, cpus=0.1, timeout=4) as group,
        ThreadPoolExecutor(1) as thread,
    ):
        first, second, third, fourth = group.environment()
        assert [each[:2] for each in (first, second, third)] == [["0", "2"], ["1", "2"], ["0", "2"]]
        assert first[2] == second[2] != third[2] == fourth[2]
        disturbing = thread.submit(disturb)
        with Stream(lambda i: prompts(10**6)(i), episode, 4, sync=sync, retries=2) as stream:
            while last is None or step < last:
                batch = next(stream).get()
                assert column(batch, "sum") == [
                    1001 * (step - age) for age in column(batch, "staleness")
                ]
                delivered, step = delivered + column(batch, "unit")[::2], step + 1
                if last is None and disturbing.done():
                    disturbing.result()
                    group.restart()
                    last = step + 4
        seen.update(pids_of(group))
    assert delivered == list(range(4 * step))
    assert len(seen) == 14 and all(map(is_gone, seen))
    assert {each["state"] for each in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.ray
def test_an_ordinary_call_on_a_replica_that_dies_fails_alone():
    with WorkerGroup(Copy, 1, replicas=2) as group:
        group.load(3)
        with pytest.raises(WorkerDiedError, match="rank 1 died.*was replaced"):
            group.everywhere(lambda worker: worker.replica and os._exit(1))
        assert group.load(4) == [None, None] and ranks_of(group)[0].state == "serving"
        assert versions(group) == [4, 4]
