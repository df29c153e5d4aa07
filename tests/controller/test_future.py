"""Futures: their operations, and waiting for them."""

import asyncio

import pytest
import torch

from controller import WorkerTimeoutError
from dataproto import DataProto, DataProtoError
from tests.batches import assert_rows, make
from tests.controller.probe import (
    echo,
    wait_for,
)
from tests.dataproto.test_container import tensors


def test_futures_select_and_union(four, two):
    data = make(range(5), metrics={"m": 1})
    doubled = two.rows.submit(
        lambda w, d: DataProto({"x": d.batch["id"] * 2}, metrics={"m": 2}), data
    )
    joined = (
        four.rows.submit(echo, data).select(["id"], []).union(doubled).union(tensors(y=range(5)))
    )
    for out in (
        joined.get(),
        four.rows(echo, joined),
        two.lazily(joined),
        two.on_zero(echo, joined),
    ):
        assert set(out.batch.keys()) == {"id", "x", "y"} and not out.non_tensor_batch
        assert (out.batch["x"].tolist(), out.metrics) == ([0, 2, 4, 6, 8], {"m": [1, 2, 2]})
    for other in (tensors(x=[1] * 5), tensors(z=[1])):
        with pytest.raises(DataProtoError, match="Cannot union"):
            doubled.union(other).get()


def test_a_future_keeps_a_batch_as_it_was_when_it_was_unioned(four, two):
    extra = DataProto({"y": torch.arange(3)}, {"text": [["a"], ["b"], ["c"]]}, {"v": [1]})
    joined = four.rows.submit(echo, tensors(id=range(3))).union(extra)
    extra.batch["y"] += 100
    extra.non_tensor_batch["text"][0].append("z")
    extra.meta_info["v"].append(2)
    for out in (joined.get(), two.rows(echo, joined), two.lazily(joined)):
        assert (out.batch["y"].tolist(), out.meta_info) == ([0, 1, 2], {"v": [1]})
        assert out.non_tensor_batch["text"].tolist() == [["a"], ["b"], ["c"]]


def test_a_chain_of_unions_may_be_longer_than_the_stack(two):
    future = two.rows.submit(echo, tensors(id=range(3)))
    for _ in range(1500):
        future = future.union(DataProto(metrics={"n": 1}))
    assert two.rows(echo, future).metrics == {"n": [1] * 1500}


def test_futures_of_every_mode_feed_other_calls(four, two):
    ranks = two.everywhere.submit(lambda worker: worker.rank * 10)
    assert two.by_rank(ranks).get() == [(0, 0), (1, 10)]
    made = two.on_zero.submit(lambda worker: make(range(3)))
    assert four.count.submit(made).get_metrics() == {"rows": [1, 1, 1]}
    assert four.everywhere(lambda worker, data: len(data), made) == [3] * 4

    async def awaited():
        return await four.rows.submit(echo, made)

    assert_rows(asyncio.run(awaited()), range(3))


def test_a_futures_metrics_count_once_however_often_they_are_read(two):
    future = two.count.submit(make(range(5)))
    assert future.get_metrics().merge(future.get_metrics()) == {"rows": [3, 2]}


def test_a_rank_finishes_metrics_included_while_another_is_blocked(on_ray, two, tmp_path):
    def work(worker, data):
        if worker.rank == 1:
            wait_for(tmp_path / "go")
        data.metrics.add("rank", worker.rank)
        return data

    future = two.rows.submit(work, make(range(2)))
    assert two.on_zero(lambda worker: "rank 0 has moved on") == "rank 0 has moved on"
    with pytest.raises(WorkerTimeoutError) as caught:
        future.get(timeout=0.3)
    assert caught.value.ranks == [1] and not future.done()
    (tmp_path / "go").touch()
    assert future.get_metrics() == {"rank": [0, 1]}
