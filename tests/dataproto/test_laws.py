"""The split never changes the answer, and a measurement counts once."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dataproto import (
    DataProto,
    MetricAccumulator,
    Metrics,
    collate_fn,
    pad_dataproto_to_divisor,
    reduce_metrics,
    unpad_dataproto,
)
from tests.batches import assert_rows, kinds_of_column, make
from tests.dataproto.fake_device import Device, on_device
from tests.dataproto.modes import MODES, in_a_mode, modes


def step(draw, data, ids):
    """One random operation, on the batch and on a plain list of its ids."""
    number, count = st.integers(1, 4), len(ids)
    match draw(st.integers(0, 9)):
        case 0:
            return DataProto.concat(data.chunk(draw(number))), ids
        case 1:
            return DataProto.concat(data.split(draw(number))), ids
        case 2:
            cut = draw(st.slices(count))
            return data[cut], ids[cut]
        case 3 if ids:
            rows = draw(st.lists(st.integers(-count, count - 1), max_size=8))
            return data[rows], [ids[row] for row in rows]
        case 4:
            return data.repeat(2), [i for i in ids for _ in range(2)]
        case 5:
            return unpad_dataproto(*pad_dataproto_to_divisor(data, draw(number))), ids
        case 6:
            return data.union(pickle.loads(pickle.dumps(data, draw(st.integers(2, 5))))), ids
        case 7 if ids:
            return collate_fn(pickle.loads(pickle.dumps(list(data)))), ids
        case 8:
            return DataProto.concat([copy.deepcopy(data), data]), ids + ids
    taken = data.pop(["id"])
    return taken.union(data), ids


@given(st.integers(0, 7), kinds_of_column, st.data())
def test_any_chain_keeps_the_rows_and_counts_each_measurement_once(rows, kinds, draws):
    ids, expected = list(range(rows)), []
    data = make(ids, kinds, meta_info={"metrics": {"old": 3}})
    for _ in range(draws.draw(st.integers(1, 6))):
        data.metrics.add("seen", 0.5, reduce="sum")
        expected.append(0.5)
        with MODES[draws.draw(modes)]():
            data, ids = step(draws.draw, data, ids)
        assert_rows(data, ids, kinds)
    assert data.metrics == {"seen": expected}
    assert data.meta_info["metrics"] == {"old": [3]}


def by_numpy(kind, values, weights):
    if kind == "sum":
        return values.sum()
    if not len(values):
        return None
    mean = np.average(values, weights=weights)
    spread = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    return {
        "mean": mean,
        "std": spread,
        "min": values.min(),
        "max": values.max(),
    }[kind]


@given(
    seed=st.integers(0, 10**6),
    kind=st.sampled_from(["mean", "sum", "min", "max", "std"]),
    cuts=st.lists(st.integers(0, 12), max_size=4),
    offset=st.sampled_from([0, 1e4]),
    nans=st.sampled_from(["none", "kept", "skipped on add", "skipped on reduce"]),
    where=st.sampled_from(["host", "device", "mixed"]),
    mode=modes,
)
@in_a_mode
def test_every_kind_matches_numpy_on_the_unsplit_data(seed, kind, cuts, offset, nans, where):
    random = np.random.default_rng(seed)
    values = (offset + random.normal(size=(12, 3))).astype(np.float32)
    mask = random.random((12, 3)) < random.choice([0, 0.5, 1])
    values[~mask] = random.choice([np.nan, np.inf, 5])
    if nans != "none":
        values[random.random((12, 3)) < 0.1] = np.nan
    weights = random.integers(0, 4, 12) if kind in ("mean", "std") else None

    parts, interval = [], MetricAccumulator(skip_nan=nans == "skipped on reduce")
    for rows in np.split(np.arange(12), sorted(cuts)):

        def placed(array, rows=rows):
            tensor = torch.from_numpy(array[rows])
            return (
                on_device(tensor)
                if random.random() < {"host": 0, "mixed": 0.5}.get(where, 1)
                else tensor
            )

        weight = None if weights is None else placed(weights)
        part = Metrics()
        options = {"reduce": kind, "skip_nan": nans == "skipped on add"}
        with Device():
            part.add("x", placed(values), mask=placed(mask), weight=weight, **options)
            interval.add(part)
        parts.append(pickle.loads(pickle.dumps(part)))

    per_element = np.broadcast_to(1 if weights is None else weights[:, None], values.shape)
    kept = mask & (per_element > 0) & (~np.isnan(values) if "skipped" in nans else True)
    expected = by_numpy(kind, values[kept].astype(np.float64), per_element[kept])
    expected = {} if expected is None else {"x": pytest.approx(expected, rel=1e-9, nan_ok=True)}
    assert reduce_metrics(parts, skip_nan=nans == "skipped on reduce") == expected
    assert interval.flush() == expected
