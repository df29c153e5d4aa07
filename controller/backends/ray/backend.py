"""A group's processes as Ray actors. Starting and stopping them are jobs of the pool."""

import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import cloudpickle

from controller.backends.protocol import Placement, Reports, Whereabouts
from controller.backends.ray import environment, node, visits
from controller.backends.ray.actor import actor_class, direct_name, has_async_methods
from controller.backends.ray.private import in_side_thread, ray_session
from controller.backends.ray.remote import RemoteProcess
from controller.backends.ray.reservation import Reservation
from controller.backends.ray.start import ensure_ray
from controller.backends.ray.store import store_of
from controller.control.pool import POOL
from controller.control.thread import CONTROL
from controller.errors import ResourceError, WorkerDiedError
from controller.transport.messages import Envelope, Message
from controller.transport.packet import pickling
from controller.transport.store import Node, Store

_BUSY_SECONDS = 1.0  # for a worker to finish a call that nobody waits for, before it is killed
_LEAVING_SECONDS = 5.0  # for a process to be gone, once it has run its `atexit` functions

Steps = Generator[None, None, Any]  # A job yields whenever it has to wait.


@dataclass(eq=False)
class _Job:
    """While it runs, the processes and the reservations of its ranks are its own."""

    ranks: range
    report: Callable[[], None]  # It is called even if a later job has taken over.
    is_superseded: bool = False
    is_done: bool = False


@dataclass(eq=False)
class _Site:
    """The ranks that share a reservation and a `MASTER_PORT`: the group, or one of its replicas."""

    reservation: Reservation
    options: list[dict[str, Any]] = field(default_factory=list)  # Ray's, for each rank's actor
    variables: list[dict[str, str]] = field(default_factory=list)


class RayBackend:
    store: Store
    reports: Reports

    def __init__(
        self,
        classes: Mapping[str, type],
        placement: Placement,
        env: Mapping[str, str],
        start_timeout: float,
    ) -> None:
        with pickling("The worker's class"):
            self._pickled = cloudpickle.dumps(dict(classes))
        self._classes, self._placement, self._start_timeout = classes, placement, start_timeout
        self._env = {name: str(value) for name, value in env.items()}
        self._name = "_".join(each.__name__ for each in classes.values())
        self._is_async = has_async_methods(classes)
        self.takes_bundles = not self._is_async
        self.waiting_for: str | None = None
        self.nodes: Set[Node] = frozenset()
        self._processes: dict[int, RemoteProcess] = {}  # by rank
        self._sites: dict[int, _Site] = {}  # by their first ranks
        self._planned: dict[int, Node] = {}  # the node of each rank, as far as that is known
        self._lost_nodes: set[str] = set()  # Ray takes seconds more to give them up.
        self._nodes_lock = threading.Lock()  # Jobs of different ranks may end at once.
        self._jobs: list[_Job] = []
        self._to_flush: dict[RemoteProcess, None] = {}

    def prepare(self) -> None:
        ensure_ray()
        self.store = self._store = store_of(ray_session())
        self._class = actor_class(self._name, self._classes)
        self._paths = tuple(environment.DriverPaths.here(str(self._store.node), self._env))

    def worker(self, rank: int) -> Any:
        return self._processes[rank].actor

    def whereabouts(self, rank: int) -> Whereabouts:
        if (process := self._processes.get(rank)) is None or process.identity is None:
            return Whereabouts(self._planned.get(rank))
        return Whereabouts(process.location.node, process.location.address, process.identity.pid)

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        return getattr(self.worker(rank), direct_name(role, method)).remote

    def stacks(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        asked = {rank: process for rank in ranks if (process := self._processes.get(rank))}
        texts = zip(asked, visits.stacks_of(list(asked.values()), seconds))
        return dict.fromkeys(ranks, "It has no process now.") | dict(texts)

    def check(self) -> None:
        self._store.check()

    # For the control thread

    def send(
        self, rank: int, envelope: Envelope, message: Message, is_piece: bool, overlaps: bool
    ) -> None:
        self._processes[rank].send(envelope, message, is_piece, overlaps)
        self._to_flush[self._processes[rank]] = None

    def flush(self) -> None:
        if processes := self._to_flush:
            self._to_flush = {}
            self.check()
            for process in processes:
                process.flush()

    def interrupt(self, rank: int, number: int) -> None:
        if self._store.is_running:
            self._processes[rank].interrupt(number)

    def note_lost_node(self, node: str) -> list[int]:
        self._lost_nodes.add(node)
        return sorted(rank for rank, planned in self._planned.copy().items() if planned == node)

    def start(self, ranks: range, seconds: float, then: Callable[[Exception | None], None]) -> None:
        busy, errors = self._detach(ranks), list[Exception]()

        def steps() -> Steps:
            try:
                yield from self._end(ranks, seconds, busy, 0)
                yield from self._launch(ranks)
            except Exception as error:
                errors.append(error)
            finally:
                self.waiting_for = None

        self._run(_Job(ranks, lambda: then(next(iter(errors), None))), steps())

    def stop(
        self, ranks: range, seconds: float, kills_busy: bool, then: Callable[[list[int]], None]
    ) -> None:
        # Ranks that an earlier job was already stopping are no longer among the schedule's.
        ranks = range(ranks.start, max([ranks.stop, *(job.ranks.stop for job in self._jobs)]))
        busy, late = self._detach(ranks), list[int]()

        def steps() -> Steps:
            try:
                late.extend(
                    (yield from self._end(ranks, seconds, busy, _BUSY_SECONDS * (not kills_busy)))
                )
            finally:
                for first in [first for first in self._sites.copy() if first in ranks]:
                    self._sites.pop(first).reservation.release()
                self._note_nodes(dict.fromkeys(ranks))

        self._run(_Job(ranks, lambda: then(late)), steps())

    def _detach(self, ranks: range) -> set[RemoteProcess]:
        """Returns the processes that cannot exit as they are: busy ones, and half started ones."""
        processes = {rank: each for rank, each in self._processes.copy().items() if rank in ranks}
        return {each for each in processes.values() if each.detach()}

    def _run(self, job: _Job, steps: Steps) -> None:
        """A job takes over from those that have some of its ranks, and waits for their end."""
        earlier = [each for each in self._jobs if set(each.ranks) & set(job.ranks)]
        for each in earlier:
            each.is_superseded = True
        self._jobs.append(job)

        def run() -> Iterator[None]:
            try:
                while not all(each.is_done for each in earlier):
                    yield
                while not job.is_superseded and next(steps, job) is None:
                    yield
            finally:
                steps.close()
                job.is_done = True
                CONTROL.post(self._report_jobs)

        POOL.poll(run())

    def _report_jobs(self) -> None:
        for job in self._jobs.copy():
            if all(each.is_done for each in self._jobs if set(each.ranks) & set(job.ranks)):
                self._jobs.remove(job)
                job.report()

    # For jobs

    def _end(self, ranks: range, seconds: float, busy: Set[RemoteProcess], grace: float) -> Steps:
        """Returns the ranks that began to exit, and were killed after `seconds`."""
        processes = {rank: each for rank, each in self._processes.copy().items() if rank in ranks}
        running = {rank: each for rank, each in processes.items() if each.store.is_running}
        exits, pings, began = dict[int, Future[Any]](), dict[int, Future[Any]](), time.monotonic()
        for rank, process in running.items():
            if seconds and process.rank >= 0 and (grace or process not in busy):
                if process in busy:
                    pings[rank] = process.actor.dataproto_ping.remote().future()
                exits[rank] = process.actor.dataproto_exit.remote().future()
            else:
                ray.kill(process.actor)
        while (
            not all(each.done() for each in exits.values()) and time.monotonic() < began + seconds
        ):
            if pings and time.monotonic() > began + grace:
                for rank in [rank for rank, ping in pings.items() if not ping.done()]:
                    del exits[rank]
                    ray.kill(running[rank].actor)
                pings.clear()
            yield
        late = [rank for rank, exit in exits.items() if not exit.done()]
        for rank in late:
            ray.kill(running[rank].actor)
        found: dict[Any, Any] = {}
        patience = (
            _LEAVING_SECONDS if len(exits) == len(processes) > len(late) else visits.KILL_SECONDS
        )
        yield from visits.visit(processes.values(), node.end, patience, found)
        self._lost_nodes |= {
            e.location.node for e in found if isinstance(found[e], visits.NodeLost)
        }
        for rank in processes:
            del self._processes[rank]
        return [rank for rank in late if rank not in pings or pings[rank].done()]

    def _launch(self, ranks: range) -> Steps:
        size, deadline = self._placement.size, time.monotonic() + self._start_timeout
        is_whole = len(ranks) >= size  # Otherwise one rank joins a site that goes on.
        if is_whole:
            yield from self._reserve(ranks)
        else:
            site = self._sites[0]
            site.options[ranks[0]] = site.reservation.successor_options(
                site.options[ranks[0]], list(self._planned.values()), self._lost_nodes
            )
        self.waiting_for = f"Ray to start the processes of {len(ranks)} workers"
        env = {"runtime_env": {"env_vars": self._env}} if self._env else {}
        for rank in ranks:
            options = self._sites[rank - rank % size].options[rank % size]
            actor = self._class.options(**options, **env).remote(self._paths)
            self._processes[rank] = RemoteProcess(actor, self._store, self._is_async, self)
        located = yield from self._ask(
            ranks, deadline, lambda rank, manage: manage.remote("locate")
        )
        for rank, (location, identity) in zip(ranks, located):
            self._processes[rank].location, self._processes[rank].identity = location, identity
        for first in ranks[::size] if is_whole else ():
            yield from self._give_out_ranks(range(first, first + size), deadline)
        self._note_nodes({rank: self._processes[rank].location.node for rank in ranks})

        def become(rank: int, manage: Any) -> Any:
            variables = self._env | self._sites[rank - rank % size].variables[rank % size]
            return manage.remote("become", self._name, rank, variables, self._pickled)

        yield from self._ask(ranks, deadline, become)
        if self.takes_bundles:  # That thread's first task waits for the main thread to be idle.
            yield from self._ask(ranks, deadline, lambda _, m: in_side_thread(m).remote("locate"))
        for rank in ranks:
            self._processes[rank].rank = rank

    def _reserve(self, ranks: range) -> Steps:
        placement, firsts = self._placement, ranks[:: self._placement.size]
        if placement.is_replica and firsts[-1] not in self._sites:
            Reservation(dataclasses.replace(placement, size=ranks.stop)).check_possible()
        for first in firsts:
            site = self._sites.get(first)
            if site and (site.reservation.is_stale or self._planned.get(first) in self._lost_nodes):
                self._sites.pop(first).reservation.release()
            if first not in self._sites:
                own = dataclasses.replace(placement) if placement.is_replica else placement
                self._sites[first] = _Site(Reservation.acquire(own))
        for first in firsts:
            site, members = self._sites[first], range(first, first + placement.size)
            yield from site.reservation.wait(self._start_timeout, self._note_wait)
            others = [node for rank, node in self._planned.copy().items() if rank not in members]
            site.options = site.reservation.actor_options(others, self._lost_nodes)
            for rank, options in zip(members, site.options):
                self._planned[rank] = getattr(options["scheduling_strategy"], "node_id", None)

    def _give_out_ranks(self, ranks: range, deadline: float) -> Steps:
        """It follows the placing of the processes, so that a node's ranks are consecutive."""
        site, processes = self._sites[ranks[0]], [self._processes[rank] for rank in ranks]
        order = environment.rank_order([process.location for process in processes])
        self._processes.update(zip(ranks, (processes[index] for index in order)))
        site.options = [site.options[index] for index in order]
        found = [self._processes[rank].location for rank in ranks]
        [port] = yield from self._ask(
            ranks[:1], deadline, lambda _, manage: manage.remote("reserve_port", found[0].address)
        )
        site.variables = environment.environments(found, port, ranks[0] // len(ranks))

    def _ask(self, ranks: range, deadline: float, ask: Callable[[int, Any], Any]) -> Steps:
        """What the starting processes answer."""
        answers = [ask(rank, self.worker(rank).dataproto_manage).future() for rank in ranks]
        while not all(each.done() for each in answers):
            if any(each.done() and each.exception() for each in answers):
                break
            if time.monotonic() > deadline:
                raise ResourceError(
                    f"Ray did not start {len(ranks)} processes within start_timeout. "
                    f"It has {ray.cluster_resources()}, with {ray.available_resources()} free."
                )
            yield
        errors = {
            r: e for r, each in zip(ranks, answers) if each.done() and (e := each.exception())
        }
        for error in errors.values():
            message = "A worker's process failed to start. Is dataproto installed on every node?"
            raise WorkerDiedError(message, list(errors), "__init__", str(error)) from error
        return [each.result() for each in answers]

    def _note_wait(self, description: str) -> None:
        self.waiting_for = description

    def _note_nodes(self, nodes: Mapping[int, Node]) -> None:
        """A rank that has no node any more is given None."""
        with self._nodes_lock:
            self._planned.update(nodes)
            self.nodes = frozenset(filter(None, self._planned.values()))
            if self.nodes:
                self._store.attach(self, self.nodes)
            else:
                self._store.detach(self)
