"""One call on a group, from its arguments to its result. `submit` tells the story."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import copy
import inspect
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from controller import planning, tracing
from controller.backends.host import Meshes
from controller.dispatch.lists import RankZero
from controller.dispatch.mode import Execute, Mode, Options, Plan, Returned
from controller.errors import WorkerError
from controller.planning import CallFacts, Pending
from controller.scheduling.faults import Fault
from controller.scheduling.line import ahead_of, next_order
from controller.scheduling.records import Terms, Work
from controller.scheduling.scheduler import Answer, Scheduler
from controller.transport.batch import StoredBatch
from controller.transport.inbox import Arrived, Inbox
from controller.transport.messages import Invocation, Reply
from controller.transport.outbox import Message, Outbox
from controller.transport.packet import pickling, unpack
from controller.transport.reads import LastGathered
from controller.transport.store import Lendable, StoredObject
from controller.transport.values import Result
from controller.waiting import Watchable, wait_for, when_done
from dataproto import DataProto, DataProtoError, Metrics, transit

_log = logging.getLogger("controller")


class Endpoint(NamedTuple):
    """A method of a running group."""

    group: Any
    scheduler: Scheduler
    meshes: list[Meshes]  # of the role's workers, by rank
    role: str | None
    name: str
    options: Options
    is_async: bool = False
    signature: inspect.Signature | None = None  # None lets any arguments through.
    function: Callable[..., Any] | None = None  # to run on the worker, in place of a method


def submit(endpoint: Endpoint, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Make a call. A blocking one is this, and then its future's `get`."""
    scheduler = endpoint.scheduler
    scheduler.check(endpoint.name)
    _check_signature(endpoint, args, kwargs)
    call = Call(endpoint, {**dict(enumerate(args)), **kwargs})

    # Planning splits the arguments into tasks, and serializes each. If it has to wait for a future,
    # the arguments are stored as they are now, and the scheduler has it done later.
    work = None
    if call.can_be_planned():
        work = call.plan()
    else:
        call.take_snapshot()

    # From here the scheduler sends the tasks in their turn, and gives each reply to `accept`. The
    # rows stay in the store; `result` joins what is known of them when somebody asks.
    scheduler.submit(call, work)
    try:
        scheduler.backend.drive(call)
    except BaseException:
        call.cancel()
        call.is_read = True
        raise
    return call


class Call(Watchable):
    def __init__(self, endpoint: Endpoint, arguments: dict[Any, Any]) -> None:
        super().__init__()
        options = endpoint.options
        self._mode: Mode = mode_of(options)
        queue = self._mode.queue_policy()
        self.terms = Terms(
            endpoint.role, endpoint.name, next_order(), endpoint.is_async, options.replay, queue
        )
        self.scheduler = endpoint.scheduler
        self.messages: list[Message] = []
        self.finished: list[int] = []  # tasks, as their results arrive
        self.dependents: list[weakref.ref[Call]] = []
        self.is_read = False

        self._endpoint: Endpoint | None = endpoint  # It keeps the group alive until the end.
        self._facts = CallFacts(self.terms, options, self.scheduler.size, endpoint.meshes)
        self._arguments = {
            place: planning.as_argument(value, self._mode, options)
            for place, value in arguments.items()
        }
        self._futures = [v for v in planning.leaves(self._arguments) if isinstance(v, Pending)]
        self._context = contextvars.copy_context()
        self._outbox = Outbox(self.scheduler.backend.store)
        self._inputs: list[Lendable] = []
        self._borrowed: Sequence[weakref.ref[Lendable]] = ()
        self._answers: dict[int, Answer] = {}
        self._retries: Counter[int] = Counter()
        self._returned: dict[int, Returned] = {}
        self._result: Result | None = None
        self._fault: Fault | None = None
        self._lock = threading.RLock()  # for readers; the scheduler never takes it

    # Before it is sent

    def can_be_planned(self) -> bool:
        return not self._futures and self._facts.knows(self._mode.mesh)

    def take_snapshot(self) -> None:
        store = self.scheduler.backend.store
        with pickling(f"An argument of {self.terms.method}"):
            self._arguments = planning.mapped(
                lambda v: planning.snapshot(v, store), self._arguments
            )
        for call in self._awaited():
            if not call.is_done:
                call.dependents.append(weakref.ref(self))

    def watch_inputs(self, when_ready: Callable[[], None]) -> None:
        when_done(self._awaited(), when_ready)

    def plan(self) -> Work:
        return self._context.copy().run(self._plan_ahead_of_itself)

    def _plan_ahead_of_itself(self) -> Work:
        endpoint, mode, facts = self._endpoint, self._mode, self._facts
        if endpoint is None:
            raise concurrent.futures.CancelledError
        options, arguments = endpoint.options, self._arguments
        for call in self._awaited():
            call.raise_if_failed()
        try:
            with ahead_of(self.terms.order):
                facts.group, facts.ask = endpoint.group, lambda *what: _ask(endpoint, *what)
                facts.arguments = arguments
                if self._futures:
                    resolve = lambda value: planning.resolved(value, mode, options)  # noqa: E731
                    facts.arguments = planning.mapped(resolve, arguments)
                given = facts.narrowed()
                plan = mode.split(given, facts)
        finally:
            facts.arguments, facts.group, facts.ask = {}, None, None

        futures = (place for place, value in arguments.items() if isinstance(value, Pending))
        invocation = Invocation(
            endpoint.role,
            endpoint.function or endpoint.name,
            not options.copy,
            () if options.materialize_futures else tuple(futures),
            self._piece_timeout(),
            tracing.is_on(),
            mode.returns_weights,
        )
        with pickling(f"An argument of {endpoint.name}"):
            self.messages = self._outbox.messages(
                invocation, plan.tasks, self._nodes(plan), plan.info
            )
        blocks, values = planning.stored_inputs(given)
        self._inputs = [*blocks, *values]
        self._borrowed = () if options.copy else [*map(weakref.ref, blocks or values)]
        self._arguments, self._futures, plan.tasks = {}, [], []
        self._plan = plan
        return Work(plan.replicas, plan.pieces)

    def _awaited(self) -> list[Any]:
        return [call for future in self._futures for call in future._calls]

    def _nodes(self, plan: Plan) -> list[set[Any]]:
        """Where each task may be read."""
        nodes = self.scheduler.backend.nodes
        if plan.pieces:
            return [set(nodes)] * len(plan.tasks)
        return [{nodes[rank] for rank in replica.ranks} for replica in plan.replicas]

    def _piece_timeout(self) -> float | None:
        queue, scheduler = self.terms.queue, self.scheduler
        if queue is None or not scheduler.backend.has_timeouts:
            return None
        return queue.timeout or scheduler.timeout

    # While it runs

    def accept(self, task: int, answer: Answer) -> None:
        self._answers[task] = answer
        self.finished.append(task)
        if self.terms.queue is not None:
            self.messages[task] = []
        self._progress()

    def count_retry(self, task: int) -> None:
        self._retries[task] += 1

    def spoil_inputs(self) -> None:
        for reference in self._borrowed:
            if (lent := reference()) is not None:
                lent.spoiled_by = self.terms.method

    def fall_back(self, fault: Fault) -> Answer:
        """Serve the piece's message here, with the fallback in the method's place."""
        assert fault.piece is not None
        store, error = self.scheduler.backend.store, self._explained(fault)
        inbox = Inbox(store.get(self.messages[fault.piece]), LastGathered())
        given = (v.get() if isinstance(v, Arrived) else v for v in inbox.arguments().values())
        piece = next(filter(transit.is_batch, given))

        def ahead_of_itself() -> Any:
            with ahead_of(self.terms.order):
                return self._mode.fall_back(piece, error)

        result = self._context.copy().run(ahead_of_itself)
        if not transit.is_batch(result):
            raise DataProtoError(
                f"The fallback of {self.terms.method} returned a {type(result).__name__}. "
                "It must return a DataProto."
            )
        header, body = inbox.answer(result)
        return Answer(Reply(header), StoredObject.put(store, body))

    def end(self, fault: Fault | None) -> None:
        if fault is None:
            try:
                for each in self._inputs:  # Another call may have written to them meanwhile.
                    each.check()
            except DataProtoError as error:
                fault = Fault(error)
        # A broken group says so at its next call.
        self.is_read |= self.scheduler.schedule.refusal("") is not None
        self._fault, self._endpoint = fault, None
        self._arguments, self._futures, self._inputs = {}, [], []
        if fault is None and not self.terms.replay:
            self.messages = []
        self._end(has_failed=fault is not None)

    def cancel(self) -> bool:
        error = concurrent.futures.CancelledError(f"{self.terms.method} was cancelled.")
        schedule = self.scheduler.schedule
        return not self.is_done and self.scheduler.ask(schedule.cancel, self, Fault(error))

    def is_needed(self) -> bool:
        """Whether another call waits for its result."""
        return any((call := each()) is not None and not call.is_done for each in self.dependents)

    def again(self, scheduler: Scheduler) -> Call:
        """The same messages, as a new call to a restarted group."""
        call = copy.copy(self)
        Watchable.__init__(call)
        call.scheduler, call.terms = scheduler, self.terms._replace(order=next_order())
        call.finished, call._answers, call._returned, call._result = [], {}, {}, None
        scheduler.submit(call, Work(self._plan.replicas))
        scheduler.backend.drive(call)
        return call

    # Reading

    def raise_if_failed(self) -> None:
        if self._fault is not None:
            self.is_read = True
            with self._lock:
                self._fault = Fault(self._explained(self._fault))
            raise self._fault.error

    def result(self) -> Result:
        """Of a call that is done."""
        self.raise_if_failed()
        with self._lock:
            if self._result is None:
                returned = {task: self._returned_by(task) for task in sorted(self._answers)}
                self._result = self._mode.collect(self._plan, returned, self._facts)
            return self._result

    def part(self, task: int) -> tuple[np.ndarray, Result]:
        with self._lock:
            return self._mode.part(self._plan, task, self._returned_by(task), self._facts)

    def _returned_by(self, task: int) -> Returned:
        if task not in self._returned:
            reply, body = self._answers[task]
            result = self._outbox.result(reply, body)
            counts = {
                "queue/retries": self._retries[task],
                "queue/fallbacks": int(body.rank is None),
            }
            if isinstance(result, StoredBatch) and any(counts.values()):
                result = result.union(_batch_of_sums(counts))
            self._returned[task] = Returned(result, body.rank)
        return self._returned[task]

    def _explained(self, fault: Fault) -> BaseException:
        """The error, with the worker's own exception as its cause, and the rows of its piece."""
        error, failure, piece = fault
        if failure is not None:
            error.__cause__ = RuntimeError(failure.summary)
            with contextlib.suppress(Exception):  # Not every exception survives pickling.
                error.__cause__ = unpack(failure.exception or b"")
        if piece is not None and isinstance(error, WorkerError) and self._plan.sharding:
            error.rows = self._plan.sharding.shards[piece].real_positions().tolist()
            more = ", ..." * (len(error.rows) > 8)
            error.args = (f"On rows [{', '.join(map(str, error.rows[:8]))}{more}]: {error}",)
        return error

    def __del__(self) -> None:
        fault = vars(self).get("_fault")
        if (
            fault
            and not self.is_read
            and not isinstance(fault.error, concurrent.futures.CancelledError)
        ):
            problem = str(fault.error).partition("\n")[0]
            _log.warning("Nobody read the future of %s: %s", self.terms.method, problem)


def mode_of(options: Options) -> Mode:
    return RankZero() if options.execute_mode is Execute.RANK_ZERO else options.dispatch_mode


def _check_signature(endpoint: Endpoint, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    if endpoint.signature is not None and mode_of(endpoint.options).passes_arguments_on:
        try:
            endpoint.signature.bind(*args, **kwargs)
        except TypeError as error:
            message = (
                f"{endpoint.name} was not sent: TypeError: {error}. It takes {endpoint.signature}."
            )
            raise WorkerError(message, (), endpoint.name) from error


def _ask(endpoint: Endpoint, mode: Mode, function: Callable[..., Any], *args: Any) -> Any:
    options = Options(mode, copy=False)
    asked = endpoint._replace(options=options, is_async=False, signature=None, function=function)
    return result_of(submit(asked, args, {})).fetch()


def result_of(call: Call) -> Result:
    """Wait for a call that no future stands for."""
    wait_for([[call]], 1, None)
    return call.result()


def _batch_of_sums(counts: Mapping[str, int]) -> StoredBatch:
    metrics = Metrics()
    for key, count in counts.items():
        metrics.add(key, count or None, reduce="sum")
    return StoredBatch.of(DataProto(metrics=metrics))
