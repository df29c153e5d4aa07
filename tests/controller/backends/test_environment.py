"""A worker's rank, variables and import path."""

import importlib
import os
import random
import sys

import pytest

from controller import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from controller.backends.ray.environment import Location, device_index, environments, rank_order
from dataproto import DataProtoError
from tests.controller.probe import Probe

WORKER = """
import os
from controller import Dispatch, Worker, register
from setting import WHOSE

RANK = int(os.environ.get("RANK", 0))

class Early(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def found(self):
        return RANK, WHOSE, os.environ["RAY_LOCAL_WORLD_SIZE"]
"""


@pytest.mark.ray
@pytest.mark.cold
def test_a_module_is_imported_with_its_rank_set_and_the_workers_own_path_first(
    tmp_path, monkeypatch
):
    for whose in ("driver", "worker"):
        (tmp_path / whose).mkdir()
        (tmp_path / whose / "setting.py").write_text(f"WHOSE = {whose!r}")
    (tmp_path / "driver/early.py").write_text(WORKER)
    monkeypatch.syspath_prepend(tmp_path / "driver")
    cls = RayClassWithInitArgs(importlib.import_module("early").Early)
    env = {"PYTHONPATH": str(tmp_path / "worker")}
    with RayWorkerGroup(RayResourcePool([2], use_gpu=False), cls, worker_env=env) as group:
        assert group.found() == [(0, "worker", "2"), (1, "worker", "2")]
    assert sys.modules.pop("setting").WHOSE == "driver" and "RANK" not in os.environ


@pytest.mark.parametrize("name", ["WORLD_SIZE", "RANK", "LOCAL_RANK", "MASTER_PORT"])
def test_a_variable_that_the_group_sets_is_refused(name):
    pool, cls = RayResourcePool([1], use_gpu=False), RayClassWithInitArgs(Probe)
    with pytest.raises(DataProtoError, match=f"Leave .*{name}.* out of worker_env"):
        RayWorkerGroup(pool, cls, worker_env={name: "9"})


@pytest.mark.parametrize(
    ("reserved", "variables", "is_rocm", "index"),
    [
        ([3], {"CUDA_VISIBLE_DEVICES": "3"}, False, 0),  # Ray has hidden the others.
        ([3], {}, False, 3),  # Under a NOSET flag it has not.
        (["6"], {"CUDA_VISIBLE_DEVICES": "4, 6,7"}, False, 1),
        (["GPU-b"], {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, False, 1),
        ([2], {"HIP_VISIBLE_DEVICES": "2"}, True, 0),
        ([2], {"HIP_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "2"}, True, 1),
        ([2], {}, True, 2),
    ],
)
def test_local_rank_is_the_index_among_the_visible_devices(reserved, variables, is_rocm, index):
    assert device_index(reserved, variables, is_rocm) == index


@pytest.mark.parametrize("seed", range(5))
def test_ranks_follow_addresses_and_gpus_whatever_order_ray_gives(seed):
    places = [("10.0.0.9", 2), ("10.0.0.9", 10), ("10.0.0.10", 0), ("10.0.0.10", 1)]
    shuffled = random.Random(seed)
    node_ids = {address: f"{shuffled.random()}" for address, _ in places}
    found = [Location(node_ids[a], a, [gpu]) for a, gpu in shuffled.sample(places, len(places))]
    ordered = [found[index] for index in rank_order(found)]
    assert [(each.address, *each.gpus) for each in ordered] == places
    variables = environments(ordered, port=1234)
    assert [each["LOCAL_RANK"] for each in variables] == ["0", "1", "0", "1"]
    assert {each["MASTER_ADDR"] for each in variables} == {"10.0.0.9"}
