"""`Wait`: how a thread or a task waits, without a poll. And which threads must never wait."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from controller import tracing
from controller.control.caller import CALLER
from controller.control.graph import Node, reachable, when_done
from controller.control.loop import LoopThread
from controller.control.pool import POOL, Inbox, Kind, Offer
from controller.control.thread import CONTROL, as_timeout
from dataproto import DataProtoError


class LocalWorkers(Protocol):
    """Workers that run only in a thread that is lent to them."""

    def serve_next(self, wait: bool) -> bool:
        """Serve one message, if there is any. Only with `wait` is another thread waited for."""


# Any thread may add to these two, remove what it has added, and copy them.
waits: dict[Wait, None] = {}
unattended: set[LocalWorkers] = set()  # Any thread that waits serves them.
os.register_at_fork(after_in_child=waits.clear)

reply_thread = threading.local()  # `is_current` is set on the thread that brings Ray's replies.


class Wait:
    """A wait until `count` of the collections of nodes are done.

    It raises if only the waiter itself could end it. `about` gives what the wait is really for, if
    the nodes only signal that there is news of it.
    """

    def __init__(
        self,
        each: Collection[Collection[Node]],
        count: int = 1,
        name: str = "",
        about: Callable[[], Sequence[Collection[Node]]] | None = None,
    ) -> None:
        self._each, self._count, self._name, self._about = each, count, name, about
        self._finished: list[None] = []
        self._deadlock: DataProtoError | None = None
        self.thread: int | None = None  # if it blocks one
        self.wake: Callable[[], object] = bool

    @property
    def name(self) -> str:
        return self._name or ", ".join(dict.fromkeys(node.short_name for node in self.nodes()))

    def nodes(self) -> list[Node]:
        """What it is for. Any thread may ask."""
        return [*itertools.chain.from_iterable(self._about() if self._about else self._each)]

    def block(
        self, timeout: float | None = None, workers: LocalWorkers | None = None, lends: bool = True
    ) -> None:
        """Meanwhile the thread serves `workers`, and with `lends` any that are unattended."""
        inbox, offer = Inbox(), None
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self.thread, self.wake = threading.get_ident(), functools.partial(inbox.put, None)
        stops = self._begin(is_listed=True)
        try:
            if POOL.is_current() and (nodes := self.nodes()):
                POOL.offer(offer := Offer(inbox, max(node.order for node in nodes)))
            while not self._is_over() and (left := deadline - time.monotonic()) > 0:
                has_served = workers is not None and workers.serve_next(wait=True)
                for other in unattended.copy() if lends else ():
                    has_served |= other.serve_next(wait=False)
                if not has_served and (job := inbox.get(timeout=as_timeout(left))) and offer:
                    job.run()
                    POOL.offer(offer)
        except queue.Empty:
            pass
        finally:
            if offer is not None:
                POOL.withdraw(offer)
            self._end(stops)

    async def suspend(self) -> None:
        loop = asyncio.get_running_loop()
        woken, is_episode = loop.create_future(), EPISODES.is_current()
        call = EPISODES.call if is_episode else functools.partial(_call_unless_closed, loop)
        self.wake = functools.partial(call, _resolve, woken)
        stops = self._begin(is_listed=not is_episode)  # An episode is part of its stream's wait.
        try:
            await woken
            self._is_over()
        finally:
            self._end(stops)

    def _begin(self, is_listed: bool) -> list[Callable[[], None]]:
        stops = [when_done(nodes, self._one_more) for nodes in self._each]
        if holds := CALLER.get().holds:
            CONTROL.post(CONTROL.defer, functools.partial(self._check, holds))  # after any sending
        if is_listed:
            waits[self] = None
            if tracing.is_on():
                tracing.begin(self, tracing.DRIVER, tracing.WAITS, f"wait for {self.name}")
        return stops

    def _end(self, stops: Iterable[Callable[[], None]]) -> None:
        if waits.pop(self, True) is None and tracing.is_on():
            tracing.end(self)
        for stop in stops:
            stop()

    def _one_more(self) -> None:
        self._finished.append(None)
        if len(self._finished) >= self._count:
            self.wake()

    def _is_over(self) -> bool:
        if (error := self._deadlock) is not None:
            self._deadlock = None  # Its traceback refers to this wait.
            raise error
        return len(self._finished) >= self._count

    def _check(self, holds: Sequence[Node]) -> None:
        """On the control thread: end the wait if too much of it is behind the waiter's `holds`."""
        since, each = (
            min(hold.order for hold in holds),
            self._about() if self._about else self._each,
        )
        stuck = []
        for nodes in each:
            if hold := next((node for node in reachable(nodes, since) if node in holds), None):
                stuck.append(deadlock(next(iter(nodes)).name, hold))
        if stuck and len(each) - len(stuck) < self._count:
            self._deadlock = stuck[0]
            self.wake()


def deadlock(name: str, hold: Node) -> DataProtoError:
    return DataProtoError(
        f"This would wait for ever: {name} waits for {hold.name}, which cannot end while this code "
        "waits. With a session, wait after its `with` block, or give priority=1 to the call that "
        "waits for it. In a dispatch_fn, pass the future as an argument instead."
    )


def wake_waiters() -> None:
    """Local workers may have a message to serve."""
    for wait in waits.copy():
        if wait.thread is not None:
            wait.wake()


def must_not_block() -> bool:
    return EPISODES.is_current() or _is_needed_by_all_calls()


def refuse_to_block(what: str) -> None:
    """Raise in a thread that `what` would be waiting for."""
    if EPISODES.is_current():
        raise DataProtoError(
            f"In an episode, {what} would stop every other episode. Write "
            "`await group.method.submit(...)`, or `await future`."
        )
    if _is_needed_by_all_calls():
        raise DataProtoError(
            f"A finalizer cannot use {what}: it is running on a thread that the calls need. Use "
            "submit, or close the object before it is dropped."
        )


def _is_needed_by_all_calls() -> bool:
    """A user's code gets onto such a thread only as a finalizer."""
    return CONTROL.is_current() or hasattr(reply_thread, "is_current")


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():  # Its task may have been cancelled.
        future.set_result(None)


def _call_unless_closed(loop: asyncio.AbstractEventLoop, *call: Any) -> None:
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(*call)


class _ToThread(concurrent.futures.ThreadPoolExecutor):  # asyncio accepts no other class.
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        job = functools.partial(function, *args, **kwargs)
        return POOL.submit(job, Kind.TO_THREAD, CALLER.get().place)


def _make_task(loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """A task belongs to the episode that starts it."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    if (episode := CALLER.get().episode) is not None and not episode.is_done:
        episode.tasks.add(task)
        episode.tasks_made += 1
        task.add_done_callback(episode.tasks.discard)
    return task


def _prepare_for_episodes(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_default_executor(_ToThread())
    loop.set_task_factory(_make_task)


EPISODES = LoopThread("dataproto-episodes", _prepare_for_episodes)
