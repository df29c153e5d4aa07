"""What training code does to the library: inference mode, compilation, and large tensors."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from benchmarks.operations import count_operations
from controller import Dispatch, Worker, WorkerGroup, register
from dataproto import DataProto, MetricAccumulator, Metrics, collate_fn, reduce_metrics
from dataproto.metrics import device, measure
from tests.batches import jagged, rows_of
from tests.dataproto.fake_device import Device, on_device
from tests.dataproto.modes import MODES
from tests.dataproto.test_laws import by_numpy
from tests.dataproto.test_metrics import KINDS, recorded

ROWS = [[1.0, 2.0, 3.0], [], [10.0]]


@pytest.mark.parametrize("made_in", ["plain", "inference_mode"])
@pytest.mark.parametrize("used_in", MODES)
def test_a_jagged_column_works_in_any_mode_wherever_it_was_made(made_in, used_in, tmp_path):
    with MODES[made_in]():
        data = DataProto({"x": jagged(ROWS, torch.float32)})
    with MODES[used_in]():
        data.save_to_disk(tmp_path / "batch")
        parts = data.micro_batches(10, by="x")
        copies = [
            *(DataProto.concat(data.split(2)), parts.join(parts), collate_fn(list(data))),
            *(data[[2, 1, 0]][::-1], data.repeat(2)[::2], copy.deepcopy(data), data.to("cpu")),
            *(pickle.loads(pickle.dumps(data)), DataProto.load_from_disk(tmp_path / "batch")),
        ]
        assert all(each.equals(data) for each in copies) and "x" in repr(data)
        assert data.total("x") == 16
        assert recorded("x", data.batch["x"], mask=[1, 1, 0]) == {"x": [2]}
    assert [rows_of(each[:].batch["x"]) for each in copies] == [ROWS] * len(copies)


def test_a_compiled_function_records_every_call():
    metrics, interval = Metrics(), MetricAccumulator()

    @torch.compile(backend="aot_eager")
    def step(x, mask):
        loss = x * x
        metrics.add("loss", loss, mask=mask)
        metrics.add("calls", 1, reduce="sum")
        metrics.add("listed", [1.0, 3.0], by=["a", "b"])
        with metrics.timer("time"):
            interval.add({"sum": loss.sum()})
        return loss.sum()

    for size in range(1, 11):  # Each shape is compiled anew, until torch gives that up.
        x = torch.full((1,) * size + (2,), 3.0, requires_grad=True)
        step(x, torch.tensor([True, False]).expand_as(x)).backward()
        assert x.grad.flatten().tolist() == [6, 6]
    assert (metrics["loss"], len(metrics["time"])) == ([9] * 10, 10)
    reduced = reduce_metrics(metrics)
    assert (reduced["calls"], reduced["listed/by/b"], interval.flush()) == (10, 3, {"sum": 18})


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int64])
def test_a_masked_mean_on_a_device_takes_few_operations_and_little_memory(mask_type):
    values = torch.empty(64, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    mask = torch.empty(64, 4096, dtype=mask_type, device="meta")
    operations, allocated = count_operations(lambda: recorded("x", values, mask=mask))
    assert operations <= 30 and allocated <= 24 * values.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.float8_e5m2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_device_is_exact_and_leaves_its_input_alone(dtype, kind):
    random = torch.Generator().manual_seed(0)
    values = (300 + 50 * torch.randn(5000, generator=random)).to(dtype)
    mask, before = torch.rand(5000, generator=random) < 0.7, values.double().clone()
    with Device():
        metrics = recorded("x", on_device(values), mask=on_device(mask), reduce=kind)
    assert metrics["x"] == pytest.approx([by_numpy(kind, before[mask].numpy(), None)], rel=1e-12)
    assert values.double().equal(before)


def test_a_large_distribution_needs_at_most_twice_its_inputs_memory():
    values = torch.arange(2.0**23)
    tracemalloc.start()  # It sees NumPy's arrays.
    metrics = recorded("x", values, mask=values >= 0, reduce="distribution")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * values.nbytes
    assert metrics.quantile("x", 0.5) == 2**22


@pytest.mark.parametrize("place", [torch.as_tensor, on_device])
def test_blocks_add_up_to_the_whole(monkeypatch, place):
    monkeypatch.setattr(measure, "_BLOCK", 7)
    monkeypatch.setattr(device, "_BLOCK", 7)
    values = torch.arange(100.0).index_fill(0, torch.tensor(50), torch.nan)
    with Device():
        options = {"mask": place(values != 99) & place(~(values < 20)), "skip_nan": True}
        metrics = recorded("x", place(values), reduce="distribution", **options)
    kept = np.delete(np.arange(20, 99), 30)
    expected = {f"x/{kind}": by_numpy(kind, kept, None) for kind in ("mean", "std", "min", "max")}
    expected |= {"x/p50": 59, "x/p90": 91, "x/p99": 98}
    assert reduce_metrics(metrics) == pytest.approx(expected)


def test_the_result_of_a_functional_collective_is_a_metric():
    values = AsyncCollectiveTensor(torch.tensor([1.0, 3.0, 8.0]))
    mask = AsyncCollectiveTensor(torch.tensor([True, True, False]))
    assert recorded("x", values, mask=mask) == {"x": [2]}
    assert Metrics({"x": AsyncCollectiveTensor(torch.tensor(5.0))}) == {"x": [5]}


class Echo(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO)
    def rows(self, data):
        return data

    @register(Dispatch.ONE_TO_ALL)
    def value(self, value):
        return value

    @register(Dispatch.DP_COMPUTE_PROTO, balance="n", copy=False)
    @torch.inference_mode()
    def count_parts(self, data, padded):
        parts = data.micro_batches(12, by="n", padded=padded)
        return parts.join(
            DataProto({"x": part.batch["x"], "parts": torch.full((len(part),), len(parts))})
            for part in parts
        )


@pytest.fixture(scope="module")
def echo(backend):
    with WorkerGroup(Echo, 2, backend=backend) as group:
        yield group


def test_meta_and_sparse_tensors_travel_and_are_saved(echo, tmp_path):
    state = {
        "meta": torch.nn.Linear(2, 3, device="meta").weight,
        "sparse": torch.eye(2).to_sparse(),
    }
    DataProto(meta_info=state).save_to_disk(tmp_path / "batch")
    saved = DataProto.load_from_disk(tmp_path / "batch", allow_pickle=True).meta_info
    for found in (*echo.value(state), saved):
        assert found["meta"].is_meta and found["meta"].shape == (3, 2)
        assert found["sparse"].is_sparse
        assert found["sparse"].to_dense().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", [[("a", ">i4"), ("b", "<f4")], ">i4"])
def test_byte_order_is_kept(echo, dtype):
    column = np.arange(4).astype(dtype)
    data = DataProto(None, {"x": column})
    found = DataProto.concat([data, echo.rows(data)]).non_tensor_batch["x"]
    assert found.dtype == column.dtype and found.tolist() == column.tolist() * 2


@pytest.mark.parametrize(("padded", "parts"), [(False, 1), (True, 2)])
def test_ranks_in_inference_mode_agree_on_their_micro_batches(echo, padded, parts):
    rows = [[row] * row for row in range(4)]
    data = DataProto({"n": torch.tensor([9, 1, 5, 5]), "x": jagged(rows)})
    out = echo.count_parts(data, padded)
    assert out.batch["parts"].tolist() == [parts] * 4 and rows_of(out.batch["x"]) == rows
