import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dataproto import (
    DataProto,
    DataProtoError,
    collate_fn,
    packing,
    pad_dataproto_to_divisor,
    reduce_metrics,
)
from dataproto.packing import ShardCosts
from dataproto.shard import ShardInfo
from tests.dataproto.modes import in_a_mode, modes


def batch(costs, first_id=0):
    ids = torch.arange(len(costs)) + first_id
    return DataProto({"id": ids, "n": torch.tensor(costs, dtype=torch.int64)})


def shards_of(*costs):
    """The shards of a call with `balance="n"` and `totals=["n"]`."""
    shards = [batch(each, 100 * number) for number, each in enumerate(costs)]
    totals, arrays = (
        {"n": sum(map(sum, costs))},
        ShardCosts([np.array(each, np.int64) for each in costs]),
    )
    for number, shard in enumerate(shards):
        shard._shard = ShardInfo(totals, "n", arrays, number)
    return shards


def first_fit_decreasing(costs, budget):
    loads = []
    for cost in sorted(costs, reverse=True):
        place = next((n for n, load in enumerate(loads) if load + cost <= budget), len(loads))
        loads[place : place + 1] = [sum(loads[place : place + 1]) + cost]
    return len(loads)


@given(
    st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=14), min_size=1, max_size=4),
    st.integers(20, 60),
    modes,
)
@in_a_mode
def test_any_split_and_budget_give_the_same_rows_loss_and_metrics(costs, budget):
    everything, loss, results = [n for each in costs for n in each], 0, []
    for shard in shards_of(*costs):
        shard.metrics.add("before", 1, reduce="sum")
        parts = shard.micro_batches(budget, by="n")
        assert len(parts) == max(first_fit_decreasing(each, budget) for each in costs)
        for part in parts:
            n = part.batch["n"]
            assert len(part) and n.sum() <= budget
            loss += int((n * n)[part.row_mask].sum()) / (part.total("n") or 1)
            part.metrics.add("tokens", n, mask=part.row_mask, reduce="sum")
        results.append(parts.join(parts))
        assert results[-1].batch["id"].tolist() == shard.batch["id"].tolist()
        assert results[-1].row_mask.all()
    assert loss == pytest.approx(sum(n * n for n in everything) / (sum(everything) or 1))
    reduced = reduce_metrics(DataProto.concat(results).metrics)
    assert reduced == {"before": len(costs), "tokens": sum(everything)}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rows", [40, 1000])
def test_parts_are_of_near_equal_cost(seed, rows):
    costs = np.random.default_rng(seed).integers(20, 1000, rows).tolist()
    loads = [int(part.batch["n"].sum()) for part in batch(costs).micro_batches(4096, by="n")]
    assert max(loads) <= 4096 and min(loads) >= 0.9 * max(loads)


@pytest.mark.parametrize(
    ("costs", "message"),
    [(([1, 2], [3, 9]), "Row 1 of shard 1 costs 9"), (([1], []), "pad=True"), (([1], [-1]), "neg")],
)
def test_what_one_rank_cannot_do_raises_on_all(costs, message):
    for shard in shards_of(*costs):
        with pytest.raises(DataProtoError, match=message):
            shard.micro_batches(8, by="n")


@pytest.mark.parametrize("budget", [0, float("nan"), "8", None, True])
def test_the_budget_is_a_positive_number(budget):
    with pytest.raises(DataProtoError, match="max_tokens"):
        batch([1]).micro_batches(budget, by="n")


PARTS = [
    lambda data: data[:5],
    lambda data: data.chunk(1)[0],
    lambda data: data[[1, 0]],
    lambda data: data.micro_batches(8, by="n")[0],
    lambda data: next(data.make_iterator(2, 1)),
    lambda data: DataProto.concat(data.chunk(2)),
    lambda data: collate_fn(data),
    lambda data: pad_dataproto_to_divisor(data, 2)[0],
    lambda data: data.reorder([1, 0]) or data,
]


@pytest.mark.parametrize("take", PARTS)
def test_a_part_has_the_calls_total_but_no_micro_batches(take):
    part = take(shards_of([1, 2], [8, 8, 8])[0])
    assert part.total("n") == 27
    with pytest.raises(DataProtoError, match="whole shard"):
        part.micro_batches(8, by="n")


@pytest.mark.parametrize(
    "keep",
    [
        copy.copy,
        copy.deepcopy,
        lambda data: data.select(["id"]),
        lambda data: data.pop(["n"]),
        lambda data: data.to("cpu").rename("id", "row"),
        lambda data: DataProto({"new": torch.ones(2)}).union(data),
    ],
)
def test_a_shard_with_other_columns_is_still_the_shard(keep):
    kept = keep(shards_of([1, 2], [8, 8, 8])[0])
    masks = [part.row_mask.tolist() for part in kept.micro_batches(8, by="n")]
    assert (masks, kept.total("n")) == ([[True], [True], [False]], 27)


def test_a_total_is_the_calls_or_an_error_and_never_leaves_the_process(tmp_path):
    shard = shards_of([1, 2], [8])[0]
    with pytest.raises(DataProtoError, match=r"totals=\['id'\]"):
        shard.total("id")
    with pytest.raises(DataProtoError, match="totals"):
        DataProto.concat([shard, shards_of([5])[0]]).total("n")
    shard.save_to_disk(tmp_path / "batch")
    assert DataProto.load_from_disk(tmp_path / "batch").total("n") == 3
    assert pickle.loads(pickle.dumps(shard)).total("n") == 3
    assert collate_fn(pickle.loads(pickle.dumps(list(shard)))).total("n") == 3


def test_filler_costs_as_much_but_is_in_no_total_and_stays_filler():
    padded, _ = pad_dataproto_to_divisor(batch([5, 2, 1]), 4)
    parts = padded.micro_batches(8, by="n")
    joined = parts.join(DataProto({"twice": part.batch["n"] * 2}) for part in parts)
    assert (padded.total("n"), len(parts)) == (8, 2)
    assert joined.batch["twice"].tolist() == [10, 4, 2, 10]
    assert joined.row_mask.tolist() == [True, True, True, False]


def test_another_column_than_the_balanced_one_is_planned_alone():
    assert len(shards_of([1, 2], [8, 8, 8])[0].micro_batches(8, by="id")) == 1


def test_a_column_that_grew_since_the_plan_is_refused():
    (shard,) = shards_of([4, 4])
    shard.batch["n"] += 1
    with pytest.raises(DataProtoError, match="has changed"):
        shard.micro_batches(8, by="n")


def test_join_takes_tensors_metrics_alone_or_uneven_widths():
    parts = shards_of([3, 1], [8, 8, 8])[0].micro_batches(8, by="n")
    assert parts.join(part.batch["n"] + 1 for part in parts).tolist() == [4, 2]
    assert parts.join(DataProto(metrics={"x": 1}) for _ in parts).metrics == {"x": [1, 1, 1]}
    uneven = [DataProto({"x": torch.ones(1, int(part.batch["n"]))}) for part in parts]
    assert parts.join(uneven, {"x": 0}).batch["x"].tolist() == [[1, 1, 1], [1, 0, 0]]
    for results, message in [
        (parts[:2], "got 2"),
        ([part.repeat(2) for part in parts], "has 1 rows.*has 2"),
        ([parts[0], DataProto(), parts[2]], "has 1 rows.*has 0"),
        ([{}] * 3, "is a dict"),
    ]:
        with pytest.raises(DataProtoError, match=message):
            parts.join(results)


def test_no_rows_make_no_parts():
    empty = batch([])
    empty.metrics.add("x", 1)
    parts = empty.micro_batches(8, by="n")
    assert (len(parts), empty.total("n"), parts.join([]).metrics) == (0, 0, {"x": [1]})


@pytest.mark.parametrize("ranks", [3, 20])
@pytest.mark.parametrize("scale", [1, 0.25])
def test_every_rank_finds_the_count_of_the_neediest(ranks, scale):
    random = np.random.default_rng(0)
    for budget in np.array([50, 51, 70, 100, 200, 400, math.inf] * 3) * scale:
        costs = [random.integers(0, 51, random.integers(20, 30)) * scale for _ in range(ranks)]
        table, counts = ShardCosts(costs), [first_fit_decreasing(own, budget) for own in costs]
        assert {table.most_bins(budget, own) for own in counts} == {max(counts)}


def test_a_rank_among_many_packs_only_its_own_shard(monkeypatch):
    pack, packed = packing.first_fit_decreasing, []
    monkeypatch.setattr(packing, "first_fit_decreasing", lambda *a: packed.append(a) or pack(*a))
    costs = np.random.default_rng(0).integers(1, 100, (300, 20)).tolist()
    parts = shards_of(*costs)[7].micro_batches(150, by="n")
    assert len(parts) == max(first_fit_decreasing(own, 150) for own in costs)
    assert len(packed) == 1


def test_one_long_row_does_not_pad_the_short_ones():
    parts = batch([20] * 150 + [2000] + [20] * 150).micro_batches(4000, by="n", padded=True)
    assert sorted(part.batch["n"].tolist() for part in parts) == [[20] * 150] * 2 + [[2000]]


def fewest_padded(costs, budget):
    """By trying every way to cut the sorted rows."""
    costs, fewest = sorted(costs), [0]
    for stop, widest in enumerate(costs, 1):
        fewest.append(1 + min(fewest[n] for n in range(stop) if (stop - n) * widest <= budget))
    return fewest[-1]


@given(
    st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=14), min_size=1, max_size=4),
    st.integers(20, 60) | st.just(math.inf),
)
def test_padded_parts_fit_and_are_as_few_as_the_neediest_rank_allows(costs, budget):
    count = max(fewest_padded(each, budget) for each in costs)
    for shard in shards_of(*costs):
        parts = shard.micro_batches(budget, by="n", padded=True)
        assert len(parts) == count
        assert all(len(part) * part.batch["n"].max() <= budget for part in parts)
        assert sum(bool(part.row_mask.any()) for part in parts) == min(count, len(shard))
        assert parts.join(parts).equals(shard)


def test_a_row_that_has_grown_past_the_padded_plan_is_refused():
    [shard] = shards_of([5, 1])
    shard.batch["n"] = torch.tensor([6, 1])
    assert len(shard.micro_batches(10, by="n")) == 1
    with pytest.raises(DataProtoError, match="has changed"):
        shard.micro_batches(10, by="n", padded=True)
