"""Waiting for calls, without a thread or a poll; and which threads must never wait."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import math
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

from controller import tracing
from dataproto import DataProtoError

Watcher = Callable[[Any], None]  # It is given what it watches.
Stop = Callable[[], None]


class NeedsAThread(Protocol):
    """Workers that run only in a thread that is lent to them: the local backend's."""

    def serve_next(self, wait: bool) -> bool:
        """Serve one message, if there is any. Only with `wait` is another thread waited for."""


# Every call depends on these threads, so a finalizer that runs on one must not wait.
scheduling_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
episode_threads: dict[int, Waker] = {}
# Workers whose calls were left unfinished by `submit`. Any thread that waits serves them.
unattended: set[NeedsAThread] = set()
_waiters: set[queue.SimpleQueue[None]] = set()


class Watchable:
    """Something that ends once. There is no lock, so an interrupt can leave none held."""

    def __init__(self) -> None:
        self.is_done = self.has_failed = False
        self._watchers: dict[Watcher, bool] = {}

    def watch(self, watcher: Watcher, on_progress: bool = False) -> None:
        """Call `watcher` at the end, and with `on_progress` before it too. It must be quick."""
        self._watchers[watcher] = on_progress
        if self.is_done:
            self._tell_the_end(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        self._watchers.pop(watcher, None)

    def _progress(self) -> None:
        for watcher, on_progress in self._watchers.copy().items():
            if on_progress:
                watcher(self)

    def _finish(self, has_failed: bool) -> None:
        self.has_failed, self.is_done = has_failed, True
        for watcher in self._watchers.copy():
            self._tell_the_end(watcher)

    def _tell_the_end(self, watcher: Watcher) -> None:
        if self._watchers.pop(watcher, None) is not None:  # Of two threads, only one gets it.
            watcher(self)


class Signal(Watchable):
    """Something to wait for that is no call."""

    def set(self, *ignored: object) -> None:
        self._finish(has_failed=False)


class Wait:
    """A wait that the watchdog and a trace can see, for the length of a `with` block.

    `awaited()` gives the calls, units or schedulers that it is for, and any thread may ask.
    """

    __slots__ = ("__weakref__", "_name", "awaited", "thread")

    def __init__(
        self, awaited: Callable[[], Iterable[Any]], name: str = "", blocks: bool = True
    ) -> None:
        self.awaited, self._name = awaited, name
        self.thread = threading.get_ident() if blocks else None

    @property
    def name(self) -> str:
        """What it is for. By default, that is the methods of its calls."""
        if self._name:
            return self._name
        calls = (each for each in self.awaited() if hasattr(each, "spec"))
        return ", ".join(dict.fromkeys(call.spec.method for call in calls))

    def __enter__(self) -> None:
        waits[self] = None
        if tracing.is_on():
            tracing.begin(self, tracing.DRIVER, tracing.WAITS, f"wait for {self.name}")

    def __exit__(self, *exception: object) -> None:
        waits.pop(self, None)
        if tracing.is_on():
            tracing.end(self)


waits: dict[Wait, None] = {}  # Any thread may copy this.


def are_done(calls: Collection[Watchable]) -> bool:
    """Whether all have ended, or one has failed."""
    all_have_ended = True
    for call in calls:
        if call.has_failed:
            return True
        all_have_ended &= call.is_done
    return all_have_ended


def when_done(calls: Collection[Watchable], callback: Callable[[], object]) -> Stop:
    """Call `callback` once, as soon as `are_done`. Returns a function that ends the watch."""
    left, once = set(calls), {0: callback}

    def watcher(call: Watchable) -> None:
        left.discard(call)
        if (call.has_failed or not left) and (first := once.pop(0, None)):
            first()

    def stop() -> None:
        for call in left.copy():
            call.unwatch(watcher)

    if not left:
        callback()
    for call in left.copy():
        call.watch(watcher)
    return stop


def wait_for(
    each: Collection[Collection[Watchable]],
    count: int,
    timeout: float | None,
    workers: NeedsAThread | None = None,
    lends_thread: bool = True,
    about: Wait | None = None,
) -> None:
    """Return when `count` of the collections are done, or after `timeout` seconds.

    Meanwhile this thread is lent to `workers`, and with `lends_thread` to any that are unattended.
    `about` says what the wait is for, if that is not the calls in `each`.
    """
    news: queue.SimpleQueue[None] = queue.SimpleQueue()
    finished: list[None] = []
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)

    def one_more() -> None:
        finished.append(None)
        if len(finished) >= count:
            news.put(None)

    stops = [when_done(calls, one_more) for calls in each]
    try:
        _waiters.add(news)
        with about or Wait(lambda: itertools.chain.from_iterable(each)):
            while len(finished) < count and (left := deadline - time.monotonic()) > 0:
                has_served = workers is not None and workers.serve_next(wait=True)
                for other in unattended.copy() if lends_thread else ():
                    has_served |= other.serve_next(wait=False)
                if not has_served:
                    news.get(timeout=as_timeout(left))
    except queue.Empty:
        pass
    finally:
        _waiters.discard(news)
        for stop in stops:
            stop()


class Waker:
    """Resolves a loop's futures from other threads, many for each time that it wakes the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._is_awake = loop, False
        self._futures: deque[asyncio.Future[None]] = deque()

    def resolve(self, future: asyncio.Future[None]) -> None:
        self._futures.append(future)
        if not self._is_awake:
            self._is_awake = True
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self.loop.call_soon_threadsafe(self._resolve_all)

    def _resolve_all(self) -> None:
        self._is_awake = False
        while self._futures:
            if not (future := self._futures.popleft()).done():  # Its task may be cancelled.
                future.set_result(None)


async def done(calls: Collection[Watchable]) -> None:
    """Return when they `are_done`."""
    episodes = episode_threads.get(threading.get_ident())
    waker = episodes or Waker(asyncio.get_running_loop())
    woken = waker.loop.create_future()
    stop = when_done(calls, functools.partial(waker.resolve, woken))
    try:
        if episodes:  # What an episode awaits is part of its stream's wait.
            await woken
        else:
            with Wait(lambda: calls, blocks=False):
                await woken
    finally:
        stop()


def wake_waiters() -> None:
    """There may be a message to serve."""
    for news in _waiters.copy():
        news.put(None)


def is_scheduling() -> bool:
    return threading.current_thread() in scheduling_threads


def is_on_episode_loop() -> bool:
    return threading.get_ident() in episode_threads


def refuse_to_block(what: str) -> None:
    """Raise in a thread that `what` would be waiting for."""
    if is_on_episode_loop():
        raise DataProtoError(
            f"In an episode, {what} would stop every other episode. Write "
            "`await group.method.submit(...)`, or `await future`."
        )
    if is_scheduling():
        raise DataProtoError(
            f"A finalizer cannot use {what}: it is running on a thread that the calls need. Use "
            "submit, or close the object before it is dropped."
        )


def stall_seconds() -> float:
    """How long a wait may see no progress before it counts as stalled."""
    text = os.environ.get("DATAPROTO_STALL_SECONDS", "300")
    try:
        if (seconds := float(text)) >= 0:
            return seconds or math.inf
    except ValueError:
        pass
    raise DataProtoError(f"DATAPROTO_STALL_SECONDS must be seconds, or 0 for never, not {text!r}.")


def as_timeout(seconds: float | None) -> float | None:
    """What a lock or a queue accepts, which is neither a negative time nor a huge one."""
    return None if seconds is None or seconds >= threading.TIMEOUT_MAX / 2 else max(seconds, 0)
