"""Ray's object store, and the helper process on each node that cuts objects where they lie."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, cast

import ray
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from controller.backends.ray.actor import actor_class
from controller.backends.ray.cuts import shared_cut
from controller.backends.ray.environment import DriverPaths
from controller.backends.ray.private import ray_session
from controller.errors import ResourceError, ResultError, WorkerDiedError, WorkerError
from controller.transport.packet import Packed, size_of
from controller.transport.store import Derivation, Handle, Node

STORE_FULL = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)


@functools.cache
def store_of(session: object) -> RayStore:
    return RayStore(session)


class RayStore:
    def __init__(self, session: object, cutters: Mapping[Node, Any] | None = None) -> None:
        self.node: Node = ray.get_runtime_context().get_node_id()
        self.capacity = 0.0  # until a group has started
        self._session = session
        self._lock = threading.RLock()  # for the rest, so that no cut is asked of an ended cutter
        self._cutters = dict(cutters or {})
        self._groups: dict[object, Iterable[Node]] = {}  # with their nodes
        self._lent: set[Node] = set()  # whose cutters some weights may need

    @property
    def is_running(self) -> bool:
        return self._session == ray_session()

    def check(self) -> None:
        # Ray's own functions would quietly start a new Ray, and not on loopback.
        if not self.is_running:
            raise WorkerError("The Ray that this group ran on was shut down.")

    def put(self, packed: Packed) -> Handle:
        if isinstance(packed, bytes):
            return packed
        self.check()
        try:
            return ray.put(packed)
        except STORE_FULL as error:
            capacity = ray.cluster_resources().get("object_store_memory", 0)
            raise ResourceError(
                f"Ray's object store is full: {size_of(packed) / 1e6:.0f} MB were asked for, and "
                f"it holds {capacity / 1e6:.0f} MB in all. Drop futures that are no longer needed, "
                f"send fewer columns, or give Ray more object_store_memory.\n\n{error}"
            ) from error

    def get(self, handles: Sequence[Handle]) -> list[Packed]:
        refs = [handle for handle in handles if not isinstance(handle, bytes)]
        if not refs:
            return list(handles)
        self.check()
        with _reading():
            values = iter(ray.get(refs))
        return [each if isinstance(each, bytes) else next(values) for each in handles]

    def derive(self, handle: Handle, node: Node, function: Callable[[Packed], Packed]) -> Handle:
        self.check()
        with self._lock:
            apply = self._cutter(node).dataproto_apply.options(max_task_retries=2)
            return apply.remote(function, handle)

    def derive_once(self, source: str, derivations: Sequence[Derivation]) -> list[Handle]:
        # In a list, a reference stays one, so the cutter can tell which object it is asked for.
        asked = [
            self.derive([handle], node, functools.partial(shared_cut, source, function))
            for handle, node, function in derivations
        ]
        return [cut for [cut] in cast(list[list[Handle]], self.prefetch(asked)())]

    def prefetch(self, handles: Sequence[Handle]) -> Callable[[], list[Packed]]:
        # Unlike `ray.get`, a future starts at once, and Ray does not warn of it in an async actor.
        self.check()
        futures = [each if isinstance(each, bytes) else each.future() for each in handles]

        def arrived() -> list[Packed]:
            with _reading():
                return [each if isinstance(each, bytes) else each.result() for each in futures]

        return arrived

    def for_workers(self, nodes: Set[Node]) -> RayStore:
        self.check()
        with self._lock:
            has_others = bool(self._cutters or nodes - {self.node})
            self._lent.update(nodes if has_others else ())
            return RayStore(self._session, {n: self._cutter(n) for n in nodes if has_others})

    def __reduce__(self) -> tuple[Any, ...]:
        return _store_with, (self._cutters,)

    def attach(self, group: object, nodes: Iterable[Node]) -> None:
        """Start the cutters that a group will need, since each takes seconds to import torch."""
        resources = (each["Resources"] for each in ray.nodes() if each["Alive"])
        self.capacity = min(each.get("object_store_memory", 0) for each in resources)
        with self._lock:
            self._groups[group] = nodes
            if len(involved := {self.node, *nodes}) > 1:
                for node in involved:
                    self._cutter(node)

    def detach(self, group: object) -> None:
        """End the cutters of nodes that no group uses, so that an autoscaler can free those.

        Weights that are kept for a replay may still need one. Ray ends that when they are dropped.
        """
        with self._lock:
            self._groups.pop(group, None)
            used = {node for nodes in self._groups.values() for node in (self.node, *nodes)}
            for node in self._cutters.keys() - used:
                cutter = self._cutters.pop(node)
                if node not in self._lent and self.is_running:
                    cutter.__ray_terminate__.remote()  # after the cuts that it still has to make
                self._lent.discard(node)

    def _cutter(self, node: Node) -> Any:
        if (cutter := self._cutters.get(node)) is None:
            options = {
                "num_cpus": 0,
                "max_restarts": -1,
                # With soft=True, Ray 2.61 can put it on the driver's node though its own is there.
                "scheduling_strategy": NodeAffinitySchedulingStrategy(str(node), soft=False),
            }
            paths = tuple(DriverPaths.here(str(self.node), {}))
            cutter = self._cutters[node] = (
                actor_class("Cutter", {}).options(**options).remote(paths)
            )
        return cutter


def _store_with(cutters: Mapping[Node, Any]) -> RayStore:
    return RayStore(ray_session(), cutters)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except STORE_FULL as error:
        raise ResourceError(f"Ray's object store has no room for a result: {error}") from error
    except exceptions.RayError as error:
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        if not isinstance(cause, exceptions.RayError):  # A cutter raised it.
            message = f"A result cannot be read on its node: {cause!r}"
            raise ResultError(message, (), "", str(error)) from error
        raise WorkerDiedError("A result was lost.", (), "", str(error)) from error
