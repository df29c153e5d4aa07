"""Values as JSON and bytes, so that a saved batch loads without running code.

None, booleans, numbers, text and lists are themselves. Anything else is a JSON object with one
key, which names its sort. Bytes lie in one heap, and are referred to as `[start, stop]`.
"""

import pickle
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import cloudpickle
import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from tensordict import TensorDict
from torch import Tensor

from dataproto import columns, jagged, wire
from dataproto.errors import DataProtoError
from dataproto.meta import MetaInfo
from dataproto.metrics import kinds, stats
from dataproto.metrics.distribution import Median
from dataproto.metrics.entries import Entry, Table
from dataproto.metrics.record import Metrics
from dataproto.metrics.series import Series
from dataproto.metrics.stats import Stats

MAX_DEPTH = 100

# Columns of these types are also tensors of the safetensors file, where other tools can read them.
_NAMED_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_BYTES = {kind.__name__: kind for kind in (bytes, bytearray)}
# NumPy 1 has no such dtype, and reads a column that was saved with it as objects.
_STRINGS = np.dtypes.StringDType() if hasattr(np.dtypes, "StringDType") else None


class NeedsPickleError(DataProtoError):
    """The file is sound, but reading it would run code."""


class Writer:
    def __init__(self) -> None:
        self.heap = bytearray()
        self.named: dict[str, Tensor] = {}

    def node(self, value: Any, depth: int = 0, name: str | None = None) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 2**63):
            return value
        if depth > MAX_DEPTH:
            raise DataProtoError(
                f"Cannot save a value that is nested more than {MAX_DEPTH} deep, or holds itself."
            )

        def each(items: Any) -> list[Any]:
            return [self.node(item, depth + 1) for item in items]

        if kind is list:
            return each(value)
        if kind is Series:
            return {"series": self.node(value._snapshot)}
        if kind in _COLLECTIONS.values():
            return {kind.__name__: each(value)}
        if kind in _BYTES.values():
            return {kind.__name__: self._put(value)}
        if kind in (dict, OrderedDict, defaultdict, Counter, MetaInfo):
            return {"dict": [each(value.keys()), each(value.values())]}
        if kind is int:
            return {"int": hex(value)}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is Metrics:
            return {"metrics": self._metrics(value)}
        if kind is Median:
            return float(value)
        if kind is TensorDict:
            below = {
                key: self.node(child, depth + 1, name and f"{name}/{key}")
                for key, child in columns.children(value).items()
            }
            return {"tensordict": [list(value.batch_size), below]}
        if isinstance(value, Tensor) and (node := self._tensor(jagged.detach(value), name)):
            return node
        if kind is np.ndarray and _STRINGS is not None and value.dtype == _STRINGS:
            return {"strings": [value.shape, value.ravel().tolist()]}
        if kind is np.ndarray and value.dtype == object:
            return {"objects": [value.shape, each(value.ravel().tolist())]}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            descr, span = self.node(dtype_to_descr(array.dtype)), self._put(array.tobytes())
            return {"array" if kind is np.ndarray else "scalar": [descr, array.shape, span]}
        try:
            return {"pickle": [kind.__qualname__, self._put(cloudpickle.dumps(value))]}
        except Exception as error:
            raise DataProtoError(f"Cannot save a {kind.__qualname__}: {error}") from error

    def _metrics(self, metrics: Metrics) -> list[Any]:
        def written(entry: Entry) -> list[Any]:
            id_, value, weight, rank = entry
            return [id_, stats.to_plain(value) if isinstance(value, Stats) else value, weight, rank]

        declared, table = metrics._on_host()
        return [[key, declared[key], [*map(written, table.get(key, ()))]] for key in declared]

    def _tensor(self, tensor: Tensor, name: str | None) -> dict[str, Any] | None:
        dtype = wire.dtype_name(tensor.dtype)
        if jagged.is_jagged(tensor):
            values, offsets, axis = jagged.flatten(tensor, detached=True)
            return {"jagged": [self.node(values), offsets.diff().tolist(), axis]}
        if tensor.is_nested:
            return {"nested": [dtype, [self.node(row) for row in tensor.unbind()]]}
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            return None
        memory = wire.tensor_bytes(tensor)
        if name and name.isprintable() and name not in self.named and tensor.dtype in _NAMED_DTYPES:
            # safetensors refuses tensors that share memory, as two columns may.
            self.named[name] = wire.tensor_from(memory.copy(), tensor.dtype, tuple(tensor.shape))
            return {"named": name}
        return {"tensor": [dtype, list(tensor.shape), self._put(memory.data)]}

    def _put(self, data: Any) -> list[int]:
        start = len(self.heap)
        self.heap += data
        return [start, len(self.heap)]


class Reader:
    def __init__(self, heap: np.ndarray, named: dict[str, Tensor], allow_pickle: bool) -> None:
        self._heap, self._named, self._allow_pickle = heap, named, allow_pickle

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((sort, body),) = node.items()
        match sort, body:
            case "tuple" | "set" | "frozenset" | "Size", items:
                return _COLLECTIONS[sort](self.value(items))
            case "bytes" | "bytearray", span:
                return _BYTES[sort](self._get(span))
            case "dict", [keys, values]:
                return dict(zip(self.value(keys), self.value(values), strict=True))
            case "int", digits:
                return int(digits, 16)
            case "complex", [real, imaginary]:
                return complex(real, imaginary)
            case "metrics", series:
                return _metrics(series)
            case "series", metrics:
                (only,) = self.value(metrics).values()
                return only
            case "tensordict", [size, below]:
                children = {key: self.value(child) for key, child in below.items()}
                jagged.share_offsets(children)
                return TensorDict(children, batch_size=size)
            case "named", name:
                return self._named[name]
            case "tensor", [dtype, shape, span]:
                return wire.tensor_from(self._get(span), _dtype(dtype), tuple(shape))
            case "jagged", [values, lengths, axis]:
                values, offsets = self.value(values), torch.tensor([0, *lengths]).cumsum(0)
                if min(lengths, default=0) < 0 or sum(lengths) != len(values):
                    raise ValueError("a jagged column's lengths do not fit its values")
                return jagged.build(jagged.Flat(values, offsets, axis))
            case "nested", [dtype, rows]:
                return jagged.from_rows(self.value(rows), torch.empty(0, dtype=_dtype(dtype)))
            case "strings", [shape, items]:
                return np.array(items, object if _STRINGS is None else _STRINGS).reshape(shape)
            case "objects", [shape, items]:
                return columns.object_column(self.value(items)).reshape(shape)
            case "array" | "scalar", [descr, shape, span]:
                dtype = descr_to_dtype(self.value(descr))
                array = np.frombuffer(self._get(span), dtype).reshape(shape)
                return array if sort == "array" else array[()]
            case "pickle", [type_name, span]:
                if not self._allow_pickle:
                    raise NeedsPickleError(f"it holds a pickled {type_name}")
                return pickle.loads(self._get(span).data)
        raise ValueError(f"it holds a value of the unknown sort {sort!r}")

    def _get(self, span: list[int]) -> np.ndarray:
        start, stop = span
        return self._heap[start:stop].copy()


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype


def _metrics(series: list[Any]) -> Metrics:
    def measured(value: Any) -> float | Stats:
        return stats.from_plain(value) if isinstance(value, list) else float(value)

    declared = {key: kind for key, kind, _ in series}
    named = {kinds.split(each)[0] for each in declared.values()}
    if unknown := named - {None, kinds.TIMER, kinds.WEIGHTED, *kinds.REDUCTIONS}:
        raise ValueError(f"it has metrics of the unknown kinds {unknown}")
    table: Table = {
        key: [(int(id_), measured(value), float(w), int(rank)) for id_, value, w, rank in run]
        for key, _, run in series
    }
    return Metrics._of(declared, table)
