"""The control thread. Other threads send it events, and it runs them one after another.

It never waits and runs no user's function, so what it owns needs no lock. It starts with the first
event, and exits when it has none and nothing keeps it.
"""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dataproto import DataProtoError

T = TypeVar("T")
Action = Callable[[], object]

_log = logging.getLogger("controller")


class ControlThread:
    """`post`, `ask` and `is_current` are for any thread. All else is for this one."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def post(self, event: Callable[..., object], *args: Any) -> None:
        """Have the control thread call `event`. Ctrl-C leaves it posted or not, and never half."""
        self._events.put((event, args))
        if not self._running.locked():
            threading.Thread(target=self._run, name="dataproto-control", daemon=True).start()

    def ask(self, question: Callable[..., T], *args: Any) -> T:
        """Post it, and wait for what it returns. All earlier events have had their effect."""
        if self.is_current():
            raise DataProtoError("A finalizer cannot do this, since it has interrupted a schedule.")
        answers: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

        def answer() -> None:
            self._run_deferred()
            try:
                answers.put((question(*args), None))
            except Exception as error:
                answers.put((None, error))

        self.post(answer)
        value, error = answers.get()
        if error is not None:
            raise error
        return value

    def is_current(self) -> bool:
        """True in an event, and in a finalizer that the garbage collector runs during one."""
        return self._ident == threading.get_ident()

    def defer(self, action: Action) -> None:
        """Run it once after the events that are waiting now, however many of them ask for it."""
        self._deferred[action] = None

    def set_timer(self, action: Action, when: float) -> None:
        """Run it at that `time.monotonic()`, in place of any earlier setting."""
        if when == math.inf:
            self._timers.pop(action, None)
        else:
            self._timers[action] = when

    def _reset(self) -> None:
        self.keepers: set[object] = set()  # The thread stays while there are any.
        self._events: queue.SimpleQueue[tuple[Callable[..., object], Any]] = queue.SimpleQueue()
        self._deferred: dict[Action, None] = {}
        self._timers: dict[Action, float] = {}
        self._running = threading.Lock()  # It is never waited for.
        self._ident: int | None = None

    def _run(self) -> None:
        # An event that is posted just before the release finds the lock held, and starts no thread.
        while not self._events.empty() and self._running.acquire(blocking=False):
            self._ident = threading.get_ident()
            while self.keepers or not self._events.empty():
                self._iterate()
            self._ident = None
            self._running.release()

    def _iterate(self) -> None:
        """Timers are looked at in every iteration, so no flood of events can delay one."""
        due = min(self._timers.values(), default=math.inf)
        self._run_event(as_timeout(due - time.monotonic()))
        for _ in range(self._events.qsize()):
            self._run_event(0)
        if due <= (now := time.monotonic()):
            for action in [action for action, when in self._timers.items() if when <= now]:
                del self._timers[action]
                _run_logged(action)
        self._run_deferred()

    def _run_event(self, timeout: float | None) -> None:
        try:
            event, args = self._events.get(timeout=timeout)
        except queue.Empty:
            return
        _run_logged(event, *args)

    def _run_deferred(self) -> None:
        while actions := self._deferred:
            self._deferred = {}
            for action in actions:
                _run_logged(action)


def as_timeout(seconds: float) -> float | None:
    """What a lock or a queue accepts, which is neither a negative time nor a huge one."""
    return None if seconds >= threading.TIMEOUT_MAX / 2 else max(seconds, 0)


def _run_logged(event: Callable[..., object], *args: Any) -> None:
    try:
        event(*args)
    except Exception:
        _log.exception("An event of the control thread raised.")


CONTROL = ControlThread()
