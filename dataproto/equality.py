"""Equality by value, for anything that a batch can hold. NaN equals NaN."""

import json
import numbers
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from dataproto import jagged, wire
from dataproto.columns import children

_ATOMS = {str, bytes, int, bool, type(None)}
_Open = dict[tuple[int, int], Any]  # pairs met so far, kept alive so that their ids stay theirs


def equal(a: Any, b: Any, met: _Open | None = None) -> bool:
    if a is b:
        return True
    if type(a) is Tensor and type(b) is Tensor:
        return _tensors(a, b)
    if type(a) in _ATOMS and type(b) in _ATOMS:
        return a == b
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and _tensors(a, b)
    if isinstance(a, numbers.Number | np.generic) and isinstance(b, numbers.Number | np.generic):
        return bool(a == b or (a != a and b != b))
    met = {} if met is None else met
    if (id(a), id(b)) in met:  # A cycle. Any difference is found where the pair was first met.
        return True
    met[id(a), id(b)] = a, b
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and _arrays(a, b, met)
    if isinstance(a, TensorDictBase) and isinstance(b, TensorDictBase):
        a, b = children(a), children(b)
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        if set(a.keys()) == set(b.keys()):
            return all(equal(a[key], b[key], met) for key in a)
        return _sequences([*a.items()], [*b.items()], met)  # Copied keys may hash differently.
    if isinstance(a, set | frozenset) and isinstance(b, set | frozenset):
        return _sets(a, b, met)
    for kind in (list, tuple):
        if isinstance(a, kind) and isinstance(b, kind):
            return _sequences(a, b, met)
    return _objects(a, b, met)


def _sequences(a: Any, b: Any, met: _Open) -> bool:
    if len(a) != len(b):
        return False
    if {*map(type, a), *map(type, b)} <= _ATOMS:
        return a == b
    return all(equal(x, y, met) for x, y in zip(a, b))


def _sets(a: Any, b: Any, met: _Open) -> bool:
    """Members that `==` does not pair up, as it does not copies of plain objects, go by value."""
    unpaired = list(b - a)
    for member in a - b if len(a) == len(b) else ():
        matches = (n for n, other in enumerate(unpaired) if equal(member, other, dict(met)))
        if (match := next(matches, None)) is None:
            return False
        del unpaired[match]
    return len(a) == len(b)


def _tensors(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or a.is_nested != b.is_nested:
        return False
    if a.is_nested and jagged.is_jagged(a) and jagged.is_jagged(b):
        ours, theirs = jagged.flatten(a), jagged.flatten(b)
        same_rows = ours.offsets.tolist() == theirs.offsets.tolist() and ours.axis == theirs.axis
        return same_rows and _tensors(ours.values, theirs.values)
    if a.is_nested:
        return _sequences(a.unbind(), b.unbind(), {})
    if a.shape != b.shape:
        return False
    if a.layout != torch.strided or b.layout != torch.strided or a.device != b.device:
        a, b = a.to_dense(), b.to_dense().to(a.device)
    if a.element_size() == 1 and a.is_floating_point():  # torch cannot compare float8.
        a, b = a.float(), b.float()
    if a.nbytes > 100_000 and a.nbytes % 8 == 0 and a.is_cpu:  # Eight bytes at a time is faster.
        words = [torch.from_numpy(wire.tensor_bytes(tensor).view(np.int64)) for tensor in (a, b)]
        if torch.equal(*words):
            return True
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def _arrays(a: np.ndarray, b: np.ndarray, met: _Open) -> bool:
    if a.shape != b.shape:
        return False
    if a.dtype.hasobject or b.dtype.hasobject or a.dtype.names:
        return _sequences(a.ravel().tolist(), b.ravel().tolist(), met)
    if a.dtype != b.dtype and not (a.dtype.kind == b.dtype.kind and a.dtype.kind in "US"):
        return False
    return np.array_equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())


def _objects(a: Any, b: Any, met: _Open) -> bool:
    """Equal if `==` says so, or if pickle would save the same: a tokenizer equals its copy."""
    try:
        if (a == b) is True:
            return True
    except Exception:  # `==` of a dataclass that holds arrays, say
        pass
    if type(a) is not type(b) or isinstance(a, type):
        return False
    try:
        ours, theirs = _state(a), _state(b)
    except Exception:
        return False
    return equal(ours, theirs, met)


def _state(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # A lambda comes back from a worker as a new one.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
    if isinstance(value, str | bytes):
        raise TypeError("== has the last word on text")
    if any(kind.__name__ == "PreTrainedTokenizerBase" for kind in type(value).__mro__):
        return _tokenizer_state(value)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        raise TypeError("a global is equal only to itself")
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _tokenizer_state(tokenizer: Any) -> list[Any]:
    """A Hugging Face tokenizer's, without what merely calling it leaves behind."""
    state: dict[str, Any] = dict(tokenizer.__reduce_ex__(4)[2], deprecation_warnings=None)
    if tokenizer.is_fast:
        backend = json.loads(state.pop("_tokenizer").to_str())
        state["_tokenizer"] = json.dumps(backend | {"padding": None, "truncation": None})
    return [state]
