"""What a Ray actor of this library does. `actor.py` has the shell that Ray calls it through."""

import asyncio
import functools
import gc
import marshal
import pickle
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import ray

from controller.backends.host import Host, Served, flush
from controller.backends.loop import cancel_other_tasks
from controller.backends.ray import environment, exiting
from controller.backends.ray.environment import DriverPaths, Location
from controller.backends.ray.monitor import Monitor
from controller.backends.ray.node import Identity
from controller.backends.ray.private import label_printed_lines
from controller.transport.messages import Envelope
from controller.transport.packet import Packed
from controller.transport.store import Handle
from dataproto.transit import record_as


def bundled(
    position: int, envelope: Envelope, message: Sequence[Handle], is_async: bool
) -> list[Any]:
    """A process's message number `position`, as a task's arguments.

    Ray's cost is by the argument, and least for bytes, so all but the references go in one.
    """
    inline = [each if isinstance(each, bytes) else None for each in message]
    refs = [each for each in message if not isinstance(each, bytes)]
    first = marshal.dumps((position, tuple(envelope), inline))
    # Ray starts whichever async task has its arguments first, but does not look inside a list.
    return [first, refs] if is_async and refs else [first, *refs]


class Process:
    def __init__(self, paths: tuple[Any, ...]) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        sys.path[:] = DriverPaths(*paths).for_worker(self._node)
        self._started = 0  # how many messages of an async worker have had their turn
        self._turns: dict[int, asyncio.Event] = {}  # of those that came early, by position
        self.host = Host(dict)  # until it has a rank
        _keep_freed_memory()

    def locate(self) -> tuple[Location, Identity]:
        location = Location(self._node, ray.util.get_node_ip_address(), ray.get_gpu_ids())
        return location, self._monitor.identity

    @functools.cached_property
    def _monitor(self) -> Monitor:
        """Only a worker's process has one, and no cutter's."""
        return Monitor(lambda: self.host.stacks())

    def reserve_port(self, address: str) -> int:
        # The socket stays bound, so the system gives its port to no other group. It does not
        # listen, so torch.distributed, which also sets SO_REUSEADDR, can still bind it.
        self._port = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._port.bind((address, 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return self._port.getsockname()[1]

    def become(self, name: str, variables: dict[str, str], classes: bytes) -> None:
        """Take a rank. The user's modules are imported only later, and find its variables set."""
        rank = int(variables["RANK"])
        if rank == 0:  # A successor may be on another node.
            variables["MASTER_ADDR"] = ray.util.get_node_ip_address()
        environment.enter(variables, ray.get_gpu_ids())
        record_as(rank)
        label_printed_lines(f"{name} rank={rank}")
        self.host = Host(lambda: pickle.loads(classes), _resolve)

    def serve(self, first: bytes, *fetched: Any) -> Served:
        position, envelope, inline = marshal.loads(first)
        self._monitor.note_begun(position + 1)
        return self.host.serve(Envelope(*envelope), _filled_in(inline, fetched))

    def serve_weights(self, first: bytes, *fetched: Any) -> Iterator[Packed]:
        position, envelope, inline = marshal.loads(first)
        self._monitor.note_begun(position + 1)
        return self.host.serve_weights(Envelope(*envelope), _filled_in(inline, fetched))

    async def serve_async(self, first: bytes, refs: Sequence[Any] = ()) -> Served:
        """Calls may overlap, but start in order."""
        position, envelope, inline = marshal.loads(first)
        if position == 0:
            exiting.make_new_threads_count()
        if position != self._started:
            await self._turns.setdefault(position, asyncio.Event()).wait()
        try:
            fetched = [await ref for ref in refs]
        finally:
            self._started += 1
            if turn := self._turns.pop(self._started, None):
                turn.set()
        self._monitor.note_begun(position + 1)
        return await self.host.serve_async(Envelope(*envelope), _filled_in(inline, fetched))

    def cancel(self, position: int, number: int) -> None:
        if position >= self._started or self.host.is_awaiting(number):
            self.host.cancel(number)

    def exit(self) -> None:
        exiting.finish_python()
        for worker in self.host.workers.values():
            vars(worker).clear()  # Freed as part of a cycle, a file can lose its buffer.
        flush(gc.get_objects())
        ray.actor.exit_actor()

    async def exit_async(self) -> None:
        await cancel_other_tasks()
        self.exit()


def _keep_freed_memory() -> None:
    """Let one call's shard reuse the pages of the last, rather than fault in new ones.

    glibc keeps free memory up to twice the size of the largest block under 32 MiB that the process
    has freed (see M_MMAP_THRESHOLD in `man mallopt`). This block is never written to.
    """
    np.empty(31 << 20, np.uint8)


def _filled_in(inline: Sequence[bytes | None], fetched: Sequence[Any]) -> list[Any]:
    rest = iter(fetched)
    return [next(rest) if each is None else each for each in inline]


def _resolve(value: Any) -> Any:
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value
