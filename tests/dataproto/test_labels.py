import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dataproto import DataProto, DataProtoError, MetricAccumulator, Metrics, reduce_metrics
from tests.batches import jagged
from tests.dataproto.fake_device import Device, on_device
from tests.dataproto.modes import in_a_mode, modes
from tests.dataproto.test_laws import by_numpy
from tests.dataproto.test_metrics import KINDS, recorded


@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from([*KINDS, "distribution"]),
    cuts=st.lists(st.integers(0, 12), max_size=3),
    nans=st.sampled_from(["none", "kept", "skipped"]),
    mode=modes,
)
@in_a_mode
def test_each_label_matches_numpy_on_its_rows_for_any_split(seed, kind, cuts, nans):
    random = np.random.default_rng(seed)
    values = random.integers(-100, 100, (12, 3)).astype(np.float32)
    mask = random.random((12, 3)) < random.choice([0.1, 0.6, 1])
    values[~mask] = np.inf
    values[random.random((12, 3)) < 0.1 * (nans != "none")] = np.nan
    labels = random.choice(["a", "max", "b/by/min"], 12)
    weights = random.integers(0, 4, 12) if kind in ("mean", "std") else np.ones(12)

    parts, interval = [], MetricAccumulator()
    for rows in np.split(np.arange(12), sorted(cuts)):
        part, place = Metrics(), random.choice([torch.from_numpy, on_device])
        options = {"mask": mask[rows], "reduce": kind, "skip_nan": nans == "skipped"}
        options |= {"weight": weights[rows]} if kind in ("mean", "std") else {}
        with Device():
            part.add("x", place(values[rows]), by=labels[rows], **options)
            interval.add(part)
        parts += [part, pickle.loads(pickle.dumps(part))]

    expected, per_element = {}, np.broadcast_to(weights[:, None], values.shape)
    counted = mask & (per_element > 0) & (~np.isnan(values) if nans == "skipped" else True)
    for key, rows in {"x": labels != "", **{f"x/by/{n}": labels == n for n in labels}}.items():
        kept = counted & rows[:, None]
        elements = values[kept].astype(np.float64)
        if kind != "distribution":
            expected[key] = by_numpy(kind, elements, per_element[kept])
        elif len(elements):
            for name in ("mean", "std", "min", "max"):
                expected[f"{key}/{name}"] = by_numpy(name, elements, None)
            for q in (50, 90, 99):
                expected[f"{key}/p{q}"] = np.quantile(elements, q / 100, method="inverted_cdf")
    expected = {key: value for key, value in expected.items() if value is not None}
    assert reduce_metrics(parts) == pytest.approx(expected, nan_ok=True, abs=1e-9)
    assert interval.flush() == pytest.approx(expected, nan_ok=True, abs=1e-9)


def test_a_labels_words_never_change_the_kind():
    source = "leetcode/max-flow"
    for by in (source, [source] * 4):
        metrics = recorded("accuracy", [0, 0, 0, 1], by=by)
        assert reduce_metrics(metrics) == {"accuracy": 0.25, f"accuracy/by/{source}": 0.25}
    renamed = {f"min/{key}": values for key, values in metrics.merge(metrics).items()}
    assert set(reduce_metrics(renamed).values()) == {0.25}
    assert reduce_metrics(recorded("max", [1, 3], by="min"))["max/by/min"] == 3
    assert reduce_metrics({"own/by/max": [1, 3]}) == {"own/by/max": 3}


@pytest.mark.parametrize("passed", [lambda m: m, dict, lambda m: pickle.loads(pickle.dumps(m))])
def test_labels_follow_a_kind_that_is_declared_later(passed):
    metrics, interval = recorded("n", [1, 2, 4], by=list("aab")), MetricAccumulator(["n"])
    interval.add(passed(metrics), weight=1)
    assert interval.flush()["n/by/a"] == 3
    later = Metrics(passed(metrics)).merge(recorded("n", 8, reduce="sum"))
    assert reduce_metrics(later) == {"n": 15, "n/by/a": 3, "n/by/b": 4}


def test_a_label_keeps_its_kind_without_its_key():
    metrics = recorded("n", [1, 2], by=["max"] * 2, reduce="sum")
    assert reduce_metrics({"other": metrics["n/by/max"]}) == {"other": 3}
    assert reduce_metrics(Metrics().merge(metrics, "val/"))["val/n/by/max"] == 3
    del metrics["n"]
    assert reduce_metrics(metrics) == {"n/by/max": 3}


@pytest.mark.parametrize(
    "labels", [[1, 2, 1], np.array([1.0, 2, 1]), torch.tensor([1, 2, 1]), ("1", np.int8(2), 1)]
)
def test_a_number_is_one_label_whatever_its_type(labels):
    assert recorded("x", [1, 5, 3], by=labels) == {"x": [3], "x/by/1": [2], "x/by/2": [5]}


def test_jagged_rows_and_single_numbers_take_a_label_a_row():
    values, by = jagged([[1, 2, 3], [], [10], [6]]), list("abba")
    assert recorded("x", values, by=by) == {"x": [4.4], "x/by/a": [3], "x/by/b": [10]}
    assert recorded("x", values, by=by, mask=[1, 1, 0, 0]) == {
        "x": [2],
        "x/by/a": [2],
        "x/by/b": [],
    }
    assert recorded("n", 1, by=list("aab"), reduce="sum") == {
        "n": [3],
        "n/by/a": [2],
        "n/by/b": [1],
    }


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ([1, 2], {"by": ["a"]}, "2 rows.*1 labels"),
        ([1, 2], {"by": [["a"], ["b"]]}, "text or a number"),
        ([1, 2], {"by": {"a": 1}}, "text or a number"),
        ([1, 2], {"by": torch.ones(2, device="meta")}, "on meta"),
        (120, {"by": ["a", "b"], "reduce": "sum"}, "sums one number"),
        (np.ones(1001), {"by": range(1001)}, "1,001 labels"),
    ],
)
def test_bad_labels_record_nothing(value, options, message):
    metrics = Metrics()
    with pytest.raises(DataProtoError, match=f"'x'.*{message}"):
        metrics.add("x", value, **options)
    assert metrics == {}


def test_the_limit_on_labels_holds_however_they_arrive():
    full, interval = recorded("x", np.ones(1000), by=range(1000)), MetricAccumulator()
    interval.add(full)
    more = recorded("x", 5, by="more")
    for add in (lambda: full.add("x", 5, by="more"), lambda: full.merge(more)):
        with pytest.raises(DataProtoError, match="1,001 labels"):
            add()
    with pytest.raises(DataProtoError, match="1,001 labels"):
        interval.add(more)
    full.add("y", 1, by="more")
    assert reduce_metrics(full)["x"] == interval.flush()["x"] == 1


def test_labels_count_once_however_a_batch_is_cut():
    data = DataProto({"r": torch.tensor([1.0, 0, 1])}, {"source": ["a", "a", "b"]})
    data.metrics.add("r", data.batch["r"], by=data.non_tensor_batch["source"], reduce="sum")
    assert DataProto.concat(data.chunk(3)).metrics == {"r": [2], "r/by/a": [1], "r/by/b": [1]}


@pytest.mark.parametrize("width", [3, 5000])
def test_narrow_and_wide_rows_give_each_label_its_weighted_mean(width):
    values = torch.tensor([[1.0], [5], [4]]).expand(3, width)
    mask = torch.arange(width) < torch.tensor([[2], [3], [1]])
    metrics = recorded("x", values, mask=mask, weight=[1, 1, 4], by=list("aba"))
    assert (metrics["x/by/a"], metrics["x/by/b"]) == ([3], [5])


@pytest.mark.parametrize("given", [list, lambda values: np.array(values, object)])
def test_none_is_left_out(given):
    metrics = recorded("x", given([1.0, None, 0.0, None]), by=["a", "a", "b", "c"])
    assert reduce_metrics(metrics) == {"x": 0.5, "x/by/a": 1, "x/by/b": 0}
    assert recorded("x", given([[1, None], [3, 9]]), mask=[[1, 1], [1, 0]]) == {"x": [2]}
    assert recorded("x", [torch.tensor(4.0), None]) == {"x": [4]}


def test_booleans_are_labels_of_their_own_however_the_rows_are_split():
    labels, values = [True, 1, 0, False], [1, 2, 3, 6]
    pieces = [recorded("x", [value], by=[label]) for value, label in zip(values, labels)]
    expected = {"x": 3, "x/by/True": 1, "x/by/1": 2, "x/by/0": 3, "x/by/False": 6}
    assert reduce_metrics(pieces) == reduce_metrics(recorded("x", values, by=labels)) == expected
