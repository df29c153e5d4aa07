"""Weights of `DTensor`s, on four ranks that share a gloo process group."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

from controller import Dispatch, ResultError, Worker, WorkerError, WorkerGroup, register
from dataproto import MetricAccumulator, Metrics, reduce_metrics

pytestmark = pytest.mark.ray

RANKS = 4
MESHES = [[0, 1, 2, 3], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0, 1, 2, 3]], [1, 2, 3]]


class Rank(Worker):
    def __init__(self, meeting_place):
        from torch.distributed.device_mesh import DeviceMesh

        dist.init_process_group("gloo", meeting_place, rank=self.rank, world_size=RANKS)
        self.meshes = [DeviceMesh("cpu", ranks) for ranks in MESHES]
        self.grid = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        self.meshes += [self.grid["dp"], self.grid["tp"]]

    @register(Dispatch.WEIGHTS)
    def weights(self, make):
        return make(self)

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function, *args):
        return function(self, *args)


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    meeting_place = (tmp_path_factory.mktemp("gloo") / "store").as_uri()
    with WorkerGroup(Rank, RANKS, args=[meeting_place], timeout=120) as group:
        yield group


def spread(whole, mesh, *dims):
    """A `DTensor` that each mesh dimension shards along one of `dims`. None replicates."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def random_wholes(seed):
    """Sizes as low as 0, so shards are uneven or empty. Shapes recur, so tensors are stacked."""
    draw = random.Random(seed)
    shapes = [[draw.choice([0, *range(1, 10)]) for _ in range(n % 4)] for n in range(20)]
    wholes = {}
    for number in range(120):
        shape, dtype = draw.choice(shapes), draw.choice([torch.float32, torch.int32])
        wholes[f"t{number}"] = (torch.arange(math.prod(shape)) + number + 1).view(shape).to(dtype)
    return wholes | {"large": torch.arange(601 * 503.0).view(601, 503)}


def randomly_spread(worker, wholes, seed):
    draw, state = random.Random(seed), {}
    for name, whole in wholes.items():
        mesh = draw.choice([None, *worker.meshes])
        dims = [draw.choice([None, *range(whole.ndim)]) for _ in range(mesh.ndim if mesh else 0)]
        state[name] = whole.clone() if mesh is None else spread(whole, mesh, *dims)
    return state


def full_tensors(state):
    """Of the meshes that this rank is in."""
    return {
        name: tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor
        for name, tensor in state.items()
        if not hasattr(tensor, "device_mesh") or tensor.device_mesh.get_coordinate() is not None
    }


@pytest.mark.skipif(torch.__version__ < "2.9", reason="its full_tensor() fails on empty shards")
@pytest.mark.parametrize("seed", range(4))
def test_any_sharding_loads_into_any_other(group, seed):
    def give(worker):
        worker.state = randomly_spread(worker, random_wholes(seed), seed)
        return iter(worker.state.items()) if seed % 2 else worker.state

    def load(worker, weights):
        zeros = {name: whole.double() * 0 for name, whole in random_wholes(seed).items()}
        weights.load_into(state := randomly_spread(worker, zeros, seed + 100))
        return full_tensors(worker.state), full_tensors(state)

    weights, wholes = group.weights(give), random_wholes(seed)
    torch.testing.assert_close(dict(weights.items()), wholes, rtol=0, atol=0)
    for given, loaded in group.run(load, weights):
        assert len(given) > 80 and len(loaded) > 80
        assert [name for name in given if not given[name].equal(weights[name])] == []
        assert [name for name in loaded if not loaded[name].equal(wholes[name].double())] == []


def parallel_model(worker, style, width, seed):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, width), nn.Linear(width, 3), nn.LayerNorm(3))
    if worker is None:
        return model
    if "tp" in style:
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(model, worker.grid["tp"], plan)
    meshes = {"fsdp": worker.meshes[0], "hsdp": worker.grid, "fsdp+tp": worker.grid["dp"]}
    return fully_shard(model, mesh=meshes[style]) if style in meshes else model


@pytest.mark.parametrize("width", [8, 6, 7, 2])
@pytest.mark.parametrize(
    ("ours", "theirs"), [("fsdp", "fsdp+tp"), ("fsdp+tp", "tp"), ("tp", "hsdp"), ("hsdp", "fsdp")]
)
def test_torchs_own_parallel_models_load_with_no_collective(group, ours, theirs, width):
    def load(worker, weights):
        state = parallel_model(worker, theirs, width, seed=1).state_dict()
        with profile(activities=[ProfilerActivity.CPU]) as seen:
            weights.load_into(state)
        # Shard by shard, since torch 2.8's full_tensor() is wrong for uneven "fsdp+tp".
        states = state, parallel_model(worker, theirs, width, seed=0).state_dict()
        shards = [[getattr(t, "to_local", t.clone)() for t in each.values()] for each in states]
        return shards, [each.key for each in seen.events() if "c10d" in each.key]

    weights = group.weights(lambda w: parallel_model(w, ours, width, seed=0).state_dict())
    wanted = parallel_model(None, "", width, seed=0).state_dict()
    torch.testing.assert_close(dict(weights), wanted, rtol=0, atol=0)
    for (loaded, own), collectives in group.run(load, weights):
        torch.testing.assert_close(loaded, own, rtol=0, atol=0)
        assert collectives == []


@pytest.mark.parametrize("mesh", ["grid", "tp"])
def test_replicas_and_tied_tensors_are_stored_once(group, mesh):
    def tied(worker):
        where = (worker.grid, None, 0) if mesh == "grid" else (worker.grid["tp"], 0)
        table = spread(torch.arange(1e6).view(1000, 1000), *where)
        return {"embedding": table, "head": table.detach()}

    weights = group.weights(tied)
    assert weights["head"].flatten().equal(torch.arange(1e6))
    assert sum(chunk.size for chunk in weights._reader.chunks.values()) == 4e6


def from_local(local, mesh, placement, **options):
    from torch.distributed.tensor import DTensor, placement_types

    name, *args = placement
    made = getattr(placement_types, name)(*args, **options.pop("placed", {}))
    return DTensor.from_local(local, mesh, [made], run_check=False, **options)


@pytest.mark.parametrize(
    ("make", "error", "problem"),
    [
        (lambda w: from_local(torch.ones(2), w.meshes[0], ["Partial"]), WorkerError, "a Partial"),
        (
            lambda w: from_local(
                torch.ones(4), w.meshes[0], ["_StridedShard", 0], placed={"split_factor": 2}
            ),
            WorkerError,
            "scattered elements",
        ),
        (
            lambda w: from_local(torch.ones(2), w.meshes[0], ["Shard", 0], shape=(7,), stride=(1,)),
            WorkerError,
            r"local shard of shape \(2,\).*gives this rank \(1,\)",
        ),
        (
            lambda w: from_local(torch.ones(1 + w.rank), w.meshes[0], ["Shard", 0]),
            ResultError,
            r"is \(4,\) of torch.float32 on rank 0, but \(8,\)",
        ),
        (
            lambda w: None if w.rank == 2 else spread(torch.ones(8), w.meshes[0], 0),
            ResultError,
            r"lacks a shard: no rank stored element \[4\]",
        ),
        (
            lambda w: spread(torch.ones(4, 4), w.grid["tp"], w.rank // 2),
            ResultError,
            "sharded in several ways",
        ),
        (
            lambda w: spread(torch.full([4], w.rank // 2), w.grid["tp"], 0),
            ResultError,
            "other values on rank 2 than on rank 0",
        ),
    ],
)
def test_shards_that_make_no_whole_are_refused(group, make, error, problem):
    with pytest.raises(error, match=f"'w' .*{problem}"):
        group.weights(lambda worker: {} if (made := make(worker)) is None else {"w": made})


def test_a_partial_cannot_be_loaded_into(group):
    def load(worker, weights):
        weights.load_into({"w": from_local(torch.ones(2), worker.meshes[0], ["Partial"])})

    with pytest.raises(WorkerError, match="a Partial"):
        group.run(load, group.weights.submit(lambda worker: {"w": torch.ones(2)}))


def test_a_shard_in_any_other_result_is_refused(group):
    def state(worker, dim):
        return {"w": spread(torch.arange(8), worker.meshes[0], dim)}

    assert group.run(state, None)[1]["w"].to_local().tolist() == list(range(8))
    with pytest.raises(ResultError, match="run returned a sharded tensor.*Dispatch.WEIGHTS"):
        group.run(state, 0)


def test_a_dtensor_cannot_be_summed_on_every_rank(group):
    def record(worker, reduce, counters):
        metrics = Metrics()
        metrics.add("n", spread(torch.ones(8), worker.meshes[0], 0), reduce=reduce)
        MetricAccumulator(counters).add(metrics)
        return reduce_metrics(metrics)

    assert group.run(record, None, []) == [{"n": 1}] * RANKS
    for arguments in [("sum", []), (None, ["n"])]:
        with pytest.raises(WorkerError, match="'n'.*DTensor"):
            group.run(record, *arguments)


def test_a_module_that_fsdp2_has_unsharded_runs_with_the_new_weights(group):
    def load(worker, weights):
        model = parallel_model(worker, "fsdp", 8, seed=1)
        with torch.no_grad():
            model(torch.ones(1, 5))  # The root keeps its whole parameters after this.
            weights.load_into(model)
            return model(torch.ones(1, 5))

    plain = parallel_model(None, "", 8, seed=0)
    for found in group.run(load, group.weights(lambda worker: plain.state_dict())):
        torch.testing.assert_close(found, plain(torch.ones(1, 5)))
