"""`Scheduler`: tells a group's `Schedule` what happens, and has its backend act for it."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from controller import tracing
from controller.backends import folding
from controller.backends.protocol import Backend
from controller.control.graph import Blockers, Node
from controller.control.pool import POOL
from controller.control.thread import CONTROL
from controller.errors import WorkerError
from controller.scheduling.faults import Fault
from controller.scheduling.records import Answer, CallState, GroupSpec, Recipient, Rules
from controller.scheduling.schedule import Schedule
from controller.transport import sums
from controller.transport.messages import Envelope, Failure, Message, Reply
from controller.transport.packet import Packed, unpack
from controller.transport.store import Handle, StoredObject

T = TypeVar("T")
Meshes = dict[str, tuple[int, bool]]  # a worker's `dp_rank` and `is_collect`, by mesh

_STACK_SECONDS, _STACK_LINES = 2.0, 120  # for the stacks in an error
_CHECK_SECONDS = 1.0  # how often a group that expects answers makes sure that Ray still runs

# The groups that are open, or that were dropped with failures to report. Any thread may copy this.
running: dict[Scheduler, None] = {}
os.register_at_fork(after_in_child=running.clear)


class Scheduler:
    """It belongs to the control thread, but for `post` and the attributes that say otherwise."""

    def __init__(self, group: GroupSpec, backend: Backend) -> None:
        self.group, self.backend, backend.reports = group, backend, self
        self.schedule = Schedule(group, self)
        self.condition: str | None = None  # while it starts or closes, the words after its name
        # For any thread:
        self.closing: Change | None = None  # the first request to close, since it last started
        self.world_size = group.size * (group.replicas or 1)  # that new calls are planned for
        self.meshes: dict[str | None, list[Meshes]] = {}  # by role and rank, once they are known
        self.submitting: set[object] = set()  # the calls that their callers are planning
        self.unread: dict[Recipient, None] = {}  # failed calls, until someone has their errors
        self._track = tracing.Track(group.name, self.world_size)

    def post(self, event: Callable[..., object], *args: Any) -> None:
        CONTROL.post(self.handle, event, *args)

    def handle(self, event: Callable[..., T], *args: Any) -> T | None:
        """An event for the schedule. What may then be sent is sent after all that are waiting."""
        self.schedule.now = time.monotonic()
        CONTROL.defer(self._advance)
        try:
            return event(*args)
        except Exception as error:
            self._break_down(error)
            return None

    # Events of the whole group

    def restart(self, constructor: CallState, change: Change) -> None:
        def done(fault: Fault | None) -> None:
            self.condition = self.condition if self.closing else None
            change.end(fault)

        self.schedule.restart(constructor, done)
        self.closing, self.condition, running[self] = None, "is starting", None
        CONTROL.keepers.add(self)

    def resize(self, replicas: int, change: Change) -> None:
        def done(fault: Fault | None) -> None:
            self.world_size = self.world_size if fault else replicas * self.group.size
            change.end(fault)

        self.schedule.resize(replicas, done)

    def close(self, seconds: float, is_abrupt: bool, change: Change) -> None:
        """A second request waits for the first, and hurries it if it `is_abrupt`."""
        first = self.closing = self.closing or change
        if first is not change:
            first.watch(lambda _: change.end(None))
        if first is change or (is_abrupt and not first.is_done):
            self.condition = "is closing"
            CONTROL.keepers.add(self)
            self.schedule.close(seconds, is_abrupt, functools.partial(self._closed, first))

    def _closed(self, change: Change, fault: Fault | None) -> None:
        if change.is_done:
            return
        self.condition = "is closed"
        sums.want(self, ())
        CONTROL.keepers.discard(self)
        if not (fault or self.unread):  # Otherwise whoever raises those takes it off the list.
            running.pop(self, None)
        change.end(fault)

    # The schedule's `Effects`

    def send(self, rank: int, envelope: Envelope, message: Message, rules: Rules) -> None:
        overlaps = rules.is_async if rules.slots else rules.overlap
        if tracing.is_on():
            tracing.begin((self, rank, envelope.number), self._track, rank, rules.method, overlaps)
        self.backend.send(rank, envelope, message, rules.slots > 0, overlaps)

    def interrupt(self, rank: int, number: int) -> None:
        self.backend.flush()
        self.backend.interrupt(rank, number)

    def examine(self, ranks: Sequence[int], then: Callable[[str], None]) -> None:
        def examine() -> None:
            text = ""
            try:
                stacks = self.backend.stacks(ranks, _STACK_SECONDS)
                text = folding.as_text(folding.fold(stacks), _STACK_LINES)
            finally:
                self.post(then, text)

        POOL.run(examine)

    def start(self, ranks: range, seconds: float, then: Callable[[Exception | None], None]) -> None:
        self._track.size = max(self._track.size, ranks.stop)
        self.backend.start(ranks, seconds, functools.partial(self.handle, then))

    def stop(
        self, ranks: range, seconds: float, kills_busy: bool, then: Callable[[list[int]], None]
    ) -> None:
        if not ranks.start:
            self.condition = "is waiting for its workers to exit"
        self.backend.stop(ranks, seconds, kills_busy, functools.partial(self.handle, then))

    # The backend's `Reports`

    def answered(self, rank: int, number: int, reply: Packed | Failure, body: Handle) -> None:
        self.handle(self._answered, rank, number, reply, body)

    def handed_back(self, rank: int, numbers: Sequence[int]) -> None:
        for number in numbers if tracing.is_on() else ():
            tracing.forget((self, rank, number))
        self.handle(self.schedule.handed_back, rank, numbers)

    def died(self, ranks: Sequence[int], begun: Collection[int], details: str) -> None:
        for attempt in self.schedule.workers[ranks[0]].running if tracing.is_on() else ():
            if attempt.number in begun:
                tracing.end((self, ranks[0], attempt.number), failed=True, unfinished=True)
            tracing.forget((self, ranks[0], attempt.number))
        self.handle(self.schedule.died, ranks, begun, details)

    # Private

    def _answered(self, rank: int, number: int, packed: Packed | Failure, body: Handle) -> None:
        reply = Reply(packed) if isinstance(packed, Failure) else Reply._make(unpack(packed))
        attempt, backend = self.schedule.attempts.get(number), self.backend
        method = attempt.state.rules.method if attempt else ""
        if tracing.is_on():
            if reply.timing is not None:
                has_failed = isinstance(reply.result, Failure)
                tracing.record(self._track, rank, method, reply.timing, has_failed)
            tracing.forget((self, rank, number))
        if reply.small_body is not None:  # It is on the driver now.
            stored = StoredObject(backend.store, reply.small_body, backend.store.node, method, rank)
        else:
            stored = StoredObject(backend.store, body, backend.whereabouts(rank).node, method, rank)
        self.schedule.answered(rank, number, Answer(reply, stored))

    def _advance(self) -> None:
        schedule = self.schedule
        try:
            schedule.now = time.monotonic()
            schedule.advance()
            self.backend.flush()
        except Exception as error:
            self._break_down(error)
        is_busy = schedule.attempts and self.group.has_processes and not schedule.is_halted
        next_check = schedule.now + _CHECK_SECONDS if is_busy else math.inf
        CONTROL.set_timer(self._on_timer, min(schedule.next_deadline(), next_check))

    def _on_timer(self) -> None:
        self.handle(self.backend.check)
        self.handle(self.schedule.expire)

    def _break_down(self, error: Exception) -> None:
        if not isinstance(error, WorkerError):  # Only the backend raises those.
            cause = error
            error = WorkerError(f"The group's schedule failed: {type(cause).__name__}: {cause}")
            error.__cause__ = cause
        self.schedule.break_down(Fault(error))


class OfAGroup(Node):
    """A node whose cause, if it stalls, may show in the state of its group."""

    scheduler: Scheduler


class Change(OfAGroup):
    """A group's start, its resizing or its closing."""

    def __init__(self, scheduler: Scheduler, verb: str) -> None:
        super().__init__()
        self.scheduler, self.name, self._verb = scheduler, scheduler.group.name, verb
        self.fault: Fault | None = None

    @property
    def short_name(self) -> str:
        return f"{self.name} to {self._verb}"

    def end(self, fault: Fault | None) -> None:
        self.fault = fault
        self.finish()

    def blockers(self) -> Blockers:
        schedule, need = self.scheduler.schedule, self.scheduler.backend.waiting_for
        if need is not None:
            return Blockers(f"is waiting for {need}")
        if self._verb == "close" and (calls := schedule.awaited_by_close()):
            return Blockers("is finishing its calls", [each.recipient for each in calls])
        sessions = [s.node for each in schedule.workers if each.is_draining for s in each.sessions]
        return Blockers(self.scheduler.condition or "is being resized", sessions)
