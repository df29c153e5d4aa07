"""What a group needs of the place where its workers run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from controller.transport.messages import Envelope, Failure
from controller.transport.packet import Packed
from controller.transport.store import Handle, Node, Store
from controller.waiting import Watchable

# Gets a packed `Reply` and the handle of its body; or a `Failure`, if the worker could not reply.
OnReply = Callable[[Packed | Failure, Handle], None]


@dataclass(eq=False)
class Placement:
    """What a group's processes need. Groups that are given the same object share a reservation."""

    size: int
    cpus: float = 0
    gpus: float = 0
    per_node: Sequence[int] | None = None  # None leaves the layout to Ray.
    shares: int = 1  # how many groups divide each worker's resources


class Backend(Protocol):
    has_timeouts: bool
    store: Store
    nodes: Sequence[Node]  # by rank

    @property
    def workers(self) -> list[Any]: ...

    def start(self, classes: Mapping[str, type], seconds: float) -> None:
        """Start a `Host` for each rank, within `seconds`. It can build the classes, by role."""

    def send(
        self, rank: int, envelope: Envelope, message: Sequence[Handle], on_reply: OnReply
    ) -> None:
        """Have a rank serve a message, after those sent before. This never waits."""

    def drive(self, call: Watchable) -> None:
        """Lend the caller's thread to a call that it has submitted, if the workers need one."""

    def check(self) -> None:
        """Raise if no reply can ever come."""

    def replace(self, rank: int) -> None:
        """End a rank's process, and start another. This never waits."""

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        """A method of one worker, called in the backend's own way and not as part of a group."""

    def dead_ranks(self) -> list[int]: ...

    def stop(self, wait: bool = True) -> None:
        """End the processes and free what they reserved."""
