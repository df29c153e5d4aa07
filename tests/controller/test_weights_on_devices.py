"""Weights that lie on GPUs. The same tests run on the CPU, with as many ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from controller import Dispatch, Worker, WorkerGroup, register

GPUS = min(torch.cuda.device_count(), 2)
pytestmark = pytest.mark.ray


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(300, 501), nn.Linear(501, 4), nn.Linear(4, 4), nn.Linear(4, 4))


class OnDevice(Worker):
    def __init__(self, kind, meeting_place):
        from torch.distributed.device_mesh import init_device_mesh

        self.kind = kind
        if kind == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "nccl" if kind == "cuda" else "gloo"
        dist.init_process_group(backend, meeting_place, rank=self.rank, world_size=self.world_size)
        self.mesh = init_device_mesh(kind, (self.world_size,))

    @register(Dispatch.WEIGHTS)
    def fsdp_weights(self):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(make_model(0).to(self.kind), mesh=self.mesh).state_dict()

    @register(Dispatch.WEIGHTS)
    def one_buffer(self):
        buffer = torch.empty(100_000, device=self.kind)
        for number in range(3):
            if self.kind == "cuda":
                torch.cuda._sleep(100_000_000)  # The GPU is still busy when the tensor is yielded.
            yield f"layer{number}", buffer.fill_(number)

    @register(Dispatch.ONE_TO_ALL)
    def load(self, weights, is_sharded):
        from torch.distributed.tensor import parallel

        model = make_model(1).to(self.kind, torch.bfloat16)
        if is_sharded:
            plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, self.mesh, plan)
        weights.load_into(model.state_dict())
        state = model.state_dict()
        devices = {each.device.type for each in state.values()}, weights["0.bias"].device.type
        return devices, {n: getattr(t, "full_tensor", t.clone)().cpu() for n, t in state.items()}


needs_gpu = [pytest.mark.cuda, pytest.mark.skipif(not GPUS, reason="needs a GPU")]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def group(kind, tmp_path_factory):
    args = kind, (tmp_path_factory.mktemp(kind) / "store").as_uri()
    with WorkerGroup(
        OnDevice, GPUS or 1, args=args, gpus=int(kind == "cuda"), timeout=120
    ) as group:
        yield group


@pytest.mark.parametrize("is_sharded", [False, True])
def test_fsdp_weights_load_into_another_dtype_on_the_device(group, kind, is_sharded):
    wanted = make_model(0).bfloat16().state_dict()
    for devices, loaded in group.load(group.fsdp_weights.submit(), is_sharded):
        assert devices == ({kind}, "cpu")
        torch.testing.assert_close(loaded, dict(wanted), rtol=0, atol=0)


def test_a_tensor_is_stored_once_the_device_has_written_it(group):
    assert [each.unique().tolist() for each in group.one_buffer().values()] == [[0], [1], [2]]
