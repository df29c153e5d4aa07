"""A worker that runs whatever function it is sent, under every combination of options."""

import itertools
import time
from pathlib import Path

from controller import Dispatch, Execute, Worker, register
from dataproto import DataProto


def _run(self, function, *args, **kwargs):
    return function(self, *args, **kwargs)


def _chunks(group, function, data):
    return ([function] * group.world_size, data.chunk(group.world_size)), {}


def _ask_for_ranks(group):
    return (group.everywhere(lambda worker: worker.rank),), {}


def _ask_then_concat(group, results):
    group.all_to_all(group.all_to_all(None))
    return DataProto.concat(results)


CUSTOM = {"dispatch_fn": _chunks, "collect_fn": lambda group, results: DataProto.concat(results)}
MODES = {"rows": Dispatch.DP_COMPUTE_PROTO, "mesh": Dispatch.mesh("pairs"), "custom": CUSTOM}


class Probe(Worker):
    def __init__(self):
        self.rank_in_init = self.rank, self.world_size
        # Shards are not in rank order, and the collector is not a shard's first rank.
        shards = -(-self.world_size // 2)
        is_last = self.rank % 2 or self.rank == self.world_size - 1
        self.register_mesh("pairs", dp_rank=shards - 1 - self.rank // 2, is_collect=is_last)

    @register(Dispatch.ONE_TO_ALL, replay=False)
    def everywhere(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)

    @register(Dispatch.ONE_TO_ALL, copy=False, replay=False)
    def everywhere_borrowed(self, function, *args):
        return function(self, *args)

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO, replay=False)
    def on_zero(self, function, *args):
        return function(self, *args)

    @register(Dispatch.ALL_TO_ALL, replay=False)
    def all_to_all(self, value):
        return value

    @register(Dispatch.DP_COMPUTE, blocking=False)
    def by_rank(self, value):
        return self.rank, value

    @register(Dispatch.DP_COMPUTE_METRIC)
    def count(self, data):
        return {"rows": len(data)}

    @register(Dispatch.DP_COMPUTE_PROTO, materialize_futures=False)
    def lazily(self, future):
        return future.get()

    @register({"dispatch_fn": _ask_for_ranks, "collect_fn": lambda group, results: results})
    def asks_first(self, rank):
        return 10 + rank

    @register({"dispatch_fn": _chunks, "collect_fn": _ask_then_concat})
    def asks_last(self, function, data):
        return function(self, data)

    @register(Dispatch.DP_COMPUTE_METRIC, balance="cost")
    def listed_balanced(self, function, *args):
        return function(self, *args)

    @register(Dispatch.queue())
    def queued(self, function, *args):
        return function(self, *args)

    def unregistered(self):
        return self.rank


def method_name(mode="rows", pad=False, balance=False, columns=False, borrow=False):
    return (
        mode + "_padded" * pad + "_balanced" * balance + "_narrow" * columns + "_borrowed" * borrow
    )


for _mode, _pad, _balance, _columns, _borrow in itertools.product(MODES, *[(False, True)] * 4):
    _options = register(
        MODES[_mode],
        pad=_pad,
        balance="cost" if _balance else None,
        columns=("id", "text", ("nested", "even")) if _columns else None,
        copy=not _borrow,
    )
    setattr(Probe, method_name(_mode, _pad, _balance, _columns, _borrow), _options(_run))


def echo(worker, data):
    return data


def measure(worker, data, key):
    ids, real = data.batch["id"], data.row_mask
    for kind in ("mean", "sum", "std", "max"):
        data.metrics.add(f"{key}/{kind}", ids, mask=real, reduce=kind)
    return data


def sizes(worker, data):
    return DataProto(metrics={"rows": len(data)})


def fail_on(worker, data, *ranks):
    if worker.rank in ranks:
        raise KeyError("lost")
    return data


def wait_for(path, seconds=60):
    deadline = time.monotonic() + seconds
    while not Path(path).exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.01)
