import copy
import math
import multiprocessing
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dataproto import (
    DataProto,
    DataProtoError,
    MetricAccumulator,
    Metrics,
    pad_dataproto_to_divisor,
    reduce_metrics,
)
from dataproto.transit import recording_as
from tests.batches import jagged
from tests.dataproto import fake_device
from tests.devices import on_cpu_and_gpu

KINDS = ["mean", "sum", "min", "max", "std"]  # of arrays


def recorded(key, value, **options):
    metrics = Metrics()
    metrics.add(key, value, **options)
    return metrics


def test_concat_flattens_to_a_dict_of_lists():
    one, two, three = (DataProto(metrics={"m": [n]}) for n in (1, 2, 3))
    assert DataProto.concat([DataProto.concat([one, two]), three]).metrics == {"m": [1, 2, 3]}


def test_equal_values_from_two_writes_are_two_entries():
    assert Metrics({"m": 0.5}).merge({"m": 0.5}) == {"m": [0.5, 0.5]}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("timing/gen", 2), ("terminated", 2), ("softmax_entropy", 2), ("maximum", 2)],
        *[("len/MAX", 3), ("min_reward", 1), ("max/of.min", 1)],
    ],
)
def test_a_whole_word_of_the_key_gives_its_kind(key, value):
    assert reduce_metrics({key: [1, 3]}) == {key: value}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([recorded("x", torch.ones(9)), recorded("x", torch.tensor([11]))], {"x": 2}),
        ([recorded("x", 1, weight=2), recorded("x", 0, weight=8)], {"x": 0.2}),
        ([{"loss": [1, 2, 3]}, {"loss": [6]}], {"loss": 3}),
        ({"loss": [[1, 2], 3, np.array([4, 5]), None]}, {"loss": 3}),
        ([{"acc": 1}, {"acc": 0, "format": 0.5}], {"acc": 0.5, "format": 0.5}),
        ([{"acc": 0, "format": 0.5}, {"acc": 1}], {"acc": 0.5, "format": 0.5}),
        ({"actor": {"loss": torch.tensor(2.0)}, "none": []}, {"actor/loss": 2}),
        ([recorded("x", math.nan, weight=0), recorded("y", [1], mask=[0])], {}),
        (recorded("x", [1], mask=[0], reduce="sum"), {"x": 0}),
        ([recorded("x", 1, reduce="sum"), recorded("x", torch.ones(4)), {"x": 2}], {"x": 7}),
        (recorded("x", torch.ones(1000, dtype=torch.bfloat16), reduce="sum"), {"x": 1000}),
        ({"x": [math.inf, 1]}, {"x": math.inf}),
        (recorded("x", [1e8, 1, -1e8], reduce="sum"), {"x": 1}),
    ],
)
def test_reductions(given, expected):
    assert reduce_metrics(given) == expected


def test_nan_shows_unless_it_is_skipped():
    metrics = Metrics({"x": [1, math.nan, 3]})
    assert math.isnan(reduce_metrics(metrics)["x"])
    assert reduce_metrics(metrics, skip_nan=True) == {"x": 2}
    assert tuple(metrics.summary("x", skip_nan=True)) == (2, 3, 2, 1)
    assert recorded("x", [1, math.nan, 3], skip_nan=True).summary("x").skipped == 1


def test_masks_align_on_leading_dimensions_and_are_anded():
    values, tokens = torch.tensor([[1.0, 2], [math.nan, 8]]), torch.tensor([[0, 7], [1, 1]])
    assert recorded("x", values, mask=torch.tensor([1, 0])) == {"x": [1.5]}
    assert recorded("x", values, mask=(tokens, torch.tensor([True, False]))) == {"x": [2]}


def test_packed_rows_count_their_own_tokens():
    values = jagged([[1, 2, 3], [10]])
    assert recorded("x", values) == {"x": [4]}
    assert recorded("x", values, mask=torch.tensor([True, False])) == {"x": [2]}
    assert recorded("x", values, mask=jagged([[0, 1, 0], [1]])) == {"x": [6]}
    assert recorded("tokens", values.offsets().diff(), reduce="sum") == {"tokens": [4]}


@pytest.mark.parametrize(
    ("value", "options"),
    [
        *[("0.5", {}), (1j, {}), ({"a": 1}, {}), ([1, "a"], {}), (torch.ones(1) * 1j, {})],
        *[(1, {"weight": w}) for w in (-1, math.nan, math.inf, torch.tensor(-1), "a")],
        ([1, 2], {"weight": [1, -1]}),
        (1, {"weight": 2, "reduce": "sum"}),
        (1, {"reduce": "median"}),
        (torch.ones(2, 3), {"mask": torch.ones(3)}),
        (torch.ones(2), {"mask": torch.ones(2, 3)}),
    ],
)
def test_bad_input_names_the_key_and_records_nothing(value, options):
    metrics = Metrics()
    with pytest.raises(DataProtoError, match="'the/key'"):
        metrics.add("the/key", value, **options)
    assert metrics == {}


@pytest.mark.parametrize("second", [{"reduce": "max"}, {"weight": 2}])
def test_two_kinds_for_one_key_raise_and_merge_nothing(second):
    metrics = recorded("x", 1, reduce="sum")
    with pytest.raises(DataProtoError, match="'x'"):
        metrics.merge(Metrics({"new": 1}).merge(recorded("x", 2, **second)))
    assert metrics == {"x": [1]}


def test_a_list_passed_whole_keeps_its_kind_and_weight():
    metrics = recorded("loss", 1, weight=9).merge(recorded("loss", 11, weight=1))
    metrics.merge(recorded("tokens", 5, reduce="sum")).add("tokens", 6)
    expected = {"max/loss": 2, "max/tokens": 11}
    renamed = {f"max/{key}": values for key, values in metrics.items()}
    for form in (renamed, pickle.loads(pickle.dumps(renamed)), copy.deepcopy(renamed)):
        assert reduce_metrics(form) == expected
    assert reduce_metrics(Metrics().merge(metrics, prefix="max/")) == expected


def test_writes_to_a_list_record_or_raise():
    metrics = Metrics({"x": 1})
    metrics["x"].append(2)
    metrics["x"] += [3]
    metrics.setdefault("y", []).extend([4])
    for write in (lambda x: x.pop(), lambda x: x.sort(), lambda x: x.__setitem__(0, 9)):
        with pytest.raises(DataProtoError):
            write(metrics["x"])
    assert metrics == {"x": [1, 2, 3], "y": [4]}


def test_assignment_replaces_the_key_in_this_copy_only():
    metrics = recorded("x", 1, reduce="sum")
    clone = metrics.copy()
    metrics["x"] = [2, 4]
    assert (reduce_metrics(metrics), clone) == ({"x": 3}, {"x": [1]})


def _write_in_child(queue):
    random.seed(0)
    queue.put(Metrics({"x": 1}))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_write_distinct_entries():
    context = multiprocessing.get_context("fork")
    queue = context.SimpleQueue()
    children = [context.Process(target=_write_in_child, args=(queue,)) for _ in range(2)]
    for child in children:
        child.start()
        child.join()
    assert Metrics([queue.get(), queue.get(), {"x": 1}]) == {"x": [1, 1, 1]}


def test_a_timer_sums_within_a_rank():
    metrics = Metrics()
    for _ in range(2):
        with metrics.timer("t"):
            time.sleep(0.01)
    assert reduce_metrics(metrics)["t"] == pytest.approx(sum(metrics["t"]))
    assert min(metrics["t"]) >= 0.01


def test_add_takes_a_snapshot_and_holds_no_graph():
    value = torch.ones(3, requires_grad=True) * 2
    metrics = recorded("x", value)
    value.detach().zero_()
    assert metrics == {"x": [2]}


def record_everything_on(device):
    """Returns the metrics and an accumulator of them. The inputs are made before the `yield`."""
    values = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
    mask, loss = values > 0, values.mean()
    yield
    metrics, interval = Metrics(), MetricAccumulator(counters=["sum"], skip_nan=True)
    for kind in KINDS:
        metrics.add(kind, values, mask=(mask, torch.ones(2)), reduce=kind, skip_nan=True)
    metrics.add("loss", loss, weight=120)
    metrics.add("tail", values, mask=mask, reduce="distribution", by=["a", "b"])
    metrics.add("loss", 0.5, weight=mask.sum())
    metrics.add("loss", 0.5)
    data = DataProto(metrics=metrics)
    interval.add(DataProto.concat(data.chunk(2)).metrics, weight=mask.sum())
    for _ in range(100):
        interval.add({"step": loss}, weight=1)
    yield metrics, interval


def test_nothing_reads_a_meta_tensor():
    *_, (metrics, _) = record_everything_on("meta")
    assert list(metrics) == [*KINDS, "loss", "tail", "tail/by/a", "tail/by/b"]
    with pytest.raises(NotImplementedError, match="meta"):
        reduce_metrics(metrics)


@on_cpu_and_gpu
def test_nothing_waits_for_a_gpu(where):
    steps = record_everything_on(where)
    next(steps)
    on_waiting = torch.cuda.set_sync_debug_mode if where == "cuda" else lambda mode: None
    on_waiting("error")
    try:
        metrics, interval = next(steps)
    finally:
        on_waiting("default")
    assert reduce_metrics(metrics)["sum"] == interval.flush()["sum/total"] == 15


def test_all_values_come_to_the_host_in_one_transfer():
    metrics, interval = Metrics(), MetricAccumulator()
    fake_device.reads.clear()
    with fake_device.Device():
        for step in range(100):
            metrics.add("loss", fake_device.on_device(float(step)), weight=2)
            part = recorded("x", fake_device.on_device([step, step + 2.0]))
            interval.add(part.merge({"y": step}), weight=fake_device.on_device(step % 2))
    assert fake_device.reads == []
    assert (metrics["loss"][:2], reduce_metrics(metrics)) == ([0, 1], {"loss": 49.5})
    assert len(fake_device.reads) == 1
    assert interval.flush() == {"x": 51, "y": 50}
    assert len(fake_device.reads) == 2


def test_a_negative_weight_on_a_device_raises_at_the_first_read():
    with fake_device.Device():
        metrics = recorded("loss", 1.0, weight=fake_device.on_device(-1.0))
    with pytest.raises(DataProtoError, match="'loss'"):
        reduce_metrics(metrics)


def test_add_of_a_whole_list_keeps_its_weights():
    source = recorded("a", 1, weight=9).merge(recorded("a", 11, weight=1))
    assert reduce_metrics(recorded("b", source["a"])) == {"b": 2}


def test_a_list_is_detached_once_its_key_is_gone():
    metrics = Metrics({"a": 1, "b": 1})
    popped, replaced = metrics.pop("a"), metrics["b"]
    metrics["b"] = 5
    popped.append(2)
    replaced.append(2)
    with pytest.raises(DataProtoError):
        metrics.update({"b": 6, "c": "text"})
    assert (metrics, popped) == ({"b": [5]}, [1, 2])


def test_other_sorts_of_mask():
    assert recorded("x", np.ma.array([1, 100], mask=[0, 1])) == {"x": [1]}
    assert recorded("x", 1, mask=jagged([[1, 0], [1]]), reduce="sum") == {"x": [2]}


def test_infinities_that_cancel_show_as_nan():
    interval = MetricAccumulator()
    interval.add({"x": [math.inf, -math.inf]}, weight=1)
    interval.add(recorded("std", [math.inf] * 2, reduce="std").merge({"x": 1}), weight=1)
    assert [math.isnan(value) for value in interval.flush().values()] == [True, True]


def test_a_list_keeps_its_kind_and_weights_with_skip_nan_and_in_a_file(tmp_path):
    source, copied = Metrics({"n": [3, 4, math.nan]}), Metrics()
    source.add("n", 0, reduce="sum")
    source.add("loss", 1, weight=9)
    source.add("loss", 11, weight=1)
    DataProto(meta_info={"saved": dict(source)}).save_to_disk(tmp_path / "batch")
    saved = DataProto.load_from_disk(tmp_path / "batch").meta_info["saved"]
    for key, values in [*source.items(), *saved.items()]:
        copied.add(key, values, skip_nan=True)
    assert reduce_metrics(copied) == {"n": 7, "loss": 2}


def test_a_total_under_a_mask_is_refused():
    metrics, mask = Metrics(), torch.tensor([True, True, False])
    with pytest.raises(DataProtoError, match="sums one number"):
        metrics.add("tokens", torch.tensor(32), mask=mask, reduce="sum")
    metrics.add("loss", 1.0, mask=mask)
    metrics.add("loss", 4.0)
    assert reduce_metrics(metrics) == {"loss": 2}


def test_a_rank_is_set_for_one_thread_only():
    metrics = Metrics()
    with recording_as(3), ThreadPoolExecutor(1) as other_thread:
        metrics.add("x", 1.0)
        other_thread.submit(metrics.add, "x", 2.0).result()
    metrics.add("x", 4.0)
    assert metrics.by_rank("x") == {-1: 3.0, 3: 1.0}


@pytest.mark.parametrize(
    "place", [torch.tensor, lambda value: fake_device.on_device(torch.tensor(value))]
)
def test_last_is_the_last_number_that_counts_and_takes_no_array(place):
    metrics, interval = Metrics(), MetricAccumulator()
    with fake_device.Device():
        for value, kept in [(1.0, True), (math.nan, True), (3.0, True), (9.0, False)]:
            metrics.add("lr", place(value), mask=place(kept), reduce="last")
            interval.add(metrics)
        for options in ({"reduce": "last"}, {}):
            with pytest.raises(DataProtoError, match="'lr'.*array.*split"):
                metrics.add("lr", place([1.0, 2.0]), **options)
    assert reduce_metrics(metrics) == interval.flush() == {"lr": 3}


@pytest.mark.parametrize("key", ["hit_max_length", "tokens_per_min", "val/grad.Max"])
@pytest.mark.parametrize("value", [1, [0, 0, 0, 1]])
def test_a_kind_is_not_guessed_from_a_word_of_a_key(key, value):
    for metrics in (Metrics(), Metrics({key: 0.0})):
        for options in ({}, {"weight": 2}):
            with pytest.raises(DataProtoError, match='reduce="mean"'):
                metrics.add(key, value, **options)
    named = recorded(key, [0, 0, 1], reduce="mean")
    named.add(key, 0)
    assert reduce_metrics(named) == {key: 0.25}


def test_only_the_last_segment_of_a_key_can_name_an_extreme():
    expected = {"val/max-flow/accuracy": 0.25, "min/x": 0.25, "length/max": 1, "Min": 0}
    assert reduce_metrics([recorded(key, [0, 0, 0, 1]) for key in expected]) == expected
    expected["hit_max_length"] = 1  # as in verl, since a dict cannot name a kind
    assert reduce_metrics(dict.fromkeys(expected, (0, 0, 0, 1))) == expected


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ([1, None, 5, 1], {}, 3),
        (torch.tensor([[1.0, 1], [2, 2], [6, 6], [1, 1]]), {}, 3),
        (fake_device.on_device(torch.tensor([1.0, 2, 6, 1])), {}, 3),
        (jagged([[1], [], [3, 5], [1]]), {}, 3),
        (1, {"mask": torch.ones(4, 2), "reduce": "sum"}, 6),
        (1, {"by": list("aaba"), "reduce": "sum"}, 3),
        ([1, 2, 6], {}, 3),
        (3, {}, 3),
    ],
)
def test_a_value_for_each_row_leaves_the_batchs_filler_out(value, options, expected):
    padded, _ = pad_dataproto_to_divisor(DataProto({"id": torch.arange(3)}), 4)
    padded.pop_metrics()
    with fake_device.Device():
        padded.metrics.add("x", value, **options)
    assert reduce_metrics(padded.metrics)["x"] == expected


def test_the_filler_is_left_out_wherever_it_has_moved_and_however_values_are_given():
    data = DataProto({"id": torch.arange(3)})
    held = data.metrics
    data.padding(1)
    data.reorder([3, 0, 1, 2])
    held.add("added", [9, 1, 2, 3], reduce="sum")
    held["set"] = [9, 1, 2, 3]
    held.update(updated=np.array([9, 1, 2, 3]))
    data.meta_info["metrics"] = {"verl": [9, 1, 2, 3]}
    assert held == {"added": [6], "set": [1, 2, 3], "updated": [1, 2, 3]}
    assert data.meta_info["metrics"] == {"verl": [1, 2, 3]}
    assert held.copy().merge({"x": [9, 1, 2, 3]})["x"] == [9, 1, 2, 3]  # A copy has no rows.
