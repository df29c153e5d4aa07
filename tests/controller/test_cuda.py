"""Workers on real GPUs. `./dev cuda` runs these, and their twins on the CPU run everywhere."""

import os

import pytest
import torch
import torch.distributed as dist

from controller import Dispatch, Execute, Worker, WorkerGroup, register
from dataproto import DataProto, reduce_metrics
from tests.devices import with_gpus

pytestmark = pytest.mark.ray


class OnDevice(Worker):
    def __init__(self, where):
        self.device, self.has_gpu = (
            torch.device(where, int(os.environ["LOCAL_RANK"])),
            where == "cuda",
        )
        if self.has_gpu:
            torch.cuda.set_device(self.device)

    @register(Dispatch.ONE_TO_ALL)
    def gpu(self):
        total = torch.arange(4, device=self.device).sum().item()
        name = torch.cuda.get_device_properties(self.device).uuid if self.has_gpu else self.device
        return total, str(name)

    @register(Dispatch.DP_COMPUTE_PROTO, pad=True, balance="mask")
    def double(self, data):
        x, mask = data.batch["x"].to(self.device), data.batch["mask"].to(self.device)
        out = DataProto.from_dict({"double": x * 2})
        out.metrics.add("x", x, mask=mask & data.row_mask.to(self.device)[:, None])
        return out

    @register(Dispatch.DP_COMPUTE_PROTO)
    def echo_after_a_long_kernel(self, data):
        x = data.batch["x"].to(self.device)
        if self.has_gpu:
            torch.cuda._sleep(500_000_000)  # The GPU is still busy when the method returns.
        return DataProto.from_dict({"x": x.clone()})

    @register(Dispatch.ONE_TO_ALL, execute_mode=Execute.RANK_ZERO)
    def weights(self):
        return {"weight": torch.full((1000, 1000), 0.5, dtype=torch.bfloat16, device=self.device)}

    @register(Dispatch.ONE_TO_ALL)
    def load(self, weights):
        return weights["weight"].device.type, weights["weight"].to(self.device).float().sum().item()

    @register(Dispatch.ONE_TO_ALL)
    def all_reduce(self, meeting):
        backend, bound = ("nccl", self.device) if self.has_gpu else ("gloo", None)
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", "lo")
        # Through a file: torch's TCP store would listen beyond loopback.
        place = {"rank": self.rank, "world_size": self.world_size, "device_id": bound}
        dist.init_process_group(backend, meeting, **place)
        total = torch.tensor([self.rank + 1.0], device=self.device)
        dist.all_reduce(total)
        result = total.item()
        dist.destroy_process_group()
        return result


@pytest.fixture(
    scope="module",
    params=[("cpu", 1), ("cpu", 2), with_gpus(1, ("cuda", 1)), with_gpus(2, ("cuda", 2))],
    ids="{0[0]}-{0[1]}".format,
)
def group(request):
    where, ranks = request.param
    with WorkerGroup(
        OnDevice, ranks, args=(where,), gpus=int(where == "cuda"), timeout=120
    ) as group:
        yield group


@pytest.fixture
def batch():
    x = torch.arange(15.0).reshape(5, 3)
    return DataProto.from_dict(
        {"x": x, "mask": torch.arange(3) < torch.tensor([[3, 1, 0, 2, 1]]).T}
    )


def test_local_rank_names_a_gpu_that_no_other_rank_has(group):
    totals, gpus = zip(*group.gpu())
    assert totals == (6,) * group.world_size
    assert len(set(gpus)) == group.world_size


def test_rows_and_metrics_come_back_from_the_device(group, batch):
    out = group.double(batch)
    assert out.batch["double"].device.type == "cpu"
    assert out.batch["double"].flatten().tolist() == list(range(0, 30, 2))
    assert reduce_metrics(out.metrics)["x"] == pytest.approx((0 + 1 + 2 + 3 + 9 + 10 + 12) / 7)


def test_a_result_is_read_only_once_the_gpu_has_written_it(group, batch):
    assert group.echo_after_a_long_kernel(batch).batch["x"].equal(batch.batch["x"])


def test_weights_pass_from_one_gpu_to_all_through_the_host(group):
    assert group.load(group.weights.submit()) == [("cpu", 500_000)] * group.world_size


def test_the_ranks_all_reduce(group, tmp_path):
    assert (
        group.all_reduce((tmp_path / "meeting").as_uri()) == {1: [1], 2: [3, 3]}[group.world_size]
    )
