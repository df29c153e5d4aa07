"""Episodes: units that are coroutines. They run on the driver, on one event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Collection, Coroutine, MutableSequence, Sequence
from typing import Any

from controller import tracing, waiting
from controller.backends.stacks import Stack, of_tasks
from controller.call import context
from controller.call.pending import Call
from controller.call.spec import SessionSpec
from controller.future import DataProtoFuture, as_future
from controller.scheduling import order
from controller.sessions import Session
from controller.transport.store import PROCESS_STORE
from dataproto import DataProto, DataProtoError, Metrics, transit

_log = logging.getLogger("controller")
CLEANUP_SECONDS = 10.0  # that cancelled episodes get for their `finally` blocks


class Episode(waiting.Watchable):
    """It has ended once its coroutine has, and every call and session that it made."""

    def __init__(self, unit: int, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Take a place in the order. It starts with the next `LOOP.start`."""
        super().__init__()
        self.unit, self.coroutine, self.order = unit, coroutine, order.next_order()
        self._context = contextvars.copy_context()
        self._calls: deque[Call] = deque()  # whose metrics have yet to be taken
        self._measured: list[Metrics] = []
        self._sessions: list[Session] = []
        self._tasks: set[asyncio.Task[Any]] = set()  # its own, and those that have used a group
        self._task: asyncio.Task[None] | None = None
        self._is_cancelled = self._is_winding_up = False
        self._returned: Any = None
        self._error: BaseException | None = None
        self._future: DataProtoFuture[DataProto] | None = None

    # For its stream

    @property
    def parts(self) -> Sequence[waiting.Watchable]:
        return [self]

    def calls(self) -> Sequence[Call]:
        return [call for call in self._calls.copy() if not call.is_done]

    def sessions(self) -> Sequence[SessionSpec]:
        return [each._spec for each in self._sessions.copy() if each._spec is not None]

    def stacks(self) -> list[Stack]:
        return of_tasks([task] if (task := self._task) else [])

    def future(self) -> DataProtoFuture[DataProto]:
        if self._error is not None:
            raise self._error
        if self._future is None:
            self._take_metrics()
            future = self._returned
            if self._measured:
                future = future.union(DataProto(metrics=Metrics(self._measured)))
            self._future, self._returned, self._measured = future, None, []
        return self._future

    def cancel(self) -> None:
        if not self.is_done:
            LOOP.call(self._cancel)

    def abandon(self) -> None:
        """Its time to clean up is over, so it must hold up no other call."""
        for each in self._sessions.copy():
            each._close()
        self._cancel_calls()

    # For the calls and sessions that are made in it

    def adopt_call(self, call: Call) -> None:
        if waiting.is_on_episode_loop() and not self.is_done:
            # A result that cannot be read is no fault of this call. `future` raises that.
            with contextlib.suppress(DataProtoError):
                self._take_metrics()
        self._adopt(call, self._calls)

    def adopt_session(self, session: Session) -> None:
        self._adopt(session, self._sessions)

    def _adopt(self, made: Any, among: MutableSequence[Any]) -> None:
        if not self.is_done:
            among.append(made)
            if waiting.is_on_episode_loop() and (task := asyncio.current_task()) is not None:
                self._tasks.add(task)

    def _take_metrics(self) -> None:
        """In the order of the calls, which are then let go of: thousands of episodes add up."""
        while self._calls and self._calls[0].is_done:
            self._measured += filter(None, self._calls[0].metrics())
            self._calls.popleft()

    # On the loop

    def begin(self) -> None:
        if self._task is None and not self.is_done:  # After Ctrl-C, it may be asked twice.
            self._task = asyncio.get_running_loop().create_task(self._run(), context=self._context)

    async def _run(self) -> None:
        context.episode.set(self)
        context.holds.set(())
        tracing.begin(self, tracing.DRIVER, tracing.EPISODES, f"unit {self.unit}")
        try:
            with order.ahead_of(self.order):
                if self._is_cancelled:
                    raise asyncio.CancelledError
                self._returned = await self._checked(await self.coroutine)
                while unfinished := self.calls():  # Their metrics ride with the unit too.
                    await waiting.done(unfinished[:1])
        except BaseException as error:
            self._is_winding_up, self._error = True, _as_exception(error, self.unit)
            self.coroutine.close()
            await self._wind_up()
        finally:
            for each in self._sessions:
                each._close()
            self._sessions, self._tasks, self._task = [], set(), None
            self._context = contextvars.Context()  # It refers to this episode.
            tracing.end(self, failed=self._error is not None)
            self._finish(has_failed=self._error is not None)

    async def _checked(self, returned: Any) -> Any:
        if isinstance(returned, DataProtoFuture):
            await waiting.done(returned._calls)
            for call in returned._calls:
                call.raise_if_failed()
        elif not transit.is_batch(returned):
            raise DataProtoError(
                f"An episode must return a batch or the future of one, not {returned!r:.60}."
            )
        return as_future(returned, PROCESS_STORE, "return")  # as it is now

    async def _wind_up(self) -> None:
        """After a failure in `gather`, its other tasks would go on beside the unit's next try."""
        others = [task for task in self._tasks if task is not self._task and not task.done()]
        for task in others:
            if not task.cancelling():
                task.cancel()
        if others:
            await asyncio.wait(others, timeout=CLEANUP_SECONDS)
        self._cancel_calls()
        self._calls.clear()

    def _cancel(self) -> None:
        if self.is_done or self._is_cancelled or self._is_winding_up:
            return
        self._is_cancelled = True
        if self._task is not None and self._has_begun():
            self._task.cancel()
            self._cancel_calls()
        self.begin()  # If it never had, it ends at once.

    def _has_begun(self) -> bool:
        return self._context.get(context.episode) is self

    def _cancel_calls(self) -> None:
        for call in reversed(self.calls()):
            call.scheduler.post(call.scheduler.schedule.cancel, call, True)


class _Loop:
    """The event loop of all episodes. Its thread starts with the first."""

    _loop: asyncio.AbstractEventLoop | None
    _lock: threading.RLock
    _tasks_made: int

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def call(self, function: Any, *args: Any) -> None:
        self._running().call_soon_threadsafe(function, *args)

    def start(self, episodes: Collection[Episode], about: waiting.Wait) -> None:
        """Return once each, and every task that they start, has come to its first wait."""
        started = waiting.Signal()
        self.call(self._start, episodes, started)
        waiting.wait_for([[started]], 1, None, lends_thread=False, about=about)

    def _start(self, episodes: Collection[Episode], started: waiting.Signal) -> None:
        for episode in episodes:
            episode.begin()
        self._await_first_steps(self._tasks_made - 1, started)

    def _await_first_steps(self, tasks_made: int, started: waiting.Signal) -> None:
        # A task takes its first step in the loop's next round. So a round that makes none is last.
        if tasks_made == self._tasks_made:
            started.set()
        else:
            self._running().call_soon(self._await_first_steps, self._tasks_made, started)

    def _make_task(self, loop: Any, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        self._tasks_made += 1
        return asyncio.Task(coroutine, loop=loop, **options)

    def _running(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_task_factory(self._make_task)
                # Jobs of `to_thread` may wait for a load that waits for other such jobs.
                pool = concurrent.futures.ThreadPoolExecutor(sys.maxsize, "dataproto-to-thread")
                self._loop.set_default_executor(pool)
                threading.Thread(target=self._run, name="dataproto-episodes", daemon=True).start()
            return self._loop

    def _run(self) -> None:
        waiting.episode_threads[threading.get_ident()] = waiting.Waker(self._running())
        while True:
            try:
                self._running().run_forever()
            except (SystemExit, KeyboardInterrupt):  # Whoever awaits that task gets it too.
                _log.exception("A task of an episode raised.")

    def _reset(self) -> None:
        self._loop, self._lock, self._tasks_made = None, threading.RLock(), 0
        waiting.episode_threads.clear()


LOOP = _Loop()


def wait_for_cleanup(episodes: Collection[Episode]) -> None:
    """Give cancelled episodes a bounded time for their `finally` blocks."""
    if not episodes:
        return
    if waiting.is_on_episode_loop() or waiting.is_scheduling():
        for episode in episodes:
            LOOP.call(LOOP._running().call_later, CLEANUP_SECONDS, episode.abandon)
        return
    about = waiting.Wait(lambda: (), "cancelled episodes to end")
    waiting.wait_for([[each] for each in episodes], len(episodes), CLEANUP_SECONDS, about=about)
    if late := [each for each in episodes if not each.is_done]:
        units = ", ".join(str(each.unit) for each in late[:8])
        _log.warning(
            "The episodes of units %s have not ended %g s after they were cancelled. Their "
            "sessions are closed.",
            *(units, CLEANUP_SECONDS),
        )
        for episode in late:
            episode.abandon()


def _as_exception(error: BaseException, unit: int) -> BaseException:
    """asyncio's `CancelledError` is no `Exception`, and would cancel whoever reads the stream."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    cancelled = concurrent.futures.CancelledError(f"The episode of unit {unit} was cancelled.")
    cancelled.__cause__ = error
    return cancelled
