"""The head of a batch in transit: its `meta_info` and `metrics`, which all its shards share.

The driver serializes a head once a call. Whatever a worker returns as it got it goes back as a
reference, and the driver puts its own object in that place.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from controller.packet import Packed, Packet, pack, same_bytes, unpack
from dataproto import DataProto, Metrics
from dataproto.equality import equal
from dataproto.meta import METRICS_KEY, adopt_metrics
from dataproto.metrics import transport
from dataproto.metrics.entries import Layer

_ATOM, _SHARED, _PACKED, _METRICS = range(4)  # how a value of meta_info is sent
_ATOMS = (bool, int, float, type(None))

Sent = tuple[dict[str, tuple[int, Any]], transport.Exported]


class Common(NamedTuple):
    """The serialized parts of a call's heads, which `Sent` refers to by number."""

    values: list[Packed]
    layers: list[Packet]  # so that a large one is mapped, and not copied by each rank


class Outgoing:
    """The driver's side of one call."""

    def __init__(self) -> None:
        self.common = Common([], [])
        self.may_be_stale = False  # whether the caller can have edited a value since it was packed
        self._values: list[Any] = []
        self._layers: list[Layer] = []

    def send(self, head: DataProto, packed: Mapping[str, Packed]) -> Sent:
        """`packed` has the values that were serialized before."""
        self.may_be_stale |= bool(packed)
        meta: dict[str, tuple[int, Any]] = {}
        for key, value in adopt_metrics(head.meta_info).items():
            if _is_metrics(key, value):
                meta[key] = _METRICS, self._share(value)
            elif type(value) in _ATOMS:
                meta[key] = _ATOM, value
            else:
                meta[key] = _SHARED, len(self._values)
                self._values.append(value)
                self.common.values.append(packed.get(key) or pack_value(value))
        return meta, self._share(head.metrics)

    def receive(self, sent: Sent) -> tuple[DataProto, dict[str, Packed]]:
        """A result's head, and its values as they were serialized."""
        packed = {
            key: self.common.values[body] if how == _SHARED else body
            for key, (how, body) in sent[0].items()
            if how in (_SHARED, _PACKED)
        }
        return _head(sent, self._values, self._layers), packed

    def _share(self, metrics: Metrics) -> transport.Exported:
        declared, parts = transport.export(metrics, {})
        numbers = list(range(len(self._layers), len(self._layers) + len(parts)))
        self._layers += map(Layer, parts)
        self.common.layers.extend(Packet(part, [], []) for part in parts)
        return declared, numbers


class Incoming:
    """A worker's side of one call."""

    def __init__(self, common: Common) -> None:
        self._packed = common.values
        self._values = [unpack(each) for each in common.values]
        self._layers = [Layer(each.data) for each in common.layers]
        self._keys: dict[int, str] = {}

    def receive(self, sent: Sent) -> DataProto:
        self._keys |= {body: key for key, (how, body) in sent[0].items() if how == _SHARED}
        return _head(sent, self._values, self._layers)

    def send(self, result: DataProto) -> Sent:
        shared = {layer: number for number, layer in enumerate(self._layers)}
        meta: dict[str, tuple[int, Any]] = {}
        for key, value in adopt_metrics(result.meta_info).items():
            if _is_metrics(key, value):
                meta[key] = _METRICS, transport.export(value, shared)
            else:
                meta[key] = (_ATOM, value) if type(value) in _ATOMS else self._returned(key, value)
        return meta, transport.export(result.metrics, shared)

    def _returned(self, key: str, value: Any) -> tuple[int, Any]:
        packed = pack_value(value)
        for number, (given, before) in enumerate(zip(self._values, self._packed)):
            if value is not given and self._keys.get(number) != key:
                continue
            # Equal objects may pickle to other bytes; a set does, in another process.
            if same_bytes(packed, before) or (value is given and equal(value, unpack(before))):
                return _SHARED, number
        return _PACKED, packed


def pack_value(value: Any) -> Packed:
    return pack(value, self_contained=True)


def pack_values(meta_info: dict[str, Any], packed: Mapping[str, Packed]) -> dict[str, Packed]:
    """A snapshot of the values that could change before they are sent."""
    return {
        key: packed.get(key) or pack_value(value)
        for key, value in adopt_metrics(meta_info).items()
        if type(value) not in _ATOMS and not _is_metrics(key, value)
    }


def restore_changed(meta_info: dict[str, Any], packed: Mapping[str, Packed]) -> None:
    """Put back data that the caller edited after it was sent. An object stays the caller's own."""
    for key, before in packed.items():
        is_data = type(meta_info.get(key)) in (dict, list, set, np.ndarray, Tensor)
        if is_data and not same_bytes(pack_value(meta_info[key]), before):
            sent = unpack(before)
            meta_info[key] = meta_info[key] if equal(meta_info[key], sent) else sent


def _is_metrics(key: str, value: Any) -> bool:
    return key == METRICS_KEY and isinstance(value, Metrics)


def _head(sent: Sent, values: Sequence[Any], layers: Sequence[Layer]) -> DataProto:
    meta_info = {}
    for key, (how, body) in sent[0].items():
        if how == _METRICS:
            meta_info[key] = transport.restore(body, layers)
        else:
            meta_info[key] = (
                body if how == _ATOM else values[body] if how == _SHARED else unpack(body)
            )
    return DataProto._of(None, {}, meta_info, transport.restore(sent[1], layers), None)
