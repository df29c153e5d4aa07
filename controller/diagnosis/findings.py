"""What `status` finds, as plain values. Calls and sessions refer to each other by `id`."""

from dataclasses import dataclass, field

from controller.backends.folding import Fold


@dataclass
class Running:
    """A call or a piece that a rank has begun."""

    method: str
    call: int
    seconds: float


@dataclass
class RankStatus:
    rank: int
    node: str  # its address
    pid: int | None
    replica: int | None  # in a group with `replicas`
    state: str  # of its replica: starting, serving, sick or draining
    running: list[Running] = field(default_factory=list)  # the oldest first
    queued: list[str] = field(default_factory=list)  # the methods that it runs after those


@dataclass
class CallStatus:
    id: int
    method: str
    seconds: float  # since it was made
    finished: int  # of its tasks
    ranks: list[int]  # that have a task of it, and have not answered
    waits_for: str | None  # in words, if some of it has yet to begin
    behind: list[int]  # the calls and sessions that this means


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
    calls: list[CallStatus] = field(default_factory=list)  # that have not ended, in their order
    sessions: list[SessionStatus] = field(default_factory=list)
    stacks: list[Fold] = field(default_factory=list)


@dataclass
class UnitStatus:
    number: int
    seconds: float
    where: str  # in words
    calls: list[int]  # that have not ended
    stack: str | None = None  # an episode's


@dataclass
class StreamStatus:
    made_at: str  # the file and line
    counts: dict[str, int]
    units: list[UnitStatus]  # that have not finished, from the one that is needed next
