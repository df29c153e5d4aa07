"""Every kind of column, through a pickle and through a file."""

import io
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from dataproto import DataProto, columns, wire

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.float16),
    *(torch.bfloat16, torch.float64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2),
]


def out_of_band(data):
    buffers = []
    payload = pickle.dumps(data, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(payload, buffers=[bytes(buffer) for buffer in buffers])


@pytest.fixture(params=["protocol 4", "protocol 5", "out of band", "file"])
def send(request, tmp_path):
    def through_a_file(data):
        data.save_to_disk(tmp_path / "batch")
        return DataProto.load_from_disk(tmp_path / "batch")

    if request.param.startswith("protocol"):
        return lambda data: pickle.loads(pickle.dumps(data, int(request.param[-1])))
    return through_a_file if request.param == "file" else out_of_band


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_bits(send, dtype):
    random = torch.Generator().manual_seed(0)
    high = 2 if dtype == torch.bool else 256
    column = torch.randint(high, (4, 32), generator=random, dtype=torch.uint8).view(dtype)
    data = DataProto({"x": column, "strided": column[:, ::2]})
    arrived = send(DataProto.concat([data[[1, 0]], data[2:]]))[[1, 0, 2, 3]]
    assert arrived.batch["x"].dtype == dtype
    assert bits(arrived.batch["x"]) == bits(column)
    assert bits(send(data).batch["strided"]) == bits(column[:, ::2])


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:.*prototype")
def test_a_column_that_is_ragged_on_its_last_axis(send, layout):
    rows = [torch.rand(3, 2), torch.rand(3, 5)]
    if layout == torch.jagged:
        column = torch.nested.nested_tensor([r.T for r in rows], layout=layout).transpose(1, 2)
    else:
        column = torch.nested.nested_tensor(rows)
    arrived = send(DataProto.concat(DataProto({"x": column})[::-1].chunk(3)))
    assert [row.tolist() for row in arrived.batch["x"].unbind()] == [r.tolist() for r in rows[::-1]]


def test_a_jagged_view_with_gaps(send):
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    column = torch.nested.narrow(torch.arange(8).view(2, 4), 1, starts, lengths, torch.jagged)
    assert [row.tolist() for row in send(DataProto({"x": column})).batch["x"].unbind()] == [
        [1, 2],
        [4],
    ]


@pytest.mark.parametrize(
    "data",
    [
        DataProto(),
        DataProto(None, {"s": ["a", None], "when": np.array([1, 2], "datetime64[s]")}),
        DataProto(None, {"r": np.array([(1, "a")], [("n", "i4"), ("s", "U2")])}),
        DataProto(None, {"big": np.arange(6, dtype=">i4").reshape(3, 2).T}),
        DataProto({"x": torch.empty(0, 4)}, {"a": np.empty((0, 2))}),
        DataProto({"x": torch.empty(2, 0), "n": {"y": torch.ones(2, 3)[:, 0]}}),
        DataProto({"x": torch.tensor([1j]).conj(), "y": torch.ones(1, requires_grad=True) * 2}),
    ],
)
def test_odd_batches_arrive_the_same(send, data):
    arrived = send(data)
    assert arrived.equals(data)
    assert repr(arrived) == repr(data)


def test_what_arrives_can_be_written_to(send):
    data = DataProto({"x": torch.zeros(2)}, {"a": np.zeros(2)})
    arrived = send(data)
    arrived.batch["x"] += 1
    arrived.non_tensor_batch["a"] += 1
    assert (data.batch["x"].sum(), data.non_tensor_batch["a"].sum()) == (0, 0)
    assert (arrived.batch["x"].sum(), arrived.non_tensor_batch["a"].sum()) == (2, 2)


def test_a_part_sends_its_own_bytes_only():
    column = torch.zeros(1024, 1024, dtype=torch.int64)
    for data in (DataProto({"x": column}), DataProto(None, {"x": [{"t": row} for row in column]})):
        assert len(pickle.dumps(data[0])) < 9_500
        assert len(pickle.dumps(data.chunk(4)[1])) == pytest.approx(column.nbytes / 4, rel=0.02)


def test_tensors_travel_out_of_band():
    buffers, data = [], DataProto({"x": torch.zeros(1000, 100)}, {"a": np.zeros(1000)})
    assert len(pickle.dumps(data, protocol=5, buffer_callback=buffers.append)) < 1000
    assert sorted(memoryview(buffer).nbytes for buffer in buffers) == [8_000, 400_000]


class Pickler(pickle.Pickler):
    def reducer_override(self, value):
        return wire.reduce_tensordict(value) if type(value) is TensorDict else NotImplemented


def test_a_tensordict_from_a_device_is_labelled_cpu():
    labelled = columns.assemble({"x": torch.arange(2)}, (2,), torch.device("cuda:0"))
    data = pickle.loads(pickle.dumps(DataProto(meta_info={"state": [labelled]})))
    Pickler(file := io.BytesIO()).dump({"state": labelled})
    for arrived in (data.meta_info["state"][0], pickle.loads(file.getvalue())["state"]):
        assert (arrived.device, arrived["x"].tolist()) == (torch.device("cpu"), [0, 1])
    assert labelled.device.type == "cuda"
