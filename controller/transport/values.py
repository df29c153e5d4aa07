"""Results and arguments that are not one batch. Like a `StoredBatch`, each can be fetched."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module

from controller.transport.batch import StoredBatch
from controller.transport.packet import ByReference, pack, unpack
from controller.transport.store import Handle, Lendable, Store, StoredObject, unpickling
from controller.transport.weights.writer import Manifest
from dataproto import DataProto, DataProtoError, Metrics, transit

_DEEPEST = 3  # the levels of dicts and lists in which tensors are looked for


class ValueHeader(NamedTuple):
    """What a dispatch mode may need to know of a value without fetching it."""

    type_name: str
    sequence: type | None = None  # list or tuple, if it is one
    length: int | None = None  # of a sequence or an array
    is_collection: bool = False  # whether it holds several things, as a batch would
    tensordict_size: list[int] | None = None
    has_sharded_tensor: bool = False  # such as a `DTensor`, of which it holds one rank's shard
    tensors: frozenset[str] | None = None  # see `tensor_names`

    @classmethod
    def of(cls, value: Any, has_sharded_tensor: bool = False) -> ValueHeader:
        name = type(value).__name__
        if type(value) in transit.ATOMS:
            return cls(name)
        tensors = tensor_names([value])
        for sequence in (list, tuple):
            if isinstance(value, sequence):
                return cls(name, sequence, len(value), True, None, has_sharded_tensor, tensors)
        length = None
        if isinstance(value, np.ndarray | Tensor) and value.ndim > 0:
            length = len(value) if isinstance(value, np.ndarray) else value.size(0)
        is_collection = isinstance(value, Sized) and not isinstance(value, str | bytes)
        is_collection |= hasattr(type(value), "chunk")
        size = transit.tensordict_size(value)
        return cls(name, None, length, is_collection, size, has_sharded_tensor, tensors)


@dataclass(eq=False)
class StoredValue(Lendable):
    """Any value, as one object in the store."""

    stored: StoredObject
    header: ValueHeader
    _metrics: Metrics | None = None

    @classmethod
    def of(cls, value: Any, store: Store) -> StoredValue:
        return cls(StoredObject.put(store, pack(value)), ValueHeader.of(value))

    def fetch(self) -> Any:
        with unpickling([self.stored]):
            value = unpack(self.stored.get())
        self.check()  # A worker may have written to it meanwhile.
        return value

    def metrics(self) -> Metrics:
        if self._metrics is None:  # Once only: numbers in a dict get their identity when read.
            self._metrics = metrics_of(self.fetch())
        return self._metrics


@dataclass(eq=False, kw_only=True)
class StoredShards(StoredValue):
    """One rank's part of a model, for `Dispatch.WEIGHTS` to join with the others."""

    manifest: Manifest

    def chunks(self) -> list[Handle]:
        return self.stored.handle.handles

    def fetch(self) -> Any:
        raise DataProtoError(
            f"One rank's part of {self.stored.method} cannot be read alone. Get the call's Weights."
        )


@dataclass(eq=False)
class ValueList:
    """A list whose items are kept apart, such as a result of each rank."""

    items: list[Any]
    sequence: type = list

    def fetch(self) -> Any:
        return self.sequence(map(fetched, self.items))

    def metrics(self) -> Metrics:
        return Metrics([item.metrics() for item in self.items if item is not None])


@dataclass(eq=False)
class Computed:
    """What a function on the driver returns. It is called once, when the value is first needed."""

    function: Callable[[], Any] | None
    _value: Any = None
    _error: Exception | None = None
    _metrics: Metrics | None = None
    _lock: Any = field(default_factory=threading.RLock)

    def fetch(self) -> Any:
        with self._lock:
            if self.function is not None:
                try:
                    self._value = self.function()
                except Exception as error:
                    self._error = error
                self.function = None
        if self._error is not None:
            raise self._error
        return self._value

    def metrics(self) -> Metrics:
        if self._metrics is None:
            self._metrics = metrics_of(self.fetch())
        return self._metrics


Result = StoredBatch | StoredValue | ValueList | Computed


def fetched(value: Any) -> Any:
    """The value that a result stands for. Anything else stands for itself."""
    return value.fetch() if isinstance(value, Result) else value


def tensor_names(values: Iterable[Any], prefix: str = "", depth: int = 0) -> frozenset[str] | None:
    """None if the values hold no tensor. Otherwise the names of those in a dict, in a list of pairs
    or in `Weights`. A list is judged by its first item.
    """
    found: list[frozenset[str] | None] = []
    for value in values:
        if type(value) in transit.ATOMS or depth > _DEEPEST:
            continue
        if isinstance(value, Tensor | Module):
            found.append(frozenset([prefix] if prefix else []))
        elif isinstance(value, StoredValue):
            found.append(value.header.tensors)
        elif isinstance(value, ByReference) and isinstance(value, Mapping):  # It reads no tensor.
            found.append(frozenset(f"{prefix}.{name}" for name in value))
        elif isinstance(value, Mapping):
            found += [
                tensor_names([each], f"{prefix}.{name}", depth + 1) for name, each in value.items()
            ]
        elif isinstance(value, list | tuple) and value:
            first = value[0]
            if isinstance(first, list | tuple) and len(first) == 2 and isinstance(first[0], str):
                found += [
                    tensor_names(pair[1:], f"{prefix}.{pair[0]}", depth + 1)
                    for pair in value
                    if isinstance(pair, list | tuple) and pair
                ]
            else:
                found.append(tensor_names([first], prefix, depth + 1))
    names = [each for each in found if each is not None]
    return frozenset().union(*names) if names else None


def metrics_of(result: Any) -> Metrics:
    results = result if isinstance(result, list) else [result]
    return Metrics([each.metrics if isinstance(each, DataProto) else each for each in results])
