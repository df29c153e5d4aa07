"""What the schedule knows of calls.

A call is made of *tasks*. An ordinary call has one task a replica, and sends them all at once. A
queue call's tasks are its *pieces*, each of which goes to whichever replica is free. One sending,
of an ordinary call or of a piece, is an *attempt*.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from controller.transport.messages import Failure

Order = tuple[float, ...]  # Calls are sent in the order of these.


class Replica(NamedTuple):
    """Ranks that get the same task, and the one whose result counts, if any does."""

    ranks: Sequence[int]
    collector: int | None


class QueuePolicy(NamedTuple):
    slots: int = 1
    retries: int = 0
    timeout: float | None = None
    has_fallback: bool = False
    mesh: str | None = None

    @property
    def outlives_a_worker(self) -> bool:
        return (self.retries > 0 or self.has_fallback) and self.mesh is None


class Terms(NamedTuple):
    """What is known of a call when it is made."""

    role: str | None
    method: str
    order: Order
    is_async: bool = False
    replay: bool = False
    queue: QueuePolicy | None = None

    @property
    def key(self) -> tuple[str | None, str]:
        """What the calls of one method share."""
        return self.role, self.method


class Work(NamedTuple):
    """What is known of a call once it is planned."""

    replicas: Sequence[Replica]  # For an ordinary call, task `i` goes to replica `i`.
    pieces: Sequence[int] = ()  # A queue call's tasks, in the order to start them.


class Stage(Enum):
    AWAITING_INPUTS = auto()
    AWAITING_PLAN = auto()
    PLANNING = auto()
    READY = auto()
    SENT = auto()  # Of a queue call, every piece has been given out once.
    ENDED = auto()


@dataclass(eq=False)
class CallState:
    call: Any  # The schedule only hands it back.
    terms: Terms
    stage: Stage = Stage.AWAITING_INPUTS
    replicas: Sequence[Replica] = ()
    unsent: deque[Piece] = field(default_factory=deque)
    unfinished: int = 0  # pieces
    number: int = -1  # of an ordinary call's attempt

    def tasks_by_rank(self) -> dict[int, int]:
        tasks = {rank: n for n, replica in enumerate(self.replicas) for rank in replica.ranks}
        return dict(sorted(tasks.items()))


@dataclass(eq=False)
class Piece:
    state: CallState
    task: int
    policy: QueuePolicy
    failures: int = 0
    runs_alone: bool = False  # after a death, so that another tells which piece is to blame
    failed_on: int | None = None


@dataclass(eq=False)
class Attempt:
    number: int
    state: CallState
    tasks: dict[int, int]  # by rank
    collectors: frozenset[int | None]
    piece: Piece | None = None
    is_replay: bool = False
    waiting: set[int] = field(default_factory=set)  # the ranks that have not answered
    failures: dict[int, Failure] = field(default_factory=dict)
    answer: Any = None  # a piece's, until its whole replica has succeeded
    is_given_up: bool = False
    due: float = math.inf  # when its own time is up
    deadline: float | None = None  # when the schedule next looks at it

    @property
    def is_ordinary(self) -> bool:
        return self.piece is None and not self.is_replay

    @property
    def may_hold_a_collective(self) -> bool:
        return not self.is_replay and (self.piece is None or len(self.tasks) > 1)
