"""Episodes: units that are coroutines. They run on the driver, on one event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import logging
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any

from controller import tracing
from controller.backends.stacks import Stack, of_tasks
from controller.call import scheduler as schedulers
from controller.call.call import Call, cancel_soon
from controller.call.submit import Hold
from controller.control import waiting
from controller.control.caller import CALLER, Caller
from controller.control.graph import Blockers, Node, when_done
from controller.control.order import Order
from controller.control.waiting import EPISODES, Wait
from controller.future import DataProtoFuture, as_future
from controller.scheduling.records import Gate
from controller.stream.tries import Future, Try
from controller.transport.store import PROCESS_STORE
from dataproto import DataProto, DataProtoError, Metrics, transit

_log = logging.getLogger("controller")
CLEANUP_SECONDS = 10.0  # that cancelled episodes get for their `finally` blocks


class Episode(Try):
    """It has ended once its coroutine has, and every call that it made.

    Until then its attributes belong to the event loop. Other threads only add calls and sessions.
    """

    def __init__(
        self,
        unit: int,
        start: int,
        order: Order,
        load: Future | None,
        coroutine: Coroutine[Any, Any, Any],
    ) -> None:
        super().__init__(unit, start, order, load)
        self._coroutine, self._context = coroutine, contextvars.copy_context()
        self._calls: deque[Call] = deque()  # whose metrics have yet to be taken
        self._sessions: list[Hold] = []
        self._measured: list[Metrics] = []
        self._task: asyncio.Task[None] | None = None
        self._has_begun = False

    def rows(self) -> Future:
        future = super().rows()
        self._take_metrics()
        if self._measured:
            future = self._future = future.union(DataProto(metrics=Metrics(self._measured)))
            self._measured = []
        return future

    def cancel(self) -> None:
        if not self.is_done:
            EPISODES.call(self._cancel)

    def abandon(self) -> None:
        """It must hold up no other call. Those of its stateful sessions still run."""
        calls, sessions = self._calls.copy(), self._sessions.copy()
        for call in calls:  # The stream answers for the failure of the episode alone.
            call.claim()
        cancel_soon([call for call in calls if not (call.state and call.state.is_pinned)])
        for each in sessions:
            each.release()

    def adopt(self, node: Node) -> None:
        if self.is_done:
            return
        if isinstance(node, Hold):
            self._sessions.append(node)
        elif isinstance(node, Call):
            self._calls.append(node)
            if len(self._calls) > 1 and EPISODES.is_current():  # The call is sent first.
                asyncio.get_running_loop().call_soon(self._free_calls)

    def calls(self) -> list[Call]:
        return [call for call in self._calls.copy() if not call.is_done]

    def stacks(self) -> list[Stack]:
        return of_tasks([task] if (task := self._task) else [])

    def blockers(self) -> Blockers:
        if self._task is None and self.load is not None:
            return Blockers("waits for its load to be sent", self.load._calls)
        return super().blockers()

    def progress(self) -> int:
        """Its calls do not count, since it may go on making them for ever."""
        return 0

    def begin(self) -> None:
        if self._task is None and not self.is_done:
            self._task = asyncio.get_running_loop().create_task(self._run(), context=self._context)

    async def _run(self) -> None:
        CALLER.set(Caller(self.order, self))
        self._has_begun = True
        if tracing.is_on():
            tracing.begin(self, tracing.DRIVER, tracing.EPISODES, self.name)
        try:
            if self.is_ending:
                raise asyncio.CancelledError
            for call in () if self.load is None else self.load._calls:
                call.raise_if_failed()
            self._future = await self._checked(await self._coroutine)
            while unfinished := self.calls():  # Their metrics ride with the unit too.
                await Wait([unfinished[:1]]).suspend()
            for each in self._sessions:
                each.release()
        except BaseException as error:
            self.is_ending, self._error = True, _as_exception(error, self.unit)
            self._coroutine.close()
            await self._wind_up()
        finally:
            self._sessions, self._task = [], None
            self._context = contextvars.Context()  # It refers to this episode.
            if tracing.is_on():
                tracing.end(self, failed=self._error is not None)
            self.finish(has_failed=self._error is not None)

    async def _checked(self, returned: Any) -> Future:
        if isinstance(returned, DataProtoFuture):
            await Wait([returned._calls]).suspend()
            for call in returned._calls:
                call.raise_if_failed()
        elif not transit.is_batch(returned):
            raise DataProtoError(
                f"An episode must return a batch or the future of one, not {returned!r:.60}."
            )
        return as_future(returned, PROCESS_STORE, "return")  # as it is now

    async def _wind_up(self) -> None:
        """After a failure in `gather`, its other tasks would go on beside the unit's next try."""
        for task in (others := list(self.tasks)):
            if not task.cancelling():
                task.cancel()
        if others:
            await asyncio.wait(others, timeout=CLEANUP_SECONDS)
        self.abandon()
        self._calls.clear()

    def _cancel(self) -> None:
        if not (self.is_done or self.is_ending):
            self.is_ending = True
            if self._task is not None and self._has_begun:
                self._task.cancel()
                cancel_soon([c for c in self.calls() if not (c.state and c.state.is_pinned)])
            self.begin()  # If it never had, it ends at once.

    def _free_calls(self) -> None:
        """Those that have ended are let go of, since thousands of episodes add up."""
        with contextlib.suppress(DataProtoError):  # `rows` raises it.
            if not self.is_done:
                self._take_metrics()

    def _take_metrics(self) -> None:
        """In the order of the calls."""
        while self._calls and self._calls[0].is_done:
            self._measured += filter(None, self._calls[0].metrics())
            self._calls.popleft()


def start(episodes: Sequence[Episode], load: Future | None) -> None:
    """Start the episodes, so that no later load can come before the sessions that they open first.

    With no `load` this returns once each has come to its first wait. With one they start when that
    has been sent, and until then a gate in each group keeps their place.
    """
    started = Node()

    def have_ended() -> None:  # They may have been cancelled before they started.
        started.finish()
        EPISODES.release(started)

    EPISODES.keep(started)
    _when_all_have_ended(episodes, have_ended)
    begin = functools.partial(EPISODES.call, _begin, episodes, started)
    if load is None:
        begin()
        Wait([[started]], name="episodes to start", about=lambda: [episodes]).block(lends=False)
        return
    order, loading = CALLER.get().next_place(), {call.scheduler for call in load._calls}
    for scheduler in schedulers.running.copy():
        gate = Hold(scheduler, order, f"the place of {episodes[0].name}", episodes[0])
        scheduler.post(
            scheduler.schedule.add_gate, Gate(order, gate, holds_all=scheduler in loading)
        )
        started.watch(lambda _, gate=gate: gate.release())  # type: ignore[misc]
    when_done([call.sent() for call in load._calls], begin)


def wait_for_cleanup(episodes: Collection[Episode]) -> None:
    """Give cancelled episodes a bounded time for their `finally` blocks."""
    if not (episodes := [each for each in episodes if not each.is_done]):
        return
    if waiting.must_not_block():
        for episode in episodes:
            EPISODES.call(_abandon_later, episode)
        return
    each_alone = [[each] for each in episodes]
    Wait(each_alone, len(episodes), "cancelled episodes to end", about=list).block(CLEANUP_SECONDS)
    if late := [each for each in episodes if not each.is_done]:
        _log.warning(
            "The episodes of units %s have not ended %g s after they were cancelled. Their "
            "sessions are closed.",
            *(", ".join(str(each.unit) for each in late[:8]), CLEANUP_SECONDS),
        )
        for episode in late:
            episode.abandon()


def _begin(episodes: Sequence[Episode], started: Node, tasks_made: int = -1) -> None:
    """A task takes its first step in the loop's next round, so a round that makes none is last."""
    for episode in episodes if tasks_made < 0 else ():
        episode.begin()
    if (count := sum(episode.tasks_made for episode in episodes)) == tasks_made:
        started.finish()
    else:
        asyncio.get_running_loop().call_soon(_begin, episodes, started, count)


def _when_all_have_ended(nodes: Collection[Node], callback: Callable[[], object]) -> None:
    left = {id(node) for node in nodes}

    def watcher(node: Node) -> None:
        left.discard(id(node))
        if not left:
            callback()

    for node in nodes:
        node.watch(watcher)


def _abandon_later(episode: Episode) -> None:
    asyncio.get_running_loop().call_later(CLEANUP_SECONDS, episode.abandon)


def _as_exception(error: BaseException, unit: int) -> BaseException:
    """asyncio's `CancelledError` is no `Exception`, and would cancel whoever reads the stream."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    cancelled = concurrent.futures.CancelledError(f"The episode of unit {unit} was cancelled.")
    cancelled.__cause__ = error
    return cancelled
