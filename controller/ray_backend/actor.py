"""The Ray actor around a `Host`."""

import asyncio
import inspect
import marshal
import os
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import ray

from controller.dispatch import methods_of
from controller.host import Answer, Host
from controller.messages import Role
from controller.worker import become


class Location(NamedTuple):
    node: str
    address: str
    gpus: list[Any]


def actor_class(roles: Mapping[str, Role]) -> Any:
    """A class named for the roles, whose handle also has their methods, as verl's do."""
    members, is_async = {}, False
    for role, (cls, *_) in roles.items():
        for name, method in methods_of(cls).items():
            is_async |= inspect.iscoroutinefunction(method)
            if not name.startswith("__"):
                members[direct_name(role, name)] = role, name
    forward = _forward_async if is_async else _forward
    namespace = {name: forward(*target) for name, target in members.items()}
    name = "_".join(role.cls.__name__ for role in roles.values())
    return ray.remote(type(name, (_AsyncActor if is_async else _Actor,), namespace)), is_async


def direct_name(role: str, method: str) -> str:
    return f"{role}_{method}" if role else method


class _Actor:
    def __init__(self) -> None:
        self._host = Host(_resolve)

    def dataproto_locate(self, driver_node: str, driver_path: list[str]) -> Location:
        node = ray.get_runtime_context().get_node_id()
        # Import what the driver does. Ray puts the driver's working directory first, where a
        # user's workers.py would hide the package of that name.
        path = [*driver_path, *sys.path] if node == driver_node else [*sys.path, *driver_path]
        sys.path[:] = dict.fromkeys(path)
        return Location(node, ray.util.get_node_ip_address(), ray.get_gpu_ids())

    def dataproto_port(self, address: str) -> int:
        # The socket stays bound, so the system gives its port to no other group. It does not
        # listen, so torch.distributed, which also sets SO_REUSEADDR, can still bind it.
        self._port = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._port.bind((address, 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return self._port.getsockname()[1]

    def dataproto_build(self, environment: dict[str, str], roles: Mapping[str, Role]) -> Answer:
        os.environ.update(environment)
        if environment["MASTER_ADDR"] == "127.0.0.1" and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        become(int(environment["RANK"]), int(environment["WORLD_SIZE"]))
        return self._host.build(roles)

    def dataproto_serve(self, *message: Any) -> Any:
        return self._host.serve(*_unbundled(*message))

    def dataproto_ping(self) -> None:
        """Fails if the process is gone."""


class _AsyncActor(_Actor):
    """For a worker with `async def` methods, whose calls may overlap but still start in order."""

    def __init__(self) -> None:
        super().__init__()
        self._started, self._progress = 0, asyncio.Condition()

    async def dataproto_serve(self, *call: Any) -> Any:
        # Ray would run whichever call has its arguments first, so they come wrapped in a list.
        turn, message = call
        async with self._progress:
            await self._progress.wait_for(lambda: self._started == turn)
            try:
                message = [await m if isinstance(m, ray.ObjectRef) else m for m in message]
            finally:
                self._started += 1
                self._progress.notify_all()
        return await self._host.serve_async(*_unbundled(*message))


def _unbundled(inline: bytes, *fetched: Any) -> list[Any]:
    rest = iter(fetched)
    return [next(rest) if each is None else each for each in marshal.loads(inline)]


def _resolve(value: Any) -> Any:
    return ray.get(value) if isinstance(value, ray.ObjectRef) else value


def _forward(role: str, name: str) -> Callable[..., Any]:
    def method(self: _Actor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._host.workers[role], name)(*args, **kwargs)

    return method


def _forward_async(role: str, name: str) -> Callable[..., Any]:
    call = _forward(role, name)

    async def method(self: _Actor, *args: Any, **kwargs: Any) -> Any:
        result = call(self, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return method
