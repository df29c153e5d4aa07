"""`MetricAccumulator`: exact metrics over a display interval, in bounded memory."""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from dataproto.errors import DataProtoError
from dataproto.metrics import device, entries, kinds, stats
from dataproto.metrics.device import OnDevice
from dataproto.metrics.measure import Measurement, check_weight, operand
from dataproto.metrics.record import MetricsLike, as_metrics
from dataproto.metrics.stats import Stats
from dataproto.validation import key_list

_Part = tuple[Measurement, float]  # with the weight that it has if it is a single number
_Interval = dict[str, tuple[str | None, Stats]]  # each key's declared kind and pooled stats

_REMEMBERED_ADDS = 100
_MAX_DEVICE_PARTS = 64  # pooling on a device takes some thirty kernels, so it is done in bulk
_STATE_VERSION = 1


class MetricAccumulator:
    """Pools metrics from `add` to `flush`. A key in `counters` also gets a total and a rate.

    >>> interval = MetricAccumulator()
    >>> interval.add({"loss": [1.0, 3.0]}, weight=1)  # each step counts once
    >>> interval.add({"loss": 8.0}, weight=1)
    >>> interval.flush()
    {'loss': 5.0}
    """

    def __init__(self, counters: Iterable[str] = (), skip_nan: bool = False) -> None:
        self._counters = tuple(key_list(counters))
        self._skip_nan = skip_nan
        self._totals: dict[str, float] = {}  # up to the last flush over a process group
        self._own_totals: dict[str, float] = {}  # since then
        self._recent_adds: deque[list[tuple[str, int]]] = deque()
        self._seen: Counter[tuple[str, int]] = Counter()
        self._start_interval()

    def add(self, metrics: MetricsLike, weight: Any = None) -> None:
        """Pool the entries not seen yet. With a `weight`, each mean counts with that weight."""
        metrics, weight = as_metrics(metrics), _checked(weight)
        table = metrics._table()
        declared: dict[str, str | None] = {}
        added: dict[str, list[_Part]] = {}
        for key, run in table.items():
            fresh = [entry for entry in run if (key, entry[0]) not in self._seen]
            if not fresh:
                continue
            declared[key] = kinds.agree(key, self._declared.get(key), metrics._declared[key])
            kind = kinds.kind_of(key, declared[key])
            added[key] = [(measured, own_weight) for _, measured, own_weight, _ in fresh]
            if kind == kinds.TIMER:
                added[key] = [(entries.reduce(key, fresh, kind, self._skip_nan) or 0.0, 1.0)]
            elif kind == "mean" and weight is not None:
                declared[key], added[key] = kind, [_reweighed(key, added[key], weight)]
        # Nothing below can fail, so a refused add has changed nothing.
        self._declared.update(declared)
        for key, parts in added.items():
            parts = self._parts.get(key, []) + parts
            if len(parts) > _MAX_DEVICE_PARTS or _device_of(parts) is None:
                parts = [(_pooled(key, parts), 1.0)]
            self._parts[key] = parts
        self._remember([(key, entry[0]) for key, run in table.items() for entry in run])

    def flush(self, group: dist.ProcessGroup | None = None) -> dict[str, float]:
        """End the interval and reduce it; over all the ranks of `group`, if one is given."""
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
        interval, own_totals, seconds = self._share()
        return {
            "version": _STATE_VERSION,
            "interval": {key: [kind, list(pooled)] for key, (kind, pooled) in interval.items()},
            "seconds": seconds,
            "totals": dict(self._totals),
            "own_totals": own_totals,
            "recent_adds": [[list(pair) for pair in add] for add in self._recent_adds],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Keys that were counters stay so, or their totals would go on as means."""
        try:
            if state["version"] != _STATE_VERSION:
                raise ValueError(f"its version is {state['version']}, not {_STATE_VERSION}")
            counters = dict.fromkeys([*self._counters, *state["own_totals"]])
            loaded = MetricAccumulator(counters, self._skip_nan)
            for key, (declared, pooled) in state["interval"].items():
                loaded._declared[key] = kinds.agree(key, loaded._declared.get(key), declared)
                loaded._parts[key] = [(Stats(*pooled), 1.0)]
            loaded._started -= state["seconds"]
            loaded._totals, loaded._own_totals = dict(state["totals"]), dict(state["own_totals"])
            for add in state["recent_adds"]:
                loaded._remember([(key, id_) for key, id_ in add])
        except (KeyError, TypeError, ValueError) as error:
            raise DataProtoError(
                f"Cannot load this as a MetricAccumulator's state_dict(): {error!r}."
            ) from error
        vars(self).update(vars(loaded))

    def _start_interval(self) -> None:
        self._declared: dict[str, str | None] = dict.fromkeys(self._counters, "sum")
        self._parts: dict[str, list[_Part]] = {}
        self._started = time.perf_counter()

    def _remember(self, identities: list[tuple[str, int]]) -> None:
        self._recent_adds.append(identities)
        self._seen.update(identities)
        if len(self._recent_adds) > _REMEMBERED_ADDS:
            for identity in self._recent_adds.popleft():
                self._seen[identity] -= 1
                if not self._seen[identity]:
                    del self._seen[identity]

    def _share(self) -> tuple[_Interval, dict[str, float], float]:
        """This process's interval on the host, its counters' own totals, and its seconds."""
        device.fetch(m for run in self._parts.values() for m, _ in run if isinstance(m, OnDevice))
        interval: _Interval = {}
        for key in list(self._parts):
            try:
                pooled = stats.pool([entries.stats_of(key, *part) for part in self._parts[key]])
            except DataProtoError:
                del self._parts[key]  # Or no later flush could report the other keys.
                raise
            interval[key] = self._declared[key], pooled
        own_totals = dict.fromkeys(self._counters, 0.0) | self._own_totals
        return interval, own_totals, time.perf_counter() - self._started

    def _share_or_error(self) -> Any:
        try:
            return self._share()
        except DataProtoError as error:  # Raising before the collective would hang the others.
            return error


def _gathered(share: Any, group: dist.ProcessGroup) -> list[Any]:
    # Two collectives (sizes, then packed bytes), on the device that the group's backend needs.
    shares: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shares, share, group=group)
    for rank, each in enumerate(shares):
        if isinstance(each, DataProtoError):
            raise DataProtoError(f"On rank {rank}: {each}")
    return shares


def _reduced(intervals: list[_Interval], skip_nan: bool) -> dict[str, float]:
    result = {}
    for key in dict.fromkeys(key for interval in intervals for key in interval):
        declared, parts = None, []
        for own, pooled in (interval[key] for interval in intervals if key in interval):
            declared = kinds.agree(key, declared, own)
            parts.append(pooled.without_nans() if skip_nan else pooled)
        kind = kinds.kind_of(key, declared)
        if kind == kinds.TIMER:
            means = (kinds.value_of(part, "mean") for part in parts)
            kind, parts = "max", [stats.of_number(mean, 1.0) for mean in means if mean is not None]
        if (value := kinds.value_of(stats.pool(parts), kind)) is not None:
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
