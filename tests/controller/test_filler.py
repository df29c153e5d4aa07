"""Filler changes nothing, or the call raises."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from controller import WorkerError
from dataproto import DataProto, DataProtoError, Metrics, pad_dataproto_to_divisor, reduce_metrics
from tests.dataproto.test_container import tensors

REWARDS = [1.0, 0.0, 0.0, 0.0, 1.0]


def on_the_input(worker, data):
    data.metrics.add("reward", data.batch["reward"])
    return data


def on_a_new_batch(worker, data):
    out = DataProto({"reward": data.batch["reward"]})
    out.metrics.add("reward", out.batch["reward"])
    return out


def in_the_constructor(worker, data):
    return DataProto(data.batch, metrics={"reward": data.batch["reward"].tolist()})


def with_a_mask_elsewhere(worker, data):
    out = DataProto()
    for part in data.make_iterator(len(data), 1, 1, {"shuffle": True}):
        scratch = DataProto(part.batch)
        scratch.metrics.add("reward", part.batch["reward"], mask=part.row_mask)
        out.metrics.merge(scratch.metrics)
    return out


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(
    "method", [on_the_input, on_a_new_batch, in_the_constructor, with_a_mask_elsewhere]
)
def test_a_mean_is_that_of_the_real_rows(probes, size, method):
    out = probes("local", size).rows_padded(method, tensors(reward=REWARDS))
    assert reduce_metrics(out.metrics) == {"reward": 0.4}


@pytest.mark.parametrize("form", ["add", "dict", "verl"])
def test_values_of_filler_that_are_recorded_on_no_rows_raise(two, form):
    def method(worker, data):
        rewards, metrics = data.batch["reward"], Metrics()
        if form == "verl":
            return DataProto(meta_info={"metrics": {"reward": rewards.tolist()}})
        metrics.add("reward", rewards) if form == "add" else metrics.merge({"reward": rewards})
        return DataProto(metrics=metrics)

    with pytest.raises(WorkerError, match="'reward'.*filler would count.*row_mask"):
        two.rows_padded(method, tensors(reward=REWARDS))
    assert two.rows_padded(method, tensors(reward=REWARDS[:4])) is not None


def descend(worker, data, budget, masks):
    """The gradient of the mean over all tokens of `weight * x`, as this rank's term of it."""
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    worker.gradient = 0.0
    for part in [data] if budget is None else data.micro_batches(budget, by="n"):
        losses = weight * part.batch["x"] * part.batch["n"]
        real = {"part": lambda p=part: p.row_mask, "shard": lambda: data.row_mask.any()}
        losses = losses * real[masks]() if masks else losses
        worker.gradient += float(torch.autograd.grad(losses.sum() / data.total("n"), weight)[0])


@settings(max_examples=120)
@given(st.lists(st.integers(1, 8), min_size=1, max_size=9), st.data())
def test_a_loss_over_a_total_has_the_gradient_of_one_worker_or_raises(four, two, costs, draws):
    group, budget = (draws.draw(st.sampled_from(x)) for x in ([four, two], [None, 8, 13]))
    pad, balance, masks = (draws.draw(st.booleans()) for _ in range(3))
    data = tensors(n=costs, x=range(1, len(costs) + 1))
    method = group.rows.options(totals=["n"], pad=pad, balance="n" if balance else None)
    try:
        method(descend, data, budget, "part" if masks else None)
    except WorkerError as error:
        is_empty_rank = balance and not pad and len(costs) < group.world_size
        assert "pad=True" in str(error) if is_empty_rank else not masks and "row_mask" in str(error)
        return
    expected = np.average(np.arange(1, len(costs) + 1), weights=costs)
    assert sum(group.everywhere(lambda worker: worker.gradient)) == pytest.approx(expected)


@pytest.mark.parametrize("masks", [None, "shard"])
def test_a_filler_micro_batch_needs_its_own_mask(two, masks):
    method = two.rows.options(balance="n", totals=["n"])
    with pytest.raises(WorkerError, match="micro-batch of filler.*part.row_mask"):
        method(descend, tensors(n=[8, 7, 6], x=[1, 1, 1]), 8, masks)


def test_micro_batches_that_are_joined_need_no_mask(two):
    def method(worker, data, joins):
        parts = data.micro_batches(8, by="cost")
        for part in parts:
            part.metrics.add("cost", part.batch["cost"], reduce="sum")
        doubled = [part.batch["cost"] * 2 for part in parts]
        return DataProto({"x": parts.join(doubled)}) if joins else DataProto()

    out = two.rows_balanced(method, tensors(cost=[8, 7, 6]), joins=True)
    assert (out.batch["x"].tolist(), reduce_metrics(out.metrics)) == ([16, 14, 12], {"cost": 21})
    with pytest.raises(WorkerError, match="micro-batch of filler.*join"):
        two.rows_balanced(method, tensors(cost=[8, 7, 6]), joins=False)


@pytest.mark.parametrize(
    "uid",
    [
        torch.tensor([0, 0, 1, 1, 1, 1]),
        torch.tensor([0, 0, 1, 1, 1, 1], dtype=torch.bfloat16),
        np.array(list("001111")),
        np.array([0, 0, 1, 1, 1, 1], np.uint8),
        ["filler 0"] * 2 + ["b"] * 4,
        [("a", 1)] * 2 + [("a", 2)] * 4,
    ],
)
@pytest.mark.parametrize("copy", [True, False])
def test_filler_is_in_no_real_rows_group(two, uid, copy):
    def advantages(worker, data):
        column = (data.batch if "uid" in data.batch else data.non_tensor_batch)["uid"].tolist()
        worker.groups, reward = sorted(set(column)), data.batch["reward"]
        means = [reward[[other == own for other in column]].mean() for own in column]
        return data.union(DataProto({"advantage": reward - torch.stack(means)}))

    data = DataProto.from_single_dict({"reward": torch.tensor([1.0, 0, 1, 1, 0, 0]), "uid": uid})
    out = two.rows.options(pad=True, together="uid", copy=copy)(advantages, data)
    assert out.pop(["advantage"]).batch["advantage"].tolist() == [0.5, -0.5, 0.5, 0.5, -0.5, -0.5]
    assert out.equals(data)
    first, second = two.everywhere(lambda worker: worker.groups)
    assert len({*first, *second}) == 3


def test_the_callers_filler_and_that_of_micro_batches_have_their_own_group_too(two):
    def groups(worker, data):
        parts = data.micro_batches(8, by="cost")
        worker.seen = [(int(p.batch["uid"][0]), bool(p.row_mask[0])) for p in parts]

    padded, _ = pad_dataproto_to_divisor(tensors(uid=[0, 0, 1], cost=[8, 8, 8]), 2)
    two.rows_balanced.options(together="uid")(groups, padded)
    seen = {pair for each in two.everywhere(lambda worker: worker.seen) for pair in each}
    assert seen == {(0, True), (1, True), (2, False)}


def test_a_column_with_no_value_left_for_filler_is_refused(two):
    with pytest.raises(DataProtoError, match="'uid'.*every value"):
        two.rows.options(pad=True, together="uid")(None, tensors(uid=[True, True, False]))


def test_the_total_of_a_rebuilt_batch_is_the_calls_or_an_error(two):
    method, data = two.rows.options(totals=["n"]), tensors(n=[8, 7, 6])
    with pytest.raises(WorkerError, match="this rank's alone"):
        method(lambda worker, shard: DataProto({"n": shard.batch["n"] + 0}).total("n"), data)
    assert data.total("n") == 21  # The failure has left nothing behind in this thread.

    def of_a_tensordict(worker, td):
        return DataProto(metrics={"total": DataProto.from_tensordict(td).total("n")})

    assert method(of_a_tensordict, data.batch).metrics == {"total": [21, 21]}


def test_a_shard_that_is_kept_for_a_later_call_is_checked_there(two):
    keep = two.rows_padded.options(totals=["n"])
    keep(lambda worker, data: setattr(worker, "kept", data), tensors(n=[8, 7, 6], x=[1, 1, 1]))
    two.everywhere(lambda worker: descend(worker, worker.kept, None, "part"))
    with pytest.raises(WorkerError, match="rank 1.*got filler rows.*row_mask"):
        two.everywhere(lambda worker: descend(worker, vars(worker).pop("kept"), None, None))
