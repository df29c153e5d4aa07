"""Layouts on more ranks than a test can start. torch's fake process group plays each in turn."""

import pytest
import torch
import torch.distributed as dist

from controller import WorkerGroup
from tests.controller.test_weights import Model


@pytest.mark.parametrize(("rows", "dp", "tp"), [(32_001, 4, 2), (50_257, 4, 2), (38, 4, 4)])
def test_fsdp2_over_tensor_parallelism_loads_each_rank_its_own_rows(rows, dp, tp):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    numbered = torch.arange(float(rows))[:, None]
    with WorkerGroup(Model, 1, backend="local") as group:
        weights = group.weights(lambda worker: {"weight": -numbered})
    for rank in range(dp * tp):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=dp * tp)
        try:
            names = f"dp{rank}", f"tp{rank}"  # torch would reuse an equal mesh of another rank's.
            mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=names)
            model = torch.nn.Linear(1, rows, bias=False)
            model.weight.data = numbered.clone()
            parallelize_module(model, mesh[names[1]], ColwiseParallel(), src_data_rank=None)
            fully_shard(model, mesh=mesh[names[0]])
            own = model.weight.to_local().detach().clone()
            weights.load_into(model)
            assert model.weight.to_local().equal(-own), rank
        finally:
            dist.destroy_process_group()
