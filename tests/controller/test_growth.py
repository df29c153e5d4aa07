"""Work stays in proportion to the job. It is counted, and never timed."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch

from controller import DataProtoFuture, WorkerError, WorkerGroup
from controller.dispatch.shards import into_shards
from controller.transport import reads
from controller.transport.batch import StoredBatch
from controller.transport.store import ProcessStore
from dataproto import DataProto, DataProtoError, reduce_metrics, transit
from tests.controller.probe import Probe, echo, wait_for
from tests.dataproto.test_container import tensors
from tests.dataproto.test_growth import lines_run


def lengths(rows):
    return np.ceil(np.random.default_rng(0).lognormal(6, 1, rows))


def recorded(monkeypatch, owner, name):
    """The arguments of each call of a function from now on."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


def bytes_kept(job, *args):
    """By what `job` returns."""
    tracemalloc.start()
    try:
        _result = job(*args)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_balanced_call_makes_about_as_many_cuts_as_there_are_ranks(monkeypatch):
    ranks, store = 256, ProcessStore()
    cuts, parts = recorded(monkeypatch, store, "derive"), {}
    for rank, ids in enumerate(torch.arange(ranks * 256, dtype=torch.int32).chunk(ranks)):
        parts[rank] = StoredBatch.of(tensors(id=ids[:, None].repeat(1, 64))).snapshot(store)
        next(parts[rank].blocks()).stored.node = f"node {rank // 8}"
    whole, moved = StoredBatch.concat(parts, {}), 0
    for rank, shard in enumerate(into_shards(whole.length, ranks, costs=lengths(whole.length))[0]):
        planner = reads.ReadPlanner(store, {f"node {rank // 8}"})
        read = planner.read(*whole.take(shard.rows).locations)
        found = reads.gathered(read, [each.handle for each in planner.objects])
        ids = transit.decode(found)["id",][:, 0]
        assert ids.tolist() == shard.rows.tolist()
        moved += int((ids // 256 != rank).sum())
    assert 0 < moved < 0.02 * whole.length
    assert 0 < len(cuts) < 1.5 * ranks


def test_chained_balanced_calls_read_a_few_blocks_a_rank(monkeypatch):
    ranks, data = 40, tensors(id=range(40 * 256), cost=lengths(40 * 256))
    with WorkerGroup(Probe, ranks, backend="local") as group:
        future = group.rows.submit(echo, data)
        opened = recorded(monkeypatch, reads, "open_block")
        for most in (2.5, 1):  # The second call finds its rows where the first left them.
            opened.clear()
            future = group.rows_balanced.submit(echo, future)
            assert ranks <= len(opened) <= most * ranks
        assert future.get().equals(data)


def test_ten_times_the_chunks_take_ten_times_the_work(probes):
    future = probes("local", 2).rows.submit(echo, tensors(id=range(1000)))
    future.get()

    def last_row_of_chunks(count):
        return int(future[:count].chunk(count)[-1].get().batch["id"]) + 1

    assert lines_run(last_row_of_chunks, 1000) < 11 * lines_run(last_row_of_chunks, 100)


def test_a_queue_pads_each_row_of_a_future_once(probes, monkeypatch):
    group = probes("local", 2)
    narrow = torch.arange(40.0)[:, None].repeat(1, 1000)
    parts = [group.rows.submit(echo, tensors(x=x)) for x in (narrow, torch.ones(2, 1001))]
    padded = DataProtoFuture.concat(parts, {"x": -1})
    conversions = recorded(monkeypatch, transit, "converted")
    found = group.queued(echo, padded).batch["x"]
    assert found[:, [0, -1]].tolist() == [[row, -1] for row in range(40)] + [[1, 1]] * 2
    assert sum(shape[0] for _, (_, _, shape, _), *_ in conversions) == 40


def folded(parts):
    """Every link of the chain, so that whatever one of them copies is kept and can be counted."""
    links = [parts[0]]
    for part in parts[1:]:
        links.append(DataProtoFuture.concat([links[-1], part]))
    return links


@pytest.mark.parametrize("metrics", [None, {"n": 1}], ids=["rows", "metrics"])
def test_a_chain_of_concats_does_not_copy_what_it_has_at_each_link(metrics):
    def read(count):
        links = folded(parts[:count])
        out = links[-1].get()
        assert out.batch["id"].tolist() == list(range(count))
        assert out.metrics == ({"n": [1] * count} if metrics else {})
        return links

    batches = [DataProto({"id": torch.tensor([n])}, metrics=metrics) for n in range(1000)]
    parts = [DataProtoFuture.concat([batch]) for batch in batches]
    DataProtoFuture.concat(parts).get()
    assert bytes_kept(read, 1000) < 13 * bytes_kept(read, 100)


def test_chains_and_chunks_do_not_list_the_running_calls_at_each_link(on_ray, two, tmp_path):
    def fold_and_chunk(count):
        return len(folded(parts[:count])[-1].chunk(count))

    two.everywhere.submit(lambda worker, path: wait_for(path), tmp_path / "go")
    try:
        parts = [two.rows.submit(echo, tensors(id=[n])) for n in range(200)]
        assert lines_run(fold_and_chunk, 200) < 11 * lines_run(fold_and_chunk, 20)
        last = folded(parts)[-1].chunk(2)[1]
        assert not last.done()
    finally:
        (tmp_path / "go").touch()
    assert last.get().batch["id"].tolist() == list(range(100, 200))


def with_column(worker, data, name):
    return data.union(tensors(**{name: data.batch["x"] + 1}))


def copies_of_x(future):
    return sum(("x",) in each.columns for each in future._result().locations)


@pytest.mark.parametrize("reader", ["the driver", "a call"])
def test_a_union_keeps_one_of_the_copies_that_have_been_compared(two, reader):
    future = two.rows.submit(echo, tensors(x=[1, 2, 3]))
    for step in range(20):
        future = future.union(two.rows.submit(with_column, future, f"c{step}"))
        if reader == "the driver":
            future.get()
    assert copies_of_x(future) == 2  # The newest has yet to be compared with the first.
    columns = {key: column.tolist() for key, column in future.get().batch.items()}
    assert columns == {"x": [1, 2, 3]} | {f"c{step}": [2, 3, 4] for step in range(20)}
    assert copies_of_x(future.union(DataProto())) == 1


def test_a_copy_is_dropped_only_for_the_one_that_it_was_compared_with(two):
    first, same, other = (two.rows.submit(echo, tensors(x=[1, n], y=[0, 0])) for n in (2, 2, 3))
    first.union(same).get()
    unequal = first.union(same).union(other)
    for passes in (unequal[:1], unequal.select(["y"])):
        passes.get()
        two.rows(echo, passes)
    two.rows.options(columns=["y"])(echo, unequal)
    for future in (unequal, unequal.union(first), other.union(same)):
        with pytest.raises(WorkerError, match="Cannot union: column 'x'"):
            two.rows(echo, future)
        with pytest.raises(DataProtoError, match="Cannot union: column 'x'"):
            future.union(DataProto()).get()


def test_a_replay_buffer_without_metrics_stays_the_same_size(probes):
    def rollout(worker, data):
        data.metrics.add("reward", data.batch["id"], reduce="sum")
        return data

    def replay(steps):
        buffer = DataProto()
        for step in range(steps):
            new = probes("local", 2).rows.submit(rollout, tensors(id=[2 * step, 2 * step + 1]))
            buffer = DataProtoFuture.concat([buffer, new.without_metrics()])[-8:]
        assert reduce_metrics(new.get_metrics()) == {"reward": 4 * steps - 3}
        assert buffer.get().equals(tensors(id=range(2 * steps - 8, 2 * steps)))
        return buffer

    replay(10)
    assert bytes_kept(replay, 60) < 1.5 * bytes_kept(replay, 10)
