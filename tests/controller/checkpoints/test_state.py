"""What comes back from a checkpoint, on plain workers with no process group."""

import copy
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from controller import Checkpoints, Dispatch, Execute, Stream, WorkerGroup, register
from dataproto import BestTracker, DataProto, DataProtoError, JsonlLogger, MetricAccumulator
from tests.controller.checkpoints.holder import (
    Box,
    Holder,
    converted,
    draw,
    holders,
    learner,
    mlp,
    train,
)

FIXTURE = Path(__file__).parents[2] / "fixtures/checkpoints-version-1"


def saved(folder, size, make, prepare=None):
    with holders(size, make) as group:
        if prepare:
            group.run(prepare)
        Checkpoints(folder, group=group.state).save(1)


def resumed(folder, size, make, look):
    with holders(size, make) as group:
        assert Checkpoints(folder, group=group.state).resume() == 1
        return group.run(look)


def momentum(parameters, lr):
    return torch.optim.SGD(parameters, lr=lr, momentum=0.9)


def tensor_lr(parameters, lr):
    return torch.optim.Adam(parameters, lr=torch.tensor(lr))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "optimizer", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.NAdam, momentum, tensor_lr]
)
def test_a_learner_goes_on_as_one_that_was_never_saved(tmp_path, optimizer, steps):
    unbroken = train(Holder(learner(optimizer=optimizer)), steps + 3)[steps:]
    with holders(2, learner(optimizer=optimizer)) as group:
        group.run(train, steps)
        (checkpoints := Checkpoints(tmp_path, group=group.state)).save(1)
        assert group.run(train, 3) == [unbroken] * 2
        checkpoints.resume()
        assert group.run(train, 3) == [unbroken] * 2
    for size in 1, 3:
        other = learner(seed=1, optimizer=optimizer)
        assert resumed(tmp_path, size, other, lambda w: train(w, 3)) == [unbroken] * size


def test_an_optimizer_gets_just_the_entries_that_were_saved(tmp_path):
    def step_the_first_layer(worker):
        worker.objects["model"][0].weight.sum().backward()
        worker.objects["optimizer"].step()

    def entries(worker):
        model, state = worker.objects["model"], worker.objects["optimizer"].state
        named = model.named_parameters()
        return [
            (name, p in state, p.grad is not None)
            for name, p in named
            if p in state or p.grad is not None
        ]

    with holders(1, learner()) as group:
        (checkpoints := Checkpoints(tmp_path, group=group.state)).save(0)
        assert group.run(entries) == [[]]
        group.run(step_the_first_layer)
        checkpoints.save(1)
        assert group.run(entries) == [[("0.weight", True, True)]]
        group.run(train)
        checkpoints.resume()
        assert group.run(entries) == [[("0.weight", True, False)]]
        checkpoints.resume(0)
        assert group.run(entries) == [[]]


def test_gradients_are_saved_only_until_an_optimizer_has_used_them(tmp_path):
    def make(worker):
        weight = torch.zeros(2, requires_grad=True)
        return {"weight": weight, "optimizer": torch.optim.SGD([weight], lr=1)}

    def backward(worker):
        worker.objects["weight"].sum().backward()

    def step(worker):
        worker.objects["optimizer"].step()
        return worker.objects["weight"].tolist()

    with holders(2, make) as group:
        (checkpoints := Checkpoints(tmp_path, group=group.state)).resume()
        group.run(backward), group.run(step), checkpoints.save(1)
        assert "gradient-of" not in converted(tmp_path / "step-1/group")
        group.run(backward), checkpoints.save(1)
    assert resumed(tmp_path, 3, make, lambda w: backward(w) or step(w)) == [[-4, -4]] * 3


def test_fp32_moments_of_a_bf16_model_keep_their_precision(tmp_path):
    def make(worker):
        weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        return {"weight": weight, "optimizer": momentum([weight], 0.1)}

    def state(worker):
        return worker.objects["optimizer"].state[worker.objects["weight"]]

    own = {"master": torch.full([3], 1.0001), "counts": torch.tensor([257, 1001])}
    saved(tmp_path, 1, make, lambda worker: state(worker).update(own))
    torch.testing.assert_close(resumed(tmp_path, 1, make, state), [own], rtol=0, atol=0)


def test_every_generator_goes_on_and_a_save_draws_from_none(tmp_path):
    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)
        return draw()

    unbroken = [(seed(number), draw())[1] for number in range(3)]
    with holders(2, learner()) as group:
        group.run(lambda worker: seed(worker.rank)), seed(2)
        Checkpoints(tmp_path, group=group.state).save(1)
        assert [*group.run(draw), draw()] == unbroken
    assert [*resumed(tmp_path, 2, learner(), draw), draw()] == unbroken


def test_other_ranks_get_seeds_that_differ_by_rank_step_and_run(tmp_path):
    draws = []
    for run in 0, 1:
        with holders(2, learner(seed=run)) as two, holders(3, learner()) as three:
            for step in 1, 2:
                Checkpoints(tmp_path / str(run), group=two.state).save(step)
                (checkpoints := Checkpoints(tmp_path / str(run), group=three.state)).resume()
                draws += three.run(draw)
                checkpoints.resume()
                assert three.run(draw) == draws[-3:]
    assert len({number for each in draws for number in each}) == 2 * 2 * 3 * 3


atoms = st.none() | st.integers() | st.text(max_size=3) | st.floats(allow_nan=False)
tensors = st.builds(
    lambda shape, dtype: torch.arange(int(np.prod(shape))).view(shape).to(dtype).t(),
    st.lists(st.integers(0, 3), max_size=2),
    st.sampled_from([torch.bfloat16, torch.int64, torch.bool, torch.complex64]),
)
trees = st.recursive(
    atoms | tensors,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from([0, 7, "a", "b", ""]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=25)
@given(st.lists(trees, min_size=2, max_size=2), trees)
def test_any_state_comes_back_to_its_own_rank(tmp_path_factory, values, before):
    folder = tmp_path_factory.mktemp("trees")
    saved(folder, 2, lambda worker: {"box": Box(values[worker.rank])})
    found = resumed(folder, 2, lambda _: {"box": Box(before)}, lambda w: w.objects["box"].value)
    assert repr(found) == repr(values)


def test_state_keeps_its_types_its_sharing_and_its_odd_tensors(tmp_path):
    shared, start = torch.ones(2), torch.zeros(2)
    box = Box([Counter({3: 1}), shared, shared, shared + 1, torch.eye(2).to_sparse(), np.arange(2)])
    (checkpoints := Checkpoints(tmp_path, box=box)).save(1)
    box.value = [None, start, start, start]
    checkpoints.resume()
    counter, first, second, third, sparse, array = box.value
    assert type(counter) is Counter and first is second and array.tolist() == [0, 1]
    assert (first.tolist(), third.tolist(), start.tolist()) == ([1, 1], [2, 2], [0, 0])
    assert sparse.is_sparse and sparse.to_dense().equal(torch.eye(2))


@pytest.mark.parametrize(
    "of_rank",
    [lambda r: Box({"position": r}), lambda r: Box([torch.ones(1 + r)]), lambda r: torch.tensor(r)],
)
def test_state_that_differs_by_rank_needs_the_same_number_of_ranks(tmp_path, of_rank):
    def look(worker):
        return repr(getattr(worker.objects["loader"], "value", worker.objects["loader"]))

    def make(worker, rank=None):
        return {"loader": of_rank(worker.rank if rank is None else rank)}

    saved(tmp_path, 2, make)
    wanted = [look(Holder(lambda w, r=rank: make(w, r))) for rank in (0, 1)]
    assert resumed(tmp_path, 2, lambda worker: make(worker, 5), look) == wanted
    for size in 1, 3:
        with pytest.raises(DataProtoError, match="'loader' differed between the 2 ranks"):
            resumed(tmp_path, size, make, look)


def test_equal_state_with_different_pickles_resumes_on_any_ranks(tmp_path):
    saved(tmp_path, 2, lambda w: {"box": Box(dict(sorted({1: 2, 3: 4}.items(), reverse=w.rank)))})
    found = resumed(tmp_path, 3, lambda w: {"box": Box()}, lambda w: w.objects["box"].value)
    assert found == [{1: 2, 3: 4}] * 3


def test_buffers_go_back_by_rank_or_else_take_rank_0s(tmp_path):
    def make(worker):
        return {"model": nn.BatchNorm1d(1, momentum=1)}

    def mean(worker):
        return worker.objects["model"].running_mean.item()

    saved(tmp_path, 2, make, lambda w: w.objects["model"](torch.full([2, 1], w.rank + 5.0)))
    assert resumed(tmp_path, 2, make, mean) == [5, 6]
    assert resumed(tmp_path, 3, make, mean) == [5, 5, 5]
    assert converted(tmp_path / "step-1/group")["model"]["running_mean"] == 5


def test_parameters_that_differ_between_ranks_are_refused(tmp_path):
    def swap_two(worker):
        weight = worker.objects["model"][1].weight.data
        if worker.rank == 2:
            weight[0, [0, 1]] = weight[0, [1, 0]]

    with pytest.raises(DataProtoError, match="'model.1.weight' differs between rank 0 and rank 2"):
        saved(tmp_path, 3, learner(), swap_two)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_copies_are_written_once_and_the_ranks_share_the_work(tmp_path):
    saved(tmp_path, 2, lambda w: {name: torch.ones(250_000) for name in "abcd"})
    sizes = [path.stat().st_size for path in tmp_path.rglob("*.distcp")]
    assert sizes == pytest.approx([2e6, 2e6], rel=0.01)


def test_pipeline_stages_can_be_cut_anew(tmp_path):
    def stages(cuts, seed):
        def make(worker):
            model = nn.ModuleDict({str(n): mlp(seed)[n] for n in cuts[worker.rank]})
            if not model:
                return {}
            return {"model": model, "optimizer": momentum(model.parameters(), 0.1)}

        return make

    def step(worker):
        if not worker.objects:
            return {}
        model, optimizer = worker.objects.values()
        optimizer.zero_grad()
        sum(each.sin().sum() for each in model.parameters()).backward()
        optimizer.step()
        return copy.deepcopy(model.state_dict())

    whole = Holder(stages([[0, 1, 2]], 0))
    first, second = step(whole), step(whole)
    saved(tmp_path, 2, stages([[0], [1, 2]], 0), step)
    torch.testing.assert_close(converted(tmp_path / "step-1/group")["model"], first, rtol=0, atol=0)
    for cuts in [[0, 1], [2]], [[0], [], [1], [2]], [[0, 1, 2]]:
        found = resumed(tmp_path, len(cuts), stages(cuts, 1), step)
        joined = {name: each for stage in found for name, each in stage.items()}
        torch.testing.assert_close(joined, second, rtol=0, atol=0)


class Tied(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.first, self.head = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        self.head.weight, self.note = nn.init.constant_(self.first.weight, value), [value] * value
        self.register_buffer("nothing", torch.zeros(0, 3))

    def get_extra_state(self):
        return {"note": torch.tensor(self.note)}

    def set_extra_state(self, state):
        self.note = state["note"].tolist()


def test_wrappers_change_no_name_and_ties_and_extra_state_survive(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inner = nn.DataParallel(checkpoint_wrapper(Tied(2)))
    Checkpoints(tmp_path, model=nn.DataParallel(nn.Sequential(inner))).save(1)
    Checkpoints(tmp_path, model=(model := nn.Sequential(Tied(3)))).resume()
    assert model[0].head.weight is model[0].first.weight and model[0].head.weight.sum() == 8
    assert model[0].note == [2, 2]
    nn.Sequential(Tied(1)).load_state_dict(converted(tmp_path / "step-1/driver-state")["model"])


@pytest.mark.parametrize(
    ("objects", "problem"),
    [
        (lambda: mlp(), "returns a dict of objects by name"),
        (lambda: {"model": mlp().state_dict()}, "'model' is a OrderedDict.*not its state_dict"),
        (lambda: {"step": 3}, "'step' is a int, which cannot be loaded in place"),
        (lambda: {"step": torch.tensor(3)}, "'step' is a new tensor each time"),
        (
            lambda: {"sgd": momentum(mlp().parameters(), 1)},
            r"'sgd' trains a tensor of shape \(6, 5",
        ),
        (lambda: {"box": Box(lambda: 1)}, "'box' cannot be pickled"),
        (lambda: {"box": Box({1: torch.ones(1), "1": torch.ones(1)})}, "Two tensors .* 'box.1'"),
        (lambda: {"a.b": Box(torch.ones(1)), "a": Box({"b": torch.ones(1)})}, "Two tensors"),
        (lambda: {"model": nn.Linear(1, 1, device="meta")}, "on the meta device"),
    ],
)
def test_what_could_not_be_resumed_is_not_saved(tmp_path, objects, problem):
    class Odd(Holder):
        @register(Dispatch.STATE)
        def state(self):
            return objects()

    with WorkerGroup(Odd, 1, backend="local") as group:
        checkpoints = Checkpoints(tmp_path, group=group.state)
        with pytest.raises(DataProtoError, match=problem):
            checkpoints.save(1)
    assert checkpoints.steps == []


def test_misuse_names_the_fix(tmp_path):
    with holders(1, None) as group, WorkerGroup(Holder, 1, replicas=2, backend="local") as copies:
        for mistake, problem in [
            (group.state, r"Checkpoints\(folder, learner=group.state\)"),
            (
                lambda: Checkpoints(tmp_path, learner=group),
                "A part is a method with Dispatch.STATE",
            ),
            (lambda: Checkpoints(tmp_path, learner=group.run), "A part is a method"),
            (lambda: Checkpoints(tmp_path, engines=copies.state), "has replicas"),
            (lambda: Checkpoints(tmp_path, **{"../a": Box()}), "an identifier"),
            (lambda: Checkpoints(tmp_path, keep=0), "keep must be"),
            (lambda: Checkpoints("s3://bucket/run"), "Mount that storage"),
            (lambda: Checkpoints(tmp_path).save(1.5), "step must be"),
            (lambda: Checkpoints(tmp_path).save(1, tag=2), "A tag is a name"),
            (lambda: register(Dispatch.STATE, replay=True), "no replay"),
            (lambda: register(Dispatch.STATE, Execute.RANK_ZERO), "no Execute.RANK_ZERO"),
            (lambda: register(Dispatch.STATE)(Holder.piece), "plain `def`"),
        ]:
            with pytest.raises(DataProtoError, match=problem):
                mistake()


def run_of_the_fixture(folder, is_saved):
    """Two steps, and a checkpoint; or the third step after resuming from it."""

    def make(worker):
        return learner(seed=int(not is_saved))(worker) | {
            "loader": Box(torch.tensor(worker.rank * is_saved))
        }

    def source(unit):
        return DataProto({"made_before": torch.tensor([is_saved])})

    best, interval = BestTracker("loss", "min"), MetricAccumulator()
    with (
        holders(2, make) as group,
        Stream(source, group.echo.submit, 1) as stream,
        JsonlLogger(folder / "log.jsonl") as log,
    ):
        parts = {"stream": stream, "best": best, "interval": interval, "log": log}
        checkpoints = Checkpoints(folder, learner=group.state, **parts)
        if is_saved:
            group.run(train, 2), group.run(lambda worker: random.seed(worker.rank))
            next(stream), best.update({"loss": 0.5}), interval.add({"loss": [1.0, 2.0]})
            log.log({"loss": 0.5}, 2), checkpoints.save(2, tag="best"), log.log({"loss": 9}, 3)
            return None
        log.log({"loss": 0.25}, checkpoints.resume("best") + 1)
        own = group.run(lambda worker: (worker.objects["loader"].value.item(), random.random()))
        return group.run(train), own, next(stream).get().batch, best.best, interval.flush()


def test_a_folder_of_version_1_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "run")
    losses, own, rows, best, interval = run_of_the_fixture(tmp_path / "run", is_saved=False)
    assert losses == [pytest.approx(train(Holder(learner()), 3)[2:], rel=1e-5)] * 2
    assert own == [(rank, random.Random(rank).random()) for rank in (0, 1)]
    assert (rows["unit"], rows["made_before"], best, interval) == (1, True, 0.5, {"loss": 1.5})
    log = (tmp_path / "run/log.jsonl").read_text()
    assert log == '{"step": 2, "loss": 0.5}\n{"step": 3, "loss": 0.25}\n'
