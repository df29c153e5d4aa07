"""`Dispatch.WEIGHTS` and `Weights`, with plain tensors. `test_sharded_weights.py` has DTensors."""

import asyncio
import os
import random
import signal
import time

import pytest
import torch

from controller import (
    Dispatch,
    Execute,
    ResultError,
    Weights,
    Worker,
    WorkerDiedError,
    WorkerError,
    WorkerGroup,
    register,
)
from dataproto import DataProto, DataProtoError


class Model(Worker):
    @register(Dispatch.WEIGHTS)
    def weights(self, make):
        return make(self)

    @register(Dispatch.ONE_TO_ALL)
    def read(self, function, weights):
        return function(weights)

    @register(Dispatch.DP_COMPUTE_PROTO)
    def scale(self, data, weights):
        return DataProto({"y": data.batch["x"] * weights["scale"]})


class Engine(Model):
    def __init__(self):
        self.state = {}

    @register(Dispatch.WEIGHTS)
    async def async_weights(self, make):
        await asyncio.sleep(0)
        return make(self)

    @register(Dispatch.ONE_TO_ALL, replay=True)
    async def load(self, weights):
        self.state = {name: torch.zeros(weights.get_slice(name).get_shape()) for name in weights}
        weights.load_into(self.state)
        self.first = weights[next(iter(weights))]
        self.in_thread = await asyncio.to_thread(lambda: dict(weights.items()))

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load_and_die_once(self, weights, mark):
        for name, tensor in weights.items():
            self.state[name] = tensor
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    @register(Dispatch.queue(retries=1))
    def generate(self, data):
        return DataProto({"y": torch.stack([self.state[name].min() for name in "01"])[None]})

    @register(Dispatch.ONE_TO_ALL)
    def loaded(self):
        return self.state, self.first, self.in_thread


class Scaled(torch.Tensor):
    """Like torchao's quantized tensors: a float outside, and integers with a scale inside."""

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        tensor.codes, tensor.scale = values.to(torch.int8), torch.ones(1)
        return tensor

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.fixture(scope="module")
def group(backend):
    with WorkerGroup(Model, 2, backend=backend) as group:
        yield group


@pytest.fixture(scope="module")
def engine(backend):
    with WorkerGroup(Engine, 1, backend=backend) as group:
        yield group


def assert_same(found, wanted):
    assert list(found) == list(wanted)
    for (name, tensor), other in zip(found.items(), wanted.values()):
        assert (tensor.dtype, tensor.shape) == (other.dtype, other.shape), name
        assert tensor.tolist() == other.tolist() if tensor.numel() < 1000 else tensor.equal(other)


def every_kind(worker=None):
    numbers = torch.arange(24.0).view(2, 3, 4)
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int8, torch.uint16]
    return {
        "parameter": torch.nn.Parameter(numbers.clone()),
        "transposed": numbers.mT,
        "strided": numbers[:, ::2, 1],
        "expanded": torch.tensor([7.0]).expand(3, 2),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "scalar": torch.tensor(3),
        "other scalar": torch.tensor(4),
        "empty": torch.zeros(0, 5),
        "large": torch.arange(300_000.0).view(600, 500).T,
        **{f"{dtype}.{n}": (numbers + n).to(dtype) for dtype in dtypes for n in range(2)},
    }


@pytest.mark.parametrize("form", [dict, lambda state: iter(state.items())], ids=["dict", "pairs"])
def test_every_kind_of_tensor_arrives_as_it_was(group, form):
    weights, wanted = group.weights(lambda worker: form(every_kind())), every_kind()
    assert isinstance(weights, Weights) and len(weights) == len(wanted)
    assert "scalar" in weights and "absent" not in weights and weights.get("absent") is None
    assert_same(weights, wanted)
    assert_same({name: weights[name] for name in weights}, wanted)
    assert_same(dict(zip(weights.keys(), weights.values())), wanted)
    for found in group.read(lambda weights: dict(weights.items()), weights):
        assert_same(found, wanted)


def test_weights_are_a_snapshot_and_each_read_is_the_readers_own(group):
    def count(worker):
        worker.count = getattr(worker, "count", torch.zeros(100_000)).add_(1)
        return {"count": worker.count}

    first, second = group.weights.submit(count), group.weights.submit(count)
    second.get()["count"].zero_()
    assert [each.get()["count"].unique().tolist() for each in (first, second)] == [[1], [2]]


def test_an_iterator_may_write_each_tensor_over_the_last(group):
    def layers(worker):
        for size in (3, 100_000):
            buffer = torch.empty(size)
            yield from ((f"{size}.{n}", buffer.fill_(n)) for n in range(3))

    assert [each.unique().item() for each in group.weights(layers).values()] == [0, 1, 2] * 2


def test_ranks_may_return_different_names_or_nothing(group):
    def stage(worker):
        own = {f"layer{worker.rank}": torch.full([2], worker.rank + 1)}
        return own | {"tied": torch.tensor([8, 9])}

    found = {name: tensor.tolist() for name, tensor in group.weights(stage).items()}
    assert found == {"layer0": [1, 1], "tied": [8, 9], "layer1": [2, 2]}
    assert list(group.weights(lambda w: stage(w) if w.rank else None)) == ["layer1", "tied"]
    assert dict(group.weights(lambda worker: {})) == {}


def test_tied_tensors_are_stored_once_and_other_views_are_not_taken_for_them(group):
    def tied(worker):
        table, small = torch.arange(1e6).view(1000, 1000), torch.arange(4.0).view(2, 2)
        views = {"head": table.detach(), "c": small, "turned": small.T, "row": small[0]}
        return {"embedding": table, "a": small + 1, "b": small, **views}

    weights = group.weights(tied)
    assert_same(weights, tied(None))
    assert 4e6 < sum(chunk.size for chunk in weights._reader.chunks.values()) < 4.1e6


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda rank: torch.full([3], rank), "other values on rank 1 than on rank 0.*from_local"),
        (lambda rank: torch.eye(2, dtype=torch.int64)[rank], "other values"),
        (lambda rank: (torch.arange(500_001) == 77_777 * rank + 1).float() * rank, "other values"),
        (lambda rank: torch.zeros(2 + rank), r"\(2,\) of .* rank 0, but \(3,\) .*from_local"),
        (lambda rank: torch.zeros(2, dtype=[torch.half, torch.bfloat16][rank]), "torch.bfloat16"),
    ],
)
def test_ranks_that_disagree_on_a_plain_tensor_are_refused(group, make, problem):
    with pytest.raises(ResultError, match=f"weights of weights, 'w' .*{problem}") as raised:
        group.weights(lambda w: {"same": make(0).clone(), "w": make(w.rank)})
    assert raised.value.ranks == [0, 1]


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: 3, "cannot be weights"),
        (lambda: [torch.ones(2)], "needs a string as its name"),
        (lambda: {"step": 3}, "'step' is a int"),
        (lambda: {"w": torch.ones(2, device="meta")}, "'w' is on the meta device"),
        (lambda: {"w": torch.ones(2).to_sparse()}, "'w' is not dense"),
        (lambda: {"w": Scaled(torch.ones(2))}, "'w' is a quantized Scaled.*dequantize"),
        (lambda: [("w", torch.ones(2))] * 2, "two tensors named 'w'"),
        (lambda: ((f"w{n}", torch.ones(1 // n)) for n in (1, 0)), "ZeroDivisionError"),
    ],
)
def test_a_result_that_is_not_weights_is_refused(group, make, problem):
    with pytest.raises(WorkerError, match=problem):
        group.weights(lambda worker: make())


def test_weights_come_from_all_ranks():
    with pytest.raises(DataProtoError, match="drop Execute.RANK_ZERO"):
        register(Dispatch.WEIGHTS, Execute.RANK_ZERO)


def test_a_slice_is_what_torch_would_index(group):
    whole, draw = torch.arange(120).view(4, 5, 6), random.Random(0)
    lazy = group.weights(lambda worker: {"w": whole}).get_slice("w")
    assert lazy.get_shape() == [4, 5, 6]

    def side():
        ends = [draw.choice([None, *range(-7, 8)]) for _ in range(2)]
        return draw.choice([draw.randrange(-4, 4), slice(*ends, draw.choice([None, 1, 2, 3]))])

    for _ in range(100):
        index = [side() for _ in range(draw.randrange(4))]
        if draw.random() < 0.4:
            index.insert(draw.randrange(len(index) + 1), ...)
        assert lazy[*index].equal(whole[*index]), index
    for index in [4, (0, 0, 0, 0)]:
        with pytest.raises(IndexError, match="'w', of shape"):
            lazy[index]
    for index in [[0, 1], None, True, slice(None, None, -1), torch.tensor([1]), (..., ...)]:
        with pytest.raises(DataProtoError, match="get_slice takes"):
            lazy[index]


def test_load_into_copies_in_place_and_rounds_floats(group):
    weights = group.weights(lambda w: {name: torch.arange(6.0).view(2, 3) for name in "abc"})
    with torch.inference_mode():
        of_an_engine = torch.zeros(2, 3, dtype=torch.bfloat16)
    fused = torch.zeros(3, 4)
    state = {"a": torch.nn.Parameter(torch.zeros(2, 3)), "b": of_an_engine, "c": fused[:, 2:].T}
    weights.load_into(state)
    assert [each.tolist() for each in state.values()] == [[[0, 1, 2], [3, 4, 5]]] * 3
    assert fused.tolist() == [[0, 0, 0, 3], [0, 0, 1, 4], [0, 0, 2, 5]]


@pytest.mark.parametrize(
    ("rest", "strict", "problem"),
    [
        ({}, True, "Only in the weights: 'b'"),
        ({"b": torch.zeros(2), "c": torch.zeros(2)}, True, "Only in the target: 'c'"),
        ({"b": torch.zeros(2, 2)}, False, r"shape \(2,\), and the target has \(2, 2\)"),
        ({"b": torch.zeros(2, device="meta")}, False, "meta device"),
        ({"b": torch.zeros(1).expand(2)}, False, "share memory"),
        ({"b": torch.zeros(2, dtype=torch.int8)}, False, "float32 to torch.int8"),
        ({"b": torch.zeros(2, dtype=torch.float8_e4m3fn)}, False, "float32 to torch.float8"),
        ({"b": torch.zeros(2, dtype=torch.bool)}, False, "float32 to torch.bool"),
        ({"b": Scaled(torch.zeros(2))}, False, "'b' is a quantized Scaled"),
        ({"b": None}, False, "'b' is a NoneType"),
    ],
)
def test_load_into_changes_nothing_unless_all_fits(group, rest, strict, problem):
    weights, first = group.weights(lambda w: {n: torch.ones(2) for n in "ab"}), torch.zeros(2)
    with pytest.raises(DataProtoError, match=problem):
        weights.load_into({"a": first, **rest}, strict)
    assert first.tolist() == [0, 0]
    assert weights.load_into({"a": first, "step": 3}, strict=False) == (["step"], ["b"])
    assert first.tolist() == [1, 1]


def test_weights_with_no_name_in_common_are_refused(group):
    weights = group.weights(lambda worker: {"lora_A.weight": torch.ones(2)})
    with pytest.raises(DataProtoError, match="no name is in the target.*lora_A.default.weight"):
        weights.load_into({"lora_A.default.weight": torch.zeros(2)}, strict=False)


def test_integers_are_converted_only_if_their_values_are_kept(group):
    weights = group.weights(lambda worker: {"steps": torch.tensor([257, 1001])})
    weights.load_into({"steps": (narrow := torch.zeros(2, dtype=torch.int16))})
    assert narrow.tolist() == [257, 1001]
    for dtype in (torch.int8, torch.bfloat16):
        with pytest.raises(DataProtoError, match=f"int64 to {dtype} would lose"):
            weights.load_into({"steps": torch.zeros(2, dtype=dtype)})


def test_tied_targets_take_equal_weights_only(group):
    def model(is_tied):
        modules = torch.nn.Sequential(torch.nn.Embedding(3, 3), torch.nn.Linear(3, 3, bias=False))
        modules[0].weight.data = torch.eye(3)
        modules[1].weight = modules[0 if is_tied else 1].weight
        return modules

    target = model(is_tied=True).requires_grad_(False)
    target[0].weight.zero_()
    with pytest.raises(DataProtoError, match="'0.weight' and '1.weight'.*one tensor"):
        group.weights(lambda w: None if w.rank else model(False).state_dict()).load_into(target)
    assert not target[0].weight.any()
    for form in (dict, lambda state: iter(state.items())):  # An iterator stores both.
        target[0].weight.zero_()
        group.weights(lambda w, form=form: form(model(True).state_dict())).load_into(target)
        assert target[1].weight.equal(torch.eye(3))


class WithExtras(torch.nn.Linear):
    """It has extra state, and its `state_dict` has a copy of its bias."""

    def __init__(self, value, extra):
        super().__init__(1, 1)
        self.extra = torch.tensor(extra)
        for parameter in self.parameters():
            torch.nn.init.constant_(parameter, value)

    def get_extra_state(self):
        return self.extra.clone()

    def set_extra_state(self, state):
        self.extra = state

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}bias"] = self.bias.detach().clone()


def test_a_module_gets_its_extra_state_and_a_dict_cannot(group):
    weights = group.weights(lambda w: torch.nn.Sequential(WithExtras(7, [1, 2])).state_dict())
    [layer] = model = torch.nn.Sequential(WithExtras(0, [0]))
    with pytest.raises(DataProtoError, match="'0._extra_state'.*Pass the module"):
        weights.load_into(model.state_dict())
    assert layer.weight.item() == 0
    assert weights.load_into(model).missing_keys == []
    assert (layer.weight.item(), layer.bias.item(), layer.extra.tolist()) == (7, 7, [1, 2])


def test_weights_go_wherever_an_argument_or_a_result_can(group):
    future = group.weights.submit(lambda worker: {"scale": torch.tensor(3)})
    assert group.scale(DataProto({"x": torch.arange(3)}), future).batch["y"].tolist() == [0, 3, 6]
    assert group.read(lambda held: held["actor"]["scale"], {"actor": future.get()}) == [3, 3]
    assert [each["scale"] for each in group.read(lambda weights: weights, future)] == [3, 3]
    with WorkerGroup(Model, 1, backend="local") as local:
        assert local.read(lambda weights: weights["scale"], future) == [3]
        own = local.weights(lambda worker: {"w": torch.ones(100_000)})
    assert group.read(lambda weights: weights["w"].sum(), own) == [100_000] * 2


def test_an_async_worker_gives_and_loads_weights(engine, capfd):
    wanted = {"small": torch.arange(3.0), "large": torch.arange(200_000.0)}
    for method in (engine.weights, engine.async_weights):
        engine.load(method.submit(lambda worker: wanted))
        [(state, first, in_thread)] = engine.loaded()
        assert_same(state, wanted)
        assert_same(in_thread, wanted)
        assert first.tolist() == [0, 1, 2]
    assert "blocking" not in capfd.readouterr().err


def test_replay_keeps_weights_whose_workers_and_future_are_gone(engine, backend):
    with WorkerGroup(Model, 1, backend=backend) as learner:
        engine.load(learner.weights.submit(lambda worker: {"w": torch.arange(9e6)}))
    engine.restart()
    assert engine.loaded()[0][0]["w"].equal(torch.arange(9e6))


def test_a_worker_that_is_killed_during_a_sync_gets_all_the_newest_weights(
    group, engine, on_ray, tmp_path
):
    def layers(version):
        return lambda worker: {f"{worker.rank}": torch.full([9_000_000], version + worker.rank / 2)}

    (tmp_path / "spared").touch()
    for version, mark in [(1, "spared"), (2, "killed")]:
        engine.load_and_die_once.submit(group.weights.submit(layers(version)), tmp_path / mark)
    assert engine.generate(DataProto({"x": torch.zeros(1)})).batch["y"].tolist() == [[2, 2.5]]
    assert (tmp_path / "killed").exists()


def test_a_rank_that_dies_between_two_chunks_fails_the_call(backend, on_ray):
    def layers(worker):
        yield from ((f"{n}", torch.zeros(5_000_000)) for n in range(4))
        os.kill(os.getpid(), signal.SIGKILL)

    with WorkerGroup(Model, 1) as learner, pytest.raises(WorkerDiedError, match="rank 0"):
        learner.weights(layers)


@pytest.mark.parametrize(("form", "most"), [(dict, 128 << 20), (iter, 24 << 20)])
def test_a_model_is_stored_and_read_in_chunks_of_bounded_size(group, form, most):
    """What an iterator yields has to be copied, so its chunks are smaller."""

    def wide(worker):
        return {"w": torch.arange(40_000_000, dtype=torch.int32).view(1, 2, -1)}

    weights = group.weights(lambda worker: form(wide(worker).items()) if worker.rank else None)
    assert max(chunk.size for chunk in weights._reader.chunks.values()) <= most
    assert weights["w"].equal(wide(None)["w"])
    assert weights.get_slice("w")[0, :, ::9_000_000].tolist() == [
        [0, 9_000_000, 18_000_000],
        [20_000_000, 29_000_000, 38_000_000],
    ]


def test_a_hundred_syncs_leave_the_store_as_full_as_two(group, engine, on_ray):
    from controller.backends.ray.private import object_store_bytes

    def sync(times):
        for _ in range(times):
            engine.load(group.weights.submit(lambda w: {f"{w.rank}": torch.ones(250_000)}))

    def settles_below(limit):
        deadline = time.monotonic() + 10  # Ray frees objects once a second.
        while object_store_bytes() >= limit and time.monotonic() < deadline:
            time.sleep(0.2)
        return object_store_bytes() < limit

    sync(2)
    time.sleep(1.5)
    after_two = object_store_bytes()
    sync(98)
    assert settles_below(after_two + 500_000)
