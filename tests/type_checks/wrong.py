"""Mistakes, each with the code by which mypy must report it. This file is never run."""

from controller import Dispatch, Worker, WorkerGroup, register, typed
from dataproto import BestTracker, DataProto
from tests.type_checks.right import Actor


def drive(batch: DataProto) -> None:
    actor = typed(WorkerGroup(Actor, size=2))
    actor.scroe(batch)  # attr-defined
    actor.score(batch, factr=2)  # call-arg
    actor.score.submit(batch, factr=2)  # call-arg
    actor.score()  # call-arg
    actor.score("batch")  # arg-type
    actor.load(1, {}).get()  # attr-defined
    actor.score.submit(batch).get().bacth.keys()  # attr-defined
    actor.score.submit(batch).batch.keys()  # attr-defined
    WorkerGroup(Actor, size=2, backend="locl")  # arg-type
    batch.metrics.add("length", 1, reduce="p99")  # arg-type
    BestTracker("loss", mode="lowest")  # arg-type


class Misspelled(Worker):
    @register(Dispatch.DP_COMPUTE_PROTO, balanec="mask")  # call-overload
    def score(self, data: DataProto) -> DataProto:
        return data
