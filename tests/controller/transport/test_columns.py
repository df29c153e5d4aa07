"""What a worker may do to the columns that it gets."""

import time

import numpy as np
import psutil
import pytest
import torch

from controller import WorkerError
from dataproto import DataProto, DataProtoError, reduce_metrics
from tests.controller.probe import echo
from tests.dataproto.test_container import tensors


@pytest.mark.parametrize("width", [1, 100_000])
def test_a_worker_may_change_its_input_and_nobody_elses(four, width):
    def increment(worker, data, extra):
        data.batch["t"] += 1
        data.non_tensor_batch["a"] += 1 + extra[0]
        data.non_tensor_batch["o"][0] += 1
        data.meta_info["seen"].append(1)
        extra += 1
        return data

    arrays = {"a": np.zeros((2, width)), "o": list(np.zeros((2, width)))}
    data = DataProto({"t": torch.zeros(2, width)}, arrays, {"seen": []})
    upstream = four.rows.submit(echo, data)
    for given_ in (data, upstream, upstream):
        out = four.mesh(increment, given_, np.zeros(width))
        assert (out.batch["t"] == 1).all() and out.meta_info == {"seen": [1]}
        assert all((np.stack(column) == 1).all() for column in out.non_tensor_batch.values())
    assert not data.batch["t"].any() and data.meta_info == {"seen": []}
    assert not any(np.stack(column).any() for column in data.non_tensor_batch.values())


def test_filler_and_repeated_rows_share_no_object(two):
    def append(worker, data):
        for row in data.non_tensor_batch["o"]:
            row.append(1)
        return data

    out = two.rows_padded(append, DataProto(None, {"o": [[]]}).repeat(3))
    assert out.non_tensor_batch["o"].tolist() == [[1], [1], [1]]


@pytest.mark.parametrize("rows", [2, 40_000])
@pytest.mark.parametrize(
    "write",
    [
        lambda data: data.batch["x"][0].add_(1),
        lambda data: data.batch["j"].values().zero_(),
        lambda data: data.non_tensor_batch["a"].fill(1),
    ],
)
def test_a_write_to_borrowed_memory_raises(two, rows, write):
    ragged = torch.nested.nested_tensor_from_jagged(torch.ones(rows), torch.arange(rows + 1))
    data = DataProto({"x": torch.zeros(rows), "j": ragged}, {"a": np.zeros(rows)})
    with pytest.raises(WorkerError, match="copy=False|read-only"):
        two.rows_borrowed(lambda worker, shard: write(shard), data)
    assert not data.batch["x"].any()


def test_a_future_that_was_written_to_gives_no_wrong_rows(two):
    upstream = two.rows.submit(echo, tensors(x=torch.zeros(2, 100_000)))
    with pytest.raises(WorkerError, match="copy=False"):
        two.rows_borrowed(lambda worker, data: data.batch["x"].add_(1), upstream)
    with pytest.raises(DataProtoError, match="wrote to them"):
        upstream.get()


@pytest.mark.parametrize("size", [2, 100_000])
def test_weights_that_are_borrowed_may_be_read_but_not_written(two, size):
    def total(worker, weights):
        return float(weights["w"].sum() + weights["b"].float().sum())

    def weights(worker):
        return {"w": torch.full((size,), 2.0), "b": torch.ones(size, dtype=torch.bfloat16)}

    future = two.on_zero.submit(weights)
    assert two.everywhere_borrowed(total, future) == [3 * size] * 2
    with pytest.raises(WorkerError, match="copy=False, but changed .*an argument's tensor"):
        two.everywhere_borrowed(lambda worker, weights: weights["w"].add_(1), future)
    for read in (future.get, lambda: two.everywhere(total, future)):
        with pytest.raises(DataProtoError, match="wrote to them"):
            read()


def test_beside_a_borrowed_batch_other_arguments_are_the_workers_own(two):
    def shift(worker, data, offset):
        return tensors(y=data.batch["x"] + offset.add_(1)[0])

    offset = two.on_zero.submit(lambda worker: torch.zeros(100_000))
    assert two.rows_borrowed(shift, tensors(x=[1.0, 2.0]), offset).batch["y"].tolist() == [2, 3]
    assert not offset.get().any()


def test_weights_that_are_passed_on_never_reach_the_driver(on_ray, four, two):
    def sync(megabytes):
        weights = two.on_zero.submit(lambda worker: {"w": torch.ones(megabytes * 250_000)})
        return four.everywhere(lambda worker, state: len(state["w"]), weights), weights

    sync(1)
    before = psutil.Process().memory_info().rss
    lengths, _still_held = sync(200)
    assert lengths == [50_000_000] * 4
    assert psutil.Process().memory_info().rss - before < 16e6


def test_a_balanced_shard_that_is_read_again_is_never_stale(two):
    def doubled(worker, data):
        return tensors(y=2 * data.batch["x"][:, 0])

    for first in (0, 100):  # The same plan each time, on other rows.
        x = torch.arange(first, first + 8.0)[:, None].expand(8, 20_000)
        future = two.rows.submit(echo, tensors(x=x, cost=[9, 8, 7, 6, 1, 1, 1, 1]))
        for _ in range(2):
            found = two.rows_balanced_borrowed(doubled, future).batch["y"]
            assert found.tolist() == [2.0 * n for n in range(first, first + 8)]


def test_bfloat16_keeps_its_bits(two):
    column = torch.tensor([1.0, -2.5, 2.0**100], dtype=torch.bfloat16)
    out = two.rows(echo, tensors(x=column)).batch["x"]
    assert out.view(torch.int16).tolist() == column.view(torch.int16).tolist()


def test_a_write_by_a_rank_that_outlasts_a_failure_spoils_the_future(two):
    def write_late(worker, data):
        time.sleep(1 * worker.rank)
        return data.batch["x"].add_(1) if worker.rank else 1 / 0

    upstream = two.rows.submit(echo, tensors(x=torch.zeros(2, 100_000)))
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        two.rows_borrowed(write_late, upstream)
    two.all_to_all(1)
    with pytest.raises(DataProtoError, match="wrote to them"):
        upstream.get()


def test_rays_references_and_handles_pass_through(on_ray, four, two):
    import ray

    def use(worker, top, nested):
        return top, ray.get(nested["ref"]), ray.get(nested["actor"].unregistered.remote())

    assert two.on_zero(use, ray.put(1), {"ref": ray.put(2), "actor": four.workers[3]}) == (1, 2, 3)


def test_the_rows_of_a_chain_never_pass_through_the_driver(on_ray, four, two):
    def grow(worker, data):
        return data.union(tensors(cost=torch.ones(len(data), 2**20)))

    def total(worker, data):
        data.metrics.add("total", data.pop(["cost"]).batch["cost"][:, ::1024], reduce="sum")
        return data

    def chain(rows):
        big = two.rows_balanced.submit(echo, four.rows.submit(grow, tensors(id=range(rows))))
        return reduce_metrics(four.rows_borrowed(total, big).metrics)["total"], big

    chain(1)
    before = psutil.Process().memory_info().rss
    found, _still_held = chain(64)  # 268 MB
    assert found == 64 * 1024
    assert psutil.Process().memory_info().rss - before < 16e6
