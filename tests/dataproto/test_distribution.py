import json
import math
import pickle

import numpy as np
import pytest
import torch
from ddsketch import DDSketch
from hypothesis import given
from hypothesis import strategies as st

from dataproto import DataProto, DataProtoError, MetricAccumulator, Metrics, reduce_metrics
from dataproto.metrics import buckets, device
from dataproto.metrics.distribution import even_histogram
from tests.dataproto import fake_device
from tests.dataproto.fake_device import Device, on_device
from tests.dataproto.modes import in_a_mode, modes
from tests.dataproto.test_metrics import recorded

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def distribution(values, **options):
    return recorded("x", values, reduce="distribution", **options)


def by_numpy(values, q):
    exact = np.quantile(np.asarray(values, np.float64), q, method="inverted_cdf")
    return pytest.approx(exact, rel=0.008, abs=0)


@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=30),
    st.lists(st.integers(0, 30), max_size=7),
    st.floats(0, 1),
    st.randoms(),
    modes,
)
@in_a_mode
def test_quantiles_match_numpy_and_are_the_same_for_any_split(values, cuts, q, random):
    whole, split, interval = distribution(np.float32(values)), Metrics(), MetricAccumulator()
    random.shuffle(values)
    for part in np.split(np.float32(values), sorted(cuts)):
        given = torch.from_numpy(part)[0 if len(part) == 1 else slice(None)]
        with Device():
            metrics = distribution(on_device(given) if random.random() < 0.6 else given)
            interval.add(metrics.copy().merge(split))
        split.merge(pickle.loads(pickle.dumps(metrics)))
    assert whole.quantile("x", q) == by_numpy(values, q)
    assert split.quantile("x", q).hex() == whole.quantile("x", q).hex()
    counts, edges = whole.histogram("x")
    assert [a.tobytes() for a in split.histogram("x")] == [counts.tobytes(), edges.tobytes()]
    assert counts.tolist() == np.histogram(values, edges)[0].tolist()
    flushed = interval.flush()
    for name, level in QUANTILES.items():
        assert flushed[f"x/{name}"] == whole.quantile("x", level)


def test_a_distribution_reduces_to_seven_numbers():
    lengths = torch.arange(1, 121).view(12, 10)
    metrics = distribution(lengths, mask=torch.arange(12) < 10)
    expected = {"mean": 50.5, "std": math.sqrt(9999 / 12), "min": 1, "max": 100}
    expected |= {"p50": 50, "p90": 90, "p99": 99}
    assert reduce_metrics(metrics) == pytest.approx({f"x/{k}": v for k, v in expected.items()})
    assert (metrics["x"], metrics.by_rank("x")) == ([50.5], {-1: 50.5})


@pytest.mark.parametrize("place", [torch.from_numpy, on_device])
def test_many_values_take_little_room_and_agree_with_ddsketch(place):
    values, sketch = np.random.default_rng(0).normal(1, 2, 50_000), DDSketch(0.01)
    for value in values.tolist():
        sketch.add(value)
    with Device():
        metrics = distribution(place(values))
    assert len(pickle.dumps(metrics)) < 40_000
    for q in (0.01, 0.1, 0.5, 0.99):
        assert metrics.quantile("x", q) == by_numpy(values, q)
        assert metrics.quantile("x", q) == pytest.approx(sketch.get_quantile_value(q), rel=0.02)


def test_numbers_on_the_edge_of_a_bucket_are_counted_where_the_edges_say():
    values = [-131.0, -129.0, -128.5, 0.0, 128.5, 129.0, 131.0, 200.0]
    counts, edges = distribution(values).histogram("x")
    assert counts.tolist() == np.histogram(values, edges)[0].tolist()


def test_a_device_without_float64_finds_the_same_buckets():
    values = np.float32([0, -0.0, 1.2e-38, -129, 0.1, 3.4028235e38, np.inf, -np.inf])
    slots = device._slots(torch.from_numpy(values), None)
    assert (slots - buckets.INFINITE).tolist() == buckets.ids_of(values).tolist()


def test_nan_infinity_and_nothing():
    metrics = distribution([1, math.nan, 3, math.inf, math.inf])
    assert all(map(math.isnan, reduce_metrics(metrics).values()))
    assert [metrics.quantile("x", q, skip_nan=True) for q in (0.5, 0.75)] == [3, math.inf]
    assert metrics.histogram("x")[0].sum() == 4
    empty = distribution([5], mask=[0])
    assert (reduce_metrics(empty), empty.quantile("x", 0.5)) == ({}, None)
    assert [len(array) for array in empty.histogram("x")] == [0, 1]


def test_entries_that_name_no_kind_join_a_distribution_or_are_refused():
    metrics = Metrics({"x": [1, 2]}).merge(distribution(3))
    metrics.add("x", [4, 5])
    assert reduce_metrics({"y": metrics["x"]})["y/p50"] == 3
    interval = MetricAccumulator()
    interval.add(metrics)
    for use in (lambda late: reduce_metrics([metrics, late]), interval.add):
        with pytest.raises(DataProtoError, match='reduce="distribution"'):
            use(recorded("x", [6, 7]))
    assert interval.flush()["x/max"] == 5


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: distribution([1], weight=2), "weight"),
        (lambda: distribution([1]).add("x", 1, weight=2), "weight"),
        (lambda: distribution([1]).quantile("x", 99), "from 0 to 1"),
        (lambda: Metrics({"x": 1}).quantile("x", 0.5), "distribution"),
        (lambda: reduce_metrics([distribution(1), {"x/max": 2}]), "also reports"),
        (lambda: MetricAccumulator().add([distribution(1), {"x/max": 2}]), "also reports"),
    ],
)
def test_misuse_says_what_to_do(use, message):
    with pytest.raises(DataProtoError, match=message):
        use()


def test_nothing_is_read_from_the_device_before_the_flush():
    interval = MetricAccumulator()
    fake_device.reads.clear()
    with Device():
        for step in range(0, 100, 5):
            interval.add(distribution(on_device(torch.arange(5) + step + 1), by=list("aaaab")))
    assert fake_device.reads == []
    reduced = interval.flush()
    assert (reduced["x/p90"], reduced["x/by/b/p50"], len(fake_device.reads)) == (90, 50, 2)


def test_a_distribution_survives_a_state_dict_and_a_pickle():
    interval, resumed = MetricAccumulator(), MetricAccumulator()
    interval.add(distribution(range(1, 51), by="a"))
    resumed.load_state_dict(json.loads(json.dumps(interval.state_dict())))
    for each in (resumed, pickle.loads(pickle.dumps(interval))):
        each.add(distribution(range(51, 101), by="a"), weight=1)
        assert each.flush()["x/by/a/p90"] == 90


def test_reduced_numbers_are_plain_data(tmp_path):
    reduced = reduce_metrics(distribution([1, 2, 3]))
    DataProto(meta_info={"last": reduced}).save_to_disk(tmp_path / "batch")
    assert DataProto.load_from_disk(tmp_path / "batch").meta_info["last"]["x/p50"] == 2
    assert json.loads(json.dumps(reduced)) == pickle.loads(pickle.dumps(reduced)) == reduced


@pytest.mark.parametrize(
    ("low", "high"), [(3900, 4096), (1000, 4096), (-300, -100), (1, 20), (60, 70), (100, 200)]
)
def test_evenly_spread_lengths_are_drawn_evenly(low, high):
    lengths = np.arange(low, high + 1).repeat(10)
    counts, edges = even_histogram(reduce_metrics(distribution(lengths))["x/p50"].distribution)
    assert sum(counts) == len(lengths) and len(counts) >= 3
    assert edges[0] <= low and high <= edges[-1]
    assert counts == pytest.approx([len(lengths) / len(counts)] * len(counts), rel=0.5)
