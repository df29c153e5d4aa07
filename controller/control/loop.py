"""`LoopThread`: an event loop that has a thread for as long as anything needs it."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from controller.control.thread import CONTROL

_log = logging.getLogger("controller")
_LOOK_SECONDS = 0.5


class LoopThread:
    """The loop outlives its threads, so locks and connections that are bound to it stay valid.

    The public methods are for any thread. Only the control thread changes `_users` and `_thread`.
    """

    _is_awake: bool

    def __init__(self, name: str, prepare: Callable[[asyncio.AbstractEventLoop], None]) -> None:
        self._name, self._prepare = name, prepare
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def keep(self, user: object) -> asyncio.AbstractEventLoop:
        """Run the loop until `release(user)`."""
        return CONTROL.ask(self._keep, user)

    def release(self, user: object) -> None:
        CONTROL.post(self._release, user)

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Have the loop call it. One wake-up serves all the calls that come before it."""
        self._calls.append((function, args))
        if not self._is_awake and self._loop is not None:
            try:
                self._is_awake = True
                self._loop.call_soon_threadsafe(self._run_calls)
            except KeyboardInterrupt:  # The loop may not have been woken.
                self._is_awake = False
                raise

    def is_current(self) -> bool:
        return self._ident == threading.get_ident()

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: deque[tuple[Callable[..., object], Any]] = deque()
        self._is_awake = False
        self._users: set[object] = set()
        self._thread: threading.Thread | None = None
        self._ident: int | None = None

    def _keep(self, user: object) -> asyncio.AbstractEventLoop:
        self._users.add(user)
        if self._loop is None:
            self._prepare(loop := asyncio.new_event_loop())
            self._loop = loop
        self._start_if_needed()
        return self._loop

    def _release(self, user: object) -> None:
        if user in self._users:
            self._users.remove(user)
            if not self._users and self._loop is not None:
                self.call(self._stop_when_idle, self._loop)

    def _start_if_needed(self) -> None:
        if self._users and self._thread is None:
            self._thread = threading.Thread(None, self._run, self._name, [self._loop], daemon=True)
            self._thread.start()
            CONTROL.keepers.add(self)

    def _has_stopped(self) -> None:
        self._thread = None
        CONTROL.keepers.remove(self)
        self._start_if_needed()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        self._ident = threading.get_ident()
        loop.call_soon(self._run_calls)
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):  # Whoever awaits that task gets it too.
            _log.exception("A task of the thread %s raised.", self._name)
        finally:
            self._ident = None
            CONTROL.post(self._has_stopped)

    def _stop_when_idle(self, loop: asyncio.AbstractEventLoop) -> None:
        """Tasks may outlive its users. If it has a user again after all, it gets a new thread."""
        if not asyncio.all_tasks(loop):
            loop.stop()
        elif not self._users:
            loop.call_later(_LOOK_SECONDS, self._stop_when_idle, loop)

    def _run_calls(self) -> None:
        self._is_awake = False
        while self._calls:
            function, args = self._calls.popleft()
            function(*args)
