"""Metrics of `DTensor`s, and copies between devices."""

import json
import os
import pickle

import torch
import torch.distributed as dist

from dataproto import (
    DataProto,
    MetricAccumulator,
    Metrics,
    pad_dataproto_to_divisor,
    reduce_metrics,
)
from dataproto.metrics import device
from tests.dataproto.fake_device import on_device
from tests.dataproto.test_metrics import recorded
from tests.devices import on_cpu_and_gpu


def _record_dtensors(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Shard

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    model = fully_shard(torch.nn.Linear(1, 2, bias=False), mesh=mesh)
    (model(torch.ones(1)) * torch.tensor([3.0, 4.0])).sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 100)
    metrics, own = Metrics({"in_a_dict": norm}), torch.tensor([1.0 + rank])
    metrics.add("norm", norm)
    metrics.add("partial", DTensor.from_local(own, mesh, [Partial()]))
    metrics.add("sharded", DTensor.from_local(own, mesh, [Shard(0)]), reduce="min")
    found = [isinstance(norm, DTensor), reduce_metrics(metrics)]
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.barrier()
    # A device mesh keeps Gloo's threads alive past destroy_process_group, and one that frees a
    # tensor while Python shuts down aborts the process.
    os._exit(0)


def test_a_dtensor_counts_as_its_full_tensor(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(_record_dtensors, (tmp_path,), nprocs=2)
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found == [True, {"in_a_dict": 5, "norm": 5, "partial": 3, "sharded": 1}]


class Copies(torch.overrides.TorchFunctionMode):
    """Notes whether each copy to a device would be asynchronous, and makes none."""

    def __init__(self):
        self.non_blocking = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to and isinstance(args[1], torch.device):
            self.non_blocking.append(kwargs["non_blocking"])
            return args[0]
        return function(*args, **kwargs or {})


def test_only_a_copy_from_the_host_to_cuda_is_asynchronous():
    host, remote = torch.ones(2), on_device([1.0, 1.0])
    with Copies() as copies:
        for source, target in [(host, "cuda"), (host, "mps"), (remote, "cpu"), (remote, "cuda")]:
            device.widen(source, torch.device(target))
    assert copies.non_blocking == [True, False, False, False]


@on_cpu_and_gpu
def test_what_a_side_stream_records_is_read_only_when_it_is_done(where):
    module, interval = torch.get_device_module(where), MetricAccumulator()
    with module.stream(module.Stream()):
        if where == "cuda":
            torch.cuda._sleep(200_000_000)
        values = torch.arange(1, 101, device=where)
        metrics = recorded("x", values, reduce="distribution")
        metrics.add("y", values, by=["a", "b"] * 50)
    interval.add(metrics, weight=1)
    for reduced in (reduce_metrics(metrics), interval.flush()):
        assert (reduced["x/p90"], reduced["y/by/b"]) == (90, 51)


@on_cpu_and_gpu
def test_row_mask_and_a_tensordict_in_meta_info_cross_devices(where):
    padded, _ = pad_dataproto_to_divisor(DataProto({"x": torch.ones(3)}).to(where), 4)
    assert padded.row_mask.device.type == where
    assert padded.row_mask.tolist() == [True, True, True, False]
    padded.meta_info["state"] = padded.batch
    state = pickle.loads(pickle.dumps(padded)).meta_info["state"]
    assert state.device == state["x"].device == torch.device("cpu")
