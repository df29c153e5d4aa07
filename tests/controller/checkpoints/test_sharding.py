"""torch's parallel models, on four ranks that share a gloo process group, and on a GPU."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

from controller import Checkpoints, WorkerGroup
from dataproto import DataProtoError
from tests.controller.checkpoints.holder import (
    Box,
    Holder,
    converted,
    draw,
    holders,
    learner,
    mlp,
    objects_of,
    train,
)
from tests.devices import with_gpus

STYLES = ["fsdp", "fsdp+tp", "ddp", "tp", "hsdp", "fsdp"]


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    meeting_place = (tmp_path_factory.mktemp("gloo") / "store").as_uri()

    def join(worker):
        dist.init_process_group("gloo", meeting_place, rank=worker.rank, world_size=4)
        worker.line = dist.init_device_mesh("cpu", (4,))
        worker.grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return {}

    with WorkerGroup(Holder, 4, args=[join], timeout=120) as group:
        yield group


def build(worker, style, seed):
    """With a width of 6 and 3 outputs, shards are uneven, and some are empty."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model = mlp(seed)
    if "tp" in style:
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, worker.grid["tp"], plan)
    meshes = {"fsdp": worker.line, "hsdp": worker.grid, "fsdp+tp": worker.grid["dp"]}
    if style in meshes:
        fully_shard(model, mesh=meshes[style]).set_force_sum_reduction_for_comms(True)
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    worker.objects = objects_of(model, torch.optim.AdamW)


@pytest.mark.ray
@pytest.mark.parametrize(("ours", "theirs"), [*itertools.pairwise(STYLES)])
def test_any_sharding_resumes_exactly_and_as_any_other(group, tmp_path, ours, theirs):
    plain = Holder(learner())
    train(plain, 2)
    weights = {name: each.clone() for name, each in plain.objects["model"].state_dict().items()}
    wanted = pytest.approx(train(plain, 3), rel=1e-4)
    checkpoints = Checkpoints(tmp_path, learner=group.state)

    group.run(build, ours, 0), group.run(train, 2), checkpoints.save(2)
    torch.testing.assert_close(
        converted(tmp_path / "step-2/learner")["model"], weights, rtol=0, atol=1e-4
    )
    unbroken = group.run(train, 3), group.run(draw)
    assert unbroken[0] == [wanted] * 4

    group.run(build, ours, 1), checkpoints.resume()
    assert group.run(draw) == unbroken[1]
    # A new DDP orders its buckets anew, which may change the rounding.
    assert group.run(train, 3) == ([wanted] * 4 if ours == "ddp" else unbroken[0])

    group.run(build, theirs, 1), checkpoints.resume()
    assert group.run(train, 3) == [wanted] * 4
    assert len({each[2] for each in group.run(draw) + unbroken[1]}) == 5  # The old had one seed.
    with holders(1, learner(seed=1)) as alone:
        Checkpoints(tmp_path, learner=alone.state).resume()
        assert alone.run(train, 3) == [wanted]


@pytest.mark.ray
def test_an_unsharded_model_resumes_with_no_collective(group, tmp_path):
    def look(worker):
        with torch.no_grad():  # The root keeps its whole parameters after this.
            return worker.objects["model"](torch.ones(1, 5))

    def start_watching(worker):
        worker.seen = profile(activities=[ProfilerActivity.CPU]).__enter__()

    def collectives(worker):
        worker.seen.__exit__(None, None, None)
        return [each.key for each in worker.seen.events() if "c10d" in each.key]

    checkpoints = Checkpoints(tmp_path, learner=group.state)
    group.run(build, "hsdp", 0), group.run(train)
    wanted = group.run(look)
    checkpoints.save(1)
    group.run(train), group.run(look), group.run(start_watching)
    checkpoints.resume(), checkpoints.save(1)
    assert group.run(collectives) == [[]] * 4
    torch.testing.assert_close(group.run(look), wanted, rtol=0, atol=0)


@pytest.mark.ray
def test_a_step_that_is_half_done_goes_on_in_another_sharding(group, tmp_path):
    def backward(worker):
        worker.objects["model"](torch.ones(1, 5)).cumsum(1).sin().sum().backward()

    def finish(worker):
        backward(worker), worker.objects["optimizer"].step()
        return train(worker, 2)

    plain, checkpoints = Holder(learner()), Checkpoints(tmp_path, g=group.state)
    train(plain), backward(plain)
    group.run(build, "fsdp", 0), group.run(train), group.run(backward)
    checkpoints.save(1), group.run(build, "hsdp", 1), checkpoints.resume()
    assert group.run(finish) == [pytest.approx(finish(plain), rel=1e-4)] * 4


@pytest.mark.ray
def test_an_optimizers_plain_shards_need_the_same_sharding(group, tmp_path):
    """Some optimizers keep a plain tensor for just the elements of their own rank."""

    def own_state(worker):
        return worker.objects["optimizer"].state[worker.objects["model"][0].weight]

    checkpoints = Checkpoints(tmp_path, learner=group.state)
    group.run(build, "fsdp", 0)
    group.run(lambda w: own_state(w).update(step=torch.tensor(1.0), local=torch.tensor([w.rank])))
    checkpoints.save(1), group.run(build, "fsdp", 1), checkpoints.resume()
    assert group.run(lambda worker: own_state(worker)["local"].item()) == [0, 1, 2, 3]
    group.run(build, "hsdp", 1)
    with pytest.raises(DataProtoError, match="model.0.weight' differed between the 4 ranks"):
        checkpoints.resume()


def spread(whole, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)


@pytest.mark.ray
def test_other_objects_may_hold_shards_beside_state_of_their_own_rank(group, tmp_path):
    def make(worker, scale):
        average = spread(scale * torch.arange(5.0), worker.line)
        of_its_pair = spread(scale * (torch.arange(3.0) + worker.rank // 2), worker.grid["tp"])
        worker.objects = {"average": Box([average]), "pair": Box([of_its_pair])}

    def look(worker):
        return [each.value[0].full_tensor().tolist() for each in worker.objects.values()]

    checkpoints = Checkpoints(tmp_path, group=group.state)
    group.run(make, 1), checkpoints.save(1), group.run(make, 0), checkpoints.resume()
    assert group.run(look) == [[[0, 1, 2, 3, 4], [n, n + 1, n + 2]] for n in (0, 0, 1, 1)]
    group.run(lambda worker: worker.objects.update(average=Box([])))
    with pytest.raises(DataProtoError, match=r"'average.0' is \(5,\).* but no tensor here"):
        checkpoints.resume()


@pytest.mark.ray
def test_shards_that_make_no_one_model_are_refused(group, tmp_path):
    def drift(worker):
        worker.objects["model"][0].bias.data.to_local().add_(worker.rank == 3)

    def lack(worker):
        shards = spread(torch.ones(8), worker.line)
        worker.objects = {} if worker.rank == 2 else {"w": shards}

    group.run(build, "hsdp", 0), group.run(drift)
    with pytest.raises(DataProtoError, match="'model.0.bias' differs between rank 1 and rank 3"):
        Checkpoints(tmp_path, learner=group.state).save(1)
    group.run(lack)
    with pytest.raises(DataProtoError, match=r"'w' make no whole: 0 of them hold element \[4\]"):
        Checkpoints(tmp_path, learner=group.state).save(1)


def noisy(worker, where, seed, is_sharded=False):
    """Its dropout draws from the device's generator, and a fused optimizer counts steps there."""
    model = nn.Sequential(nn.Dropout(0.3), mlp(seed), nn.BatchNorm1d(3)).to(where)
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh(where, (1,)))
    optimizer = functools.partial(torch.optim.AdamW, fused=where == "cuda")
    worker.objects = objects_of(model, optimizer) | {"box": Box(None)}
    torch.manual_seed(seed + worker.rank)


def check_on_a_device(group, folder, where, is_sharded):
    checkpoints = Checkpoints(folder, learner=group.state)
    group.run(noisy, where, 0, is_sharded), group.run(train, 2)
    group.run(lambda worker: worker.objects["box"].load_state_dict(torch.ones(2, device=where)))
    checkpoints.save(2)
    unbroken = group.run(train, 3)
    checkpoints.resume()
    assert group.run(train, 3) == unbroken
    group.run(noisy, where, 1, is_sharded), checkpoints.resume()
    assert group.run(train, 3) == unbroken
    assert group.run(lambda worker: worker.objects["box"].value.device.type) == [where]
    assert converted(folder / "step-2/learner")["model"]["2.num_batches_tracked"] == 2


@pytest.mark.parametrize("where", ["cpu", with_gpus(1, "cuda")])
def test_a_plain_worker_resumes_on_its_device(tmp_path, where):
    with holders(1, None) as group:
        check_on_a_device(group, tmp_path, where, is_sharded=False)
    with holders(2, None) as group:  # Copies on a device are compared too.
        group.run(noisy, where, 1)
        (checkpoints := Checkpoints(tmp_path, learner=group.state)).resume()
        checkpoints.save(3)
        group.run(
            lambda worker: worker.objects["model"][2].bias.data.add_(worker.rank).sum().item()
        )
        with pytest.raises(DataProtoError, match="'model.2.bias' differs"):
            checkpoints.save(4)


@pytest.mark.parametrize(("where", "library"), [("cpu", "gloo"), with_gpus(1, "cuda", "nccl")])
def test_fsdp2_resumes_in_a_process_group_of_its_device_alone(
    tmp_path, monkeypatch, where, library
):
    monkeypatch.setenv(f"{library.upper()}_SOCKET_IFNAME", "lo")
    dist.init_process_group(library, (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        with holders(1, None) as group:
            check_on_a_device(group, tmp_path / "run", where, is_sharded=True)
    finally:
        dist.destroy_process_group()
