"""The object store, as the driver sees it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from controller.errors import ResourceError, ResultError, WorkerDiedError, WorkerError, name_ranks
from controller.transport.packet import Packed, Packet
from dataproto import DataProtoError

Handle = Any  # What a store gives for a packed value. Small values are their own handles, as bytes.
Node = str | None
Derivation = tuple[Handle, Node, Callable[[Packed], Packed]]  # the arguments of `derive`


class Store(Protocol):
    node: Node  # the driver's
    capacity: float  # in bytes, of the node that has the least

    def put(self, packed: Packed) -> Handle:
        """Keep a snapshot, for as long as its handle lives."""

    def get(self, handles: Sequence[Handle]) -> list[Packed]: ...

    def derive(self, handle: Handle, node: Node, function: Callable[[Packed], Packed]) -> Handle:
        """Store `function(object)`. It runs in a helper process on the object's `node`."""

    def derive_once(self, source: str, derivations: Sequence[Derivation]) -> list[Handle]:
        """`derive` for each. Readers of one `source` that ask for the same share its result."""

    def prefetch(self, handles: Sequence[Handle]) -> Callable[[], list[Packed]]:
        """Start a `get`, and return what waits for it. That may block an event loop's thread."""

    def for_workers(self, nodes: Set[Node]) -> "Store":
        """A store that can be pickled, for a process that will read objects on `nodes`."""


class ProcessStore:
    """A store in this process's own memory."""

    node: Node = None
    capacity = math.inf

    def put(self, packed: Packed) -> Handle:
        if isinstance(packed, bytes):
            return packed
        # As bytes, the buffers are read-only, like those in Ray's store.
        return Packet(bytes(packed.data), [bytes(each) for each in packed.buffers], packed.handles)

    def get(self, handles: Sequence[Handle]) -> list[Packed]:
        return list(handles)

    def derive(self, handle: Handle, node: Node, function: Callable[[Packed], Packed]) -> Handle:
        return self.put(function(handle))

    def derive_once(self, source: str, derivations: Sequence[Derivation]) -> list[Handle]:
        return [self.derive(*each) for each in derivations]

    def prefetch(self, handles: Sequence[Handle]) -> Callable[[], list[Packed]]:
        return lambda: self.get(handles)

    def for_workers(self, nodes: Set[Node]) -> Store:
        return self


PROCESS_STORE: Store = ProcessStore()


@dataclass(eq=False, slots=True)
class StoredObject:
    """A packed value, where it lies, and which call returned it."""

    store: Store
    handle: Handle
    node: Node
    method: str = ""
    rank: int | None = None
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @classmethod
    def put(cls, store: Store, packed: Packed) -> "StoredObject":
        return cls(store, store.put(packed), store.node)

    def get(self) -> Packed:
        try:
            return self.store.get([self.handle])[0]
        except WorkerDiedError as error:
            ranks = [] if self.rank is None else [self.rank]
            where = f" with the node of {name_ranks(ranks)}" if ranks else ""
            message = f"A result of {self.method or 'a call'} was lost{where}. Make the call again."
            raise WorkerDiedError(message, ranks, self.method, error.remote_traceback) from error


class Lendable:
    """Stored data that a method with `copy=False` reads in place, and could wrongly write to."""

    spoiled_by: str | None = None  # the method that did

    def check(self) -> None:
        if self.spoiled_by is not None:
            raise DataProtoError(
                f"This future's data are lost: {self.spoiled_by} has copy=False, but wrote to them."
            )


def get_all(objects: Sequence[StoredObject]) -> list[Packed]:
    """Get the objects in one request if possible, so that they all travel at the same time."""
    if len({each.store for each in objects}) == 1:
        try:
            return objects[0].store.get([each.handle for each in objects])
        except WorkerDiedError:
            pass  # One by one, the error names the object that is lost.
    return [each.get() for each in objects]


@contextmanager
def unpickling(objects: Sequence[StoredObject]) -> Iterator[None]:
    """Name the method whose result cannot be read here."""
    try:
        yield
    except (DataProtoError, ResourceError, WorkerError):
        raise
    except Exception as error:
        methods = " or ".join(dict.fromkeys(each.method for each in objects if each.method))
        raise ResultError(
            f"The result of {methods or 'a call'} cannot be unpickled on the driver: "
            f"{type(error).__name__}: {error}. Return plain data, or make its class importable.",
            method=methods,
        ) from error
