"""What a group needs of the place where its workers run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from controller.messages import Failure, Role
from controller.packet import Packed

Handle = Any  # something packed that a backend keeps


@dataclass(eq=False)
class Placement:
    """What a group's processes need. Groups that are given the same object share a reservation."""

    size: int
    cpus: float = 0
    gpus: float = 0
    per_node: Sequence[int] | None = None  # None leaves the layout to Ray.
    shares: int = 1  # how many groups divide each worker's resources


class Ticket(NamedTuple):
    """A rank's answer, which may be still to come."""

    body: Handle
    head: Handle


class Backend(Protocol):
    runs_inline: bool  # whether a call is over when `send` returns
    shares_memory: bool  # whether every worker, of any group, maps the driver's own object store

    @property
    def workers(self) -> list[Any]: ...

    def start(self, roles: Mapping[str, Role], seconds: float) -> list[Ticket]:
        """Start a process for each rank, within `seconds`, and have it build the roles."""

    def put(self, packed: Packed) -> Handle:
        """Keep a snapshot. A handle of this backend is returned as it is."""

    def get(self, handles: Sequence[Handle]) -> list[Packed]: ...

    def send(self, rank: int, number: int, oldest_open: int, message: Sequence[Handle]) -> Ticket:
        """Have a rank `Host.serve` a call. It does so in the order sent."""

    def wait(self, tickets: Mapping[int, Ticket], seconds: float) -> dict[int, Packed | Failure]:
        """The heads of the answers, as soon as all have come or after `seconds`."""

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        """A method of one worker, called in the backend's own way and not as part of a group."""

    def dead_ranks(self) -> list[int]: ...

    def stop(self, wait: bool = True) -> None:
        """End the processes and free what they reserved."""
