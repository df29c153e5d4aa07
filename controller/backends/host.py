"""What runs in a worker's process: build the workers, and answer messages. No Ray here."""

import asyncio
import contextlib
import inspect
import io
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from controller.backends import stacks
from controller.backends.loop import LoopThread
from controller.transport.inbox import Inbox
from controller.transport.messages import Cause, Envelope, Failure, Reply, Timing
from controller.transport.packet import Packed, detached, pack, size_of
from controller.transport.reads import LastGathered
from controller.worker import Worker

# The body, then the reply. Ray stores them in this order, so a reply vouches for its body.
# A body that is absent, or rides in the reply, is empty bytes, which Ray stores quicker than None.
Served = tuple[Packed, Packed]
Meshes = dict[str, tuple[int, bool]]

# Anything else is the method's failure. Torch's `CheckpointException`, for one, is no `Exception`.
_INTERRUPTS = (KeyboardInterrupt, SystemExit, GeneratorExit)

_NESTED_LOOP = ("from a running event loop", "loop is already running", "another loop is running")
_NESTED_LOOP_ADVICE = (
    ". On Ray, a class with any `async def` runs all of its methods on an event loop. Make this "
    "method `async def` and await the coroutine, or await `asyncio.to_thread(function)` for a "
    "function that runs a loop of its own."
)


class Host:
    """`resolve` turns an argument that refers to a value, as Ray's do, into that value."""

    def __init__(
        self,
        load_classes: Callable[[], Mapping[str, type]],
        resolve: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self._load_classes, self._resolve = load_classes, resolve
        self._last_failed = -1
        self._last_gathered = LastGathered()
        self._loop: LoopThread | None = None
        self._thread: int | None = None  # the one that last ran a method
        self._tasks: dict[int, asyncio.Task[Any]] = {}  # of async methods, by message
        self._cancelled: set[int] = set()

    def build(self, arguments: Mapping[str, tuple[Sequence[Any], Mapping[str, Any]]]) -> Any:
        """Construct each role's worker. Returns the meshes that each has declared."""
        for role, cls in self._load_classes().items():
            args, kwargs = arguments[role]
            kwargs = {key: self._resolve(value) for key, value in kwargs.items()}
            self.workers[role] = cls(*map(self._resolve, args), **kwargs)
        return {role: worker._meshes for role, worker in self.workers.items()}

    def serve(self, envelope: Envelope, message: Sequence[Packed]) -> Served:
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered)
            return self._answer(envelope, inbox, self._run(envelope, inbox), start)
        except _INTERRUPTS:
            raise
        except BaseException as error:
            return self._failure(envelope, inbox, error, start)
        finally:
            self._cancelled.discard(envelope.number)

    def serve_weights(self, envelope: Envelope, message: Sequence[Packed]) -> Iterator[Packed]:
        """The chunks and then the reply. Each must be stored before the next is asked for."""
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered)
            yield from inbox.chunks(self._run(envelope, inbox))
            _, reply = self._answer(envelope, inbox, None, start)
        except _INTERRUPTS:
            raise
        except BaseException as error:
            _, reply = self._failure(envelope, inbox, error, start)
        yield reply

    async def serve_async(self, envelope: Envelope, message: Sequence[Packed]) -> Served:
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered)
            result = self._begin(envelope, inbox)
            if inspect.isawaitable(result):
                result = await self._await(envelope.number, result, inbox)
            body, reply = self._answer(envelope, inbox, result, start)
            # The next call may change the worker's memory before Ray has stored this answer.
            return detached(body), detached(reply)
        except _INTERRUPTS:
            raise
        except BaseException as error:
            return self._failure(envelope, inbox, error, start)
        finally:
            self._cancelled.discard(envelope.number)

    def is_awaiting(self, number: int) -> bool:
        return number in self._tasks

    def cancel(self, number: int) -> None:
        """Cancel the async method of a message that has not been answered, from any thread."""

        def interrupt() -> None:
            if task := self._tasks.get(number):
                task.cancel()

        if number not in self._cancelled:  # A second time would interrupt its `finally`.
            self._cancelled.add(number)
            if task := self._tasks.get(number):
                task.get_loop().call_soon_threadsafe(interrupt)

    def stacks(self) -> tuple[list[stacks.Stack], list[stacks.Stack]]:
        """Those of the thread that runs the methods, and of their tasks. Any thread may ask."""
        return stacks.of_threads([self._thread]), stacks.of_tasks(self._tasks.copy().values())

    def close(self, seconds: float) -> None:
        """Free the workers, which closes their files. Their tasks get `seconds` to end."""
        if loop := self._loop:
            self._loop = None
            loop.close(seconds)
        # A worker that is in a cycle, or that someone still holds, is not freed yet.
        for worker in self.workers.values() if seconds else ():
            flush([*vars(worker).values()])
        self.workers.clear()

    def _run(self, envelope: Envelope, inbox: Inbox) -> Any:
        result = self._begin(envelope, inbox)
        if not inspect.isawaitable(result):
            return result
        self._loop = self._loop or LoopThread()
        return self._loop.run(self._await(envelope.number, result, inbox))

    def _begin(self, envelope: Envelope, inbox: Inbox) -> Any:
        self._thread = threading.get_ident()
        has_unsettled = envelope.settled is not None and self._last_failed > envelope.settled
        if has_unsettled and _is_in_process_group():
            raise RuntimeError(
                "This call was sent before an earlier one failed on this rank. It was not run, as "
                "its collectives could have been paired with the other ranks' earlier ones."
            )
        arguments = inbox.arguments()
        args = [self._resolve(v) for place, v in arguments.items() if isinstance(place, int)]
        kwargs = {k: self._resolve(v) for k, v in arguments.items() if isinstance(k, str)}
        role, method, *_ = inbox.request
        target = self if role is None else self.workers[role]
        if callable(method):
            return method(target, *args, **kwargs)
        return getattr(target, method)(*args, **kwargs)

    async def _await(self, number: int, result: Awaitable[Any], inbox: Inbox) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._thread, self._tasks[number] = threading.get_ident(), task
        try:
            if number in self._cancelled and inspect.iscoroutine(result):
                result.close()
                raise asyncio.CancelledError("before it began")
            return await _within_timeout(result, inbox)
        finally:
            del self._tasks[number]

    def _answer(self, envelope: Envelope, inbox: Inbox, result: Any, start: float) -> Served:
        header, body = inbox.answer(result if envelope.is_collected else None)
        timing = _timing(inbox, start, body)
        if isinstance(body, bytes):
            return b"", _packed(Reply(header, body, _is_in_process_group(), timing))
        return body, _packed(Reply(header, None, _is_in_process_group(), timing))

    def _failure(
        self, envelope: Envelope, inbox: Inbox | None, error: BaseException, start: float
    ) -> Served:
        if envelope.settled is not None:
            self._last_failed = max(self._last_failed, envelope.number)
        cause, summary, packed = Cause.TIMED_OUT, str(error), None
        if not isinstance(error, _CancelledAtTimeout):
            cause, summary = Cause.RAISED, f"{type(error).__name__}: {error}"
            if isinstance(error, RuntimeError) and any(each in summary for each in _NESTED_LOOP):
                summary += _NESTED_LOOP_ADVICE
            with contextlib.suppress(Exception):  # The traceback still tells what it was.
                packed = pack(error, self_contained=True)
        text = "".join(traceback.format_exception(error))
        failure = Failure(cause, summary, text, packed, bool(inbox and inbox.written()))
        timing = None if inbox is None else _timing(inbox, start, b"")
        return b"", _packed(Reply(failure, None, _is_in_process_group(), timing))


def flush(objects: Iterable[Any]) -> None:
    """Flush those that are open files."""
    for each in objects:
        if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(OSError, ValueError):
                each.flush()


class _CancelledAtTimeout(Exception):
    """Not the `TimeoutError` that a method may raise for reasons of its own."""


async def _within_timeout(result: Awaitable[Any], inbox: Inbox) -> Any:
    seconds = inbox.request.timeout
    if seconds is None:
        return await result
    try:
        async with asyncio.timeout(seconds) as limit:
            return await result
    except TimeoutError as error:
        if limit.expired():
            raise _CancelledAtTimeout(f"it was cancelled after {seconds:g} s.") from error
        raise


def _packed(reply: Reply) -> Packed:
    return pack(tuple(reply))


def _timing(inbox: Inbox, start: float, body: Packed) -> Timing | None:
    if not inbox.request.is_traced:
        return None
    return Timing(start, time.time(), inbox.rows, inbox.bytes, size_of(body) + inbox.chunk_bytes)


def _is_in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
