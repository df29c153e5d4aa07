"""What a group needs of the place where its workers run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from controller.transport.messages import Envelope, Failure
from controller.transport.packet import Packed
from controller.transport.store import Handle, Node, Store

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
    store: Store
    # While `start` waits, the words that follow "waiting for". Any thread may read them.
    waiting_for: str | None

    # These three are by rank, follow replacements, and may be read by any thread.
    nodes: Sequence[Node]
    pids: Sequence[int | None]  # None until the process has started
    addresses: Sequence[str]  # of the nodes; empty until the process has been placed

    @property
    def workers(self) -> list[Any]: ...

    def start(self, classes: Mapping[str, type], seconds: float) -> None:
        """Start a `Host` for each rank, within `seconds`. It can build the classes, by role."""

    def send(
        self, rank: int, envelope: Envelope, message: Sequence[Handle], on_reply: OnReply
    ) -> None:
        """Have a rank serve a message, after those sent before. This never waits."""

    def cancel(self, rank: int, number: int) -> None:
        """Cancel the async method of the message with that `Envelope.number`. This never waits.

        The message is still answered. A plain method, or one that has ended, is not affected.
        """

    def check(self) -> None:
        """Raise if no reply can ever come."""

    def replace(self, rank: int) -> None:
        """End a rank's process with its descendants, and start another. This never waits."""

    def direct(self, rank: int, role: str, method: str) -> Callable[..., Any]:
        """A method of one worker, called in the backend's own way and not as part of a group."""

    def dead_ranks(self) -> list[int]: ...

    def stacks(self, ranks: Sequence[int], seconds: float) -> dict[int, str]:
        """Where each rank's methods are, or why that is unknown. Equal stacks are equal texts.

        Any thread may ask. It returns within `seconds`, and disturbs no call.
        """

    def stop(self, seconds: float) -> None:
        """End the processes with their descendants, wait until they are gone, and free resources.

        A rank that owes a reply, and was not told to cancel it, is killed at once. The others get
        `seconds` to exit as a Python program does.
        """
