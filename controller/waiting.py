"""Waiting for calls, without a thread or a poll."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Collection
from typing import Any

Watcher = Callable[[Any], None]  # It is given what it watches.
Stop = Callable[[], None]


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

    def _end(self, has_failed: bool) -> None:
        self.has_failed, self.is_done = has_failed, True
        for watcher in self._watchers.copy():
            self._tell_the_end(watcher)

    def _tell_the_end(self, watcher: Watcher) -> None:
        if self._watchers.pop(watcher, None) is not None:  # Of two threads, only one gets it.
            watcher(self)


def are_done(calls: Collection[Watchable]) -> bool:
    """Whether all have ended, or one has failed."""
    return all(call.is_done for call in calls) or any(call.has_failed for call in calls)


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


def wait_for(each: Collection[Collection[Watchable]], count: int, timeout: float | None) -> None:
    """Return when `count` of the collections are done, or after `timeout` seconds."""
    enough: queue.SimpleQueue[None] = queue.SimpleQueue()
    finished: list[None] = []

    def one_more() -> None:
        finished.append(None)
        if len(finished) >= count:
            enough.put(None)

    stops = [when_done(calls, one_more) for calls in each]
    try:
        enough.get(timeout=as_timeout(timeout))
    except queue.Empty:
        pass
    finally:
        for stop in stops:
            stop()


def as_timeout(seconds: float | None) -> float | None:
    """What a lock or a queue accepts, which is neither a negative time nor a huge one."""
    return None if seconds is None or seconds >= threading.TIMEOUT_MAX / 2 else max(seconds, 0)
