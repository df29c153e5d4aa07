"""A group's processes as Ray actors, and Ray's object store."""

import marshal
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray import exceptions

from controller.backend import Handle, Placement, Ticket
from controller.errors import ResourceError, WorkerDiedError, WorkerError, name_ranks
from controller.messages import Failure, Role
from controller.packet import Packed
from controller.ray_backend.actor import Location, actor_class, direct_name
from controller.ray_backend.reservation import Reservation, is_reachable, live_nodes, ray_session
from controller.ray_backend.start import ensure_ray

_DEATHS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.ActorUnschedulableError,
)
_STORE_FULL = (exceptions.ObjectStoreFullError, exceptions.OutOfDiskError)
_PING_SECONDS, _STOP_SECONDS = 1.0, 10.0


class RayBackend:
    runs_inline = shares_memory = False

    def __init__(self, placement: Placement, env: Mapping[str, str]) -> None:
        self._placement, self._env = placement, {name: str(value) for name, value in env.items()}
        self._actors: list[Any] = []
        self._nodes: list[str] = []  # by rank
        self._reservation: Reservation | None = None
        self._session: object = None

    @property
    def workers(self) -> list[Any]:
        return list(self._actors)

    def start(self, roles: Mapping[str, Role], seconds: float) -> list[Ticket]:
        ensure_ray()
        self._session, deadline = ray_session(), time.monotonic() + seconds
        self._reservation = Reservation.acquire(self._placement, seconds)
        cls, self._is_async = actor_class(roles)
        env = {"runtime_env": {"env_vars": self._env}} if self._env else {}
        for options in self._reservation.actor_options():
            self._actors.append(cls.options(**options, **env).remote())
        # Ranks are given out once the processes are placed, so they are contiguous on each node.
        here, path = ray.get_runtime_context().get_node_id(), [*map(os.path.abspath, sys.path)]
        found = self._started(
            [a.dataproto_locate.remote(here, path) for a in self._actors], deadline
        )
        self.shares_memory = len(live_nodes()) == 1
        order = _rank_order(found)
        self._actors, found = [self._actors[i] for i in order], [found[i] for i in order]
        self._nodes = [location.node for location in found]
        [port] = self._started([self._actors[0].dataproto_port.remote(found[0].address)], deadline)
        self._serve = [actor.dataproto_serve.options(num_returns=2) for actor in self._actors]
        self._sent = [0] * len(self._actors)
        shared = ray.put(dict(roles))
        return [
            Ticket(*actor.dataproto_build.options(num_returns=2).remote(environment, shared))
            for actor, environment in zip(self._actors, _environments(found, port))
        ]

    def put(self, packed: Packed) -> Handle:
        if isinstance(packed, bytes | ray.ObjectRef):
            return packed
        self._require_ray()
        try:
            return ray.put(packed)
        except _STORE_FULL as error:
            size = sum(memoryview(each).nbytes for each in [packed.data, *packed.buffers])
            capacity = ray.cluster_resources().get("object_store_memory", 0)
            raise ResourceError(
                f"Ray's object store is full: {size / 1e6:.0f} MB were asked for, and it holds "
                f"{capacity / 1e6:.0f} MB in all. Drop futures that are no longer needed, send "
                f"fewer columns, or give Ray more object_store_memory.\n\n{error}"
            ) from error

    def get(self, handles: Sequence[Handle]) -> list[Packed]:
        self._require_ray()
        refs = [handle for handle in handles if isinstance(handle, ray.ObjectRef)]
        try:
            values = iter(ray.get(refs))
        except (exceptions.ObjectLostError, *_DEATHS) as error:
            dead = self.dead_ranks()
            where = f" with {name_ranks(dead)}" if dead else ""
            message = f"The rows of a result were lost{where}. Make the call again."
            raise WorkerDiedError(message, dead, "", str(error)) from error
        except _STORE_FULL as error:
            raise ResourceError(f"Ray's object store has no room for a result: {error}") from error
        return [next(values) if isinstance(each, ray.ObjectRef) else each for each in handles]

    def send(self, rank: int, number: int, oldest_open: int, message: Sequence[Handle]) -> Ticket:
        self._require_ray()
        # Ray's cost is by the argument, so whatever is small goes in one.
        refs = [each for each in message if isinstance(each, ray.ObjectRef)]
        inline = [None if isinstance(each, ray.ObjectRef) else each for each in message]
        call: Sequence[Any] = marshal.dumps((number, oldest_open, *inline)), *refs
        if self._is_async:
            call = self._sent[rank], list(call)
        ticket = Ticket(*self._serve[rank].remote(*call))
        self._sent[rank] += 1
        return ticket

    def wait(self, tickets: Mapping[int, Ticket], seconds: float) -> dict[int, Packed | Failure]:
        self._require_ray()
        ranks = {ticket.head: rank for rank, ticket in tickets.items()}
        ready, _ = ray.wait(list(ranks), num_returns=len(ranks), timeout=seconds)
        try:
            return dict(zip(map(ranks.__getitem__, ready), ray.get(ready)))
        except exceptions.RayError:
            return {ranks[ref]: _head_or_failure(ref) for ref in ready}

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self._actors[rank], direct_name(role, method)).remote

    def dead_ranks(self) -> list[int]:
        pings = [actor.dataproto_ping.remote() for actor in self._actors]
        ready = set(
            ray.wait(pings, num_returns=len(pings), timeout=_PING_SECONDS)[0] if pings else ()
        )
        dead = {r for r, ping in enumerate(pings) if ping in ready and _head_or_failure(ping)}
        silent = dead.union(rank for rank, ping in enumerate(pings) if ping not in ready)
        suspects = {node for rank, node in enumerate(self._nodes) if rank in silent}
        lost = {node for node in suspects if not is_reachable(node)}
        return sorted(dead.union(rank for rank, node in enumerate(self._nodes) if node in lost))

    def stop(self, wait: bool = True) -> None:
        actors, reservation = self._actors, self._reservation
        self._actors, self._reservation = [], None
        if self._session is not None and self._session == ray_session():
            for actor in actors:
                ray.kill(actor)
            deadline = time.monotonic() + _STOP_SECONDS
            for actor in actors if wait else ():
                while time.monotonic() < deadline and not _is_dead(actor):
                    time.sleep(0.01)
        if reservation is not None:
            reservation.release()

    def _require_ray(self) -> None:
        # Ray's own functions would quietly start a new Ray, and not on loopback.
        if self._session != ray_session():
            raise WorkerError("The Ray that this group ran on was shut down.")

    def _started(self, refs: list[Any], deadline: float) -> list[Any]:
        try:
            return ray.get(refs, timeout=max(deadline - time.monotonic(), 0.1))
        except exceptions.GetTimeoutError:
            raise ResourceError(
                f"Ray did not start {len(self._actors)} processes within start_timeout. "
                f"It has {ray.cluster_resources()}, with {ray.available_resources()} free."
            ) from None
        except exceptions.RayError as error:
            message = "A worker's process failed to start. Is dataproto installed on every node?"
            raise WorkerDiedError(message, self.dead_ranks(), "__init__", str(error)) from error


def _rank_order(found: list[Location]) -> list[int]:
    nodes = {node: index for index, node in enumerate(dict.fromkeys(f.node for f in found))}
    gpus = [[str(gpu).zfill(8) for gpu in location.gpus] for location in found]
    return sorted(range(len(found)), key=lambda index: (nodes[found[index].node], gpus[index]))


def _environments(found: list[Location], port: int) -> list[dict[str, str]]:
    on_node, seen, environments = Counter(each.node for each in found), Counter[str](), []
    group_id = uuid.uuid4().hex
    for rank, location in enumerate(found):
        environment = {
            "RANK": rank,
            "WORLD_SIZE": len(found),
            "LOCAL_RANK": seen[location.node],
            "LOCAL_WORLD_SIZE": on_node[location.node],
            "MASTER_ADDR": found[0].address,
            "MASTER_PORT": port,
            "DATAPROTO_GROUP_ID": group_id,
        }
        environments.append({name: str(value) for name, value in environment.items()})
        seen[location.node] += 1
    return environments


def _head_or_failure(ref: Any) -> Any:
    """What Ray raises never came from a worker's method, since the host catches that."""
    try:
        return ray.get(ref)
    except exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        if isinstance(cause, _STORE_FULL):
            return Failure("Ray's object store is full, with no room for the result.", str(error))
        if isinstance(error, _DEATHS):
            return Failure(str(error), died=True)
        summary = f"{type(cause).__name__}: {cause}".partition("\n")[0]
        return Failure(summary, str(error))


def _is_dead(actor: Any) -> bool:
    ping = actor.dataproto_ping.remote()
    return bool(ray.wait([ping], timeout=_PING_SECONDS)[0] and _head_or_failure(ping))
