import asyncio
import os

import numpy as np
import pytest
import ray

from controller import (
    Dispatch,
    RayClassWithInitArgs,
    RayResourcePool,
    RayWorkerGroup,
    ResourcePoolManager,
    Worker,
    WorkerGroup,
    create_colocated_worker_cls,
    make_nd_compute_dataproto_dispatch_fn,
    register,
    register_dispatch_mode,
)
from dataproto import DataProto, DataProtoError
from tests.batches import assert_rows, make

register_dispatch_mode(
    "PLUS_RANK",
    lambda group, x: (([x + rank for rank in range(group.world_size)],), {}),
    lambda group, results: sum(results),
)


@ray.remote
class Role(Worker):
    def __init__(self, name):
        super().__init__()
        self.name, self.event, self.stored = name, asyncio.Event(), None
        self._register_dispatch_collect_info("m", dp_rank=0, is_collect=self.rank == 0)

    @register(Dispatch.ONE_TO_ALL)
    def who(self):
        return self.name, os.getpid(), os.environ.get("EXTRA")

    @register(make_nd_compute_dataproto_dispatch_fn("m"))
    async def echo(self, data):
        await asyncio.sleep(0)
        return data

    @register(Dispatch.PLUS_RANK)
    def identity(self, x):
        return x

    @register(Dispatch.ONE_TO_ALL, blocking=False, overlap=True)
    async def store_and_wait(self, value):
        self.stored = len(value)
        return await self.event.wait()

    @register(Dispatch.ONE_TO_ALL)
    async def release(self):
        self.event.set()
        return self.stored

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    def refill(self, value):
        buffer = vars(self).setdefault("buffer", np.zeros(10**6))
        buffer[:] = value
        return buffer

    def plain(self, x):
        return self.rank + x


@pytest.fixture(scope="module")
def roles(backend):
    classes = {name: RayClassWithInitArgs(Role, name) for name in ("actor", "critic")}
    pool, cls = RayResourcePool([2], use_gpu=False), create_colocated_worker_cls(classes)
    with RayWorkerGroup(pool, cls, worker_env={"EXTRA": "1"}, backend=backend) as group:
        yield group.spawn(prefix_set=classes.keys())


def test_roles_share_processes(roles, backend):
    (names, pids, extra), (other, same_pids, _) = (
        zip(*roles[r].who()) for r in ("actor", "critic")
    )
    assert (names, other, pids) == (("actor",) * 2, ("critic",) * 2, same_pids)
    assert extra == (("1", "1") if backend == "ray" else (None, None))


def test_meshes_async_methods_and_named_modes(roles):
    assert_rows(roles["critic"].echo(make(range(3))), range(3))
    assert roles["actor"].identity(10) == 21


def test_any_method_can_be_executed(roles, backend):
    group, get = roles["actor"], ray.get if backend == "ray" else lambda value: value
    assert group.execute_all_sync("plain", [10, 20]) == [10, 21]
    assert get(group.execute_all_async("plain", x=10)) == [10, 11]
    assert (
        group.execute_rank_zero_sync("plain", 5)
        == get(group.execute_rank_zero_async("plain", 5))
        == 5
    )


def test_async_calls_overlap_and_start_in_order(roles, backend):
    if backend != "ray":
        pytest.skip("the local backend runs one call at a time")
    waiting = roles["actor"].store_and_wait(np.zeros(10**7))
    assert roles["actor"].release() == [10**7] * 2
    assert waiting.get() == [True, True]


def test_a_result_is_safe_from_the_next_call_on_an_async_worker(roles):
    futures = [roles["actor"].refill(value) for value in range(10)]
    assert [np.unique(future.get()).tolist() for future in futures] == [[n] for n in range(10)]


def test_a_manager_gives_each_role_its_pool_and_verls_options_are_accepted():
    manager = ResourcePoolManager({"big": [2, 1], "small": [1]}, {"actor": "big", "rm": "small"})
    with pytest.raises(DataProtoError, match="create_resource_pool"):
        manager.get_resource_pool("actor")
    manager.create_resource_pool()
    assert (manager.get_n_gpus(), manager.get_resource_pool("rm").world_size) == (4, 1)
    options = {"bin_pack": False, "ray_wait_register_center_timeout": 300, "use_gpu": False}
    pool, cls = manager.get_resource_pool("actor"), RayClassWithInitArgs(Role, "a")
    with RayWorkerGroup(pool, cls, backend="local", **options) as group:
        assert [name for name, *_ in group.who()] == ["a"] * 3
    with pytest.raises(DataProtoError, match="needs a pool that has GPUs"):
        RayWorkerGroup(RayResourcePool([1], use_gpu=False), cls, use_gpu=True)


def test_a_worker_takes_the_mesh_of_one_that_it_wraps():
    class Engine(Worker):
        def __init__(self):
            self.register_mesh("train", dp_rank=self.rank // 2, is_collect=self.rank % 2 == 1)

    class Wrapper(Worker):
        def __init__(self):
            self.set_dispatch_collect(mesh_name="actor", **Engine().get_dispatch_collect())

        @register(make_nd_compute_dataproto_dispatch_fn("actor"))
        def sign(self, data):
            return DataProto(None, {"rank": [self.rank] * len(data)})

    with WorkerGroup(Wrapper, 4, backend="local") as group:
        assert group.sign(make(range(4))).non_tensor_batch["rank"].tolist() == [1, 1, 3, 3]
