"""A worker's process as its driver sees it: the messages under way, their answers, its death."""

from __future__ import annotations

import functools
import itertools
import marshal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from ray import exceptions

from controller.backends.protocol import Reports
from controller.backends.ray import node, visits
from controller.backends.ray.environment import Location
from controller.backends.ray.private import in_side_thread, when_completed
from controller.backends.ray.store import STORE_FULL, RayStore
from controller.control.pool import POOL
from controller.control.thread import CONTROL
from controller.control.waiting import reply_thread
from controller.transport.messages import Cause, Envelope, Failure, Message, WeightsMessage
from controller.transport.packet import Packed, Packet
from controller.transport.store import Handle

_DEATHS = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.ActorPlacementGroupRemoved,
    exceptions.ActorUnschedulableError,
)


class Group(Protocol):
    reports: Reports

    def note_lost_node(self, node: str) -> list[int]:
        """Returns the ranks that were on it."""


class _Outgoing(NamedTuple):
    letter: tuple[Any, ...]  # as a `Letter`
    refs: list[Handle]
    is_weights: bool
    may_share: bool


class RemoteProcess:
    """The job that starts it sets `location` and `identity`. All else is the control thread's."""

    def __init__(self, actor: Any, store: RayStore, is_async: bool, group: Group) -> None:
        self.actor, self.store, self._is_async, self._group = actor, store, is_async, group
        self.rank, self.location = -1, Location("", "", [])
        self.identity: node.Identity | None = None
        self._sent = 0
        self._outgoing: list[_Outgoing] = []
        self._unanswered: dict[int, int] = {}  # each message's position, by number
        self._bundled: set[int] = set()  # those among them that any bundle's task may answer
        self._collecting = 0  # the bundles' tasks that are under way
        self._is_watched = self._is_dying = False

    def send(self, envelope: Envelope, message: Message, is_piece: bool, overlaps: bool) -> None:
        inline = [each if type(each) is bytes else None for each in message]
        refs = [each for each in message if type(each) is not bytes] if None in inline else []
        may_share = is_piece and not refs and overlaps == self._is_async
        letter = self._sent, *envelope, inline
        self._outgoing.append(
            _Outgoing(letter, refs, isinstance(message, WeightsMessage), may_share)
        )
        self._unanswered[envelope.number] = self._sent
        self._sent += 1

    def flush(self) -> None:
        """Small pieces that are ready together share a task. A lone one waits for no company."""
        outgoing, self._outgoing = self._outgoing, []
        for may_share, alike in itertools.groupby(outgoing, lambda each: each.may_share):
            if len(run := list(alike)) > 1 and may_share:
                self._send_bundle([each.letter for each in run])
            else:
                for each in run:
                    self._send_alone(each)
        if self._is_async and self._bundled and not (self._collecting or self._is_dying):
            self._send_bundle([])

    def interrupt(self, number: int) -> None:
        if self._is_async and number in self._unanswered:
            self.actor.dataproto_manage.remote("cancel", self._unanswered[number], number)

    def detach(self) -> bool:
        """Report nothing more of it. Returns whether it owed an answer."""
        was_busy, self._is_dying = bool(self._unanswered), True
        self._outgoing, self._unanswered, self._bundled = [], {}, set()
        return was_busy

    def _send_alone(self, outgoing: _Outgoing) -> None:
        letter, refs, is_weights, _ = outgoing
        # Ray's cost is by the argument, and least for bytes. It starts whichever async task has its
        # arguments first, but does not look inside a list.
        arguments = marshal.dumps(letter), *([refs] if self._is_async and refs else refs)
        if not is_weights:
            self._expect(letter[1], *self.actor.dataproto_serve.remote(*arguments))
            return
        stream = self.actor.dataproto_serve_weights.remote(*arguments)
        read = functools.partial(self._read_chunks, letter[1], stream)  # This may have to wait.
        when_completed(stream.completed(), lambda _: POOL.run(read))

    def _send_bundle(self, letters: list[tuple[Any, ...]]) -> None:
        if not (self._is_async or self._is_watched):
            self._is_watched = True
            _when_ready(
                in_side_thread(self.actor.dataproto_manage).remote("watch_bundles"), self._watched
            )
        self._bundled.update([letter[1] for letter in letters])
        self._collecting += 1
        _when_ready(
            self.actor.dataproto_serve_bundle.remote(marshal.dumps(letters)), self._collected
        )

    def _read_chunks(self, number: int, stream: Iterable[Handle]) -> None:
        *chunks, reply = stream  # If the task failed, its last object holds the error.
        self._expect(number, Packet(b"", [], chunks), reply)

    def _expect(self, number: int, body: Handle, reply: Handle) -> None:
        _when_ready(reply, functools.partial(self._answered, number, body))

    def _answered(self, number: int, body: Handle, reply: Packed | Exception) -> None:
        if not isinstance(reply, Exception):
            self._report(number, reply, body)
        elif failure := self._failure(reply):
            self._report(number, failure, None)

    def _watched(self, answers: bytes | Exception) -> None:
        self._is_watched = False
        self._report_all(answers)

    def _collected(self, answers: bytes | Exception) -> None:
        self._collecting -= 1
        self._report_all(answers)
        if self._bundled:
            CONTROL.defer(self.flush)

    def _report_all(self, answers: bytes | Exception) -> None:
        if isinstance(answers, Exception):
            failure = self._failure(answers)
            for number in sorted(self._bundled) if failure else ():
                self._report(number, failure, None)
            return
        handed_back, small, large = marshal.loads(answers)
        if handed_back := [each for each in handed_back if each in self._unanswered]:
            for number in handed_back:
                del self._unanswered[number]
            self._bundled.difference_update(handed_back)
            self._group.reports.handed_back(self.rank, handed_back)
        for number, reply in small:
            self._report(number, reply, None)
        for number in self._bundled.intersection(large):
            self._bundled.remove(number)
            self._expect(number, *self.actor.dataproto_take_large.remote(number))

    def _report(self, number: int, reply: Any, body: Handle) -> None:
        if self._unanswered.pop(number, None) is not None:
            self._bundled.discard(number)
            self._group.reports.answered(self.rank, number, reply, body)

    def _failure(self, error: BaseException) -> Failure | None:
        """None for a death. The error is never a method's, since the host catches those."""
        is_from_the_task = isinstance(error, exceptions.RayTaskError)
        cause = getattr(error, "cause", None) if is_from_the_task else error
        if isinstance(cause, STORE_FULL):
            summary = "Ray's object store is full, with no room for the result."
            return Failure(Cause.STORE_FULL, summary, str(error))
        if isinstance(cause, _DEATHS) and not is_from_the_task:
            if self._unanswered and not self._is_dying:
                self._is_dying = True
                POOL.poll(self._find_what_had_begun(str(error)))
            return None
        if isinstance(cause, (exceptions.ObjectLostError, *_DEATHS)):
            return Failure(Cause.LOST, "Its input was lost with a node.", str(error))
        summary = f"{type(cause).__name__}: {cause}".partition("\n")[0]
        return Failure(Cause.RAISED, summary, str(error))

    def _find_what_had_begun(self, details: str) -> Iterator[None]:
        found: dict[Any, Any] = {}
        try:
            yield from visits.visit([self], node.end, visits.KILL_SECONDS, found)
        finally:
            CONTROL.post(self._report_death, found.get(self), details)

    def _report_death(self, begun: int | visits.NodeLost | None, details: str) -> None:
        """`begun` counts the messages that it had begun, if that is known."""
        ranks = [self.rank]
        if isinstance(begun, visits.NodeLost):  # No message is to blame.
            others = self._group.note_lost_node(self.location.node)
            ranks, begun = [*ranks, *(rank for rank in others if rank != self.rank)], 0
        # A plain worker runs one message at a time, so only its last can be to blame.
        positions = (
            range(self._sent) if begun is None else range(0 if self._is_async else begun - 1, begun)
        )
        if unanswered := self._unanswered:
            self.detach()
            self._group.reports.died(
                ranks, [n for n in unanswered if unanswered[n] in positions], details
            )


def _when_ready(ref: Handle, then: Callable[[Any], None]) -> None:
    """The control thread calls `then` with the value, or with the error in its place."""

    def pass_on(outcome: Any) -> None:
        if not CONTROL.is_current() and not POOL.is_current():  # Else it was ready at once.
            reply_thread.is_current = True
        CONTROL.post(then, outcome)

    when_completed(ref, pass_on)
