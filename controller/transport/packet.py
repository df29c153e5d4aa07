"""Any value as bytes, with its large buffers kept apart so that they are not copied into them."""

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, SupportsIndex

import cloudpickle
from tensordict import TensorDict
from torch import Tensor

from controller.errors import ResourceError, WorkerError
from dataproto import DataProtoError, transit

LARGE = 64 << 10  # Below this, a buffer costs less to copy than to keep apart.
_DISTRIBUTED = ("DTensor", "ShardedTensor")  # by name, since importing them is slow
_OUR_MODULES = ("controller.", "dataproto.")
_sharded_seen: ContextVar[list[bool]] = ContextVar("sharded_seen")


class ByReference:
    """A value that never changes, and that a packet holds as it is, among its `handles`."""


class Packet:
    __slots__ = ("buffers", "data", "handles")

    def __init__(self, data: Any, buffers: list[Any], handles: list[Any]) -> None:
        self.data, self.buffers, self.handles = data, buffers, handles

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        wrap: Any = pickle.PickleBuffer if int(protocol) >= 5 else bytes
        return Packet, (wrap(self.data), [wrap(each) for each in self.buffers], self.handles)


# Bytes if the value is small, which is Ray's quickest path. A `Packet` may share memory with the
# value that it was made of, until a backend has `put` it.
Packed = bytes | Packet


def pack(value: Any, self_contained: bool = False, is_plain: bool = False) -> Packed:
    """`is_plain` promises no tensor, handle or lambda. Pickling is then several times as fast."""
    buffers = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if self_contained or memoryview(buffer).nbytes < LARGE:
            return True
        buffers.append(buffer.raw())
        return False

    handles: list[Any] = []
    if is_plain:
        data = pickle.dumps(value, protocol=5, buffer_callback=stays_inside)
    else:
        pickler = _Pickler(file := io.BytesIO(), protocol=5, buffer_callback=stays_inside)
        pickler.handles = handles
        pickler.dump(value)
        data = file.getvalue()
    return Packet(data, buffers, handles) if buffers or handles or len(data) >= LARGE else data


def unpack(packed: Packed, borrow: bool = False) -> Any:
    """The value, in memory of its own. With `borrow`, its large buffers are left where they are."""
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    buffers = packed.buffers if borrow else map(transit.private_copy, packed.buffers)
    if not packed.handles:
        return pickle.loads(packed.data, buffers=buffers)
    return _Unpickler(packed, buffers).load()


def borrowed(packed: Packed) -> tuple[Any, list[Tensor]]:
    """The value and its tensors, which lie in the packet's memory and must not be written to."""
    packet = Packet(packed, [], []) if isinstance(packed, bytes) else packed
    unpickler = _Borrower(packet)
    return unpickler.load(), unpickler.tensors


def detached(packed: Packed) -> Packed:
    """A copy that shares no memory with the value that it was made of."""
    if isinstance(packed, bytes):
        return packed
    return Packet(packed.data, [*map(transit.private_copy, packed.buffers)], packed.handles)


def same_bytes(a: Packed, b: Packed) -> bool:
    """Whether two values, each packed with `self_contained`, have the same bytes."""
    if isinstance(a, Packet) and isinstance(b, Packet):
        return bytes(a.data) == bytes(b.data) and a.handles == b.handles
    return a == b


def size_of(packed: Packed) -> int:
    parts = [packed] if isinstance(packed, bytes) else [packed.data, *packed.buffers]
    return sum(memoryview(part).nbytes for part in parts)


@contextmanager
def pickling(what: str) -> Iterator[None]:
    """Say what it was that could not be pickled."""
    try:
        yield
    except (DataProtoError, ResourceError, WorkerError):
        raise
    except Exception as error:
        raise DataProtoError(f"{what} cannot be pickled: {error}") from error


@contextmanager
def noting_sharded_tensors() -> Iterator[list[bool]]:
    """Yields a list, which gets an item for each tensor that is packed as just a shard."""
    token = _sharded_seen.set(seen := list[bool]())
    try:
        yield seen
    finally:
        _sharded_seen.reset(token)


def _is_sharded(tensor: Any) -> bool:
    if type(tensor).__name__ == "ShardedTensor":  # as in the sharded `state_dict` of FSDP1
        return len(tensor.local_shards()) < len(tensor.metadata().shards_metadata)
    sizes = zip(tensor.placements, tensor.device_mesh.shape)
    return any(size > 1 and not placement.is_replicate() for placement, size in sizes)


def _handle(index: int) -> Any:
    raise pickle.UnpicklingError("A Ray handle can be read only from the packet that holds it.")


class _Pickler(cloudpickle.Pickler):
    handles: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is Tensor:
            return transit.reduce_tensor(obj)
        if kind is TensorDict:
            return transit.reduce_tensordict(obj)
        # Messages are made of our own named tuples, for which cloudpickle's look-ups are wasted.
        if kind is type and obj.__module__.startswith(_OUR_MODULES):
            return NotImplemented
        if isinstance(obj, tuple) and kind.__module__.startswith(_OUR_MODULES):
            return obj.__reduce_ex__(5)
        if kind.__name__ in _DISTRIBUTED and isinstance(obj, Tensor) and _is_sharded(obj):
            _sharded_seen.get([]).append(True)
        is_rays = kind.__name__ in ("ObjectRef", "ActorHandle") and kind.__module__.startswith(
            "ray"
        )
        if is_rays or isinstance(obj, ByReference):
            # Ray must see these itself, to keep what they refer to alive.
            self.handles.append(obj)
            return _handle, (len(self.handles) - 1,)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, packet: Packet, buffers: Iterable[Any]) -> None:
        super().__init__(io.BytesIO(packet.data), buffers=buffers)
        self._handles = packet.handles

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._handles.__getitem__ if found is _handle else found


class _Borrower(_Unpickler):
    def __init__(self, packet: Packet) -> None:
        super().__init__(packet, packet.buffers)
        self.tensors: list[Tensor] = []

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        # Not a method: the unpickler remembers what it finds, and a cycle would pin the memory.
        return partial(_borrow_tensor, self.tensors) if found is transit.rebuild_tensor else found


def _borrow_tensor(tensors: list[Tensor], encoded: transit.Encoded, requires_grad: bool) -> Tensor:
    tensors.append(transit.rebuild_tensor(encoded, requires_grad, borrow=True))
    return tensors[-1]
