"""A batch's `meta_info` and `metrics` in transit: the fields that all its shards share.

The driver serializes them once a call. Whatever a worker returns as it got it is not sent back:
the worker sends its number, and the driver uses its own object.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from controller.transport.packet import Packed, Packet, pack, same_bytes, unpack
from dataproto import DataProto, Metrics, transit
from dataproto.transit import ExportedMetrics, Layer

_ATOM, _SHARED, _PACKED, _METRICS = range(4)  # how a value of meta_info is sent
_ATOMS = (bool, int, float, type(None))

SentFields = tuple[dict[str, tuple[int, Any]], ExportedMetrics]


class Fields(NamedTuple):
    """The fields of a stored batch. Nothing changes them, so its parts can share one `Fields`."""

    batch: DataProto  # with no columns
    packed: dict[str, Packed]  # values of meta_info as they were when they were stored

    def select(self, keys: Iterable[str] | None) -> Fields:
        if keys is None:
            return self
        batch = self.batch.select(meta_info_keys=keys)
        return Fields(batch, {k: v for k, v in self.packed.items() if k in batch.meta_info})

    def without_metrics(self) -> Fields:
        """verl's programs keep theirs in `meta_info`, and those go too."""
        settings = {k: v for k, v in self.batch.meta_info.items() if not isinstance(v, Metrics)}
        return Fields(transit.fields_of(settings, Metrics()), self.packed)

    def union(self, other: Fields) -> Fields:
        return Fields(self.batch.select().union(other.batch), other.packed | self.packed)

    @classmethod
    def concat(cls, parts: Mapping[int, Fields]) -> Fields:
        """In the order of the parts' numbers, which errors name."""
        distinct: dict[int, tuple[int, Fields]] = {}
        for number in sorted(parts):
            distinct.setdefault(id(parts[number]), (number, parts[number]))
        if len(distinct) == 1:
            return next(iter(parts.values()))
        # `select` compacts the metrics' layers, which would pile up in a chain of concats.
        batch = transit.join_fields({n: each.batch.select() for n, each in distinct.values()})
        return cls(batch, {k: v for _, each in distinct.values() for k, v in each.packed.items()})

    def has_metrics_of(self, other: Fields) -> bool:
        """Whether the two have the same measurements, and not just equal ones."""
        ours, theirs = self.batch, other.batch
        both = transit.join_fields({0: ours, 1: theirs})
        return both.equals(ours) and both.equals(theirs)

    def snapshot(self) -> Fields:
        """The same, safe from what the caller does to its values from now on."""
        values = {k: v for k, v in self.batch.meta_info.items() if _must_be_packed(v)}
        return Fields(self.batch, {k: self.packed.get(k) or _pack(v) for k, v in values.items()})

    def fetch(self) -> DataProto:
        """A copy for the caller. Plain data that it has edited since is restored as it was sent.

        Any other object, such as a tokenizer, is the caller's own.
        """
        batch = self.batch.select()
        for key, before in self.packed.items():
            value = batch.meta_info[key]
            is_data = type(value) in (dict, list, set, np.ndarray, Tensor)
            if is_data and not same_bytes(_pack(value), before):
                sent = unpack(before)
                batch.meta_info[key] = value if transit.equal(value, sent) else sent
        return batch


class SharedValues(NamedTuple):
    """The serialized parts of a call's fields, which `SentFields` refers to by number."""

    values: list[Packed]
    layers: list[Packet]  # so that a large one is mapped, and not copied by each rank


class DriverFields:
    """The driver's side of one call."""

    def __init__(self) -> None:
        self.shared = SharedValues([], [])
        self._values: list[Any] = []
        self._layers: list[Layer] = []
        self._last: tuple[SentFields, Fields] | None = None

    def send(self, fields: Fields) -> SentFields:
        meta: dict[str, tuple[int, Any]] = {}
        for key, value in fields.batch.meta_info.items():
            if _must_be_packed(value):
                meta[key] = _SHARED, len(self._values)
                self._values.append(value)
                self.shared.values.append(fields.packed.get(key) or _pack(value))
            elif isinstance(value, Metrics):
                meta[key] = _METRICS, self._share(value)
            else:
                meta[key] = _ATOM, value
        return meta, self._share(fields.batch.metrics)

    def receive(self, sent: SentFields) -> Fields:
        if self._last is None or self._last[0] != sent:  # Often every rank sends the same.
            packed = {
                key: self.shared.values[body] if how == _SHARED else body
                for key, (how, body) in sent[0].items()
                if how in (_SHARED, _PACKED)
            }
            self._last = sent, Fields(_received(sent, self._values, self._layers), packed)
        return self._last[1]

    def _share(self, metrics: Metrics) -> ExportedMetrics:
        declared, parts = transit.export_metrics(metrics, {})
        numbers = list(range(len(self._layers), len(self._layers) + len(parts)))
        self._layers += map(Layer, parts)
        self.shared.layers.extend(Packet(part, [], []) for part in parts)
        return declared, numbers


class WorkerFields:
    """A worker's side of one call."""

    def __init__(self, shared: SharedValues) -> None:
        self._packed = shared.values
        self._values = [unpack(each) for each in shared.values]
        self._layers = [Layer(each.data) for each in shared.layers]
        self._keys: dict[int, str] = {}

    def receive(self, sent: SentFields) -> DataProto:
        self._keys |= {body: key for key, (how, body) in sent[0].items() if how == _SHARED}
        return _received(sent, self._values, self._layers)

    def send(self, result: DataProto) -> SentFields:
        shared = {layer: number for number, layer in enumerate(self._layers)}
        meta: dict[str, tuple[int, Any]] = {}
        for key, value in result.meta_info.items():
            if _must_be_packed(value):
                meta[key] = self._returned(key, value)
            elif isinstance(value, Metrics):
                meta[key] = _METRICS, transit.export_metrics(value, shared)
            else:
                meta[key] = _ATOM, value
        return meta, transit.export_metrics(result.metrics, shared)

    def _returned(self, key: str, value: Any) -> tuple[int, Any]:
        packed = _pack(value)
        for number, (given, before) in enumerate(zip(self._values, self._packed)):
            if value is not given and self._keys.get(number) != key:
                continue
            # Equal objects may pickle to other bytes; a set does, in another process.
            if same_bytes(packed, before) or (
                value is given and transit.equal(value, unpack(before))
            ):
                return _SHARED, number
        return _PACKED, packed


def is_inline(sent: SentFields) -> bool:
    """Whether it is made of built-in values alone."""
    return not any(isinstance(body, Packet) for _, body in sent[0].values())


def _pack(value: Any) -> Packed:
    return pack(value, self_contained=True)


def _must_be_packed(value: Any) -> bool:
    return type(value) not in _ATOMS and not isinstance(value, Metrics)


def _received(sent: SentFields, values: Sequence[Any], layers: Sequence[Layer]) -> DataProto:
    meta_info = {}
    for key, (how, body) in sent[0].items():
        if how == _METRICS:
            meta_info[key] = transit.restore_metrics(body, layers)
        elif how == _SHARED:
            meta_info[key] = values[body]
        else:
            meta_info[key] = body if how == _ATOM else unpack(body)
    return transit.fields_of(meta_info, transit.restore_metrics(sent[1], layers))
