"""Running the functions of `node.py` on the nodes of workers' processes."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import ray
from ray import cloudpickle, exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from controller.backends import stacks
from controller.backends.ray import node
from controller.backends.ray.environment import Location
from controller.backends.ray.reservation import is_reachable
from controller.backends.ray.store import RayStore

cloudpickle.register_pickle_by_value(node)

# `ray.kill` gets this long before a SIGKILL, which Ray would report as a crash.
KILL_SECONDS = 1.0
_VISIT_SECONDS = 15.0  # for a task on another node to start, and to end processes there


class Visited(Protocol):
    store: RayStore
    location: Location
    identity: node.Identity | None


class NodeLost:
    """What is found of a process whose node no longer answers."""


def visit(
    processes: Iterable[Visited],
    job: Callable[..., list[Any]],
    seconds: float,
    found: dict[Any, Any],
) -> Iterator[None]:
    """Yields until `found` has what the job returns for each process that it could reach."""
    by_node: dict[str, list[Visited]] = {}
    for each in processes:
        if each.identity:
            by_node.setdefault(each.location.node, []).append(each)
    tasks, here = {}, []
    for node_id, neighbours in by_node.items():
        store, identities = neighbours[0].store, [each.identity for each in neighbours]
        if node_id == store.node:  # A task would first have to start a process.
            here = neighbours
        elif store.is_running and not is_reachable(node_id):
            found |= dict.fromkeys(neighbours, NodeLost())
        elif store.is_running:
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            task = _as_task(job, store).options(scheduling_strategy=there)
            tasks[task.remote(identities, seconds).future()] = neighbours
    if here:
        found |= zip(here, job([each.identity for each in here], seconds))
    deadline = time.monotonic() + seconds + _VISIT_SECONDS
    while tasks and time.monotonic() < deadline:
        yield
        for task in [each for each in tasks if each.done()]:
            neighbours = tasks.pop(task)
            try:
                found |= zip(neighbours, task.result())
            except exceptions.RayError:
                if neighbours[0].store.is_running and not is_reachable(neighbours[0].location.node):
                    found |= dict.fromkeys(neighbours, NodeLost())


def stacks_of(processes: list[Visited], seconds: float) -> list[str]:
    found: dict[Any, Any] = {
        each: "Its process has not started yet." for each in processes if not each.identity
    }
    deadline = time.monotonic() + seconds
    for _ in visit(processes, node.stacks, 0.8 * seconds, found):
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    silent = f"Its node did not answer within {seconds:g} s."
    return [_describe(found.get(each, silent)) for each in processes]


def _describe(found: Any) -> str:
    if isinstance(found, str | NodeLost):
        return found if isinstance(found, str) else "Its process is dead: its node was lost."
    threads, tasks = found
    if tasks is not None:
        return stacks.describe(threads, tasks)
    # A signal has made this list, and Python cuts that to 100 threads of 100 frames each.
    if ours := [each for each in threads if stacks.is_in_a_method(each)]:
        return stacks.describe(ours)
    return (
        f"A thread holds its GIL, and no method is seen. Its threads:\n{stacks.describe(threads)}"
    )


@functools.cache
def _as_task(job: Callable[..., Any], store: RayStore) -> Any:
    return ray.remote(num_cpus=0, max_retries=0)(job)
