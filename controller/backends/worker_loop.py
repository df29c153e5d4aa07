"""A worker's async methods: torch's modes for each task, and a loop where Ray gives none."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable, Coroutine, Iterable
from contextvars import ContextVar
from typing import Any

import torch

from controller.control.loop import LoopThread
from controller.control.thread import as_timeout
from dataproto import DataProtoError

# What torch keeps for each thread: inference mode, grad mode, and the dtype of autocast on the CPU
# and on CUDA, or False. It is read twice at each step of a task, so it is a plain tuple.
_Modes = tuple[bool, bool, Any, Any]


def _modes_now() -> _Modes:
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )


class _WithOwnModes(Coroutine[Any, Any, Any]):
    """A task's coroutine, whose grad mode and autocast hold only while it runs.

    It starts with those of its creator. If it ends with others, it has set them for the worker.
    """

    __slots__ = ("_coroutine", "_first", "_guard", "_own")
    _guard: list[torch.inference_mode]

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine, self._own = coroutine, _modes_now()
        self._first, self._guard = self._own, []

    def send(self, value: Any) -> Any:
        return self._step(self._coroutine.send, value)

    def throw(self, error: Any, *rest: Any) -> Any:
        return self._step(self._coroutine.throw, error, *rest)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    def _step(self, resume: Callable[..., Any], *args: Any) -> Any:
        if (outer := _modes_now()) != self._own:
            self._switch(self._own)
        has_ended = True
        try:
            awaited, has_ended = resume(*args), False
            return awaited
        finally:
            self._own = _modes_now()
            if self._own != outer and not (has_ended and self._own != self._first):
                self._switch(outer)

    def _switch(self, modes: _Modes) -> None:
        inference, grad, *autocast = modes
        # Inference mode has no setter. But leaving a guard restores all that entering it found.
        if inference != torch.is_inference_mode_enabled():
            if self._guard:
                self._guard.pop().__exit__(None, None, None)
            else:
                self._guard.append(torch.inference_mode(inference))
                self._guard[0].__enter__()
        torch.set_grad_enabled(grad)
        torch.clear_autocast_cache()  # Another task may change the weights that it has cast.
        for device, dtype in zip(("cpu", "cuda"), autocast):
            torch.set_autocast_enabled(device, bool(dtype))
            if dtype:
                torch.set_autocast_dtype(device, dtype)


_tasks_of_the_worker: ContextVar[set[asyncio.Task[Any]]] = ContextVar("tasks_of_the_worker")


def _make_task(loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(_WithOwnModes(coroutine), loop=loop, **options)
    if (tasks := _tasks_of_the_worker.get(None)) is not None:
        tasks.add(task)
        task.add_done_callback(tasks.discard)
    return task


def isolate_tasks(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_task_factory(_make_task)


_LOOP = LoopThread("dataproto-workers", isolate_tasks)


class WorkerLoop:
    """One worker's tasks, on a loop that the workers of this process share.

    The loop has a thread, since the caller may be in a loop of its own.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
        """It gets the caller's context and grad mode. Cancelling the future cancels it."""
        if _LOOP.is_current():
            coroutine.close()
            raise DataProtoError("A local worker's async method cannot call another async method.")
        has_grad = torch.is_grad_enabled()

        async def run() -> tuple[Any, BaseException | None, bool]:
            torch.set_grad_enabled(has_grad)
            try:
                return await coroutine, None, torch.is_grad_enabled()
            except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as stop:
                return None, stop, torch.is_grad_enabled()  # The first two would stop the loop.

        context = contextvars.copy_context()
        context.run(_tasks_of_the_worker.set, self._tasks)
        return context.run(asyncio.run_coroutine_threadsafe, run(), _LOOP.keep(self))

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = self.start(coroutine)
        try:
            value, stop, has_grad = future.result()
        finally:
            future.cancel()  # After Ctrl-C, the method must not run on beside the next one.
        torch.set_grad_enabled(has_grad)
        if stop is not None:
            raise stop
        return value

    def close(self, seconds: float) -> None:
        """Cancel the tasks that are left, and wait up to `seconds` for them."""
        if self._tasks:
            with contextlib.suppress(TimeoutError):
                ended = asyncio.run_coroutine_threadsafe(cancel(self._tasks), _LOOP.keep(self))
                ended.result(as_timeout(seconds))
        _LOOP.release(self)


async def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """As `asyncio.run` does at its end, so that their `finally` and `with` blocks end."""
    tasks = list(tasks)
    for task in tasks:
        if not task.cancelling():  # Else it is in its `finally` already.
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
