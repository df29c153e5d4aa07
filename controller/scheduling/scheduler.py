"""`Scheduler`: the thread that tells a group's `Schedule` what happens, and acts for it."""

from __future__ import annotations

import atexit
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from controller import tracing
from controller.backends.protocol import Backend
from controller.errors import WorkerError
from controller.scheduling.effects import Address
from controller.scheduling.faults import Fault
from controller.scheduling.records import Terms, Work
from controller.scheduling.schedule import Schedule
from controller.scheduling.threads import FALLBACKS, PLANNERS
from controller.transport.messages import Envelope, Failure, Reply
from controller.transport.outbox import Message
from controller.transport.packet import Packed, unpack
from controller.transport.store import Handle, StoredObject
from controller.waiting import as_timeout

T = TypeVar("T")


class Answer(NamedTuple):
    reply: Reply
    body: StoredObject


class ScheduledCall(Protocol):
    """What a scheduler needs of a call. `plan` and `fall_back` run on other threads."""

    terms: Terms
    messages: list[Message]  # by task

    def watch_inputs(self, when_ready: Callable[[], None]) -> None: ...
    def plan(self) -> Work: ...
    def fall_back(self, fault: Fault) -> Answer: ...
    def accept(self, task: int, answer: Answer) -> None: ...
    def count_retry(self, task: int) -> None: ...
    def spoil_inputs(self) -> None: ...
    def end(self, fault: Fault | None) -> None: ...


class Scheduler:
    """Other threads only put events in its queue, which an interrupt cannot leave half done."""

    def __init__(
        self, name: str, backend: Backend, size: int, timeout: float | None, start_timeout: float
    ) -> None:
        self.backend, self.size, self.timeout = backend, size, timeout
        self.schedule = Schedule(size, _Effects(self, name), timeout, start_timeout)
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._has_ended = False
        self._after_the_end = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="dataproto-scheduler", daemon=True)
        self._thread.start()
        _running.add(self)

    def post(self, event: Callable[..., object], *args: Any) -> None:
        """Have the scheduler's thread call `event`."""
        self._events.put((event, *args))
        if self._has_ended:
            self._drain()

    def ask(self, question: Callable[..., T], *args: Any) -> T:
        answers: queue.SimpleQueue[T] = queue.SimpleQueue()
        self.post(lambda: answers.put(question(*args)))
        return answers.get()

    def check(self, method: str) -> None:
        """Raise if no call can succeed."""
        if (refusal := self.schedule.refusal(method)) is not None:
            raise refusal

    def submit(self, call: ScheduledCall, work: Work | None) -> None:
        """Without `work`, the call is planned once its inputs are ready."""
        self.post(self._admit, call, work)

    def stop(self, reason: str, wait: bool = True) -> None:
        """End the calls, and then the workers."""
        self.post(self._stop, reason, wait)
        if wait:
            self._thread.join()

    def _admit(self, call: ScheduledCall, work: Work | None) -> None:
        self.schedule.submit(call, call.terms, work)
        if work is None:
            call.watch_inputs(functools.partial(self.post, self.schedule.inputs_ready, call))

    def _stop(self, reason: str, wait: bool) -> None:
        if self.schedule.stopped_because is None:
            self.schedule.stop(reason)
            self.backend.stop(seconds=30)

    def _run(self) -> None:
        while self.schedule.stopped_because is None:
            self._step()
        self._has_ended = True
        self._drain()

    def _step(self) -> None:
        schedule = self.schedule
        left = schedule.next_deadline() - time.monotonic()
        try:
            seconds = as_timeout(left) if self.backend.has_timeouts else None
            event, *args = self._events.get(timeout=seconds)
        except queue.Empty:  # Only now, so that a reply that came in time is never called late.
            event, args = schedule.expire, []
        schedule.now = time.monotonic()
        try:
            event(*args)
            schedule.advance()
        except WorkerError as error:  # from the backend
            schedule.break_down(error)
        except Exception as error:
            fault = WorkerError(f"The group's scheduler failed: {type(error).__name__}: {error}")
            fault.__cause__ = error
            schedule.break_down(fault)

    def _drain(self) -> None:
        """A stopped schedule refuses everything, which any thread can have it do."""
        with self._after_the_end:
            while not self._events.empty():
                event, *args = self._events.get()
                event(*args)


class _Effects:
    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self._scheduler, self._backend = scheduler, scheduler.backend
        self._track = tracing.Track(name, scheduler.size)

    def plan(self, call: ScheduledCall) -> None:
        report = functools.partial(self._scheduler.schedule.planned, call)
        PLANNERS.run(lambda: self._report(call, call.plan, report))

    def send(self, call: ScheduledCall, task: int, address: Address, envelope: Envelope) -> None:
        on_reply = functools.partial(self._scheduler.post, self._receive, call, address)
        self._backend.send(address.rank, envelope, call.messages[task], on_reply)

    def accept(self, call: ScheduledCall, task: int, answer: Answer) -> None:
        call.accept(task, answer)

    def retry(self, call: ScheduledCall, task: int) -> None:
        call.count_retry(task)

    def fall_back(self, call: ScheduledCall, fault: Fault) -> None:
        assert fault.piece is not None
        report = functools.partial(self._scheduler.schedule.fell_back, call, fault.piece)
        FALLBACKS.run(lambda: self._report(call, lambda: call.fall_back(fault), report))

    def end(self, call: ScheduledCall, fault: Fault | None) -> None:
        call.end(fault)

    def replace(self, rank: int) -> None:
        self._backend.replace(rank)

    def dead_ranks(self) -> list[int]:
        return self._backend.dead_ranks()

    def _report(self, call: ScheduledCall, job: Callable[[], T], then: Callable[[T], None]) -> None:
        try:
            self._scheduler.post(then, job())
        except BaseException as error:
            self._scheduler.post(self._scheduler.schedule.fail, call, Fault(error))

    def _receive(
        self, call: ScheduledCall, address: Address, packed: Packed | Failure, body: Handle
    ) -> None:
        reply = Reply(packed) if isinstance(packed, Failure) else unpack(packed)
        failure = reply.result if isinstance(reply.result, Failure) else None
        rank, method = address.rank, call.terms.method
        if failure is not None and failure.wrote_to_store:
            call.spoil_inputs()
        if reply.timing is not None:
            tracing.record(self._track, rank, method, reply.timing, failed=failure is not None)
        body = reply.small_body or body
        stored = StoredObject(self._backend.store, body, self._backend.nodes[rank], method, rank)
        answer = Answer(reply, stored)
        self._scheduler.schedule.answered(address, answer, failure, reply.in_process_group)


_running: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def halt_before_ray_exits() -> None:
    """A thread that is still sending while Ray shuts down can crash the process."""
    atexit.unregister(_halt_all)
    atexit.register(_halt_all)  # The last to be registered runs first.


def _halt_all() -> None:
    for scheduler in list(_running):
        if scheduler._thread.is_alive():
            scheduler.post(scheduler.schedule.stop, "was still open when Python exited")
            scheduler._thread.join(1)
