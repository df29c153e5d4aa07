"""The class that Ray makes an actor of: a shell around a `Process`.

Its functions are nested ones, which Ray sends by value. So nothing of this library is imported in
the new process before `__init__`, which can pause the garbage collector for it.
"""

import gc
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import ray

from controller.worker import methods_of


def actor_class(name: str, classes: Mapping[str, type]) -> Any:
    """Its handle also has the workers' own methods, as verl's do."""
    namespace, is_async = _shell(), has_async_methods(classes)
    for role, cls in classes.items():
        for method in methods_of(cls):
            if not method.startswith("__"):
                namespace[direct_name(role, method)] = _forwarder(role, method, is_async)
    if is_async:
        namespace |= _async_shell()
    # Ray's task events would show one name for every call, and cost the driver time.
    for method, returns in ("serve", 2), ("take_large", 2), ("serve_bundle", 1):
        ray.method(num_returns=returns, enable_task_events=False)(namespace[f"dataproto_{method}"])
    # The schedule limits what runs at once. Ray's own limit, 1,000, would be a hidden one.
    options: dict[str, Any] = {"max_concurrency": 2**30 if is_async else 1}
    return ray.remote(**options)(type(name, (), namespace))


def has_async_methods(classes: Mapping[str, type]) -> bool:
    methods = (method for cls in classes.values() for method in methods_of(cls).values())
    return any(map(inspect.iscoroutinefunction, methods))


def direct_name(role: str, method: str) -> str:
    return f"{role}_{method}" if role else method


def _shell() -> dict[str, Any]:
    def __init__(self: Any, paths: tuple[Any, ...]) -> None:
        # Importing torch is most of a worker's start, and the collector would spend a third of
        # that scanning its new objects. They live as long as the process, so they are frozen.
        gc.disable()
        module = importlib.import_module("controller.backends.ray.process")
        gc.freeze()
        gc.enable()
        self._process = module.Process(paths)

    def dataproto_serve(self: Any, *arguments: Any) -> Any:
        return self._process.serve(*arguments)

    def dataproto_serve_weights(self: Any, *arguments: Any) -> Any:
        # What a task yields belongs to its caller. What a worker `put`s would die with the worker.
        yield from self._process.serve_weights(*arguments)

    def dataproto_serve_bundle(self: Any, letters: bytes) -> bytes:
        return self._process.serve_bundle(letters)

    def dataproto_take_large(self: Any, number: int) -> Any:
        return self._process.take_large(number)

    def dataproto_manage(self: Any, method: str, *args: Any) -> Any:
        return getattr(self._process, method)(*args)

    def dataproto_apply(self: Any, function: Callable[[Any], Any], value: Any) -> Any:
        return function(value)

    def dataproto_ping(self: Any) -> None:
        """It is answered once the process is free to run a task."""

    def dataproto_exit(self: Any) -> None:
        self._process.exit()

    return dict(locals())


def _async_shell() -> dict[str, Any]:
    async def dataproto_serve(self: Any, *arguments: Any) -> Any:
        return await self._process.serve_async(*arguments)

    async def dataproto_serve_weights(self: Any, *arguments: Any) -> Any:
        # Other methods run between two yields, so all the chunks are copied before the first.
        body, reply = await self._process.serve_async(*arguments)
        while body and body.handles:
            yield body.handles.pop(0)
        yield reply

    async def dataproto_serve_bundle(self: Any, letters: bytes) -> bytes:
        return await self._process.serve_bundle_async(letters)

    async def dataproto_exit(self: Any) -> None:
        await self._process.exit_async()

    return dict(locals())


def _forwarder(role: str, name: str, is_async: bool) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._process.host.workers[role], name)(*args, **kwargs)

    async def async_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return async_method if is_async else method
