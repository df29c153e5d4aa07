"""A group's processes as Ray actors."""

import concurrent.futures
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray import cloudpickle, exceptions

from controller.backends.protocol import OnReply, Placement
from controller.backends.ray import environment, remote
from controller.backends.ray.actor import actor_class, direct_name, has_async_methods
from controller.backends.ray.environment import Location
from controller.backends.ray.private import ray_session
from controller.backends.ray.remote import KILL_SECONDS, RemoteProcess
from controller.backends.ray.reservation import Reservation, is_reachable
from controller.backends.ray.start import ensure_ray
from controller.backends.ray.store import store_of
from controller.errors import ResourceError, WorkerDiedError, name_ranks
from controller.transport.messages import Envelope
from controller.transport.packet import pickling
from controller.transport.store import Handle, Node, Store

_log = logging.getLogger("controller")
_PING_SECONDS = 1.0
_FOR_EVER = 1e6  # seconds; Ray's and Python's waits refuse infinity


class RayBackend:
    def __init__(self, placement: Placement, env: Mapping[str, str]) -> None:
        ensure_ray()
        self._store = store_of(ray_session())
        self.store: Store = self._store
        self.waiting_for: str | None = None
        self._nodes: list[Node] = [None] * placement.size
        self._pids: list[int | None] = [None] * placement.size
        self._addresses = [""] * placement.size
        self.nodes: Sequence[Node] = self._nodes
        self.pids: Sequence[int | None] = self._pids
        self.addresses: Sequence[str] = self._addresses
        self._placement, self._env = placement, {name: str(value) for name, value in env.items()}
        self._processes: list[RemoteProcess] = []
        self._replaced: list[RemoteProcess] = []  # those that may not be gone yet
        self._lost_nodes: set[str] = set()
        self._reservation: Reservation | None = None

    @property
    def workers(self) -> list[Any]:
        return [process.actor for process in self._processes]

    def start(self, classes: Mapping[str, type], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with pickling("The worker's class"):
            pickled = cloudpickle.dumps(dict(classes))
        self._name = "_".join(each.__name__ for each in classes.values())
        self._class, self._is_async = actor_class(self._name, classes), has_async_methods(classes)
        self._paths = tuple(environment.DriverPaths.here(str(self._store.node), self._env))
        try:
            self._reservation = Reservation.acquire(self._placement, seconds, self._note_wait)
            self._note_wait(f"Ray to start the processes of {self._placement.size} workers")
            self._start_processes(self._reservation.actor_options(), pickled, deadline)
        finally:
            self.waiting_for = None

    def send(
        self, rank: int, envelope: Envelope, message: Sequence[Handle], on_reply: OnReply
    ) -> None:
        self.check()
        self._processes[rank].send(envelope, message, on_reply)

    def cancel(self, rank: int, number: int) -> None:
        if self._processes and self._store.is_running:
            self._processes[rank].cancel(number)

    def check(self) -> None:
        self._store.check()

    def replace(self, rank: int) -> None:
        self.check()
        assert self._reservation is not None
        old = self._processes[rank]
        ray.kill(old.actor)
        remote.end([old], KILL_SECONDS)
        self._replaced = [each for each in (*self._replaced, old) if not each.has_ended]
        if old.is_node_lost:  # Ray takes seconds more to give it up.
            self._lost_nodes.add(old.location.node)

        options = self._options[rank] = self._reservation.successor_options(
            self._options[rank], self.nodes, self._lost_nodes
        )
        new = self._processes[rank] = self._launch(options, self._ranks[rank])
        self._nodes[rank], self._pids[rank] = new.location.node or old.location.node, None

        def note_its_place(found: concurrent.futures.Future[Any]) -> None:
            if found.exception() is None:
                new.location, new.identity = found.result()
                self._note_place(rank, new)

        new.located.future().add_done_callback(note_its_place)

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self._processes[rank].actor, direct_name(role, method)).remote

    def dead_ranks(self) -> list[int]:
        self.check()
        pings = [actor.dataproto_ping.remote() for actor in self.workers]
        ready = set(
            ray.wait(pings, num_returns=len(pings), timeout=_PING_SECONDS)[0] if pings else ()
        )
        dead = {rank for rank, ping in enumerate(pings) if ping in ready and _has_failed(ping)}
        silent = dead.union(rank for rank, ping in enumerate(pings) if ping not in ready)
        suspects = {node for rank, node in enumerate(self.nodes) if rank in silent}
        lost = {node for node in suspects if node and not is_reachable(node)}
        return sorted(dead.union(rank for rank, node in enumerate(self.nodes) if node in lost))

    def stacks(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        processes = self._processes
        if self.waiting_for is not None or not processes:
            return dict.fromkeys(ranks, "It has no process now.")
        asked = {rank: processes[rank] for rank in ranks}
        texts = remote.ask_for_stacks(asked.values(), seconds)
        return {rank: texts[process] for rank, process in asked.items()}

    def stop(self, seconds: float) -> None:
        processes, reservation = self._processes, self._reservation
        self._reservation = None
        self._store.detach(self)
        try:
            if self._store.is_running:
                self._end_actors(min(seconds, _FOR_EVER))
            concurrent.futures.wait(remote.end([*processes, *self._replaced], KILL_SECONDS))
        finally:
            self._processes, self._replaced = [], []
            if reservation is not None:
                reservation.release()

    def _start_processes(self, options: list[Any], classes: bytes, deadline: float) -> None:
        for each in options:
            self._processes.append(self._launch(each))
        located = self._wait([process.located for process in self._processes], deadline)
        for process, place in zip(self._processes, located):
            process.location, process.identity = place

        # Ranks are given out once the processes are placed, so they are contiguous on each node.
        order = environment.rank_order([process.location for process in self._processes])
        self._processes = [self._processes[index] for index in order]
        self._options = [options[index] for index in order]
        for rank, process in enumerate(self._processes):
            self._note_place(rank, process)
        self._store.attach(self, self.nodes)

        found = [process.location for process in self._processes]
        manage = [actor.dataproto_manage.remote for actor in self.workers]
        [port] = self._wait([manage[0]("reserve_port", found[0].address)], deadline)
        self._ranks = [
            (self._name, each, classes) for each in environment.environments(found, port)
        ]
        self._wait([call("become", *rank) for call, rank in zip(manage, self._ranks)], deadline)

    def _launch(self, options: dict[str, Any], rank: Any = None) -> RemoteProcess:
        env = {"runtime_env": {"env_vars": self._env}} if self._env else {}
        actor = self._class.options(**options, **env).remote(self._paths, rank)
        expected = Location(getattr(options["scheduling_strategy"], "node_id", ""), "", [])
        return RemoteProcess(actor, self._store, self._is_async, expected)

    def _note_wait(self, description: str) -> None:
        self.waiting_for = description

    def _note_place(self, rank: int, process: RemoteProcess) -> None:
        if process.identity and self._processes[rank : rank + 1] == [process]:
            self._nodes[rank], self._addresses[rank], _ = process.location
            self._pids[rank] = process.identity.pid

    def _end_actors(self, seconds: float) -> None:
        """Kill the busy ones, and wait up to `seconds` for the others to exit."""
        deadline, exits, killed = time.monotonic() + seconds, {}, []
        for rank, process in enumerate(self._processes):
            if seconds and process.identity and not process.is_busy:
                exits[process.actor.dataproto_exit.remote()] = rank
            else:
                ray.kill(process.actor)
                killed.append(process)
        remote.end(killed, KILL_SECONDS)
        if not exits:
            return
        _, late = ray.wait(list(exits), num_returns=len(exits), timeout=seconds)
        if ranks := sorted(exits[each] for each in late):
            message = "%s of %s did not exit within %g s of close(), and will be killed."
            _log.warning(message, name_ranks(ranks), self._name, seconds)
        for rank in ranks:
            ray.kill(self._processes[rank].actor)
        remote.end(self._processes, max(deadline - time.monotonic(), KILL_SECONDS))

    def _wait(self, refs: list[Any], deadline: float) -> list[Any]:
        """What the starting processes answer."""
        try:
            return ray.get(refs, timeout=max(deadline - time.monotonic(), 0.1))
        except exceptions.GetTimeoutError:
            raise ResourceError(
                f"Ray did not start {len(self._processes)} processes within start_timeout. "
                f"It has {ray.cluster_resources()}, with {ray.available_resources()} free."
            ) from None
        except exceptions.RayError as error:
            message = "A worker's process failed to start. Is dataproto installed on every node?"
            raise WorkerDiedError(message, self.dead_ranks(), "__init__", str(error)) from error


def _has_failed(ping: Any) -> bool:
    try:
        ray.get(ping)
    except exceptions.RayError:
        return True
    return False
