"""`Scheduler`: the thread that tells a group's `Schedule` what happens, and acts for it."""

from __future__ import annotations

import atexit
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from controller import folding, tracing, waiting
from controller.backends.protocol import Backend
from controller.errors import WorkerError
from controller.scheduling.effects import Address
from controller.scheduling.faults import Fault
from controller.scheduling.records import Piece
from controller.scheduling.schedule import GroupSpec, Schedule
from controller.scheduling.threads import FALLBACKS, PLANNERS
from controller.transport import sums
from controller.transport.messages import Cause, Envelope, Failure, Reply, Timing
from controller.transport.outbox import Message
from controller.transport.packet import Packed, unpack
from controller.transport.store import Handle, StoredObject

if TYPE_CHECKING:
    from controller.call.pending import Call
    from controller.call.plan import Plan

T = TypeVar("T")
_STACK_SECONDS = 2.0  # No piece is given out meanwhile.
_STACK_LINES = 120  # in an error


class Answer(NamedTuple):
    reply: Reply
    body: StoredObject


class Scheduler:
    """Other threads only put events in its queue, which an interrupt cannot leave half done."""

    def __init__(self, group: GroupSpec, backend: Backend) -> None:
        self.group, self.backend = group, backend
        self.schedule = Schedule(group, self)
        self.ordinary_calls: dict[Call, None] = {}  # unfinished; any thread may copy this
        self.last_answers = [0.0] * group.size  # when each rank gave its last
        self._track = tracing.Track(group.name, group.size)
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.has_ended = False
        self._after_the_end = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="dataproto-scheduler", daemon=True)
        running[self] = None
        self._thread.start()

    # For any thread

    def post(self, event: Callable[..., object], *args: Any) -> None:
        """Have the scheduler's thread call `event`."""
        self._events.put((event, *args))
        if self.has_ended:
            self._drain()

    def ask(self, question: Callable[..., T], *args: Any) -> T | None:
        """Post it, and wait for what it returns. In a thread that must not wait, that is None."""
        answers: queue.SimpleQueue[T | None] = queue.SimpleQueue()

        def answer() -> None:
            found = None
            try:
                found = question(*args)
            finally:
                answers.put(found)

        self.post(answer)
        return None if waiting.is_scheduling() else answers.get()

    def check(self, method: str) -> None:
        """Raise if no call can succeed."""
        if (refusal := self.schedule.refusal(method)) is not None:
            raise refusal

    def submit(self, call: Call, plan: Plan | None) -> None:
        """Without a plan, the call is planned once its inputs are ready."""
        self.post(self._admit, call, plan)
        if call.spec.queue is None:
            self.ordinary_calls[call] = None
            call.watch(self.ordinary_calls.pop)

    def stop(self, reason: str, seconds: float = 0, is_restart: bool = False) -> None:
        """End the calls, and then the workers, of which the idle ones get `seconds` to exit."""
        self.post(self._stop, reason, seconds, is_restart)

    def join(self) -> None:
        if not waiting.is_scheduling():
            with waiting.Wait(lambda: [self], f"{self.group.name} to close"):
                self._thread.join()

    # The schedule's `Effects`

    def plan(self, call: Call) -> None:
        job = call.planning()
        PLANNERS.run(lambda: self._report(call, job, functools.partial(self._planned, call)))

    def send(self, call: Call, message: Message, address: Address, envelope: Envelope) -> None:
        on_reply = functools.partial(self._on_reply, call, address)
        if tracing.is_on():
            key, spec = (self, address), call.spec
            tracing.begin(key, self._track, address.rank, spec.method, may_overlap=spec.is_async)
        self.backend.send(address.rank, envelope, message, on_reply)

    def abort(self, address: Address) -> None:
        self.backend.cancel(address.rank, address.number)

    def fall_back(self, call: Call, piece: Piece, message: Message, fault: Fault) -> None:
        job, report = call.falling_back(message, fault), self.schedule.fell_back
        FALLBACKS.run(lambda: self._report(call, job, functools.partial(report, piece)))

    def replace(self, rank: int) -> None:
        self.backend.replace(rank)

    def dead_ranks(self) -> list[int]:
        return self.backend.dead_ranks()

    def stacks(self, ranks: Sequence[int]) -> str:
        folds = folding.fold(self.backend.stacks(ranks, _STACK_SECONDS))
        return folding.as_text(folds, _STACK_LINES)

    # Its own thread

    def _run(self) -> None:
        waiting.scheduling_threads.add(self._thread)
        while self.schedule.stopped_because is None:
            self._step()
        self.has_ended = True
        self._drain()
        del running[self]

    def _step(self) -> None:
        schedule = self.schedule
        left = schedule.next_deadline() - time.monotonic()
        seconds = waiting.as_timeout(left) if self.group.has_processes else None
        try:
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

    def _admit(self, call: Call, plan: Plan | None) -> None:
        if plan is not None:
            call.take_plan(plan)
        self.schedule.submit(call, call.spec, plan)
        if plan is None and not call.is_done:
            waiting.when_done(call.inputs(), lambda: self.post(self.schedule.inputs_ready, call))

    def _planned(self, call: Call, plan: Plan) -> None:
        if not call.is_done:
            call.take_plan(plan)
            self.schedule.planned(call, plan)

    def _receive(
        self, call: Call, address: Address, packed: Packed | Failure, body: Handle
    ) -> None:
        reply = Reply(packed) if isinstance(packed, Failure) else Reply._make(unpack(packed))
        failure = reply.result if isinstance(reply.result, Failure) else None
        rank, method, backend = address.rank, call.spec.method, self.backend
        if failure is not None and failure.wrote_to_store:
            call.spoil_inputs()
        self.last_answers[rank] = self.schedule.now
        if tracing.is_on():
            self._trace(address, method, reply.timing, failure)
        body = reply.small_body or body
        stored = StoredObject(backend.store, body, backend.nodes[rank], method, rank)
        self.schedule.answered(address, Answer(reply, stored), failure, reply.in_process_group)

    def _trace(
        self, address: Address, method: str, timing: Timing | None, failure: Failure | None
    ) -> None:
        if timing is not None:
            tracing.record(self._track, address.rank, method, timing, failed=failure is not None)
        elif failure is not None and failure.cause is Cause.DIED and failure.had_begun:
            tracing.end((self, address), failed=True, unfinished=True)
        tracing.forget((self, address))

    def _stop(self, reason: str, seconds: float, is_restart: bool) -> None:
        schedule = self.schedule
        was_stopped = schedule.stopped_because is not None
        schedule.stop(reason, is_restart)
        if not was_stopped:
            sums.want(self, ())
            self.backend.stop(seconds)

    # Other threads

    def _on_reply(self, *reply: Any) -> None:
        if self.group.has_processes:  # Ray has one thread for these.
            waiting.scheduling_threads.add(threading.current_thread())
        self.post(self._receive, *reply)

    def _report(self, call: Call, job: Callable[[], T], then: Callable[[T], None]) -> None:
        try:
            self.post(then, job())
        except BaseException as error:
            self.post(self.schedule.fail, call, Fault(error))


running: dict[Scheduler, None] = {}  # Any thread may copy this.


def halt_before_ray_exits() -> None:
    """A thread that is still sending while Ray shuts down can crash the process."""
    atexit.unregister(_halt_all)
    atexit.register(_halt_all)  # The last to be registered runs first.


def _halt_all() -> None:
    for scheduler in running.copy():
        if scheduler._thread.is_alive():
            scheduler.post(scheduler.schedule.stop, "was still open when Python exited")
            scheduler._thread.join(1)
