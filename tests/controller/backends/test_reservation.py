"""What a pool reserves, and where workers go that reserve nothing, on a Ray of two nodes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.cluster_utils import Cluster

from controller import (
    Dispatch,
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    ResourceError,
    Worker,
    WorkerGroup,
    register,
)
from controller.backends.protocol import Placement
from controller.backends.ray import private
from controller.backends.ray.reservation import Reservation
from controller.backends.ray.start import quietly

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("no_shared_ray")]


class Placed(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def place(self):
        return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()


@pytest.fixture(scope="module")
def nodes():
    """Their ids in order, the driver's being the last."""
    with quietly():
        cluster = Cluster()
        try:
            for node_id in ("e" * 56, "1" * 56):
                with pytest.MonkeyPatch.context() as patch:
                    patch.setenv("RAY_OVERRIDE_NODE_ID_FOR_TESTING", node_id)
                    cluster.add_node(num_cpus=1, num_gpus=1, include_dashboard=False)
            ray.init(address=cluster.address)
            assert ray.get_runtime_context().get_node_id() == "e" * 56
            yield "1" * 56, "e" * 56
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_two_threads_that_build_on_one_new_pool_reserve_it_once(nodes):
    pool, together = RayResourcePool([1], max_colocate_count=2), threading.Barrier(2)

    def build(_):
        together.wait()
        return RayWorkerGroup(pool, RayClassWithInitArgs(Placed))

    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(build, range(2))
    with first, second:
        assert len(ray.util.placement_group_table()) == 1
        assert first.place() == second.place()


def test_nodes_fill_in_one_order_and_a_lone_worker_stays_with_the_driver(nodes):
    def places(placement):
        options = Reservation(placement).actor_options()
        return [each["scheduling_strategy"].node_id for each in options]

    first, drivers = nodes
    assert places(Placement(1)) == [drivers]
    assert places(Placement(3)) == [first, drivers, first]
    assert places(Placement(3, per_node=[2, 1])) == [first, first, drivers]


def test_a_ray_without_the_private_names_still_reserves_and_refuses(nodes, monkeypatch):
    assert private._find("no_such_module", "name") is private._find("state", "no_such_name") is None
    monkeypatch.setattr(private, "_find", lambda module, name: None)
    monkeypatch.setattr(private, "_worker", None)
    assert private.address_started_by_hand() is None
    with quietly(), pytest.raises(ResourceError, match="can never hold 3 workers"):
        WorkerGroup(Placed, 3, gpus=1)
    placement = Placement(2, gpus=1, shares=2)
    first, second = (Reservation.acquire(placement) for _ in range(2))
    first.release()
    second.release()
    assert first is second
