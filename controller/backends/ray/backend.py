"""A group's processes as Ray actors."""

import concurrent.futures
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray import cloudpickle, exceptions

from controller.backends.protocol import OnReply, Placement
from controller.backends.ray import environment
from controller.backends.ray.actor import actor_class, direct_name, has_async_methods
from controller.backends.ray.private import ray_session
from controller.backends.ray.process import bundled
from controller.backends.ray.reservation import Reservation, is_reachable
from controller.backends.ray.start import ensure_ray
from controller.backends.ray.store import STORE_FULL, store_of
from controller.errors import ResourceError, WorkerDiedError
from controller.transport.messages import Cause, Envelope, Failure
from controller.transport.packet import pickling
from controller.transport.store import Handle, Node, Store
from controller.waiting import Watchable

_DEATHS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.ActorUnschedulableError,
)
_PING_SECONDS, _STOP_SECONDS = 1.0, 10.0


class RayBackend:
    has_timeouts = True

    def __init__(self, placement: Placement, env: Mapping[str, str]) -> None:
        ensure_ray()
        self._store = store_of(ray_session())
        self.store: Store = self._store
        self._nodes: list[Node] = []
        self.nodes: Sequence[Node] = self._nodes
        self._placement, self._env = placement, {name: str(value) for name, value in env.items()}
        self._actors: list[Any] = []
        self._reservation: Reservation | None = None

    @property
    def workers(self) -> list[Any]:
        return list(self._actors)

    def start(self, classes: Mapping[str, type], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with pickling("The worker's class"):
            pickled = cloudpickle.dumps(dict(classes))
        self._reservation = Reservation.acquire(self._placement, seconds)
        cls = actor_class("_".join(each.__name__ for each in classes.values()), classes)
        env = {"runtime_env": {"env_vars": self._env}} if self._env else {}
        makers = [cls.options(**each, **env) for each in self._reservation.actor_options()]
        paths = tuple(environment.DriverPaths.here(str(self._store.node), self._env))
        for maker in makers:
            self._actors.append(maker.remote(paths))

        # Ranks are given out once the processes are placed, so they are contiguous on each node.
        found = self._manage(deadline, [(actor, "locate") for actor in self._actors])
        order = environment.rank_order(found)
        self._actors, found = [self._actors[i] for i in order], [found[i] for i in order]
        self._nodes[:] = [location.node for location in found]
        self._store.attach(self, self.nodes)
        [port] = self._manage(deadline, [(self._actors[0], "reserve_port", found[0].address)])
        ranks = [(variables, pickled) for variables in environment.environments(found, port)]
        self._manage(deadline, [(a, "become", *rank) for a, rank in zip(self._actors, ranks)])

        self._remake = lambda rank: makers[order[rank]].remote(paths, ranks[rank])
        self._servers = [_server(actor) for actor in self._actors]
        self._sent = [0] * len(self._actors)
        self._is_async = has_async_methods(classes)

    def send(
        self, rank: int, envelope: Envelope, message: Sequence[Handle], on_reply: OnReply
    ) -> None:
        self.check()
        arguments = bundled(self._sent[rank], envelope, message, self._is_async)
        body, reply = self._servers[rank].remote(*arguments)
        self._sent[rank] += 1

        def report(future: concurrent.futures.Future[Any]) -> None:
            error = future.exception()
            on_reply(future.result() if error is None else _failure(error), body)

        reply.future().add_done_callback(report)

    def drive(self, call: Watchable) -> None:
        pass

    def check(self) -> None:
        self._store.check()

    def replace(self, rank: int) -> None:
        self.check()
        ray.kill(self._actors[rank])
        self._actors[rank] = self._remake(rank)
        self._servers[rank], self._sent[rank] = _server(self._actors[rank]), 0

        def note_the_node(found: concurrent.futures.Future[Any]) -> None:
            if found.exception() is None:  # If the old node was lost, this is another.
                self._nodes[rank] = found.result().node

        located = self._actors[rank].dataproto_manage.remote("locate")
        located.future().add_done_callback(note_the_node)

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self._actors[rank], direct_name(role, method)).remote

    def dead_ranks(self) -> list[int]:
        self.check()
        pings = [actor.dataproto_ping.remote() for actor in self._actors]
        ready = set(
            ray.wait(pings, num_returns=len(pings), timeout=_PING_SECONDS)[0] if pings else ()
        )
        dead = {rank for rank, ping in enumerate(pings) if ping in ready and _has_failed(ping)}
        silent = dead.union(rank for rank, ping in enumerate(pings) if ping not in ready)
        suspects = {node for rank, node in enumerate(self.nodes) if rank in silent}
        lost = {node for node in suspects if not is_reachable(str(node))}
        return sorted(dead.union(rank for rank, node in enumerate(self.nodes) if node in lost))

    def stop(self, wait: bool = True) -> None:
        actors, reservation = self._actors, self._reservation
        self._actors, self._reservation = [], None
        self._store.detach(self)
        if self._store.is_running:
            for actor in actors:
                ray.kill(actor)
            deadline = time.monotonic() + _STOP_SECONDS
            for actor in actors if wait else ():
                while time.monotonic() < deadline and not _is_dead(actor):
                    time.sleep(0.01)
        if reservation is not None:
            reservation.release()

    def _manage(self, deadline: float, calls: list[tuple[Any, ...]]) -> list[Any]:
        """Call methods of starting `Process`es: each is an actor, a name and arguments."""
        refs = [actor.dataproto_manage.remote(*rest) for actor, *rest in calls]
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


def _server(actor: Any) -> Any:
    return actor.dataproto_serve.options(num_returns=2)


def _failure(error: BaseException) -> Failure:
    """What Ray raises never came from a worker's method, since the host catches that."""
    is_from_the_task = isinstance(error, exceptions.RayTaskError)
    cause = getattr(error, "cause", None) if is_from_the_task else error
    if isinstance(cause, STORE_FULL):
        summary = "Ray's object store is full, with no room for the result."
        return Failure(Cause.STORE_FULL, summary, str(error))
    if isinstance(cause, _DEATHS) and not is_from_the_task:
        return Failure(Cause.DIED, str(error))
    if isinstance(cause, (exceptions.ObjectLostError, *_DEATHS)):
        return Failure(Cause.INPUT_LOST, "Its input was lost with a node.", str(error))
    summary = f"{type(cause).__name__}: {cause}".partition("\n")[0]
    return Failure(Cause.RAISED, summary, str(error))


def _has_failed(ping: Any) -> bool:
    try:
        ray.get(ping)
    except exceptions.RayError:
        return True
    return False


def _is_dead(actor: Any) -> bool:
    ping = actor.dataproto_ping.remote()
    return bool(ray.wait([ping], timeout=_PING_SECONDS)[0]) and _has_failed(ping)
