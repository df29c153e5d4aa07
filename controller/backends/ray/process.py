"""What a Ray actor of this library does. `actor.py` has the shell that Ray calls it through."""

import asyncio
import marshal
import pickle
import socket
import sys
from collections.abc import Sequence
from typing import Any

import ray

from controller.backends.host import Host, Served
from controller.backends.ray import environment
from controller.backends.ray.environment import DriverPaths, Location
from controller.transport.messages import Envelope
from controller.transport.store import Handle
from dataproto.transit import record_as


def bundled(envelope: Envelope, message: Sequence[Handle]) -> list[Any]:
    """A message as a task's arguments. Ray's cost is by the argument, so all bytes go in one."""
    inline = [each if isinstance(each, bytes) else None for each in message]
    refs = [each for each in message if not isinstance(each, bytes)]
    return [marshal.dumps((tuple(envelope), inline)), *refs]


class Process:
    def __init__(self, paths: tuple[Any, ...]) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        sys.path[:] = DriverPaths(*paths).for_worker(self._node)
        self._started, self._progress = 0, asyncio.Condition()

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

    def serve(self, *arguments: Any) -> Served:
        return self.host.serve(*_unbundled(*arguments))

    async def serve_async(self, position: int, arguments: list[Any]) -> Served:
        """Calls may overlap, but start in order.

        Ray would start whichever has its arguments first, so they come wrapped in a list.
        """
        async with self._progress:
            await self._progress.wait_for(lambda: self._started == position)
            try:
                arguments = [await a if isinstance(a, ray.ObjectRef) else a for a in arguments]
            finally:
                self._started += 1
                self._progress.notify_all()
        return await self.host.serve_async(*_unbundled(*arguments))


def _unbundled(inline: bytes, *fetched: Any) -> tuple[Envelope, list[Any]]:
    (envelope, message), rest = marshal.loads(inline), iter(fetched)
    return Envelope(*envelope), [next(rest) if each is None else each for each in message]


def _resolve(value: Any) -> Any:
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value
