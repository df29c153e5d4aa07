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

from controller.backends import worker_loop
from controller.backends.host import Host, Served, flush, only_host
from controller.backends.ray import environment, exiting
from controller.backends.ray.bundles import AsyncBundles, Letter, PlainBundles, Ready
from controller.backends.ray.environment import DriverPaths, Location
from controller.backends.ray.monitor import Monitor
from controller.backends.ray.node import Identity
from controller.backends.ray.private import label_printed_lines
from controller.transport.messages import Envelope
from controller.transport.packet import Packed
from dataproto.transit import record_as


class Process:
    def __init__(self, paths: tuple[Any, ...]) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        sys.path[:] = DriverPaths(*paths).for_worker(self._node)
        self._started = 0  # how many messages of an async worker have had their turn
        self._turns: dict[int, asyncio.Event] = {}  # of those that came early, by position
        self._ready = Ready()
        self._plain, self._async = PlainBundles(self._ready), AsyncBundles(self._ready)
        self.host = Host(dict)  # until it has a rank
        exiting.let_the_main_thread_seem_to_end()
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

    def become(self, name: str, rank: int, variables: dict[str, str], classes: bytes) -> None:
        """Take a rank. The user's modules are imported only later, and find its variables set."""
        if variables["RANK"] == "0":  # A successor may be on another node.
            variables["MASTER_ADDR"] = ray.util.get_node_ip_address()
        environment.enter(variables, ray.get_gpu_ids())
        record_as(rank)
        label_printed_lines(f"{name} rank={rank}")
        self.host = Host(lambda: pickle.loads(classes), _resolve)
        only_host.append(self.host)

    # A class with no async method

    def serve(self, letter: bytes, *fetched: Packed) -> tuple[Packed, Packed]:
        return self._serve(Letter(*marshal.loads(letter)), fetched)[:2]

    def serve_weights(self, letter: bytes, *fetched: Packed) -> Iterator[Packed]:
        return self.host.serve_weights(*self._begin(Letter(*marshal.loads(letter)), fetched))

    def serve_bundle(self, letters: bytes) -> bytes:
        return self._plain.serve([Letter(*each) for each in marshal.loads(letters)], self._serve)

    def watch_bundles(self) -> bytes:
        return self._plain.watch()

    def _serve(self, letter: Letter, fetched: Sequence[Packed] = ()) -> Served:
        return self.host.serve(*self._begin(letter, fetched))

    # A class with one

    async def serve_async(self, letter: bytes, refs: Sequence[Any] = ()) -> tuple[Packed, Packed]:
        return (await self._serve_in_turn(Letter(*marshal.loads(letter)), refs))[:2]

    async def serve_bundle_async(self, letters: bytes) -> bytes:
        opened = [Letter(*each) for each in marshal.loads(letters)]
        return await self._async.serve(opened, self._serve_in_turn)

    def cancel(self, position: int, number: int) -> None:
        if position >= self._started or self.host.is_awaiting(number):
            self.host.cancel(number)

    async def exit_async(self) -> None:
        await worker_loop.cancel(asyncio.all_tasks() - {asyncio.current_task()})
        self.exit()

    async def _serve_in_turn(self, letter: Letter, refs: Sequence[Any] = ()) -> Served:
        """Ray starts async tasks in any order, but messages begin in the order sent."""
        if letter.position == 0:
            exiting.make_new_threads_count()
            worker_loop.isolate_tasks(asyncio.get_running_loop())
        if letter.position != self._started:
            await self._turns.setdefault(letter.position, asyncio.Event()).wait()
        try:
            fetched = [await ref for ref in refs]
        finally:
            self._started += 1
            if turn := self._turns.pop(self._started, None):
                turn.set()
        return await self.host.serve_async(*self._begin(letter, fetched))

    # Either

    def take_large(self, number: int) -> tuple[Packed, Packed]:
        return self._ready.take_large(number)

    def exit(self) -> None:
        self._plain.close()
        exiting.finish_python()
        for worker in self.host.workers.values():
            vars(worker).clear()  # Freed as part of a cycle, a file can lose its buffer.
        flush(gc.get_objects())
        ray.actor.exit_actor()

    def _begin(self, letter: Letter, fetched: Sequence[Packed]) -> tuple[Envelope, list[Packed]]:
        self._monitor.note_begun(letter.position + 1)
        rest = iter(fetched)
        message = [next(rest) if each is None else each for each in letter.inline]
        return Envelope(*letter[1:-1]), message


def _keep_freed_memory() -> None:
    """Let one call's shard reuse the pages of the last, rather than fault in new ones.

    glibc keeps free memory up to twice the size of the largest block under 32 MiB that the process
    has freed (see M_MMAP_THRESHOLD in `man mallopt`). This block is never written to.
    """
    np.empty(31 << 20, np.uint8)


def _resolve(value: Any) -> Any:
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value
