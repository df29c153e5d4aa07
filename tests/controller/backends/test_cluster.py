"""Placement and resources, on a Ray of two nodes with one CPU and two declared GPUs each."""

import os
import threading
import time
from contextlib import contextmanager

import pytest
import ray
import torch
import torch.distributed as dist
from ray.cluster_utils import Cluster

from controller import (
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    ResourceError,
    WorkerDiedError,
    WorkerError,
    WorkerGroup,
)
from controller.backends.ray.start import quietly
from tests.batches import assert_rows, make
from tests.controller.probe import Probe, echo
from tests.dataproto.test_container import tensors

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("no_shared_ray")]


@contextmanager
def quiet_cluster(**head):
    with quietly():
        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, include_dashboard=False, **head)
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


def assert_nothing_is_left(lost_node=None):
    """Ray lists the actors of a lost node as alive until its health checks have all failed."""
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        states = {group["state"] for group in ray.util.placement_group_table().values()}
        actors = ray._private.state.actors().values()
        states |= {actor["State"] for actor in actors if actor["Address"]["NodeID"] != lost_node}
        if states <= {"REMOVED", "DEAD"}:
            return
        time.sleep(0.1)
    pytest.fail(f"found {states}")


def place(worker):
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    return ray.get_runtime_context().get_node_id(), *(os.environ[name] for name in names)


def sum_of_ranks(worker):
    # Through a file: torch's TCP store would ask the DNS for its peers' names.
    meeting = f"file:///tmp/test-{os.environ['DATAPROTO_GROUP_ID']}"
    dist.init_process_group("gloo", meeting, rank=worker.rank, world_size=worker.world_size)
    total = torch.tensor(worker.rank)
    dist.all_reduce(total)
    return int(total)


def assert_cuts_are_right(group):
    """Rows and columns that are read on another node than their own are cut where they lie."""
    wide = tensors(cost=torch.arange(12) % 5, a=torch.rand(12, 50_000), b=torch.rand(12, 50_000))
    data = make(range(12)).union(wide)
    future = group.rows.submit(echo, data)
    rows = [11, 0, 0, 7, 3]
    assert future.select(["a"], []).get().equals(data.select(["a"], []))
    assert future[rows].get().equals(data[rows])
    assert group.rows_balanced(echo, future[rows].repeat(2)).equals(data[rows].repeat(2))
    assert group.queued(echo, future).equals(data)


@pytest.fixture(scope="class")
def second_node():
    with quiet_cluster(num_gpus=2) as cluster:
        node = cluster.add_node(num_cpus=1, num_gpus=2)
        cluster.wait_for_nodes()
        yield cluster, node


class TestTwoNodes:
    @pytest.mark.parametrize(
        ("size", "asked", "message"),
        [(3, {"cpus": 1}, "3 CPU in all.* has 2 CPU"), (1, {"gpus": 3}, "3 GPU.* 4 GPU on 2 node")],
    )
    def test_an_impossible_request_fails_without_waiting(self, second_node, size, asked, message):
        with pytest.raises(ResourceError, match=f"never hold .*{message}.*DATAPROTO_AUTOSCALING"):
            WorkerGroup(Probe, size, **asked)
        assert_nothing_is_left()

    def test_a_request_for_busy_resources_says_so_and_gives_up(self, second_node, caplog):
        busy = ray.util.placement_group([{"CPU": 1}] * 2)
        assert busy.wait(10)
        with pytest.raises(ResourceError, match="Gave up after 4 s .* 0 CPU free"):
            WorkerGroup(Probe, 1, cpus=1, start_timeout=4)
        assert "Waiting up to 4 s" in caplog.text
        threading.Timer(1, ray.util.remove_placement_group, [busy]).start()
        with WorkerGroup(Probe, 1, cpus=1) as group:
            assert group.all_to_all("up") == ["up"]
        assert_nothing_is_left()

    def test_groups_of_one_pool_share_its_gpus(self, second_node):
        pool, cls = RayResourcePool([2], max_colocate_count=2), RayClassWithInitArgs(Probe)
        with RayWorkerGroup(pool, cls) as first, RayWorkerGroup(pool, cls) as second:
            places = first.everywhere(place)
            assert [gpu for *_, gpu in places] == ["0", "1"]
            first.close()
            assert second.everywhere(place) == places
        assert_nothing_is_left()

    def test_where_ray_hides_no_gpu_each_worker_is_told_its_own(self, second_node):
        def told(worker):
            return os.environ["LOCAL_RANK"], os.environ.get("CUDA_VISIBLE_DEVICES")

        def group():
            flag = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
            return RayWorkerGroup(
                RayResourcePool([1, 1]), RayClassWithInitArgs(Probe), worker_env=flag
            )

        with group() as first, group() as second:
            found = [(*each.everywhere(told),) for each in (first, second)]
            reserved = [e.everywhere(lambda worker: ray.get_gpu_ids()) for e in (first, second)]
        assert found == [tuple((str(gpu), None) for [gpu] in each) for each in reserved]
        assert sorted(gpu for each in found for gpu, _ in each) == ["0", "0", "1", "1"]
        assert_nothing_is_left()

    def test_placement_a_collective_and_the_loss_of_a_node(self, second_node):
        cluster, node = second_node
        with WorkerGroup(Probe, 4, gpus=1) as group:
            nodes, *local = zip(*group.everywhere(place))
            assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
            assert list(nodes) == sorted(nodes)  # The nodes have one address.
            assert local == [tuple("0000"), tuple("2222"), tuple("0101")]
            assert group.everywhere(sum_of_ranks) == [6] * 4
            big = tensors(x=torch.rand(6, 100_000))
            assert group.mesh(echo, group.rows.submit(echo, big)).equals(big)
            assert_cuts_are_right(group)
            running = group.everywhere.submit(lambda worker: time.sleep(1000))
            cluster.remove_node(node, allow_graceful=False)
            with pytest.raises(WorkerDiedError) as caught:
                running.get()
            assert caught.value.ranks == [r for r in range(4) if nodes[r] == node.node_id]
        assert_nothing_is_left(node.node_id)


def test_a_full_object_store_and_a_ray_that_is_gone():
    no_spilling = {"local_fs_capacity_threshold": 1e-9, "automatic_object_spilling_enabled": False}
    store = {"object_store_memory": 80 << 20, "_system_config": no_spilling}
    with quiet_cluster(**store), WorkerGroup(Probe, 1) as group:
        with pytest.raises(ResourceError, match="object store is full: 200 MB"):
            group.rows(echo, tensors(x=torch.zeros(1, 50_000_000)))
        with pytest.raises(WorkerError, match="object store is full") as caught:
            group.everywhere(lambda worker: torch.zeros(50_000_000))
        assert isinstance(caught.value, ResourceError)
        result = group.rows_borrowed(echo, make(range(2)).union(tensors(x=torch.ones(2, 10**6))))
        future = group.rows.submit(echo, result)
        future.get_metrics()
    assert_rows(result, range(2))
    assert result.batch["x"].add_(1).sum() == 4 * 10**6
    with pytest.raises(WorkerError, match="shut down"):
        future.get()
    assert not ray.is_initialized()
    with quiet_cluster(), pytest.raises(WorkerError, match="shut down"):
        future.get()  # A new Ray is not taken for the old one.
