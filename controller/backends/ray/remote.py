"""A worker's process as its driver sees it: the messages under way, its death, and its node."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray import cloudpickle, exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from controller.backends import stacks
from controller.backends.protocol import OnReply
from controller.backends.ray import node
from controller.backends.ray.environment import Location
from controller.backends.ray.process import bundled
from controller.backends.ray.reservation import is_reachable
from controller.backends.ray.store import STORE_FULL, RayStore
from controller.errors import WorkerError
from controller.transport.messages import Cause, Envelope, Failure, WeightsMessage
from controller.transport.packet import Packet
from controller.transport.store import Handle

cloudpickle.register_pickle_by_value(node)

_DEATHS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.ActorUnschedulableError,
)
# `ray.kill` gets this long before a SIGKILL, which Ray would report as a crash.
KILL_SECONDS = 1.0
_VISIT_SECONDS = 15.0  # for a task on another node to start, and to end processes there


class NodeLost(Exception):
    pass


class RemoteProcess:
    """`location` is where it is expected, until the process has told where it is."""

    def __init__(self, actor: Any, store: RayStore, is_async: bool, location: Location) -> None:
        self.actor, self.location, self.store, self._is_async = actor, location, store, is_async
        self.identity: node.Identity | None = None
        self.is_node_lost = False
        self.located = actor.dataproto_manage.remote("locate")
        self._serve, self._sent = actor.dataproto_serve.remote, 0
        self._unanswered: dict[int, tuple[int, OnReply]] = {}  # by number, with the position
        self._cancelled: set[int] = set()
        self._ended: Future[int | None] = Future()  # with the number of messages that it began
        self._first_to_end = threading.Lock()  # It is never waited for.
        self._in_order = threading.RLock()

    @property
    def is_busy(self) -> bool:
        return not self._cancelled.issuperset(self._unanswered.copy())

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    def send(self, envelope: Envelope, message: Sequence[Handle], on_reply: OnReply) -> None:
        is_weights = isinstance(message, WeightsMessage)
        serve = self.actor.dataproto_serve_weights.remote if is_weights else self._serve
        answer = serve(*bundled(self._sent, envelope, message, self._is_async))
        self._unanswered[envelope.number] = self._sent, on_reply
        self._sent += 1
        if is_weights:  # Reading a stream may wait, which Ray's thread for callbacks must not.
            read = functools.partial(self._read_chunks, envelope.number, answer)
            answer.completed().future().add_done_callback(lambda _: _in_background(read))
        else:
            self._expect(envelope.number, *answer)

    def cancel(self, number: int) -> None:
        if self._is_async and (waiting := self._unanswered.get(number)):
            self._cancelled.add(number)
            self.actor.dataproto_manage.remote("cancel", waiting[0], number)

    def _read_chunks(self, number: int, stream: Iterable[Handle]) -> None:
        *chunks, reply = stream  # If the task failed, its last object holds the error.
        self._expect(number, Packet(b"", [], chunks), reply)

    def _expect(self, number: int, body: Handle, reply: Handle) -> None:
        reply.future().add_done_callback(functools.partial(self._receive, number, body))

    def _receive(self, number: int, body: Handle, future: Future[Any]) -> None:
        """On Ray's one thread for callbacks, which must not wait."""
        reply = future.result() if (error := future.exception()) is None else _failure(error)
        if isinstance(reply, Failure) and reply.cause is Cause.DIED:
            end([self], KILL_SECONDS)
            self._ended.add_done_callback(lambda ended: self._report_death(reply, ended.result()))
        elif waiting := self._unanswered.pop(number, None):
            self._cancelled.discard(number)
            waiting[1](reply, body)

    def _report_death(self, failure: Failure, begun: int | None) -> None:
        """In the order sent, so that the messages that had begun come first."""
        with self._in_order:
            for number in self._unanswered.copy():
                if waiting := self._unanswered.pop(number, None):
                    position, on_reply = waiting
                    on_reply(failure._replace(had_begun=begun is None or position < begun), None)


def end(processes: Iterable[RemoteProcess], seconds: float) -> list[Future[Any]]:
    """In the background, kill what is left after `seconds` of the processes and their children."""
    processes = list(processes)
    new = [each for each in processes if each._first_to_end.acquire(blocking=False)]
    for neighbours in _by_node(new):
        _in_background(_end, neighbours, seconds)
    return [each._ended for each in processes]


def ask_for_stacks(processes: Iterable[RemoteProcess], seconds: float) -> dict[RemoteProcess, str]:
    deadline, processes = time.monotonic() + seconds, list(processes)
    texts = dict.fromkeys(processes, "Its process has not started yet.")
    texts |= {each: "Its process is dead." for each in processes if each.has_ended}
    started = [each for each in processes if each.identity and not each.has_ended]
    texts |= dict.fromkeys(started, f"Its node did not answer within {seconds:g} s.")

    def ask(neighbours: list[RemoteProcess]) -> None:
        try:
            found = _visit(neighbours, node.stacks, 0.8 * seconds)
            texts.update(zip(neighbours, map(_describe, found)))
        except NodeLost:
            texts.update(dict.fromkeys(neighbours, "Its process is dead: its node was lost."))
        except (exceptions.RayError, WorkerError):
            pass

    for thread in [_in_background(ask, neighbours) for neighbours in _by_node(started)]:
        thread.join(max(deadline - time.monotonic(), 0))
    return texts.copy()


def _describe(found: Any) -> str:
    if isinstance(found, str):
        return found
    threads, tasks = found
    text = stacks.describe(threads, tasks or ())
    is_unknown = tasks is None and text == stacks.IDLE
    return "A thread that runs no method holds its GIL." if is_unknown else text


def _end(neighbours: list[RemoteProcess], seconds: float) -> None:
    begun: dict[RemoteProcess, int | None] = {}
    try:
        with contextlib.suppress(exceptions.RayError, WorkerError):
            started = [each for each in neighbours if each.identity]
            begun.update(zip(started, _visit(started or neighbours, node.end, seconds)))
    except NodeLost:
        for each in neighbours:
            each.is_node_lost, begun[each] = True, 0
    finally:
        for each in neighbours:
            each._ended.set_result(begun.get(each))


def _visit(neighbours: list[RemoteProcess], job: Callable[..., Any], seconds: float) -> list[Any]:
    """Run a function of `node.py` on the node that the processes share."""
    store, node_id = neighbours[0].store, neighbours[0].location.node
    identities = [each.identity for each in neighbours if each.identity]
    if node_id in (store.node, ""):  # Here, a task would first have to start a process.
        return job(identities, seconds) if identities else []

    def check_the_node() -> None:
        store.check()
        if not is_reachable(node_id):
            raise NodeLost

    check_the_node()
    if not identities:
        return []
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    task = _as_task(job, store).options(scheduling_strategy=there).remote(identities, seconds)
    try:
        return ray.get(task, timeout=seconds + _VISIT_SECONDS)
    except exceptions.RayError:
        check_the_node()
        raise


@functools.cache
def _as_task(job: Callable[..., Any], store: RayStore) -> Any:
    return ray.remote(num_cpus=0, max_retries=0)(job)


def _by_node(processes: Iterable[RemoteProcess]) -> list[list[RemoteProcess]]:
    groups: dict[str, list[RemoteProcess]] = {}
    for each in processes:
        groups.setdefault(each.location.node, []).append(each)
    return list(groups.values())


def _in_background(job: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=job, args=args, name="dataproto-node", daemon=True)
    thread.start()
    return thread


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
