"""One suite for both backends."""

import asyncio
import gc
import os
import pickle
import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from controller import Dispatch, Worker, WorkerError, WorkerGroup, WorkerTimeoutError, register
from dataproto import DataProto, DataProtoError, Metrics, pad_dataproto_to_divisor, reduce_metrics
from tests.batches import CELLS, assert_rows, kinds_of_column, make
from tests.controller.probe import MODES, Probe, echo, method_name, wait_for
from tests.dataproto.test_container import Tokenizer, tensors


@pytest.fixture(scope="module")
def four(backend):
    with WorkerGroup(Probe, 4, backend=backend) as group:
        yield group


@pytest.fixture(scope="module")
def two(backend):
    with WorkerGroup(Probe, 2, backend=backend) as group:
        yield group


@pytest.fixture
def on_ray(backend):
    if backend != "ray":
        pytest.skip("the local backend runs one worker at a time")


def measure(worker, data, key):
    ids, real = data.batch["id"], data.row_mask
    for kind in ("mean", "sum", "std", "max"):
        data.metrics.add(f"{key}/{kind}", ids, mask=real, reduce=kind)
    return data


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


def sizes(worker, data):
    return DataProto(metrics={"rows": len(data)})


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


def test_the_list_modes(two):
    assert two.everywhere(lambda worker: worker.rank_in_init) == [(0, 2), (1, 2)]
    assert two.on_zero(lambda worker, x: (worker.rank, x), [1, 2]) == (0, [1, 2])
    assert (two.all_to_all(["a", "b"]), two.all_to_all("ab")) == (["a", "b"], ["ab", "ab"])
    assert two.by_rank(value=("a", "b")).get() == [(0, "a"), (1, "b")]
    with pytest.raises(DataProtoError, match="list of 2"):
        two.by_rank([1, 2, 3])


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


def test_bfloat16_keeps_its_bits(two):
    column = torch.tensor([1.0, -2.5, 2.0**100], dtype=torch.bfloat16)
    out = two.rows(echo, tensors(x=column)).batch["x"]
    assert out.view(torch.int16).tolist() == column.view(torch.int16).tolist()


def test_meta_info_that_returns_unchanged_is_the_callers_own(four):
    tokenizer = Tokenizer("abcdefgh")
    data = make(range(4), meta_info={"tokenizer": tokenizer, "metrics": {"old": 1}})
    out = four.rows(echo, four.rows.submit(echo, data))
    assert out.meta_info["tokenizer"] is tokenizer
    assert data.union(out).meta_info["metrics"] == {"old": [1]}


def test_meta_info_that_differs_by_rank_points_to_metrics(two):
    with pytest.raises(DataProtoError, match="'time'.*metrics"):
        two.rows(lambda worker, data: DataProto(meta_info={"time": worker.rank}), make(range(2)))


class CountsPickles:
    count = 0

    def __reduce__(self):
        CountsPickles.count += 1
        return int, ()


def test_what_all_shards_share_is_pickled_once_and_not_sent_back(four):
    carried = Metrics({f"key/{n}": [0.5] * 100 for n in range(50)})
    data = make(range(8), meta_info={"big": "x" * 10**6, "v": CountsPickles()}, metrics=carried)
    CountsPickles.count = 0
    future = four.rows.submit(lambda worker, shard, extra: shard, data, CountsPickles())
    assert future.get_metrics() == carried
    assert CountsPickles.count == 2
    (job,) = future._jobs
    assert all(len(pickle.dumps(reply.head)) < 2000 for reply in job.flight.replies.values())


def fail_on(worker, data, *ranks):
    if worker.rank in ranks:
        raise KeyError("lost")
    return data


def test_an_error_has_its_rank_method_traceback_and_cause(four):
    with pytest.raises(WorkerError, match="rank 2") as caught:
        four.rows(fail_on, make(range(4)), 3, 2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.rank, error.ranks, error.method) == (2, [2, 3], "rows")
    assert "in fail_on" in error.remote_traceback
    assert repr(caught.value.__cause__) == "KeyError('lost')"
    assert_rows(four.rows(echo, make(range(4))), range(4))


def test_what_cannot_be_pickled_or_collected_says_so(two):
    with pytest.raises(WorkerError, match="result cannot be pickled"):
        two.everywhere(lambda worker: threading.Lock())
    with pytest.raises(DataProtoError, match="argument of everywhere cannot be pickled"):
        two.everywhere(echo, threading.Lock())
    with pytest.raises(WorkerError, match="returned a dict on rank 0"):
        two.rows(lambda worker, data: {}, make(range(2)))
    with pytest.raises(DataProtoError, match="'text' in columns="):
        two.rows_narrow(echo, tensors(id=[1]))


def test_an_upstream_failure_reaches_the_caller_even_from_a_replica(four, two):
    upstream = four.mesh.submit(fail_on, make(range(4)), 2)
    downstream = two.rows.submit(echo, upstream.select(["id"]))
    for get in (downstream.get, downstream.get_metrics, lambda: four.rows(echo, downstream)):
        with pytest.raises(WorkerError) as caught:
            get()
        assert (caught.value.rank, caught.value.method) == (2, "mesh")
    assert downstream.done()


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


def test_a_setting_edited_after_submit_is_in_no_result(two):
    data = make(range(2), meta_info={"v": [1]})
    rows, each = two.rows.submit(echo, data), two.everywhere.submit(echo, data)
    data.meta_info["v"].append(2)
    for out in (rows.get(), two.rows(echo, rows), *each.get(), *two.everywhere(echo, rows)):
        assert out.meta_info == {"v": [1]}


def test_thousands_of_calls_may_wait_at_once(on_ray, two, tmp_path):
    def add_one(worker, data):
        return tensors(x=data.batch["x"] + 1)

    two.everywhere.submit(lambda worker: wait_for(tmp_path / "go"))
    future = tensors(x=[0, 1])
    for _ in range(2000):
        future = two.rows.submit(add_one, future)
    (tmp_path / "go").touch()
    assert future.get().batch["x"].tolist() == [2000, 2001]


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


def test_a_mesh_may_be_declared_late_and_a_bad_one_raises(backend, two):
    def declare(worker, name, places):
        worker.register_mesh(name, *places[worker.rank])

    def on_mesh(name):
        options = register(Dispatch.mesh(name))(lambda: None)._dataproto_options
        two._methods["on_mesh"] = "", "rows", options
        return two.on_mesh.submit(sizes, make(range(3))).get().metrics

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


class Unbuildable(Worker):
    def __init__(self):
        if self.rank == 1:
            raise ValueError("no weights")


def test_a_constructor_that_raises(backend):
    with pytest.raises(WorkerError, match="rank 1.*no weights") as caught:
        WorkerGroup(Unbuildable, 2, backend=backend)
    assert caught.value.method == "__init__"


def test_workers_have_their_true_environment(on_ray, four, two):
    def environment(worker):
        return [os.environ[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "HOME")]

    assert four.everywhere(environment) == [[r, r, "4", os.environ["HOME"]] for r in "0123"]
    ports = [set(g.everywhere(lambda worker: os.environ["MASTER_PORT"])) for g in (four, two)]
    assert len(ports[0]) == len(ports[1]) == 1 and ports[0] != ports[1]


def test_rays_references_and_handles_pass_through(on_ray, four, two):
    import ray

    def use(worker, top, nested):
        return top, ray.get(nested["ref"]), ray.get(nested["actor"].unregistered.remote())

    assert two.on_zero(use, ray.put(1), {"ref": ray.put(2), "actor": four.workers[3]}) == (1, 2, 3)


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


def test_a_call_that_waits_keeps_its_arguments_and_its_place(on_ray, four, two, tmp_path):
    def slow(worker, data):
        wait_for(tmp_path / "go")
        return data

    def combine(worker, upstream, other, extra):
        worker.calls = ["first"]
        total = upstream.batch["y"] + other.batch["x"] + extra[0] + upstream.meta_info["v"][0]
        return tensors(total=total)

    data, other, extra = make(range(2), meta_info={"v": [1]}), tensors(x=[1, 1]), [1]
    unioned = tensors(y=[1, 1])
    first = two.rows.submit(combine, four.rows.submit(slow, data).union(unioned), other, extra)
    second = two.everywhere.submit(lambda worker: [*worker.calls, "second"])
    other.batch["x"] += 100
    unioned.batch["y"] += 100
    extra[0] = data.meta_info["v"][0] = 100
    (tmp_path / "go").touch()
    assert first.get().batch["total"].tolist() == [4, 4]
    assert second.get() == [["first", "second"]] * 2


def test_an_error_comes_at_once_and_the_group_is_usable_later(on_ray, two, tmp_path):
    def fail_or_wait(worker):
        return wait_for(tmp_path / "go") if worker.rank else 1 / 0

    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        two.everywhere(fail_or_wait)
    (tmp_path / "go").touch()
    assert two.all_to_all([1, 2]) == [1, 2]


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


def test_every_kind_of_column_makes_the_trip(four):
    assert_rows(four.rows(echo, make(range(7))), range(7), CELLS)


def test_the_callers_own_filler_stays_filler_through_futures(four, two):
    padded, _ = pad_dataproto_to_divisor(tensors(x=[10, 0, 2]), 2)
    renamed = two.rows.submit(lambda worker, data: tensors(id=data.batch["x"]), padded)
    joined = renamed.union(padded).union(DataProto(meta_info={"t": 1})).select(["id"])
    out = four.rows_padded.submit(measure, two.mesh.submit(echo, joined), "r").get()
    assert out.row_mask.tolist() == [True, True, True, False]
    assert (reduce_metrics(out.metrics)["r/mean"], out.meta_info) == (4, {"t": 1})


def test_a_result_has_meta_info_as_it_was_sent(two):
    def add_a_key(worker, data):
        return DataProto(meta_info={"errors": [], **data.meta_info})

    data = make(range(2), meta_info={"stop": [], "config": {"t": 1}})
    future = two.rows.submit(add_a_key, data)
    data.meta_info["config"]["t"] = 2
    future.get().meta_info["errors"].append("late")
    assert future.get().meta_info == {"errors": [], "stop": [], "config": {"t": 1}}


def test_a_futures_metrics_count_once_however_often_they_are_read(two):
    future = two.count.submit(make(range(5)))
    assert future.get_metrics().merge(future.get_metrics()) == {"rows": [3, 2]}


def test_a_dispatch_fn_may_call_its_own_group(two):
    assert two.asks_first() == two.asks_first.submit().get() == [10, 11]


def test_a_worker_does_not_inherit_the_callers_torch_modes(two):
    def modes(worker, data):
        return tensors(grad=[torch.is_grad_enabled()], dtype=torch.ones(1, 1) @ torch.ones(1, 1))

    with torch.inference_mode(), torch.autocast("cpu"):
        out = two.rows_borrowed(modes, tensors(x=[1, 2])).batch
    assert out["grad"].all() and out["dtype"].dtype == torch.float32


def test_a_call_leaves_nothing_for_the_garbage_collector(two):
    gc.collect()
    gc.disable()
    try:
        two.rows_narrow(echo, make(range(4)))
        assert not any(type(each).__name__ in ("Call", "Answers") for each in gc.get_objects())
    finally:
        gc.enable()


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
    parts = two.listed_balanced(data)
    assert [part.batch["id"].tolist() for part in parts] == [[0, 1, 2], [3, 4]]
    assert [part.metrics for part in parts] == [{"rank": [0]}, {"rank": [1]}]


def test_a_collect_fn_may_call_its_group_in_a_chain(two):
    asked = two.asks_last.submit(echo, make(range(3)))
    assert_rows(two.rows.submit(echo, asked).get(timeout=20), range(3))


def test_a_failure_that_nobody_reads_is_logged(two, caplog):
    gc.collect()
    caplog.clear()
    read, unread = (two.everywhere.submit(lambda worker: 1 / 0) for _ in range(2))
    with pytest.raises(WorkerError):
        read.get()
    while not unread.done():
        time.sleep(0.01)
    del read, unread
    two.all_to_all(1)
    gc.collect()
    assert ["ZeroDivisionError" in message for message in caplog.messages] == [True]


def test_each_worker_has_its_own_generators_and_grad_mode(two):
    def prepare(worker):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(worker.rank)
        torch.set_grad_enabled(False)

    def draw(worker):
        had_grad = torch.is_grad_enabled()
        torch.set_grad_enabled(True)
        return random.random(), np.random.rand(), torch.rand(()).item(), had_grad

    def expected(rank):
        torchs = torch.rand((), generator=torch.Generator().manual_seed(rank)).item()
        return random.Random(rank).random(), np.random.RandomState(rank).rand(), torchs, False

    ours = torch.get_rng_state()
    two.everywhere(prepare)
    assert torch.is_grad_enabled() and torch.get_rng_state().equal(ours)
    assert two.everywhere(draw) == [expected(0), expected(1)]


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
