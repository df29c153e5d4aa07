"""What a method records on its input comes back, once."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from controller import Dispatch, Worker, WorkerError, WorkerGroup, register
from dataproto import DataProto, Metrics, append_to_dict, collate_fn, reduce_metrics
from tests.controller.probe import echo
from tests.dataproto.test_container import tensors


def rows(count=5, **fields):
    ids = torch.arange(count)
    return DataProto({"id": ids + 1, "cost": ids * 3 % 5 + 1}, **fields)


# Each gives batches that have every row of the input once between them.
PARTS = {
    "itself": lambda data: [data],
    "chunks": lambda data: data.chunk(3),
    "selection": lambda data: [data.select(["id"])],
    "popped": lambda data: [data.select().pop(["id"])],
    "repeat": lambda data: [data.repeat(2)[::2]],
    "reversed": lambda data: [data[::-1]],
    "groups": lambda data: list(data.group_by("cost").values()),
    "mini-batches": lambda data: data.make_iterator(2, 1, 0, {"shuffle": True}),
    "micro-batches": lambda data: data.micro_batches(6, by="cost"),
    "rejoined": lambda data: [DataProto.concat(data.chunk(2))],
    "collated": lambda data: [collate_fn(data)] if len(data) else [],
    "through a TensorDict": lambda data: [DataProto.from_tensordict(data.to_tensordict())],
    "union": lambda data: [DataProto().union(data)],
}
RESULTS = {
    "input": lambda data, parts: data,
    "new": lambda data, parts: DataProto({"y": data.batch["id"] * 2}),
    "no rows": lambda data, parts: DataProto(),
    "the parts' metrics": lambda data, parts: DataProto(metrics=[p.metrics for p in parts]),
}
WAYS = {
    "add": lambda part: part.metrics.add("id", part.batch["id"], reduce="sum"),
    "merge": lambda part: part.metrics.merge({"id": part.batch["id"]}),
    "append": lambda part: part.metrics.setdefault("id", []).extend(part.batch["id"].tolist()),
    "verl": lambda part: append_to_dict(
        part.meta_info.setdefault("metrics", {}), {"id": part.batch["id"].tolist()}
    ),
}


@settings(max_examples=150)
@given(st.integers(1, 9), *(st.sampled_from(list(x)) for x in (PARTS, RESULTS, WAYS)), st.data())
def test_what_is_recorded_on_any_part_comes_back_once(four, two, count, cut, result, way, draws):
    def method(worker, data):
        parts = list(PARTS[cut](data))
        for part in parts:
            WAYS[way](part)
            part.row_mask  # noqa: B018 (A method that gets a filler micro-batch must read it.)
        return RESULTS[result](data, parts)

    pad, balance = draws.draw(st.booleans()), draws.draw(st.booleans())
    options = {"pad": pad or balance, "balance": "cost" if balance else None}
    group = draws.draw(st.sampled_from([four, two]))
    out = group.rows.options(**options)(method, rows(count, metrics={"earlier": 7}))
    metrics = out.meta_info["metrics"] if way == "verl" else out.metrics
    assert sum(metrics["id"]) == count * (count + 1) // 2
    assert out.metrics.get("earlier", [7]) == [7]


def test_a_new_batch_gets_what_was_recorded_and_not_what_came_with_the_input(two):
    def method(worker, data):
        with data.metrics.timer("time"):
            for part in data.split(1) * 20:  # Enough to make the layers be compacted.
                data.metrics.add("n", 1, reduce="sum")
                data.metrics.merge(part.metrics).copy()
            del data.metrics["dropped"]
            return tensors(y=[0] * len(data))

    out = two.rows(method, rows(metrics={"earlier": 1, "dropped": 2}))
    assert set(out.metrics) == {"n", "time"} and reduce_metrics(out.metrics)["n"] == 100
    assert list(out.metrics.by_rank("time")) == [0, 1]


def test_rows_and_threads_record_too(two):
    def method(worker, data):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda row: row.metrics.add("id", row.batch["id"]), data))
        return DataProto()

    assert sorted(two.rows_padded(method, rows()).metrics["id"]) == [1, 2, 3, 4, 5]


def popped_from_the_input(data):
    data.pop_metrics()
    return DataProto()


def popped_from_the_result(data):
    out = data.select()
    out.pop_metrics()
    return out[:]


def popped_from_another_part(data):
    data[:1].pop_metrics()
    return DataProto()


def replaced(data):
    out = data.select()
    out.metrics["x"] = 5
    return out


def renamed(data):
    return DataProto(metrics=Metrics().merge(data.metrics, prefix="actor/"))


def assigned(data):
    data.metrics = {"y": 3}
    return DataProto()


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (popped_from_the_input, {}),
        (popped_from_the_result, {}),
        (popped_from_another_part, {"x": [1, 1]}),
        (replaced, {"x": [5, 5]}),
        (renamed, {"actor/x": [1, 1]}),
        (assigned, {"y": [3, 3]}),
    ],
)
def test_entries_that_are_taken_away_stay_away(two, finish, expected):
    def method(worker, data):
        data.metrics.add("x", 1)
        return finish(data)

    assert two.rows(method, rows()).metrics == expected


def test_the_last_is_the_last_recorded_on_whichever_part(two):
    def method(worker, data):
        for number, batch in enumerate([data, data[:1], data]):
            batch.metrics.add("lr", number, reduce="last")
        return data

    assert reduce_metrics(two.rows(method, rows()).metrics) == {"lr": 2}


def test_a_workers_own_metrics_and_batches_stay_its_own(two):
    def method(worker, data):
        own = vars(worker).setdefault("own", (Metrics(), DataProto()))
        for metrics in (own[0], data.metrics.copy(), DataProto().metrics):
            metrics.add("own", 1)
        data.metrics.add("x", 1)
        return own[1]

    assert [two.rows(method, rows()).metrics for _ in range(2)] == [{"x": [1, 1]}] * 2
    assert two.everywhere(lambda worker: len(vars(worker).pop("own")[1].metrics)) == [0, 0]


@pytest.mark.parametrize("fails", [False, True])
def test_a_batch_that_is_kept_records_for_no_later_call_and_holds_no_parts(two, fails):
    def keep(worker, data):
        worker.kept, part = data, data[:1]
        part.metrics.add("first", 1)
        worker.parts = [weakref.ref(part.metrics)]
        assert not fails

    def use(worker, data):
        kept = vars(worker).pop("kept")
        worker.parts.append(weakref.ref(kept[:1].metrics))
        kept.metrics.add("second", 1)
        gc.collect()
        return DataProto(metrics={"alive": sum(part() is not None for part in worker.parts)})

    if fails:
        with pytest.raises(WorkerError):
            two.rows(keep, rows())
    else:
        two.rows(keep, rows())
    assert two.rows(use, rows()).metrics == {"alive": [0, 0]}


def test_every_mode_brings_the_entries_back(two):
    def method(worker, data):
        data.metrics.add("id", data.batch["id"], reduce="sum")
        return DataProto()

    for out in (two.queued(method, rows()), two.custom_padded(method, rows())):
        assert reduce_metrics(out.metrics) == {"id": 15}
    nested = two.on_zero(lambda w, given: {"out": method(w, given["in"]), "n": 1}, {"in": rows()})
    assert (nested["out"].metrics, nested["n"]) == ({"id": [15]}, 1)


def test_verls_metrics_come_back_however_they_were_assigned(two):
    def method(worker, data):
        data.meta_info = {"metrics": (metrics := {"first": 1})}
        data.chunk(2)
        metrics["late"] = 2
        return DataProto(meta_info={"metrics": {"own": 3}})

    expected = {"own": [3, 3], "first": [1, 1], "late": [2, 2]}
    assert two.rows(method, rows()).meta_info["metrics"] == expected


@pytest.mark.parametrize("returns_input", [False, True])
def test_a_bare_tensordict_brings_back_both_sorts_of_metrics(two, returns_input):
    def method(worker, td):
        DataProto.from_tensordict(td).metrics.add("id", td["id"], reduce="sum")
        td.set_non_tensor("metrics", {"loss": 0.5})
        return td if returns_input else TensorDict({"y": td["id"]}, td.batch_size)

    out = two.rows_padded(method, rows().batch)
    assert out.get_non_tensor("metrics") == {"loss": [0.5, 0.5]}
    assert reduce_metrics(DataProto.from_tensordict(out).metrics) == {"id": 15}


def test_a_local_group_inside_a_method_leaves_its_scope_as_it_was(two):
    class Inner(Worker):
        @register(Dispatch.DP_COMPUTE_PROTO)
        def run(self, data):
            return echo(self, data)

    def method(worker, data):
        with WorkerGroup(Inner, 2, backend="local") as inner:
            inner.run(data)
        return DataProto(data.batch).total("id")

    with pytest.raises(WorkerError, match="built inside a method that has totals"):
        two.rows.options(totals=["id"])(method, rows())
    assert rows().total("id") == 15


class Overlapping(Worker):
    @register(Dispatch.queue(slots=8))
    async def run(self, data):
        for _ in range(3):
            await asyncio.sleep(0.01)
            data[:1].metrics.add(f"row/{int(data.batch['id'])}", 1, reduce="sum")
        return DataProto()


def test_calls_that_overlap_on_a_worker_each_get_their_own(backend):
    with WorkerGroup(Overlapping, 1, backend=backend) as group:
        futures = [group.run.submit(row) for row in rows().split(1)]
        found = [reduce_metrics(future.get_metrics()) for future in futures]
    assert found == [{f"row/{number}": 3} for number in range(1, 6)]
