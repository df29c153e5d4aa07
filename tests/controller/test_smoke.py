"""One short run on a real Ray, by public names alone. CI also runs it with the oldest versions."""

import asyncio
import os

import numpy as np
import pytest
import torch

from controller import Dispatch, Worker, WorkerDiedError, WorkerError, WorkerGroup, register
from dataproto import DataProto, reduce_metrics

LENGTHS = [9, 1, 7, 3, 5]


class Counter(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO)
    def echo(self, data):
        return data

    @register(Dispatch.DP_COMPUTE_PROTO, pad=True, balance="mask", columns=["mask"], copy=False)
    def count(self, data):
        out = DataProto.from_dict({"length": data.batch["mask"].sum(-1)})
        out.metrics.add("length", out.batch["length"], mask=data.row_mask)
        return out

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function):
        return function()


class Doubler(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO)
    async def double(self, data):
        await asyncio.sleep(0)
        return DataProto.from_dict({"double": data.batch["length"] * 2})


@pytest.fixture(scope="module")
def counters():
    with WorkerGroup(Counter, 2, cpus=0.25) as group:
        yield group


@pytest.fixture
def batch():
    tensors = {
        # Wide enough to go through the object store.
        "mask": (torch.arange(50_000) < torch.tensor(LENGTHS)[:, None]).long(),
        "tokens": torch.nested.nested_tensor(list(map(torch.arange, LENGTHS)), layout=torch.jagged),
        "half": torch.arange(5, dtype=torch.bfloat16),
    }
    return DataProto.from_dict(tensors, {"text": np.array(list("abcde"), dtype=object)})


@pytest.mark.ray
def test_every_kind_of_column_comes_back(counters, batch):
    out = counters.echo(batch)
    assert [row.tolist() for row in out.batch["tokens"].unbind()] == [[*range(n)] for n in LENGTHS]
    assert out.non_tensor_batch["text"].tolist() == list("abcde")
    assert out.equals(batch)


@pytest.mark.ray
def test_futures_carry_rows_and_metrics_between_groups(counters, batch):
    with WorkerGroup(Doubler, 1) as doubler:
        counted = counters.count.submit(counters.echo.submit(batch))
        out = counted.union(doubler.double.submit(counted)).get()
    assert out.batch["double"].tolist() == [18, 2, 14, 6, 10]
    assert reduce_metrics(out.metrics) == {"length": 5}


@pytest.mark.ray
def test_an_error_and_a_death_are_reported(counters):
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        counters.run(lambda: 1 / 0)
    assert counters.run(lambda: os.environ["RANK"]) == ["0", "1"]
    with pytest.raises(WorkerDiedError):
        counters.run(lambda: os._exit(1))
