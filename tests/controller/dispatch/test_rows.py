"""The modes that split rows."""

import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from controller import Dispatch, ResultError, WorkerError
from dataproto import DataProto, DataProtoError, pad_dataproto_to_divisor, reduce_metrics
from tests.batches import assert_rows, make
from tests.controller.probe import (
    echo,
    measure,
    sizes,
)
from tests.dataproto.test_container import tensors


def test_shard_sizes(four):
    assert four.rows(sizes, make(range(9))).metrics == {"rows": [3, 2, 2, 2]}
    assert four.rows_padded(sizes, make(range(9))).metrics == {"rows": [3, 3, 3, 3]}
    assert four.rows(sizes, make(range(5), auto_padding=True)).metrics == {"rows": [2, 2, 2, 2]}
    assert four.count(make(range(5))) == [{"rows": 2}, {"rows": 1}, {"rows": 1}, {"rows": 1}]


def test_a_rank_with_no_rows_is_called_and_discarded(four):
    def note(worker, data):
        worker.saw = len(data)
        return DataProto(metrics={"lr": 0.1}) if len(data) else None

    assert four.rows(note, make(range(2))).metrics == {"lr": [0.1, 0.1]}
    assert four.everywhere(lambda worker: worker.saw) == [1, 1, 0, 0]


def test_padding_leaves_no_trace(four, two):
    data = make(range(10))
    out = four.rows_padded.submit(measure, data, "id")
    assert (len(data), len(out.get()), reduce_metrics(out.get_metrics())["id/sum"]) == (10, 10, 45)
    assert (
        reduce_metrics(two.rows_padded(measure, tensors(id=[10, 0, 2]), "r").metrics)["r/mean"] == 4
    )


def test_a_method_may_filter_rows_unless_it_is_padded(four):
    def even(worker, data):
        return data[data.batch["id"] % 2 == 0]

    assert_rows(four.rows(even, make(range(10))), [0, 2, 4, 6, 8])
    assert_rows(four.mesh(echo, four.rows.submit(even, make(range(10)))), [0, 2, 4, 6, 8])
    with pytest.raises(DataProtoError, match="got 3 rows on rank 0 and returned 2"):
        four.rows_padded(even, make(range(10)))


def test_balance_evens_the_sums_and_restores_the_order(two):
    def tenfold(worker, data):
        return DataProto({"x": data.batch["id"] * 10}, metrics={"sum": data.batch["cost"].sum()})

    out = two.rows_balanced(tenfold, tensors(id=[0, 1, 2, 3], cost=[1, 4, 2, 3]))
    assert (out.batch["x"].tolist(), out.metrics) == ([0, 10, 20, 30], {"sum": [5, 5]})


def test_large_balanced_columns_come_back_in_order(four):
    data = tensors(x=torch.arange(41.0)[:, None].expand(41, 40_000), cost=torch.arange(41) % 7)
    assert four.rows_padded_balanced(echo, data).equals(data)


def test_replicas_count_once(four):
    def tokens(worker, data):
        out = DataProto({"rank": torch.full((len(data),), worker.rank)})
        out.metrics.add("tokens", data.batch["tokens"], reduce="sum")
        return out

    out = four.mesh(tokens, data=tensors(tokens=[3, 7]))
    assert out.batch["rank"].tolist() == [3, 1]
    assert (out.metrics.by_rank("tokens"), out.metrics["tokens"]) == ({1: 7, 3: 3}, [7, 3])


def test_a_timer_is_the_slowest_ranks_sum(two):
    def nap(worker, data):
        for _ in range(2):
            with data.metrics.timer("t"):
                time.sleep(0.02 * worker.rank)
        return data

    metrics = two.rows(nap, make(range(2))).metrics
    first, second = sum(metrics["t"][:2]), sum(metrics["t"][2:])
    assert metrics.by_rank("t") == pytest.approx({0: first, 1: second})
    assert reduce_metrics(metrics)["t"] == pytest.approx(max(first, second))


def test_other_arguments_go_to_all_and_batches_line_up(two):
    def add(worker, a, b, temperature):
        return tensors(x=(a.batch["x"] + b.batch["x"]) * temperature)

    out = two.rows(add, tensors(x=[1, 2, 3]), b=tensors(x=[1, 0, 1]), temperature=0.5)
    assert out.batch["x"].tolist() == [1, 1, 2]
    with pytest.raises(DataProtoError, match=r"\[1, 3\] rows"):
        two.rows(add, tensors(x=[1, 2, 3]), tensors(x=[1]), 1)


def test_a_bare_tensordict_is_split_like_a_batch(two):
    out = two.rows(lambda worker, td: td + worker.rank, TensorDict({"x": torch.zeros(3)}, [3]))
    assert isinstance(out, TensorDict) and out["x"].tolist() == [0, 0, 1]


def test_a_mesh_may_be_declared_late_and_a_bad_one_raises(backend, two):
    def declare(worker, name, places):
        worker.register_mesh(name, *places[worker.rank])

    def on_mesh(name):
        method = two.rows.options(dispatch_mode=Dispatch.mesh(name))
        return method.submit(sizes, make(range(3))).get().metrics

    with pytest.raises(DataProtoError, match="not declared on rank 0"):
        on_mesh("late")
    two.everywhere(declare, "late", [(0, False), (0, True)])
    assert on_mesh("late") == {"rows": [3]}
    two.everywhere(declare, "none", [(0, True), (1, False)])
    with pytest.raises(DataProtoError, match="Shard 1 .* by no rank"):
        on_mesh("none")
    two.everywhere(declare, "both", [(0, True), (0, True)])
    with pytest.raises(DataProtoError, match="Shard 0 .* by rank 0, rank 1"):
        on_mesh("both")


@pytest.mark.parametrize("name", ["rows", "rows_padded", "mesh_balanced_borrowed"])
def test_a_large_batch_with_fewer_rows_than_workers(four, name):
    def checked(worker, data):
        worker.saw = len(data)
        return data

    data = tensors(x=torch.rand(1, 2**21), cost=[1])
    assert getattr(four, name)(checked, data).equals(data)
    assert sorted(four.everywhere(lambda worker: worker.saw))[0] == ("padded" in name)


@pytest.mark.parametrize("batch_size", [[], [4, 3]])
def test_a_tensordict_that_cannot_be_split_is_not_sent_whole(two, batch_size):
    with pytest.raises(DataProtoError, match="batch_size"):
        two.rows(echo, TensorDict({"x": torch.ones(4, 3)}, batch_size))


def test_verl_style_metrics_in_a_tensordict_are_a_dict_that_counts_once(two):
    def measure_one(worker, data):
        return data.set_non_tensor("metrics", {"loss": [0.5]})

    out = two.rows(measure_one, TensorDict({"x": torch.ones(4)}, [4]))
    assert out.get_non_tensor("metrics") == {"loss": [0.5, 0.5]}
    assert two.rows(echo, out).get_non_tensor("metrics") == {"loss": [0.5, 0.5]}


def test_a_list_of_balanced_results_is_in_input_order(two):
    data = tensors(id=range(5), cost=[9, 1, 1, 8, 1])
    parts = two.listed_balanced(echo, data)
    assert [part.batch["id"].tolist() for part in parts] == [[0, 1, 2], [3, 4]]
    parts = two.listed_balanced(lambda worker, data: DataProto(metrics={"rank": worker.rank}), data)
    assert [part.metrics for part in parts] == [{"rank": [0]}, {"rank": [1]}]


def test_the_callers_own_filler_stays_filler_through_futures(four, two):
    padded, _ = pad_dataproto_to_divisor(tensors(x=[10, 0, 2]), 2)
    renamed = two.rows.submit(lambda worker, data: tensors(id=data.batch["x"]), padded)
    joined = renamed.union(padded).union(DataProto(meta_info={"t": 1})).select(["id"])
    out = four.rows_padded.submit(measure, two.mesh.submit(echo, joined), "r").get()
    assert out.row_mask.tolist() == [True, True, True, False]
    assert (reduce_metrics(out.metrics)["r/mean"], out.meta_info) == (4, {"t": 1})


@pytest.mark.parametrize("option", [{"pad": True}, {"balance": "cost"}])
def test_a_list_of_results_is_never_paired_with_the_wrong_rows(two, option):
    method = two.listed_balanced.options(**{"balance": None, **option})
    data = tensors(id=range(5), cost=[9, 1, 1, 8, 1])
    with pytest.raises(ResultError, match="a value for each row"):
        method(lambda worker, shard: shard.batch["id"].tolist(), data)
    if "balance" in option:
        with pytest.raises(ResultError, match="both rows and metrics"):
            method(measure, data, "id")
    else:
        parts = method(measure, data, "id")
        assert [(len(p), p.metrics["id/sum"]) for p in parts] == [(3, [3]), (2, [7])]


class OtherBatch:
    def chunk(self, parts):
        raise NotImplementedError


@pytest.mark.parametrize("rows", [OtherBatch(), {"x": torch.ones(4)}, torch.ones(4), ["a", "b"]])
def test_rows_that_are_no_batch_are_not_sent_whole(two, rows):
    with pytest.raises(DataProtoError, match=f"{type(rows).__name__} is no DataProto.*ONE_TO_ALL"):
        two.rows(lambda worker, data: None, rows)


def test_dimension_names_are_kept(two):
    def names(worker, td):
        worker.names = td.names, td["inner"].names, DataProto.from_tensordict(td)[:1].batch.names
        return td

    inner = TensorDict({"y": torch.ones(3, 2)}, [3, 2], names=["row", "turn"])
    given = TensorDict({"x": torch.ones(3), "inner": inner}, [3], names=["row"])
    out = two.rows_padded(names, given)
    assert two.on_zero(lambda worker: worker.names) == (["row"], ["row", "turn"], ["row"])
    assert (out.names, out["inner"].names) == (["row"], ["row", "turn"])
    assert two.custom(echo, DataProto(given)).batch["inner"].names == ["row", "turn"]


def test_a_futures_repeats_have_their_own_lists(two):
    repeated = two.rows.submit(echo, DataProto(None, {"chat": [[], []]})).repeat(2).get()
    repeated.non_tensor_batch["chat"][0].append("answer")
    assert repeated.non_tensor_batch["chat"].tolist() == [["answer"], [], [], []]


@pytest.mark.parametrize("as_tensors", [False, True])
def test_a_tensordict_with_no_batch_dimension_may_return_metrics_alone(two, as_tensors):
    def train(worker, data):
        metrics = {"loss": float(len(data))}
        if as_tensors:
            return TensorDict({"metrics": metrics}, [])
        return TensorDict({}, []).set_non_tensor("metrics", metrics)

    out = two.rows(train, TensorDict({"x": torch.ones(3)}, [3]))
    assert out.get_non_tensor("metrics") == {"loss": [2, 1]}


@settings(max_examples=40)
@given(st.lists(st.integers(0, 4), max_size=12), st.data())
def test_a_group_stays_together_and_totals_are_the_whole_calls(four, two, uids, draws):
    def centred(worker, data):
        uid, x = np.asarray(data.non_tensor_batch["uid"]), data.batch["x"] * data.row_mask
        sums = [int(x[torch.from_numpy(uid == each)].sum()) for each in uid]
        return DataProto(None, {"sum": sums, "total": [data.total("x")] * len(data)})

    pad, balance, lazy = (draws.draw(st.booleans()) for _ in range(3))
    data = DataProto({"x": torch.arange(len(uids))}, {"uid": [f"p{uid}" for uid in uids]})
    method = getattr(
        draws.draw(st.sampled_from([four, two])), draws.draw(st.sampled_from(["rows", "mesh"]))
    )
    method = method.options(together="uid", totals=["x"], pad=pad, balance="x" if balance else None)
    out = method(centred, two.rows.submit(echo, data) if lazy else data).non_tensor_batch
    sums = [sum(row for row, other in enumerate(uids) if other == uid) for uid in uids]
    assert out["sum"].tolist() == sums
    assert out["total"].tolist() == [sum(range(len(uids)))] * len(uids)


def test_a_total_leaves_out_the_callers_filler_and_reaches_no_result(two):
    def total(worker, data):
        data.metrics.add("total", data[data.row_mask].total("x"))
        return data

    padded, _ = pad_dataproto_to_divisor(tensors(x=[10, 0, 2], y=[1, 1, 1]), 2)
    out = two.rows.options(totals=["x"], columns=["y"])(total, padded)
    assert out.metrics == {"total": [12, 12]} and out.total("y") == 3
    with pytest.raises(WorkerError, match=r"totals=\['x'\]"):
        two.rows(total, padded)


def test_a_column_that_nobody_summed_is_summed_by_the_workers(four, two, request):
    key = request.node.name  # No method has named it yet.
    stored = two.rows.submit(echo, DataProto({key: torch.arange(4.0)[:, None].repeat(1, 20_000)}))
    stored.get_metrics()
    method = four.rows.options(balance=key, totals=[key])
    assert (
        method(lambda w, data: tensors(t=[data.total(key)]), stored).batch["t"].tolist()
        == [12e4] * 4
    )


@pytest.mark.parametrize("budget", [9, 14, 100])
def test_every_rank_gets_as_many_micro_batches(four, budget):
    def run(worker, data):
        parts = data.micro_batches(budget, by="cost")
        out = parts.join([part.select(["id"]) for part in parts])
        out.metrics.add("parts", len(parts))
        for part in parts:
            out.metrics.add("tokens", part.batch["cost"], mask=part.row_mask, reduce="sum")
        return out

    costs = [9, 1, 1, 8, 1, 7, 7, 2, 3, 9]
    out = four.rows_padded_balanced(run, tensors(id=range(10), cost=costs))
    assert out.batch["id"].tolist() == list(range(10)) and len(set(out.metrics["parts"])) == 1
    assert reduce_metrics(out.metrics)["tokens"] == sum(costs)
