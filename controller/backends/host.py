"""What runs in a worker's process: build the workers, and answer messages. No Ray here."""

import asyncio
import contextlib
import inspect
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from controller.transport.inbox import Inbox
from controller.transport.messages import Cause, Envelope, Failure, Reply, Timing
from controller.transport.packet import Packed, detached, pack, size_of
from controller.transport.reads import LastGathered
from controller.worker import Worker

# The body, then the reply. Ray stores them in this order, so a reply vouches for its body.
# A body that is absent, or rides in the reply, is empty bytes, which Ray stores quicker than None.
Served = tuple[Packed, Packed]
Meshes = dict[str, tuple[int, bool]]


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
        self._loop: asyncio.AbstractEventLoop | None = None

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
            result = self._begin(envelope, inbox)
            if inspect.isawaitable(result):
                result = self._run_on_own_loop(_within_timeout(result, inbox))
            return self._answer(envelope, inbox, result, start)
        except (Exception, asyncio.CancelledError) as error:
            return self._failure(envelope, inbox, error, start)

    async def serve_async(self, envelope: Envelope, message: Sequence[Packed]) -> Served:
        start, inbox = time.time(), None
        try:
            inbox = Inbox(message, self._last_gathered)
            result = self._begin(envelope, inbox)
            if inspect.isawaitable(result):
                result = await _within_timeout(result, inbox)
            body, reply = self._answer(envelope, inbox, result, start)
            # The next call may change the worker's memory before Ray has stored this answer.
            return detached(body), detached(reply)
        except (Exception, asyncio.CancelledError) as error:
            return self._failure(envelope, inbox, error, start)

    def close(self) -> None:
        self.workers.clear()
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _begin(self, envelope: Envelope, inbox: Inbox) -> Any:
        has_unsettled = envelope.settled is not None and self._last_failed > envelope.settled
        if has_unsettled and _is_in_process_group():
            raise RuntimeError(
                "This call was sent before an earlier one failed on this rank. It was not run, as "
                "its collectives could have been paired with the other ranks' earlier ones."
            )
        arguments = inbox.arguments()
        args = [self._resolve(v) for place, v in arguments.items() if isinstance(place, int)]
        kwargs = {k: self._resolve(v) for k, v in arguments.items() if isinstance(k, str)}
        role, method, *_ = inbox.request.invocation
        target = self if role is None else self.workers[role]
        if callable(method):
            return method(target, *args, **kwargs)
        return getattr(target, method)(*args, **kwargs)

    def _answer(self, envelope: Envelope, inbox: Inbox, result: Any, start: float) -> Served:
        header, body = inbox.answer(result if envelope.is_collected else None)
        timing = _timing(inbox, start, body)
        if isinstance(body, bytes):
            return b"", pack(Reply(header, body, _is_in_process_group(), timing))
        return body, pack(Reply(header, None, _is_in_process_group(), timing))

    def _failure(
        self, envelope: Envelope, inbox: Inbox | None, error: BaseException, start: float
    ) -> Served:
        if envelope.settled is not None:
            self._last_failed = max(self._last_failed, envelope.number)
        cause, summary, packed = Cause.TIMED_OUT, str(error), None
        if not isinstance(error, _CancelledAtTimeout):
            cause, summary = Cause.RAISED, f"{type(error).__name__}: {error}"
            with contextlib.suppress(Exception):  # The traceback still tells what it was.
                packed = pack(error, self_contained=True)
        text = "".join(traceback.format_exception(error))
        failure = Failure(cause, summary, text, packed, bool(inbox and inbox.written()))
        timing = None if inbox is None else _timing(inbox, start, b"")
        return b"", pack(Reply(failure, None, _is_in_process_group(), timing))

    def _run_on_own_loop(self, result: Awaitable[Any]) -> Any:
        # One loop for the worker's life, in a thread, since the caller may be in a loop of its own.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()

        async def wait() -> Any:
            try:
                return await result, None
            except (SystemExit, KeyboardInterrupt) as stop:  # It would stop the loop itself.
                return None, stop

        value, stop = asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
        if stop is not None:
            raise stop
        return value


class _CancelledAtTimeout(Exception):
    """Not the `TimeoutError` that a method may raise for reasons of its own."""


async def _within_timeout(result: Awaitable[Any], inbox: Inbox) -> Any:
    seconds = inbox.request.invocation.timeout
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
    if not inbox.request.invocation.is_traced:
        return None
    return Timing(start, time.time(), inbox.rows, inbox.bytes, size_of(body))


def _is_in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
