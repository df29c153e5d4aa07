"""What a Ray actor of this library does. `actor.py` has the shell that Ray calls it through."""

import asyncio
import marshal
import pickle
import socket
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray

from controller.backends.host import Host, Served
from controller.backends.ray import environment
from controller.backends.ray.environment import DriverPaths, Location
from controller.transport.messages import Envelope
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
        self._started, self._progress = 0, asyncio.Condition()
        _keep_freed_memory()

    def locate(self) -> Location:
        return Location(self._node, ray.util.get_node_ip_address(), ray.get_gpu_ids())

    def reserve_port(self, address: str) -> int:
        # The socket stays bound, so the system gives its port to no other group. It does not
        # listen, so torch.distributed, which also sets SO_REUSEADDR, can still bind it.
        self._port = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._port.bind((address, 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return self._port.getsockname()[1]

    def become(self, variables: dict[str, str], classes: bytes) -> None:
        """Take a rank. The user's modules are imported only later, and find its variables set."""
        environment.enter(variables, ray.get_gpu_ids())
        record_as(int(variables["RANK"]))
        self.host = Host(lambda: pickle.loads(classes), _resolve)

    def serve(self, first: bytes, *fetched: Any) -> Served:
        _, envelope, inline = marshal.loads(first)
        return self.host.serve(Envelope(*envelope), _filled_in(inline, fetched))

    async def serve_async(self, first: bytes, refs: Sequence[Any] = ()) -> Served:
        """Calls may overlap, but start in order."""
        position, envelope, inline = marshal.loads(first)
        async with self._progress:
            await self._progress.wait_for(lambda: self._started == position)
            try:
                fetched = [await ref for ref in refs]
            finally:
                self._started += 1
                self._progress.notify_all()
        return await self.host.serve_async(Envelope(*envelope), _filled_in(inline, fetched))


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
