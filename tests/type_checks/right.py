"""Calls that a type checker must accept, with the types it must find. This file is never run."""

from typing import Any, assert_type

import torch
from tensordict import TensorDict

from controller import (
    DataProtoFuture,
    Dispatch,
    Execute,
    Stream,
    Worker,
    WorkerGroup,
    register,
    typed,
    wait,
)
from dataproto import DataProto, DataProtoItem, Metrics, reduce_metrics

Weights = dict[str, torch.Tensor]


class Actor(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO, balance="mask", columns=["ids", "mask"])
    def score(self, data: DataProto, factor: float = 1.0) -> DataProto:
        out = DataProto.from_dict({"scores": data.batch["ids"].sum(-1) * factor})
        out.metrics.add("score", out.batch["scores"], mask=data.row_mask, reduce="distribution")
        return out

    @register(Dispatch.mesh("model"))
    def score_twice(self, data: DataProto) -> DataProto:
        return assert_type(self.score(data, factor=2), DataProto)

    @register(Dispatch.queue(slots=4))
    async def generate(self, prompts: DataProto) -> DataProto:
        return prompts

    @register(Dispatch.ONE_TO_ALL, replay=True)
    def load(self, version: int, weights: Weights) -> bool:
        return True

    @register(Dispatch.ONE_TO_ALL)
    async def warm_up(self, prompts: DataProto) -> int:
        return len(assert_type(await self.generate(prompts), DataProto))

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def weights(self) -> Weights:
        return {}

    @register(execute_mode=Execute.RANK_ZERO)
    def version(self) -> int:
        return 0

    @register(Dispatch.DP_COMPUTE_METRIC)
    def count(self, data: DataProto) -> int:
        return len(data)

    @register(Dispatch.DP_COMPUTE)
    def seed(self, seed: int) -> int:
        return seed

    @register(Dispatch.DP_COMPUTE_PROTO, blocking=False)
    def later(self, data: DataProto) -> DataProto:
        return data


class Child(Actor):
    @register(Dispatch.DP_COMPUTE_PROTO)
    def score(self, data: DataProto, factor: float = 1.0) -> DataProto:
        return super().score(data, factor)


async def drive(batch: DataProto) -> None:
    with WorkerGroup(Child, size=2, backend="local") as group:
        actor = typed(group)
        assert_type(actor.score(batch, factor=2), DataProto)
        assert_type(actor.score.options(pad=True)(batch), DataProto)
        assert_type(actor.generate(batch), DataProto)
        assert_type(actor.load(1, {}), list[bool])
        assert_type(actor.warm_up(batch), list[int])
        assert_type(actor.weights(), Weights)
        assert_type(actor.version(), int)
        assert_type(actor.count(batch), list[int])
        assert_type(actor.seed([1, 2]), Any)
        assert_type(actor.later(batch).get(), Any)
        assert_type(actor.later.submit(batch).get(), Any)

        future = assert_type(actor.score.submit(batch), DataProtoFuture[DataProto])
        assert_type(future.get(), DataProto)
        assert_type(await future, DataProto)
        assert_type(future.get_metrics(), Metrics)
        assert_type(future[:2].repeat(2).select(["scores"]).union(future).get(), DataProto)
        assert_type(DataProtoFuture.concat([*future.chunk(2), batch]).get(), DataProto)
        assert_type(wait([future])[0][0].get(), DataProto)

        version, weights = actor.version.submit(), actor.weights.submit()
        assert_type(actor.score(future, version), DataProto)
        assert_type(actor.load(1, weights), list[bool])
        assert_type(actor.load.submit(version=version, weights=weights).get(), list[bool])

        with Stream(lambda i: batch, actor.generate.submit, batch_size=2) as stream:
            assert_type(next(stream).get(), DataProto)
            assert_type(stream.counts["pending"], int)

    assert_type(batch.batch, TensorDict)
    assert_type(batch[0], DataProtoItem)
    assert_type(batch[:1], DataProto)
    assert_type(reduce_metrics(batch.metrics), dict[str, float])
