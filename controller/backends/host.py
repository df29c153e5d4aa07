"""What runs in a worker's process: build the workers, and answer messages. No Ray here."""

import asyncio
import contextlib
import functools
import inspect
import io
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from controller.backends import stacks
from controller.backends.worker_loop import WorkerLoop
from controller.transport.inbox import Inbox
from controller.transport.messages import Cause, Envelope, Failure, Header, Reply, Timing
from controller.transport.packet import Packed, detached, pack, size_of
from controller.transport.reads import LastGathered
from controller.worker import Worker

# Anything else is the method's failure. Torch's `CheckpointException`, for one, is no `Exception`.
_INTERRUPTS = (KeyboardInterrupt, SystemExit, GeneratorExit)

_NESTED_LOOP_ADVICE = (
    ". On Ray, a class with any `async def` runs all of its methods on an event loop. Make this "
    "method `async def` and await the coroutine, or await `asyncio.to_thread(function)` for a "
    "function that runs a loop of its own."
)


class Served(NamedTuple):
    """Ray stores the body before the reply, so a reply vouches for its body."""

    body: Packed  # Empty bytes if there is none, or it rides in the reply.
    reply: Packed
    has_failed: bool = False


class Host:
    """`resolve` turns an argument that refers to a value, as Ray's do, into that value."""

    def __init__(
        self,
        load_classes: Callable[[], Mapping[str, type]],
        resolve: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self._load_classes, self._resolve = load_classes, resolve
        self.has_stepped = False
        self.loop = WorkerLoop()  # for async methods, unless the backend has a loop for them
        self._last_gathered = LastGathered()
        self._thread: int | None = None  # the one that last ran a method
        self._tasks: dict[int, asyncio.Task[Any]] = {}  # of async methods, by message
        self._cancelled: set[int] = set()

    def build(self, arguments: Mapping[str, tuple[Sequence[Any], Mapping[str, Any]]]) -> None:
        """Construct each role's worker."""
        _watch_optimizers()
        for role, cls in self._load_classes().items():
            args, kwargs = arguments[role]
            kwargs = {key: self._resolve(value) for key, value in kwargs.items()}
            self.workers[role] = cls(*map(self._resolve, args), **kwargs)

    def serve(self, envelope: Envelope, message: Sequence[Packed]) -> Served:
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered, envelope.failed_tries)
            return self._answer(envelope, inbox, self._run(envelope, inbox), start)
        except _INTERRUPTS:
            raise
        except BaseException as error:
            return self._failure(inbox, error, start)
        finally:
            self._cancelled.discard(envelope.number)

    def serve_weights(self, envelope: Envelope, message: Sequence[Packed]) -> Iterator[Packed]:
        """The chunks and then the reply. Each must be stored before the next is asked for."""
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered, envelope.failed_tries)
            yield from inbox.chunks(self._run(envelope, inbox))
            reply = self._answer(envelope, inbox, None, start).reply
        except _INTERRUPTS:
            raise
        except BaseException as error:
            reply = self._failure(inbox, error, start).reply
        yield reply

    async def serve_async(self, envelope: Envelope, message: Sequence[Packed]) -> Served:
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered, envelope.failed_tries)
            result = self._begin(inbox)
            if inspect.isawaitable(result):
                result = await self._await(envelope.number, result, inbox)
            body, reply, _ = self._answer(envelope, inbox, result, start)
            # The next call may change the worker's memory before Ray has stored this answer.
            return Served(detached(body), detached(reply))
        except _INTERRUPTS:
            raise
        except BaseException as error:
            return self._failure(inbox, error, start)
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
        self.loop.close(seconds)
        # A worker that is in a cycle, or that someone still holds, is not freed yet.
        for worker in self.workers.values() if seconds else ():
            flush([*vars(worker).values()])
        self.workers.clear()

    def _run(self, envelope: Envelope, inbox: Inbox) -> Any:
        result = self._begin(inbox)
        if not inspect.isawaitable(result):
            return result
        return self.loop.run(self._await(envelope.number, result, inbox))

    def _begin(self, inbox: Inbox) -> Any:
        self._thread = threading.get_ident()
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
            return Served(b"", self._reply(header, body, timing, start))
        return Served(body, self._reply(header, None, timing, start))

    def _failure(self, inbox: Inbox | None, error: BaseException, start: float) -> Served:
        cause, summary, packed = Cause.TIMED_OUT, str(error), None
        if not isinstance(error, _CancelledAtTimeout):
            cause, summary = Cause.RAISED, f"{type(error).__name__}: {error}"
            summary += _NESTED_LOOP_ADVICE * _is_from_a_nested_loop(error)
            with contextlib.suppress(Exception):  # The traceback still tells what it was.
                packed = pack(error, self_contained=True)
        text = "".join(traceback.format_exception(error))
        failure = Failure(cause, summary, text, packed, bool(inbox and inbox.written()))
        timing = None if inbox is None else _timing(inbox, start, b"")
        return Served(b"", self._reply(failure, None, timing, start), has_failed=True)

    def _reply(
        self, result: Header | Failure, body: bytes | None, timing: Timing | None, start: float
    ) -> Packed:
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        seconds = time.time() - start
        return Reply(result, body, has_peers, self.has_stepped, seconds, timing).packed()


# On the local backend, the host whose turn it is. On Ray, the one host of the process.
serving: ContextVar[Host] = ContextVar("serving")
only_host: list[Host] = []


def _note_a_step(*ignored: object) -> None:
    for host in only_host or filter(None, [serving.get(None)]):
        host.has_stepped = True


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_note_a_step)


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


def _timing(inbox: Inbox, start: float, body: Packed) -> Timing | None:
    if not inbox.request.is_traced:
        return None
    return Timing(start, time.time(), inbox.rows, inbox.bytes, size_of(body) + inbox.chunk_bytes)


def _is_from_a_nested_loop(error: BaseException) -> bool:
    """Whether `asyncio.run` or `run_until_complete` has refused to run inside a running loop."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_asyncios = frame.f_globals.get("__name__") in ("asyncio.runners", "asyncio.base_events")
    is_a_start = frame.f_code.co_name in ("run", "_check_running")
    return isinstance(error, RuntimeError) and is_asyncios and is_a_start
