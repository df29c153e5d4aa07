"""`MetricAccumulator`: exact metrics over a display interval, without keeping their entries."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dataproto.errors import DataProtoError
from dataproto.metrics import device, distribution, entries, kinds, labels, stats
from dataproto.metrics.counted import CountedEntries
from dataproto.metrics.device import OnDevice
from dataproto.metrics.measure import Measurement, check_weight, operand
from dataproto.metrics.record import MetricsLike, as_metrics
from dataproto.metrics.stats import Stats
from dataproto.validation import key_list

_Part = tuple[Measurement, float]  # with the weight that it has if it is a single number
_Interval = dict[str, tuple[str | None, Stats]]  # each key's declared kind and pooled stats

_MAX_DEVICE_PARTS = 64  # pooling on a device takes some thirty kernels, so it is done in bulk
_MAX_DEVICE_DISTRIBUTIONS = 4  # each may take 284 kB
_STATE_VERSIONS = (1, 2, 3)  # 2 adds labels and distributions, and 3 remembers every entry


class MetricAccumulator:
    """Pools metrics over an interval, from one `flush` to the next.

    A key in `counters` is summed, and also reported as `KEY/total` and `KEY/per_second`. With
    `skip_nan`, NaN elements are dropped. Several threads may use one accumulator at once.

    >>> interval = MetricAccumulator()
    >>> interval.add({"loss": [1.0, 3.0]}, weight=1)  # each step counts once
    >>> interval.add({"loss": 8.0}, weight=1)
    >>> interval.flush()
    {'loss': 5.0}
    """

    _declared: dict[str, str | None]

    def __init__(self, counters: Iterable[str] = (), skip_nan: bool = False) -> None:
        self._lock = threading.RLock()
        self._counters = tuple(key_list(counters))
        self._skip_nan = skip_nan
        self._totals: dict[str, float] = {}  # up to the last flush over a process group
        self._own_totals: dict[str, float] = {}  # since then
        self._counted = CountedEntries()
        self._start_interval()

    def add(self, metrics: MetricsLike, weight: Any = None) -> None:
        """Pool the entries that no earlier add had.

        With a `weight`, each key of the kind `mean` counts with that weight, so `weight=1` makes
        each step count once. With none, each element counts once.

        A distribution always counts elements, and a timer is averaged over the adds that had it.
        Remembering an entry takes under a byte. A counter's total is exact up to 2^53.
        """
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(MetricAccumulator.add)(self, metrics, weight)
        (theirs, table), weight = as_metrics(metrics)._contents(), _checked(weight)
        # Another thread's `Metrics.add` may still append to a run, and each is read twice here.
        table = {key: run.copy() for key, run in table.items()}
        with self._lock:
            fresh = {
                key: found
                for key, run in table.items()
                if (found := [entry for entry in run if not self._counted.has(key, entry[0])])
            }
            declared = self._declared_with({key: kinds.inherited(theirs, key) for key in fresh})
            pooled: dict[str, list[_Part]] = {}
            for key, run in fresh.items():
                kind = kinds.kind_in(declared, key)
                parts = [(measured, own_weight) for _, measured, own_weight, _ in run]
                if kind == kinds.TIMER:
                    parts = [(entries.reduce(key, run, kind, self._skip_nan) or 0.0, 1.0)]
                elif kind == "mean" and weight is not None:
                    declared[key] = kinds.agree(key, declared[key], kind)
                    parts = [_reweighed(key, parts, weight)]
                pooled[key] = _bounded(key, self._parts.get(key, []) + parts, kind)
            # Nothing below can fail, so a refused add has changed nothing.
            self._declared = declared
            self._parts.update(pooled)
            for key, run in fresh.items():
                for entry in run:
                    self._counted.add(key, entry[0])
            self._counted.compress_idle()

    def flush(self, group: dist.ProcessGroup | None = None) -> dict[str, float]:
        """End the interval, and return it reduced as by `reduce_metrics`.

        With a process `group`, all its ranks must call this, and each gets the result over all.

        That takes two collectives, whatever keys each rank has. Each rank must have added only what
        it measured itself. A timer is then the slowest rank's average.
        """
        with self._lock:
            shares = [self._share()] if group is None else _gathered(self._share_or_error(), group)
            result = _reduced([share[0] for share in shares], self._skip_nan)
            seconds = max(share[2] for share in shares)
            for key in dict.fromkeys(key for share in shares for key in share[1]):
                count = result.setdefault(key, 0.0)
                self._own_totals[key] = count + sum(share[1].get(key, 0.0) for share in shares)
                total = self._totals.get(key, 0.0) + self._own_totals[key]
                if group is not None:
                    self._totals[key], self._own_totals[key] = total, 0.0
                result[f"{key}/total"] = total
                result[f"{key}/per_second"] = count / seconds if seconds else 0.0
            self._start_interval()
            return result

    def state_dict(self) -> dict[str, Any]:
        """Everything, the open interval included, as plain lists and dicts."""
        with self._lock:
            interval, own_totals, seconds = self._share()
            return {
                "version": _STATE_VERSIONS[-1],
                "interval": {key: [d, stats.to_plain(s)] for key, (d, s) in interval.items()},
                "seconds": seconds,
                "totals": dict(self._totals),
                "own_totals": own_totals,
                "counted": self._counted.to_plain(),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict()`. Keys that were counters there stay counters."""
        try:
            if state["version"] not in _STATE_VERSIONS:
                raise ValueError(f"its version is {state['version']}, not in {_STATE_VERSIONS}")
            counters = dict.fromkeys([*self._counters, *state["own_totals"]])
            loaded = MetricAccumulator(counters, self._skip_nan)
            for key, (declared, pooled) in state["interval"].items():
                loaded._declared[key] = kinds.agree(key, loaded._declared.get(key), declared)
                loaded._parts[key] = [(stats.from_plain(pooled), 1.0)]
            loaded._started -= state["seconds"]
            loaded._totals, loaded._own_totals = dict(state["totals"]), dict(state["own_totals"])
            if state["version"] < 3:
                loaded._counted = _counted_in(state["recent_adds"])
            else:
                loaded._counted = CountedEntries.from_plain(state["counted"])
        except (KeyError, TypeError, ValueError) as error:
            raise DataProtoError(
                f"Cannot load this as a MetricAccumulator's state_dict(): {error!r}."
            ) from error
        with self._lock:
            vars(self).update(loaded.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            state = {name: copy.copy(v) for name, v in vars(self).items() if name != "_lock"}
            return state | {"_counted": copy.deepcopy(self._counted)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_counted" not in state:  # a pickle of release 0.1
            state["_counted"] = _counted_in(state.pop("_recent_adds"))
            del state["_seen"]
        vars(self).update(state, _lock=threading.RLock())

    def _start_interval(self) -> None:
        self._declared = dict.fromkeys(self._counters, "sum")
        self._parts: dict[str, list[_Part]] = {}
        self._started = time.perf_counter()

    def _declared_with(self, added: kinds.Declared) -> dict[str, str | None]:
        """A copy of the interval's declarations, with those that an add brings."""
        ours = self._declared
        labels.check_count(ours, added)
        declared = ours | {key: kinds.agree(key, ours.get(key), added[key]) for key in added}
        if declared != ours:
            distribution.check_names(declared)
        return declared

    def _share(self) -> tuple[_Interval, dict[str, float], float]:
        """This process's interval on the host, its counters' own totals, and its seconds."""
        device.fetch(m for run in self._parts.values() for m, _ in run if isinstance(m, OnDevice))
        interval: _Interval = {}
        for key, parts in self._parts.items():
            try:
                kind = kinds.kind_in(self._declared, key)
                pooled = entries.pool(key, [entries.stats_of(key, *part) for part in parts], kind)
            except DataProtoError:
                self._parts[key] = []  # Or no later flush could report the other keys.
                raise
            interval[key] = self._declared[key], pooled
        own_totals = dict.fromkeys(self._counters, 0.0) | self._own_totals
        return interval, own_totals, time.perf_counter() - self._started

    def _share_or_error(self) -> Any:
        try:
            return self._share()
        except DataProtoError as error:  # Raising before the collective would hang the others.
            return error


def _counted_in(adds: Iterable[Iterable[tuple[str, int]]]) -> CountedEntries:
    """From an older state, which lists the entries of its last 100 adds."""
    counted = CountedEntries()
    for add in adds:
        for key, id_ in add:
            counted.add(key, id_)
    return counted


def _gathered(share: Any, group: dist.ProcessGroup) -> list[Any]:
    # Two collectives (sizes, then packed bytes), on the device that the group's backend needs.
    shares: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shares, share, group=group)
    for rank, each in enumerate(shares):
        if isinstance(each, DataProtoError):
            raise DataProtoError(f"On rank {rank}: {each}")
    return shares


def _reduced(intervals: list[_Interval], skip_nan: bool) -> dict[str, float]:
    declared: dict[str, str | None] = {}
    by_key: dict[str, list[Stats]] = {}
    for interval in intervals:
        for key, (own, pooled) in interval.items():
            declared[key] = kinds.agree(key, declared.get(key), own)
            by_key.setdefault(key, []).append(pooled.without_nans() if skip_nan else pooled)
    distribution.check_names(declared)
    result: dict[str, float] = {}
    for key, parts in by_key.items():
        kind = kinds.kind_in(declared, key)
        if kind == kinds.TIMER:
            means = (kinds.value_of(part, "mean") for part in parts)
            kind, parts = "max", [stats.of_number(mean, 1.0) for mean in means if mean is not None]
        if kind == kinds.DISTRIBUTION:
            result |= distribution.report(key, distribution.pool(key, parts))
        elif (value := kinds.value_of(stats.pool(parts), kind)) is not None:
            result[key] = value
    return result


def _checked(weight: Any) -> Tensor | float | None:
    if weight is None:
        return None
    name = "MetricAccumulator.add"
    number = operand(name, "weight", weight)
    if not isinstance(number, float) and np.prod(number.shape) != 1:
        raise DataProtoError(f"{name} takes one weight, not {tuple(number.shape)} of them.")
    if isinstance(number, Tensor):
        return number
    number = float(np.asarray(number).item())
    check_weight(name, number)
    return number


def _device_of(parts: list[_Part]) -> Any:
    return next((m.tensor.device for m, _ in parts if isinstance(m, OnDevice)), None)


def _bounded(key: str, parts: list[_Part], kind: str) -> list[_Part]:
    """The parts, pooled into one unless they are a few on a device."""
    where = _device_of(parts)
    if kind != kinds.DISTRIBUTION:
        is_few = where is not None and len(parts) <= _MAX_DEVICE_PARTS
        return parts if is_few else [(_pooled(key, parts), 1.0)]
    # The order of a distribution's parts does not matter, so those on the host stay there.
    on_host = [entries.stats_of(key, m, w) for m, w in parts if not isinstance(m, OnDevice)]
    on_device = [(m, w) for m, w in parts if isinstance(m, OnDevice)]
    if any(m.tally is None and not m.is_number for m, _ in on_device):
        raise distribution.not_counted(key)
    if len(on_device) > _MAX_DEVICE_DISTRIBUTIONS:
        on_device = [(device.pool_distributions(on_device, where), 1.0)]
    return [(distribution.pool(key, on_host), 1.0), *on_device]


def _pooled(key: str, parts: list[_Part], where: Any = None) -> Stats | OnDevice:
    where = _device_of(parts) or where
    if where is None:
        return stats.pool([entries.stats_of(key, *part) for part in parts])
    mixed = [(m, w) if isinstance(m, OnDevice) else entries.stats_of(key, m, w) for m, w in parts]
    return device.pool(mixed, where)


def _reweighed(key: str, parts: list[_Part], weight: Tensor | float) -> _Part:
    """The parts' mean, as one part of the given weight."""
    if isinstance(weight, float) and len(parts) == 1:
        measured, own_weight = parts[0]
        if isinstance(measured, float) or (isinstance(measured, OnDevice) and measured.is_number):
            return measured, weight if own_weight else 0.0
    pooled = _pooled(key, parts, weight.device if isinstance(weight, Tensor) else None)
    if isinstance(pooled, OnDevice):
        return device.reweigh(pooled, weight), 1.0
    mean = stats.of_number(pooled.mean, float(weight)) if pooled.weight else Stats()
    return mean._replace(nans=mean.nans + pooled.nans if weight else 0.0), 1.0
