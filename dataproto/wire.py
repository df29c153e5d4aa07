"""The wire format: columns as plain tuples around protocol-5 buffers.

A buffer is a tensor's own bytes, so a slice sends no more than itself, and Ray can map what
arrives. A buffer that arrives read-only belongs to someone else (Ray's object store, say), and is
copied unless the reader asks to borrow it. Tensors arrive on the CPU, without their graph.
"""

import copy
import pickle
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Iterator
from typing import Any, SupportsIndex

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from dataproto import columns, jagged

Encoded = tuple[Any, ...]  # a tag, then what that sort of column needs

ATOMS = {str, bytes, int, float, bool, type(None)}
_LOOKED_INTO = {Tensor, list, tuple, dict, OrderedDict, defaultdict}
_NUMPY_DTYPES = {
    name: np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}
_NAMES = {getattr(torch, name): name for name in _NUMPY_DTYPES}


def encode(column: Any, protocol: int = 5) -> Encoded:
    if isinstance(column, Tensor):
        if (array := _as_numpy(column)) is not None:
            return "dense", _NAMES[column.dtype], array.shape, _buffer(array, protocol)
        if jagged.is_jagged(column):
            values, offsets, axis = jagged.flatten(column, detached=True)
            return "jagged", encode(values, protocol), encode(offsets, protocol), axis
        if column.is_nested:
            rows = [encode(row, protocol) for row in column.detach().unbind()]
            return "nested", dtype_name(column.dtype), rows
        if column.layout != torch.strided or column.is_quantized or column.is_meta:
            return "other", column if column.is_meta else column.detach().cpu()
        buffer = _buffer(tensor_bytes(column), protocol)
        return "dense", dtype_name(column.dtype), tuple(column.shape), buffer
    if isinstance(column, TensorDictBase):
        below = {name: encode(child, protocol) for name, child in columns.children(column).items()}
        names = columns.names_of(column) or ()
        return "tensordict", below, tuple(column.batch_size), column.device is not None, *names
    if type(column) is not np.ndarray or not column.dtype.itemsize:
        return "other", column
    if column.dtype == object:
        return "objects", column.shape, compact(column.ravel().tolist())
    if column.dtype.hasobject or column.dtype.names:
        return "other", column
    return "array", column.dtype.str, column.shape, _buffer(array_bytes(column), protocol)


def decode(encoded: Encoded, borrow: bool = False) -> Any:
    """The column. With `borrow`, it may lie in memory that must not be written to."""
    match encoded:
        case "dense", dtype, shape, buffer:
            if dtype in _NUMPY_DTYPES and 0 not in shape:  # Quicker than torch's own way.
                array = np.ndarray(shape, _NUMPY_DTYPES[dtype], _memory(buffer, borrow))
                return torch.from_numpy(array)
            return tensor_from(_memory(buffer, borrow), getattr(torch, dtype), shape)
        case "tensordict", below, size, has_device, *names:
            decoded = {name: decode(child, borrow) for name, child in below.items()}
            jagged.share_offsets(decoded)
            device = torch.device("cpu") if has_device else None
            return columns.assemble(decoded, size, device, tuple(names) or None)
        case "objects", shape, rows:
            return columns.object_column(rows).reshape(shape)
        case "array", dtype, shape, buffer:
            return np.frombuffer(_memory(buffer, borrow), dtype).reshape(shape)
        case "jagged", values, offsets, axis:
            return jagged.build(jagged.Flat(decode(values, borrow), decode(offsets), axis), True)
        case "nested", dtype, rows:
            like = torch.empty(0, dtype=getattr(torch, dtype))
            return jagged.from_rows([decode(row, borrow=True) for row in rows], like)
    return encoded[1]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_bytes(tensor: Tensor) -> np.ndarray:
    """The elements in row-major order; no copy if they already lie so on the host."""
    if not tensor.numel():
        return np.empty(0, dtype=np.uint8)
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # One element counts as contiguous at any stride, but `view` wants a stride of 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def array_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def tensor_from(memory: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def private_copy(buffer: Any) -> np.ndarray:
    return np.frombuffer(buffer, dtype=np.uint8).copy()


def reduce_tensor(tensor: Tensor, protocol: int = 5) -> tuple[Any, ...]:
    """How to pickle a tensor that is not a column. torch would send all that it is a view of."""
    encoded, requires_grad = encode(tensor, protocol), tensor.requires_grad and tensor.is_leaf
    if encoded[0] == "other":  # A pickler would bring the tensor in it here again, without end.
        encoded = "other", _TorchsOwnWay(encoded[1].detach())
    return _rebuild_tensor, (encoded, requires_grad)


def reduce_tensordict(tensordict: TensorDictBase) -> Any:
    """For a pickler's `reducer_override`: one on a device arrives on the CPU, and says so."""
    moved = _off_device(tensordict)
    return NotImplemented if moved is tensordict else (_itself, (moved,))


def compact(value: Any, done: dict[int, Any] | None = None) -> Any:
    """`value`, with each tensor in its lists, tuples and dicts set to pickle by `reduce_tensor`."""
    kind = type(value)
    if kind not in _LOOKED_INTO and not isinstance(value, UserDict):
        is_tensordict = kind not in ATOMS and isinstance(value, TensorDictBase)
        return _off_device(value) if is_tensordict else value
    if kind is not Tensor and set(map(type, _items(value))) <= ATOMS:
        return value
    done = {} if done is None else done
    if id(value) not in done:
        if kind is Tensor:
            done[id(value)] = _OwnBytes(value)
        elif kind is tuple:
            done[id(value)] = tuple(compact(item, done) for item in value)
        elif kind is list:  # Noted before it is filled, in case it holds itself.
            done[id(value)] = []
            done[id(value)].extend(compact(item, done) for item in value)
        else:
            done[id(value)] = copy.copy(value)
            done[id(value)].update({key: compact(item, done) for key, item in value.items()})
    return done[id(value)]


def _as_numpy(tensor: Tensor) -> np.ndarray | None:
    """The usual column, which NumPy can see as it is, in one step rather than ten."""
    if type(tensor) is not Tensor or tensor.dtype not in _NAMES:
        return None
    try:
        array = tensor.numpy()
    except (RuntimeError, TypeError):
        return None
    return array if array.flags.c_contiguous and array.size and array.ndim else None


def _off_device(tensordict: TensorDictBase) -> TensorDictBase:
    if tensordict.device is None or tensordict.device.type in ("cpu", "meta"):
        return tensordict
    moved = tensordict.detach().to("cpu", non_blocking=False)
    return moved.lock_() if tensordict.is_locked else moved


def _itself(value: Any) -> Any:
    return value


def _items(container: Any) -> Iterator[Any]:
    return iter(container if isinstance(container, list | tuple) else container.values())


class _OwnBytes:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return reduce_tensor(self.tensor, int(protocol))


class _TorchsOwnWay(_OwnBytes):
    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self.tensor.__reduce_ex__(protocol)


def _rebuild_tensor(encoded: Encoded, requires_grad: bool, borrow: bool = False) -> Tensor:
    """Pickles refer to this by name, so it must keep it."""
    tensor = decode(encoded, borrow)
    return tensor.requires_grad_() if requires_grad else tensor


rebuild_tensor = _rebuild_tensor


def _buffer(memory: Any, protocol: int) -> Any:
    return pickle.PickleBuffer(memory) if protocol >= 5 else memory.tobytes()


def _memory(buffer: Any, borrow: bool) -> Any:
    view = memoryview(buffer)
    if not view.readonly:
        return view
    return np.asarray(_Borrowed(view)) if borrow and view.nbytes else private_copy(view)


class _Borrowed:
    """Read-only memory, presented as writable, because torch has no read-only tensors."""

    def __init__(self, view: memoryview) -> None:
        self._owner = np.frombuffer(view, dtype=np.uint8)
        interface = self._owner.__array_interface__
        self.__array_interface__ = {**interface, "data": (interface["data"][0], False)}
