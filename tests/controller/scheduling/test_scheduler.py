"""Order, threads and interrupts, with real workers."""

import gc

from tests.batches import make
from tests.controller.probe import (
    echo,
    wait_for,
)
from tests.dataproto.test_container import tensors


def test_thousands_of_calls_may_wait_at_once(on_ray, two, tmp_path):
    def add_one(worker, data):
        return tensors(x=data.batch["x"] + 1)

    two.everywhere.submit(lambda worker: wait_for(tmp_path / "go"))
    future = tensors(x=[0, 1])
    for _ in range(2000):
        future = two.rows.submit(add_one, future)
    (tmp_path / "go").touch()
    assert future.get().batch["x"].tolist() == [2000, 2001]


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


def test_a_call_leaves_nothing_for_the_garbage_collector(two):
    gc.collect()
    gc.disable()
    try:
        two.rows_narrow(echo, make(range(4)))
        two.all_to_all(None)  # By now the scheduler has let go of the call before.
        calls = [each for each in gc.get_objects() if type(each).__name__ == "Call"]
        assert not any(call.terms.method == "rows_narrow" for call in calls)
    finally:
        gc.enable()
