"""What a group needs of the place where its workers run."""

from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from controller.transport.messages import Envelope, Failure, Message
from controller.transport.packet import Packed
from controller.transport.store import Handle, Node, Store


@dataclass(eq=False)
class Placement:
    """What a group's processes need. Groups that are given the same object share a reservation."""

    size: int
    cpus: float = 0
    gpus: float = 0
    per_node: Sequence[int] | None = None  # None leaves the layout to Ray.
    shares: int = 1  # how many groups divide each worker's resources
    is_replica: bool = False  # The group has any number of these, each on one node if it fits.


class Whereabouts(NamedTuple):
    node: Node = None
    address: str = ""
    pid: int | None = None  # None until the process has started


class Reports(Protocol):
    """What a backend tells of its messages, on the control thread."""

    def answered(self, rank: int, number: int, reply: Packed | Failure, body: Handle) -> None:
        """`reply` is a packed `Reply`; or a `Failure`, if the worker could not make one."""

    def handed_back(self, rank: int, numbers: Sequence[int]) -> None:
        """The rank will not begin these pieces of its bundle."""

    def died(self, ranks: Sequence[int], begun: Collection[int], details: str) -> None:
        """As `Schedule.died`."""


class Backend(Protocol):
    """The first part is for any thread. The second is for the control thread, and never waits."""

    store: Store
    reports: Reports
    nodes: Set[Node]  # those of its workers
    waiting_for: str | None  # during a start, the words that follow "waiting for"
    takes_bundles: bool

    def prepare(self) -> None:
        """Before all ranks are started, in the caller's thread."""

    def worker(self, rank: int) -> Any:
        """What `WorkerGroup.workers` has for it."""

    def whereabouts(self, rank: int) -> Whereabouts: ...

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        """A method of one worker, called in the backend's own way and not as part of a group."""

    def stacks(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        """Where each rank's methods are, or why that is unknown. Equal stacks are equal texts.

        It returns within `seconds`, and disturbs no call.
        """

    def check(self) -> None:
        """Raise if no reply can ever come."""

    # For the control thread

    def send(
        self, rank: int, envelope: Envelope, message: Message, is_piece: bool, overlaps: bool
    ) -> None:
        """Have a rank begin a message, after those sent before. It may be kept until `flush`.

        If it `overlaps`, later messages begin while it runs.
        """

    def flush(self) -> None: ...

    def interrupt(self, rank: int, number: int) -> None:
        """Cancel the async method of a message, which is still answered."""

    def start(self, ranks: range, seconds: float, then: Callable[[Exception | None], None]) -> None:
        """As `Effects.start`. Each process has a `Host` that can build the group's classes."""

    def stop(
        self, ranks: range, seconds: float, kills_busy: bool, then: Callable[[list[int]], None]
    ) -> None:
        """End the processes with their descendants, and free what they have reserved.

        An idle one gets `seconds` to exit as a Python program does. So does one that becomes idle
        within a moment, unless this `kills_busy`.
        """
