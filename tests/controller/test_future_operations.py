"""Any chain of operations on a future equals the same chain on its batch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from controller import DataProtoFuture, WorkerError
from dataproto import DataProto, DataProtoError, pad_dataproto_to_divisor, reduce_metrics
from tests.batches import assert_rows, kinds_of_column, make, rows_of
from tests.controller.probe import echo, method_name
from tests.dataproto.test_container import tensors


def through(draw, groups, value):
    """The future of the same rows, back from some group by some dispatch."""
    name = method_name(
        draw(st.sampled_from(["rows", "mesh"])), *draw(st.tuples(*[st.booleans()] * 2))
    )
    group = draw(st.sampled_from(groups))
    method = group.queued.options(rows=3) if draw(st.integers(0, 3)) == 0 else getattr(group, name)
    return method.options(copy=draw(st.booleans())).submit(echo, value)


def step(draw, groups, future, batch, ids):
    """One random operation on a future, on its batch, and on a plain list of its ids."""
    count = len(ids)
    match draw(st.integers(0, 8)):
        case 0:
            cut = draw(st.slices(count))
            return future[cut], batch[cut], ids[cut]
        case 1 if ids:
            rows = draw(st.lists(st.integers(-count, count - 1), max_size=9))
            index = draw(st.sampled_from([list, np.array, torch.tensor]))(rows) if rows else []
            return future[index], batch[index], [ids[row] for row in rows]
        case 2:
            mask = np.array([draw(st.booleans()) for _ in ids], bool)
            return future[mask], batch[mask], [i for i, kept in zip(ids, mask) if kept]
        case 3:
            times, interleave = draw(st.integers(0, 3)), draw(st.booleans())
            expected = [i for i in ids for _ in range(times)] if interleave else ids * times
            return future.repeat(times, interleave), batch.repeat(times, interleave), expected
        case 4:
            parts = draw(st.integers(1, 4))
            order = draw(st.permutations(range(parts)))
            futures, batches = future.chunk(parts), batch.chunk(parts)
            split = np.array_split(np.array(ids, int), parts)
            return (
                DataProtoFuture.concat([futures[n] for n in order]),
                DataProto.concat([batches[n] for n in order]),
                [i for n in order for i in split[n].tolist()],
            )
        case 5:
            return DataProtoFuture.concat([batch, future]), DataProto.concat([batch] * 2), ids * 2
        case 6:
            some = draw(st.sets(st.sampled_from(sorted(batch.batch.keys()))))
            other = through(draw, groups, future.select(["cost", *some]))
            return other.union(future), batch.select(["cost", *some]).union(batch), ids
        case 7:
            return future.select([], []).union(batch), batch.select([], []).union(batch), ids
    return through(draw, groups, future), batch, ids


@settings(max_examples=120)
@given(st.integers(0, 9), kinds_of_column, st.data())
def test_any_chain_equals_the_same_chain_on_the_batch(four, two, rows, kinds, draws):
    draw, ids = draws.draw, list(range(rows))
    batch = make(ids, kinds, meta_info={"t": [1]}, metrics={"m": 3})
    batch.batch["cost"] = torch.tensor([i % 3 for i in ids], dtype=torch.int64)
    if draw(st.booleans()):  # so that the rows lie in the store, and are not sent inline
        batch.batch["large"] = torch.tensor(ids, dtype=torch.int64)[:, None].repeat(1, 9000)
    future = through(draw, [four, two], batch)
    for _ in range(draw(st.integers(1, 4))):
        future, batch, ids = step(draw, [four, two], future, batch, ids)
    for out in (future.get(), two.rows(echo, future)):
        assert_rows(out, ids, kinds)
        assert out.equals(batch)


def widths(worker, data):
    width = int(data.batch["id"].max()) + 1
    return tensors(id=data.batch["id"], x=torch.ones(len(data), width, dtype=torch.int64))


def test_padding_is_that_of_the_whole_join_for_any_rows_that_are_read(four, two):
    padded = two.queued.options(pad_values={"x": 7}).submit(widths, tensors(id=[0, 1]))
    wider = DataProtoFuture.concat([padded, tensors(id=[2], x=[[1, 1, 1]])], {"x": 9})
    expected = [[1, 7, 9], [1, 1, 9], [1, 1, 1]]
    assert wider.get().batch["x"].tolist() == expected
    assert wider[:1].get().batch["x"].tolist() == expected[:1]
    assert four.rows(echo, wider).batch["x"].tolist() == expected
    total = two.rows.options(totals=["x"])(lambda w, d: tensors(t=[d.total("x")]), wider)
    assert total.batch["t"].tolist() == [31, 31]


def test_parts_that_cannot_be_joined_raise_before_any_worker_reads_them(two):
    uneven = two.rows.submit(widths, tensors(id=[0, 1]))
    for read in (uneven.get_metrics, lambda: two.rows(echo, uneven)):
        with pytest.raises(DataProtoError, match="part 0 is 1 wide.*method with pad_values"):
            read()


def test_filler_stays_filler_through_row_operations(two):
    padded, _ = pad_dataproto_to_divisor(tensors(x=[5, 6, 7]), 2)
    future = DataProtoFuture.concat([two.rows.submit(echo, padded)[::-1], tensors(x=[8])])
    assert future.repeat(2, False).get().row_mask.tolist() == [False, True, True, True, True] * 2


def test_without_metrics_drops_both_kinds_of_metrics_and_nothing_else(two):
    padded, _ = pad_dataproto_to_divisor(tensors(x=[5, 6, 7]), 2)
    padded.meta_info |= {"t": [1], "metrics": {"old": 2}}
    padded.metrics.add("new", 3)
    future = two.rows.submit(echo, padded)
    for out in (future.without_metrics().get(), two.rows(echo, future.without_metrics())):
        assert (out.metrics, out.meta_info) == ({}, {"t": [1]})
        assert out.batch["x"][out.row_mask].tolist() == [5, 6, 7]
    whole = future.get()
    assert (whole.metrics, whole.meta_info["metrics"]) == ({"new": [3]}, {"old": [2]})


def test_an_index_is_taken_as_it_was_and_a_bad_one_raises(two):
    future, index = two.rows.submit(echo, make(range(3))), [2, 0]
    chosen = future[index]
    index[0] = 1
    assert_rows(chosen.get(), [2, 0])
    with pytest.raises(IndexError, match="no row 3"):
        future[[3]].get()
    for misuse in (lambda: future[0], lambda: future["id"], lambda: future.chunk(0)):
        with pytest.raises(DataProtoError):
            misuse()
    with pytest.raises(DataProtoError, match="future of a batch, not of a list"):
        two.everywhere.submit(lambda worker: 1)[:1].get()


def test_objects_beyond_one_bundle_and_unusual_columns(four, two):
    rows = 150
    arrays = {
        "objects": [{"n": n} for n in range(rows)],
        "grid": np.arange(rows * 2).astype(object).reshape(rows, 2),
        "masked": np.ma.masked_less(np.arange(rows), 70),
        "records": np.array([(n, n / 2) for n in range(rows)], "i4,f8"),
    }
    nested = TensorDict({"deep": torch.arange(rows * 3).view(rows, 3)}, [rows, 3])
    strided = torch.nested.nested_tensor([torch.ones(n % 3, 2) for n in range(rows)])
    batch = DataProto({"nested": nested, "strided": strided}, arrays)
    index = [149, 0, 64, 63, 128, 64]
    out = four.rows(echo, two.on_zero.submit(echo, batch)[index])
    assert out.equals(batch[index]) and out.batch["nested"].batch_size == (6, 3)
    assert out.non_tensor_batch["masked"].tolist() == [149, None, None, None, 128, None]
    assert two.rows(echo, batch[:0]).equals(batch[:0])


def test_a_column_in_two_places_is_compared_wherever_it_is_read(two):
    both = two.rows.submit(echo, tensors(x=[1, 2])).union(tensors(x=[1, 3]))
    with pytest.raises(WorkerError, match="Cannot union: column 'x'"):
        two.rows(echo, DataProtoFuture.concat([both, tensors(x=[4])]))


def blocks_of(future):
    return [weakref.ref(block) for block in future._result().blocks()]


def test_a_future_keeps_alive_only_the_blocks_that_it_can_return(two):
    def renew(worker, data):
        return tensors(x=data.batch["x"] + 1)

    future, seen = two.rows.submit(echo, tensors(id=[0, 1], x=torch.zeros(2, 50_000))), []
    for _ in range(50):
        future = future.select(["id"]).union(two.rows.submit(renew, future.select(["x"])))
        seen += blocks_of(future)
    two.all_to_all(None)  # By now the scheduler has let go of the last call.
    gc.collect()
    assert len({block() for block in seen} - {None}) == 4  # the ids' and the last x's, of each rank
    last_row = future[1:]
    del future
    assert len({block() for block in seen} - {None}) == 2
    assert last_row.get().batch["x"].unique().tolist() == [50]


def test_metrics_gathered_through_many_calls_travel_in_few_layers(probes):
    def measure(worker, data):
        data.metrics.add("calls", 1, reduce="sum")
        return data

    group, data = probes("local", 2), tensors(x=[0, 1])
    for _ in range(300):
        data = group.rows(measure, data)
    assert reduce_metrics(data.metrics) == {"calls": 600}
    assert len(data.metrics._layers) <= 40


class TestJoinsDoNotDependOnHowRowsFell:
    @pytest.fixture(params=["get", "a worker", "a part"])
    def results(self, request, two, four):
        def results(function, ids, group=two):
            future = group.rows.submit(
                lambda w, data: function(data.batch["id"].tolist()), tensors(id=ids)
            )
            if request.param == "a part":
                return DataProto.concat(part.get() for part in future.chunk(3))
            return future.get() if request.param == "get" else four.rows(echo, future)

        return results

    def test_jagged_rows_that_are_equally_long_on_a_rank(self, results, two, four):
        def positions(ids):
            rows = [torch.full((3, n), n) for n in ids or [1]]  # A rank with no rows is ignored.
            return DataProto({"p": torch.nested.as_nested_tensor(rows, layout=torch.jagged)})

        for group in (two, four):
            column = results(positions, [5, 6, 7], group).batch["p"]
            assert [row.tolist() for row in column.unbind()] == [[[n] * n] * 3 for n in (5, 6, 7)]

    def test_a_rank_that_filters_out_all_its_rows(self, results):
        out = results(lambda ids: tensors(x=torch.tensor([[i] for i in ids if i > 1])), range(4))
        assert out.batch["x"].tolist() == [[2], [3]] and out.batch["x"].dtype == torch.int64

    def test_numpy_columns_whose_inferred_type_differs(self, results):
        def scores(ids):
            return DataProto(None, {"r": np.array([[0, 0, 1.0, 0.0][i] for i in ids])})

        column = results(scores, range(4)).non_tensor_batch["r"]
        assert column.tolist() == [0, 0, 1, 0] and column.dtype == np.float64

    def test_tensors_stay_strict(self, results):
        with pytest.raises(DataProtoError, match="Convert them to one type"):
            results(lambda ids: tensors(x=[[0, 0, 1.0, 0.0][i] for i in ids]), range(4))


def test_jagged_rows_whose_axis_was_set_afterwards_reach_their_ranks(two):
    rows = [torch.arange(3 * n).view(3, n) for n in (2, 4, 5)]
    column = torch.nested.nested_tensor_from_jagged(torch.cat(rows, 1), torch.tensor([0, 2, 6, 11]))
    column._ragged_idx = 2

    def as_lists(worker, data):
        return DataProto(None, {"rows": [row.tolist() for row in data.batch["p"].unbind()]})

    found = two.rows(as_lists, DataProto({"p": column})).non_tensor_batch["rows"]
    assert rows_of(found) == [row.tolist() for row in rows]
