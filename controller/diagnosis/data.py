"""What `status` finds, as plain values. Calls and sessions refer to each other by `id`."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from controller.diagnosis import text
from controller.folding import Fold


@dataclass
class Run:
    """A call or a piece that a rank has begun."""

    method: str
    call: int
    seconds: float


@dataclass
class RankStatus:
    rank: int
    node: str  # its address
    pid: int | None
    running: list[Run] = field(default_factory=list)  # the oldest first
    queued: list[str] = field(default_factory=list)  # the methods that it runs after those


@dataclass
class CallStatus:
    id: int
    method: str
    seconds: float  # since it was made
    finished: int  # of its tasks
    ranks: list[int]  # that have a task of it, and have not answered
    waits_for: str | None = None  # in words, if some of it has yet to be sent
    behind: list[int] = field(default_factory=list)  # the calls or the session that this means
    needs_ranks: list[int] = field(default_factory=list)  # or else the ranks


@dataclass
class SessionStatus:
    id: int
    opened_at: str  # the file and line
    seconds: float
    rank: int
    calls: list[int]  # that have not ended


@dataclass
class GroupStatus:
    name: str
    ranks: list[RankStatus]
    condition: str | None = None  # Unless it simply runs, the words that follow its name.
    is_surveyed: bool = False  # If not, what its ranks run and its calls are unknown.
    calls: list[CallStatus] = field(default_factory=list)  # that have not ended, in their order
    sessions: list[SessionStatus] = field(default_factory=list)
    stacks: list[Fold] = field(default_factory=list)


@dataclass
class UnitStatus:
    number: int
    seconds: float
    where: str  # in words
    calls: list[int]  # that have not ended
    sessions: list[int]
    stack: str | None = None  # an episode's


@dataclass
class StreamStatus:
    made_at: str  # the file and line
    counts: dict[str, int]
    units: list[UnitStatus]  # that have not finished, from the one that is needed next


@dataclass(repr=False)
class Status:
    """What `status` returns. It prints as a table."""

    groups: list[GroupStatus]
    streams: list[StreamStatus]
    driver_stacks: str | None = None  # of the user's code that the library's threads are running

    def as_dict(self) -> dict[str, Any]:
        """All of it as JSON data, with every rank, call and frame that the table leaves out."""
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return text.of_status(self)
