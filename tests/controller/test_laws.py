"""The split never changes the answer."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from controller import WorkerGroup
from dataproto import DataProto, reduce_metrics
from tests.batches import CELLS, assert_rows, kinds_of_column, make
from tests.controller.probe import (
    MODES,
    Probe,
    echo,
    measure,
    method_name,
)
from tests.dataproto.test_container import tensors


def check_a_chain_of_calls(groups, draw):
    ids, kinds = range(draw(st.integers(0, 11))), draw(kinds_of_column)
    data = make(ids, kinds, meta_info={"t": [1]}, metrics={"carried": 7})
    data.batch["cost"] = torch.tensor([i * 7 % 5 for i in ids])
    expected = {"carried": 7}
    for call in range(draw(st.integers(1, 3))):
        pad, balance, borrow, lazy = (draw(st.booleans()) for _ in range(4))
        name = method_name(draw(st.sampled_from(["rows", "mesh"])), pad, balance, borrow=borrow)
        method = getattr(draw(st.sampled_from(groups)), name)
        result = (method.submit if lazy else method)(measure, data, key=call)
        data = result.union(data) if lazy and draw(st.booleans()) else result
        expected[f"{call}/sum"] = sum(ids)
        if ids:
            expected |= {
                f"{call}/mean": np.mean(ids),
                f"{call}/std": np.std(ids),
                f"{call}/max": max(ids),
            }
    data = data if isinstance(data, DataProto) else data.get()
    assert_rows(data, ids, kinds)
    assert data.row_mask.all()
    assert (data.meta_info, data.metrics["carried"]) == ({"t": [1]}, [7])
    assert reduce_metrics(data.metrics) == pytest.approx(expected)


@settings(max_examples=300)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.data())
def test_the_split_never_changes_the_answer(sizes, draws):
    check_a_chain_of_calls([WorkerGroup(Probe, n, backend="local") for n in sizes], draws.draw)


@settings(max_examples=60)
@given(st.data())
def test_nor_does_the_backend(four, two, draws):
    check_a_chain_of_calls([four, two], draws.draw)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [0, 3, 10])
@pytest.mark.parametrize("lazy", [False, True])
def test_all_options_at_once(four, two, mode, rows, lazy):
    data = make(range(rows)).union(tensors(cost=torch.arange(rows) % 3))
    method = getattr(four, method_name(mode, pad=True, balance=True, columns=True))

    def counted(worker, shard):
        return measure(worker, shard, "id")

    out = (
        method.submit(counted, two.rows.submit(echo, data)).get() if lazy else method(counted, data)
    )
    assert_rows(out, range(rows), ["text", "nested"])
    assert {*out.batch.keys(), *out.non_tensor_batch} == {"id", "nested", "text"}
    assert reduce_metrics(out.metrics)["id/sum"] == sum(range(rows))


def test_every_kind_of_column_makes_the_trip(four):
    assert_rows(four.rows(echo, make(range(7))), range(7), CELLS)
