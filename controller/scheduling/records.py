"""What the schedule keeps of calls and sessions. Only the scheduler's thread writes to these.

A call is made of *tasks*. An *ordinary* call has one task a replica, and sends them all at once. A
queue call's tasks are its *pieces*, each of which goes to whichever replica is free. One sending,
of an ordinary call or of a piece, is an *attempt*.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from controller.scheduling.health import Health, Try
from controller.scheduling.order import Order
from controller.transport.messages import Failure

if TYPE_CHECKING:
    from controller.call.spec import CallSpec, SessionSpec


class Stage(Enum):
    AWAITING_INPUTS = auto()
    AWAITING_PLAN = auto()
    PLANNING = auto()
    READY = auto()
    SENT = auto()
    ENDED = auto()


# A call can fail or be cancelled at any stage, and is then ENDED. Otherwise it goes this way.
NEXT_STAGES = {
    # Its futures have ended; or it has none, and was planned by its caller.
    Stage.AWAITING_INPUTS: (Stage.AWAITING_PLAN, Stage.READY),
    # No earlier call of the group is being planned.
    Stage.AWAITING_PLAN: (Stage.PLANNING,),
    # A planner's thread has reported its plan.
    Stage.PLANNING: (Stage.READY,),
    # Its turn has come. Of a queue call, every piece has been given out once.
    Stage.READY: (Stage.SENT,),
    # Every task has its result.
    Stage.SENT: (Stage.ENDED,),
}


class Replica(NamedTuple):
    """Ranks that get the same task, and the one whose result counts, if any does."""

    ranks: Sequence[int]
    collector: int | None


@dataclass(eq=False, slots=True)
class SessionState:
    spec: SessionSpec
    order: Order
    opened_at: float
    rank: int
    pieces_sent: int = 0  # to its worker, whose state a stateful session needs from the first on
    has_failed: bool = False  # whether any of its pieces has
    fault: Any = None  # the `Fault` that its calls end with, once none can succeed
    calls: dict[CallState, None] = field(default_factory=dict)  # that have not ended
    priority = 0


@dataclass(eq=False, slots=True)
class CallState:
    call: Any  # a `Recipient`
    spec: CallSpec
    order: Order
    priority: int
    made_at: float
    session: SessionState | None = None
    stage: Stage = Stage.AWAITING_INPUTS
    attempts: dict[Attempt, None] = field(default_factory=dict)  # under way
    # From its plan:
    replicas: Sequence[Replica] = ()
    messages: list[Any] = field(default_factory=list)  # by task
    has_batch: bool = False
    # Of a queue call:
    unsent: deque[Piece] = field(default_factory=deque)
    unfinished: int = 0
    room: Hashable = None  # Calls with equal rooms compete for the same slots.
    # Of an ordinary call:
    number: int = -1  # of its attempt
    outage: Any = None  # the `Outage` that it has caused, if it has `replay`

    @property
    def outlives_a_worker(self) -> bool:
        """Whether these are pieces for whose sake a lost worker is replaced."""
        queue = self.spec.queue
        if queue is None or queue.mesh is not None:
            return False
        return self.session is not None or queue.outlives_a_worker

    @property
    def is_pinned(self) -> bool:
        return self.session is not None and self.session.spec.is_stateful

    def tasks_by_rank(self) -> dict[int, int]:
        tasks = {rank: n for n, replica in enumerate(self.replicas) for rank in replica.ranks}
        return dict(sorted(tasks.items()))


@dataclass(eq=False, slots=True)
class Piece:
    state: CallState
    task: int
    failures: int = 0  # the tries that it has used up
    retries: int = 0  # how often it has been run again, at its own expense or not
    runs_alone: bool = False  # after a death, so that another tells which piece is to blame
    failed_on: dict[Health, Try] = field(default_factory=dict)  # by worker
    choosy_until: float = -math.inf  # Until then a retry waits for a worker that is likely to do.


@dataclass(eq=False, slots=True)
class Attempt:
    number: int
    state: CallState
    tasks: dict[int, int]  # by rank
    collectors: frozenset[int | None]
    piece: Piece | None = None
    is_repeat: bool = False  # of a `replay` call, on a new worker
    is_trial: bool = False  # of a sick worker
    waiting: set[int] = field(default_factory=set)  # the ranks that have not answered
    held: int = 0  # how many of those it has yet to be sent to
    failures: dict[int, Failure] = field(default_factory=dict)
    answer: Any = None  # a piece's, until its whole replica has succeeded
    is_given_up: bool = False
    due: float = math.inf  # when its own time is up
    deadline: float | None = None  # when the schedule next looks at it

    @property
    def is_ordinary(self) -> bool:
        return self.piece is None and not self.is_repeat

    @property
    def may_hold_a_collective(self) -> bool:
        return not self.is_repeat and (self.piece is None or len(self.tasks) > 1)
