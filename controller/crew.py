"""A group's processes from start to stop: the order of their calls, and what ends a wait."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from controller.backend import Backend, Handle, Ticket
from controller.errors import (
    ResourceError,
    WorkerDiedError,
    WorkerError,
    WorkerTimeoutError,
    name_ranks,
)
from controller.messages import Failure, Reply, Role
from controller.packet import pack, unpack
from controller.sources import Pieces, Source
from dataproto import DataProtoError
from dataproto.columns import Key

POLL_SECONDS = 0.05
_POLLS_A_SECOND = 200  # by all of a group's waiting calls together
# After one rank fails, the others get this long. The error then names the lowest rank, as on the
# local backend, and a death is not hidden by the errors that it causes in its peers.
_GRACE_SECONDS = 0.5
# How long a call waits for ranks that are still in a failed one, if the group has no timeout.
_STRAGGLER_SECONDS = 30.0

Turn = threading.Condition  # A call's place in the queue, notified when it comes first.


class Flight:
    """A call that has been sent."""

    def __init__(self, method: str, number: int, tickets: dict[int, Ticket]) -> None:
        self.method, self.number, self.tickets = method, number, tickets
        self.running = dict(tickets)
        self.replies: dict[int, Reply] = {}
        self.failures: dict[int, Failure] = {}
        self.inputs: Iterable[Pieces] = ()  # the stored rows that it reads, held weakly
        self.abandoned_at = 0.0


class Crew:
    def __init__(self, backend: Backend, size: int, timeout: float | None) -> None:
        self.backend, self.size, self._timeout = backend, size, timeout
        self.meshes: dict[str, list[dict[str, tuple[int, bool]]]] = {}  # by role, then by rank
        self._fault: WorkerError | None = None
        self._stopped: str | None = None
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._turns: deque[Turn] = deque()  # calls that are yet to be sent, in order
        self._ahead_of = threading.local()  # its `turn` is set inside `ahead_of`
        self._flights: dict[int, Flight] = {}  # calls that someone waits for
        self._abandoned: dict[int, Flight] = {}  # failed calls that some ranks are still in

    def start(self, roles: Mapping[str, Role], seconds: float) -> None:
        began = time.monotonic()
        try:
            packed = {
                name: Role(role.cls, packed_argument("__init__", (role.args, role.kwargs)), None)
                for name, role in roles.items()
            }
            flight = Flight("__init__", -1, dict(enumerate(self.backend.start(packed, seconds))))
            self._watch(flight, seconds, spent=time.monotonic() - began)
            meshes = self.bodies(flight)
            self.meshes = {name: [each[name] for each in meshes] for name in roles}
        except BaseException:
            self.stop("failed to start")
            raise

    def stop(self, reason: str) -> None:
        if self._stopped is None:
            self._stopped = reason
            self.backend.stop()

    @property
    def is_usable(self) -> bool:
        return self._stopped is None and self._fault is None

    @property
    def poll_seconds(self) -> float:
        """How long a wait goes without a look at what else could end it, such as a close."""
        return max(POLL_SECONDS, (len(self._turns) + len(self._flights)) / _POLLS_A_SECOND)

    def check(self, method: str) -> None:
        """Raise if no call can succeed."""
        if self._stopped is not None:
            raise WorkerError(f"Cannot finish {method}: the group {self._stopped}.", (), method)
        if (fault := self._fault) is not None:
            message = f"Cannot run {method} until restart(), after an earlier failure: {fault}"
            raise type(fault)(message, fault.ranks, fault.method) from fault

    def store(self, method: str, batch: Any, wanted: Sequence[Key] | None = None) -> Source:
        """A snapshot of a batch, or of its `wanted` columns, cut for this group's ranks."""
        return packed_argument(
            method, Source.of(batch), lambda s: s.in_store(self.backend, self.size, wanted)
        )

    def bodies(self, flight: Flight) -> list[Any]:
        return [unpack(b) for b in self.backend.get([t.body for t in flight.tickets.values()])]

    # Calls reach every rank in the order that they were made, or collectives would cross.

    def take_turn(self) -> Turn:
        turn = Turn(self._lock)
        with self._lock:
            later = getattr(self._ahead_of, "turn", None)
            self._turns.insert(self._turns.index(later) if later else len(self._turns), turn)
        return turn

    @contextlib.contextmanager
    def ahead_of(self, turn: Turn) -> Iterator[None]:
        """Calls that this thread makes in the block come just before `turn`, not after it."""
        outer, self._ahead_of.turn = getattr(self._ahead_of, "turn", None), turn
        try:
            yield
        finally:
            self._ahead_of.turn = outer

    def is_next(self, turn: Turn) -> bool:
        with self._lock:
            return self._turns[0] is turn and not self._abandoned

    def await_turn(self, turn: Turn, method: str) -> None:
        with self._lock:
            while self._turns[0] is not turn:
                self.check(method)
                turn.wait(self.poll_seconds)
        self._await_stragglers(method)
        self.check(method)

    def end_turn(self, turn: Turn) -> None:
        with self._lock:
            if turn in self._turns:
                self._turns.remove(turn)
            if self._turns:
                self._turns[0].notify()

    def launch(
        self, method: str, messages: Mapping[int, Sequence[Handle]], inputs: Sequence[Pieces] = ()
    ) -> Flight:
        """Send a call. The caller holds the turn."""
        with self._lock:
            number = next(self._numbers)
            oldest = min((*itertools.islice(self._flights, 1), *self._abandoned), default=number)
            flight = self._flights[number] = Flight(method, number, {})
            flight.inputs = weakref.WeakSet(inputs)
        try:
            for rank, message in messages.items():
                ticket = self.backend.send(rank, number, oldest, message)
                flight.tickets[rank] = flight.running[rank] = ticket
        except BaseException:
            self.stop_watching(flight)
            raise
        return flight

    def land(self, flight: Flight) -> None:
        """Wait for every rank's reply, or raise as soon as there is a reason to."""
        try:
            self._watch(flight, self._timeout)
        finally:
            self.stop_watching(flight)

    def stop_watching(self, flight: Flight) -> None:
        with self._lock:
            if self._flights.pop(flight.number, None) and flight.running:
                self._abandoned[flight.number], flight.abandoned_at = flight, time.monotonic()

    def _watch(self, flight: Flight, limit: float | None, spent: float = 0.0) -> None:
        began = time.monotonic() - spent
        while flight.running and not flight.failures:
            self.check(flight.method)
            was_queued = self._is_queued(flight, limit or 0)
            self._poll(flight, self.poll_seconds if was_queued else POLL_SECONDS)
            if limit is None or not flight.running or flight.failures:
                continue
            if was_queued:
                began = time.monotonic()  # Time spent queued is the earlier call's.
            if time.monotonic() - began > limit:
                self.check(flight.method)
                raise self._broken(timed_out(flight, limit, "restart() frees them."))
        if flight.failures:
            self._poll(flight, _GRACE_SECONDS)
            raise self._error(flight)

    def _is_queued(self, flight: Flight, limit: float) -> bool:
        """Whether an earlier call still runs. One that has failed is allowed `limit` to end."""
        with self._lock:
            if next(iter(self._flights), flight.number) < flight.number:
                return True
            failed = [each for number, each in self._abandoned.items() if number < flight.number]
        for each in failed:
            self._poll(each, 0)
        return any(e.running and time.monotonic() - e.abandoned_at < limit for e in failed)

    def _poll(self, flight: Flight, seconds: float) -> None:
        heads = self.backend.wait(flight.running, seconds) if flight.running else {}
        flight.running = {r: ticket for r, ticket in flight.running.items() if r not in heads}
        for rank, head in heads.items():
            answer = head if isinstance(head, Failure) else unpack(head)
            if isinstance(answer, Failure):
                flight.failures[rank] = answer
                for pieces in flight.inputs if answer.wrote_to_store else ():
                    pieces.spoiled_by = flight.method
            else:
                flight.replies[rank] = answer

    def _await_stragglers(self, method: str) -> None:
        limit = self._timeout or _STRAGGLER_SECONDS
        for flight in list(self._abandoned.values()):
            began = time.monotonic()
            while flight.running:
                self.check(method)
                self._poll(flight, POLL_SECONDS)
                if flight.running and time.monotonic() - began > limit:
                    advice = (
                        f"That call has failed, so they may be waiting in a collective, and "
                        f"{method} was not sent. restart() frees them."
                    )
                    error = timed_out(flight, limit, advice)
                    raise self._broken(error) if self._timeout else error
            with self._lock:
                del self._abandoned[flight.number]

    def _broken(self, error: WorkerError) -> WorkerError:
        self._fault = self._fault or error
        return error

    def _error(self, flight: Flight) -> WorkerError:
        if self._stopped is not None:
            self.check(flight.method)
        if dead := sorted(rank for rank, failure in flight.failures.items() if failure.died):
            cause = flight.failures[dead[0]].summary
            dead = sorted({*dead, *self.backend.dead_ranks()})
            message = f"{name_ranks(dead)} died, in or before {flight.method}; restart() the group."
            return self._broken(WorkerDiedError(message, dead, flight.method, cause))
        ranks = sorted(flight.failures)
        failure = flight.failures[ranks[0]]
        message = f"{flight.method} failed on rank {ranks[0]}: {failure.summary}"
        error = WorkerError(message, ranks, flight.method, failure.traceback)
        error.__cause__ = RuntimeError(failure.summary)
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            error.__cause__ = unpack(failure.error or b"")
        return error


def timed_out(flight: Flight, seconds: float, advice: str) -> WorkerTimeoutError:
    ranks = sorted(flight.running)
    message = f"{flight.method} is still running on {name_ranks(ranks)} after {seconds:g} s."
    return WorkerTimeoutError(f"{message} {advice}", ranks, flight.method)


def packed_argument(method: str, value: Any, serialize: Callable[[Any], Any] = pack) -> Any:
    try:
        return serialize(value)
    except (DataProtoError, ResourceError, WorkerError):
        raise
    except Exception as error:
        raise DataProtoError(f"An argument of {method} cannot be pickled: {error}") from error
