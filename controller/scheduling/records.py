"""What the schedule is told, and what it keeps.

A call is made of *tasks*. An *ordinary* call has a task for each replica. A queue call's tasks are
its *pieces*, each of which goes to whichever replica is free. An *attempt* is one sending of a
piece, or of an ordinary call to the ranks that may share a collective.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol

from controller.control.graph import Node
from controller.control.order import Order
from controller.scheduling.faults import Fault
from controller.transport.messages import Envelope, Failure, Message, Reply
from controller.transport.store import StoredObject

Replay = bool | Literal["never"] | None  # None if the method does not say


class GroupSpec(NamedTuple):
    name: str
    size: int  # the ranks of the group; or of one replica, if it has `replicas`
    replicas: int | None = None  # at its start
    timeout: float | None = None
    start_timeout: float = math.inf
    has_processes: bool = True  # Without, no worker times out, and a sick one is not replaced.
    wants_replacement: bool = False  # whether a registered queue has retries or a fallback
    takes_bundles: bool = False  # whether a worker can hand back the pieces that it has not begun


class Replica(NamedTuple):
    """Ranks that get the same task, and the one whose result counts, if any does."""

    ranks: Sequence[int]
    collector: int | None


@dataclass(frozen=True, slots=True)
class Rules:
    """How the calls of one method are scheduled."""

    method: str
    role: str | None = None
    is_async: bool = False
    replay: Replay = False
    overlap: bool = False
    priority: int = 0
    is_internal: bool = False  # The library asks this of the workers, whatever their state.
    # Of a queue:
    slots: int = 0
    retries: int = 0
    timeout: float | None = None
    has_fallback: bool = False
    mesh: str | None = None

    @property
    def key(self) -> tuple[str | None, str]:
        return self.role, self.method


class Tasks(NamedTuple):
    """A call's plan."""

    messages: Sequence[Message]
    replicas: Sequence[Replica] = ()  # of each task; for pieces, those of their mesh
    pieces: Sequence[int] = ()  # the tasks of a queue call, in the order to start them
    has_batch: bool = False
    world_size: int | None = None  # that it was planned for, unless it suits any
    is_for_all: bool = False  # Every rank gets the same task, so a new replica can get it too.
    is_by_rank: bool = False  # The result is a list by rank, which can do without a rank.
    piece_bytes: int | None = None  # of the largest message, if none refers to a stored object
    tensors: frozenset[str] | None = None  # the names of those among its arguments, if any


class Answer(NamedTuple):
    reply: Reply
    body: StoredObject


class Recipient(Node, ABC):
    """A call, as its schedule sees it. None of these waits, or reports before it has returned."""

    @abstractmethod
    def start_planning(self) -> None:
        """Work out the tasks, and report with `planned` or `fail`."""

    @abstractmethod
    def was_sent(self) -> None:
        """It has had its turn in the order."""

    @abstractmethod
    def accept(self, task: int, answer: Answer, retries: int) -> None:
        """This answer is the task's result."""

    @abstractmethod
    def fall_back(self, piece: Piece, message: Message, fault: Fault) -> None:
        """Get the piece's result from the fallback, and report with `fell_back` or `fail`."""

    @abstractmethod
    def spoil_inputs(self) -> None:
        """A worker has written to the stored data that it was lent."""

    @abstractmethod
    def end(self, fault: Fault | None) -> None:
        """It has all its results, or has failed. Only the first time counts."""


class Effects(Protocol):
    """All that a schedule does to workers. None waits: each `then` is a later event."""

    def send(self, rank: int, envelope: Envelope, message: Message, rules: Rules) -> None:
        """Report with `answered`, `handed_back` or `died`."""

    def interrupt(self, rank: int, number: int) -> None:
        """Cancel an async method that is running. It is answered all the same."""

    def examine(self, ranks: Sequence[int], then: Callable[[str], None]) -> None:
        """Find where the ranks are in their code."""

    def start(self, ranks: range, seconds: float, then: Callable[[Exception | None], None]) -> None:
        """Start empty processes in place of the old, of which idle ones get `seconds` to exit.

        From here on, as after `stop`, nothing is reported of these ranks' earlier processes.
        """

    def stop(
        self, ranks: range, seconds: float, kills_busy: bool, then: Callable[[list[int]], None]
    ) -> None:
        """End the processes. `then` gets the ranks that did not exit within `seconds`."""


class Stage(Enum):
    """A call goes through these in turn. It can fail or be cancelled at any, and is then ENDED."""

    AWAITING_INPUTS = auto()  # A call that its caller has planned goes from here to READY.
    AWAITING_PLAN = auto()  # until no earlier call of the group is being planned
    PLANNING = auto()
    READY = auto()  # until its turn; or of a queue call, until each piece has been given out once
    SENT = auto()
    ENDED = auto()


class Gate(NamedTuple):
    """The place of episodes that have no sessions yet. Later `replay` calls wait for it."""

    order: Order
    node: Node
    holds_all: bool  # Every ordinary call does: this is the group that the episodes' load is for.


@dataclass(eq=False, slots=True)
class SessionState:
    node: Node
    order: Order
    is_stateful: bool = False
    mesh: Sequence[Replica] = ()  # If not empty, it is bound to one of these.
    opened_at: str = ""  # the file and line
    rank: int = -1  # the first of the replica that it is bound to
    is_open: bool = True  # A closed one stays in the order until its calls have ended.
    pieces_sent: int = 0  # to its worker, whose state a stateful session needs from the first on
    has_failed: bool = False  # whether any of its pieces has
    fault: Fault | None = None  # that its calls end with, once none can succeed
    calls: dict[CallState, None] = field(default_factory=dict)  # that have not ended
    priority = 0


@dataclass(eq=False, slots=True)
class CallState:
    recipient: Recipient
    rules: Rules
    order: Order
    session: SessionState | None = None
    inputs: Sequence[CallState] = ()  # the calls whose futures it takes, until it is planned
    dependents: tuple[CallState, ...] = ()  # the calls that take its future
    is_nested: bool = False  # It serves another call, whose plan or fallback has made it.
    stage: Stage = Stage.AWAITING_INPUTS
    tasks: Tasks = Tasks(())  # noqa: RUF009 (It is a tuple.)
    attempts: dict[Attempt, None] = field(default_factory=dict)  # under way
    unfinished: int = 0  # its pieces, or the attempts of an ordinary call
    is_abandoned: bool = False  # Someone has stopped waiting for it, so `close` does not wait.
    is_doomed: bool = False  # A finalizer has cancelled it, and the event is on its way.
    # Of a queue call:
    unsent: deque[Piece] = field(default_factory=deque)
    room: Hashable = None  # Calls with equal rooms compete for the same slots.
    bundle_size: int = 1  # how many pieces may share a message, to judge by the last one
    bundled: int = 0  # its pieces that wait on a worker, which may still hand them back
    # Of an ordinary call:
    number: int = -1  # of its first attempt
    fault: Fault | None = None  # of a `replay` call that has failed before its turn
    has_succeeded: bool = False  # whether one of its attempts has
    has_value: bool = False  # whether some rank has returned more than None

    @property
    def priority(self) -> int:
        return self.rules.priority

    @property
    def is_pinned(self) -> bool:
        return self.session is not None and self.session.is_stateful

    @property
    def outlives_a_worker(self) -> bool:
        """Whether these are pieces for whose sake a lost worker is replaced."""
        rules = self.rules
        return rules.mesh is None and bool(self.session or rules.retries or rules.has_fallback)

    def tasks_by_rank(self) -> dict[int, int]:
        replicas = enumerate(self.tasks.replicas)
        return dict(sorted((rank, task) for task, each in replicas for rank in each.ranks))


@dataclass(eq=False, slots=True)
class Piece:
    state: CallState
    task: int
    message: Message
    failures: int = 0  # the tries that it has used up
    retries: int = 0  # how often it has been run again, at its own expense or not
    runs_alone: bool = False  # after a death, so that another tells which piece is to blame
    failed_on: tuple[Breaker, ...] = ()  # those of the workers that have failed it
    failed_trials: tuple[Breaker, ...] = ()  # those among them for which it was a trial
    patient_until: float = -math.inf  # Until then a retry waits for a worker that is likely to do.


@dataclass(eq=False, slots=True)
class Attempt:
    number: int
    state: CallState
    tasks: dict[int, int]  # by rank
    collectors: set[int | None]  # the ranks whose results count, and have yet to come
    waiting: set[int]  # the ranks that have not answered
    held: int = 0  # how many of those have yet to be sent it
    piece: Piece | None = None
    is_repeat: bool = False  # of a `replay` call, on a worker that the call ends without
    is_trial: bool = False  # of a sick worker
    is_alone: bool = False  # No other piece may run beside it.
    is_bundled: bool = False  # It waits on its worker behind other pieces.
    is_second_try: bool = False  # of a `replay` call, on the successor of a replica that failed it
    is_given_up: bool = False
    failures: dict[int, Failure] = field(default_factory=dict)  # by rank
    answer: Answer | None = None  # a piece's, until its whole replica has succeeded
    due: float = math.inf  # when its own time is up
    deadline: float | None = None  # when the schedule next looks at it

    @property
    def is_ordinary(self) -> bool:
        return self.piece is None and not self.is_repeat

    @property
    def has_begun(self) -> bool:
        return self.held < len(self.tasks)


@dataclass(eq=False, slots=True)
class Breaker:
    """A worker's circuit breaker. `routing.py` has its rules."""

    failures: int = 0  # tries in a row
    trials: int = 0  # since it became sick
    refuted: int = 0  # the trials that it failed, and whose pieces other workers then finished
    next_trial: int = 0  # once the group has had this many successes
